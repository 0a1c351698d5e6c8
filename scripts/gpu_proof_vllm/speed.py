"""Times a model of Llama-3-8B's shape with kvrack, with vLLM's own offloading and with neither.

The engines share the GPU and take turns. Every round has new prompts, and a timing counts only if
the request was the hit or the miss that it stands for.
"""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import harness

from gpu_proof_vllm import inside
from gpu_proof_vllm.engine import Engine, EngineError
from gpu_proof_vllm.rig import GIB, Options, Rig, connector, prompt, small

_PLAIN, _KVRACK, _OFFLOADING = "no connector", "kvrack", "vLLM's offloading"
_seeds = itertools.count()


class _Plan(NamedTuple):
    model: str
    options: Options
    cache_bytes: int
    prompt_tokens: list[int]
    batch: int
    new_tokens: int
    rounds: int


_ON_A_GPU = _Plan(
    "llama-8b",
    {
        "load_format": "dummy",
        "max_model_len": 33024,
        "max_num_batched_tokens": 8192,
        "kv_cache_memory_bytes": 5 * GIB,
        # It only has to be free as the engine starts.
        "gpu_memory_utilization": 0.05,
    },
    cache_bytes=8 * GIB,
    # Like nearly all prompts, they end inside a block.
    prompt_tokens=[8200, 32800],
    batch=64,
    new_tokens=128,
    rounds=7,
)
_REHEARSAL = _Plan("llama", small(), GIB, [1024], batch=2, new_tokens=8, rounds=1)


def run(rig: Rig) -> None:
    plan = _REHEARSAL if rig.is_rehearsal else _ON_A_GPU
    # vLLM's offloading does not run without a GPU.
    names = [_PLAIN, _KVRACK] if rig.is_rehearsal else [_PLAIN, _KVRACK, _OFFLOADING]
    engines = {name: rig.engine(name) for name in names}
    block_tokens = _start(rig, plan, engines)

    for tokens in plan.prompt_tokens:
        sides = {
            name: functools.partial(_miss_and_hit, engine, tokens, block_tokens)
            for name, engine in engines.items()
        }
        rounds = harness.take_turns(sides, plan.rounds)
        misses = {name: [miss for miss, _ in each] for name, each in rounds.items()}
        hits = {name: [hit for _, hit in each] for name, each in rounds.items()}
        own = hits.pop(_PLAIN)
        baselines = {"a prefill": misses[_PLAIN], "a hit on the GPU": own}
        _report(rig, f"First token of a hit, {tokens} tokens", hits | baselines)
        _report(rig, f"First token of a miss, {tokens} tokens", misses)

    decoders = {name: functools.partial(_decode, engine, plan) for name, engine in engines.items()}
    decodes = harness.take_turns(decoders, plan.rounds)
    _report(rig, f"{plan.batch} requests of {plan.new_tokens} new tokens", decodes)


def _start(rig: Rig, plan: _Plan, engines: dict[str, Engine]) -> int:
    """Gives the tokens of a block. vLLM's offloading is left out if it does not start."""
    kvrack = rig.kvrack(plan.cache_bytes)
    options = {engines[_KVRACK]: plan.options | kvrack, engines[_PLAIN]: plan.options}
    offloading = plan.options | connector("OffloadingConnector", cpu_bytes_to_use=plan.cache_bytes)
    with ThreadPoolExecutor() as pool:
        peer = engines.get(_OFFLOADING)
        started = peer and pool.submit(rig.start, peer, plan.model, offloading)
        setup = rig.start_together(plan.model, options)
    try:
        if started:
            started.result()
    except EngineError as error:
        rig.report.skip(f"[{rig.name}] {_OFFLOADING}", str(error))
        del engines[_OFFLOADING]
    return setup.block_tokens


def _miss_and_hit(engine: Engine, tokens: int, block_tokens: int) -> tuple[float, float]:
    """Without a connector, the hit is in vLLM's own cache."""
    asked = [prompt(next(_seeds), tokens)]
    miss = _time(engine, asked, tokens=1, cached=0)
    if engine.name != _PLAIN:
        engine.call(inside.forget)
    whole_blocks = (tokens - 1) // block_tokens
    return miss, _time(engine, asked, tokens=1, cached=whole_blocks * block_tokens)


def _decode(engine: Engine, plan: _Plan) -> float:
    """The prompts are short, so nearly all that is saved has been generated."""
    asked = [prompt(next(_seeds), 16) for _ in range(plan.batch)]
    return _time(engine, asked, plan.new_tokens, cached=0)


def _time(engine: Engine, prompts: list[inside.Prompt], tokens: int, cached: int) -> float:
    seconds, found = engine.call(inside.time_requests, prompts, tokens)
    # A connector may also supply a part of the last block.
    if found < cached or (found and not cached):
        raise RuntimeError(f"with {engine.name}, {found} tokens were cached, and not {cached}")
    return seconds


def _report(rig: Rig, what: str, seconds: dict[str, list[float]]) -> None:
    ours = seconds.pop(_KVRACK)
    for name, theirs in seconds.items():
        cost, baseline, ratio, (low, high) = harness.compare(ours, theirs)
        rig.figure(
            f"{what}, against {name}",
            f"{cost * 1e3:.1f} ms against {baseline * 1e3:.1f} ms: "
            f"{ratio:.3f} times as fast ({low:.3f} to {high:.3f})",
            seconds=cost,
            baseline_seconds=baseline,
            ratio=ratio,
        )
