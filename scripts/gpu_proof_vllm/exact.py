"""A hit from kvrack must give the logprobs of a hit in vLLM's own cache, bit for bit.

A miss is no reference, since it is computed in other shapes and so is rounded otherwise.
"""

from gpu_proof_vllm import inside
from gpu_proof_vllm.engine import Engine
from gpu_proof_vllm.rig import GIB, Rig, prompt, small

_TOKENS = 3000


def with_default_memory(rig: Rig) -> None:
    """One engine has the whole GPU, and sizes its KV cache as it does by default."""
    engine = rig.engine("the engine")
    limits = {"max_model_len": 4096, "max_num_batched_tokens": 1024}
    setup = rig.start_together("llama", {engine: limits | rig.kvrack(GIB)})
    _after_a_reset(rig, engine, setup.block_tokens)


def across_engines(rig: Rig, model: str, **options: object) -> None:
    first, second = rig.engine("the first engine"), rig.engine("the second engine")
    options = small() | options | rig.kvrack(GIB)
    setup = rig.start_together(model, {first: options})
    own = _after_a_reset(rig, first, setup.block_tokens)
    # Starting later, it takes up the kernels that Triton has tuned for the first, and rounds alike.
    rig.start(second, model, options)
    _compare(rig, "A hit in another engine", second.call(inside.ask, prompt(0, _TOKENS)), own)


def _after_a_reset(rig: Rig, engine: Engine, block_tokens: int) -> inside.Answer:
    """Gives the answer of vLLM's own hit."""
    asked, expected = prompt(0, _TOKENS), (_TOKENS - 1) // block_tokens * block_tokens
    miss, own = engine.call(inside.ask, asked), engine.call(inside.ask, asked)
    rig.check(
        "A miss, and then vLLM's own hit",
        (miss.cached, own.cached) == (0, expected),
        f"{miss.cached} and {own.cached} tokens were cached, of {expected} in whole blocks",
    )
    engine.call(inside.forget)
    # Otherwise a page could be right without being loaded.
    engine.call(inside.zero_kv)
    _compare(rig, "A hit after a reset", engine.call(inside.ask, asked), own)

    engine.call(inside.zero_kv)
    control = engine.call(inside.ask, asked)
    rig.check(
        "Control: a hit on zeroed pages differs",
        control.cached == own.cached and control.logprobs != own.logprobs,
        _describe(control, own),
    )
    return own


def _compare(rig: Rig, name: str, loaded: inside.Answer, own: inside.Answer) -> None:
    rig.check(name, loaded.cached > 0 and loaded == own, _describe(loaded, own))


def _describe(answer: inside.Answer, own: inside.Answer) -> str:
    same = sum(ours == theirs for ours, theirs in zip(answer.logprobs, own.logprobs, strict=True))
    return (
        f"{answer.cached} tokens were cached, and {same} of {len(own.logprobs)} steps have "
        "the logprobs of vLLM's own hit"
    )
