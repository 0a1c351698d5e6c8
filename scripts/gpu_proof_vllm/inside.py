"""What runs in an engine's process. Only there do these functions import vLLM."""

import importlib
import time
from pathlib import Path
from typing import Any, NamedTuple

from gpu_proof_vllm import models

Prompt = list[int]

# Less than a block, so nothing of it is cached. The CPU's recurrent kernels refuse a single token.
_SHORT = [0] * 8

llm: Any = None


class Answer(NamedTuple):
    cached: int
    """The tokens that were not computed."""
    logprobs: list[dict[int, float]]


class Setup(NamedTuple):
    """How vLLM has chosen to run."""

    device: str
    block_tokens: int
    has_reserved_addresses: bool
    text: str


class WorkerExtension:
    """vLLM adds these methods to its worker."""

    model_runner: Any
    vllm_config: Any

    def zero_kv(self) -> None:
        import torch

        for layer in self.vllm_config.compilation_config.static_forward_context.values():
            cache = getattr(layer, "kv_cache", ())
            for tensor in cache if isinstance(cache, tuple | list) else [cache]:
                tensor.zero_()
        if self.model_runner.device.type == "cuda":
            torch.cuda.synchronize()

    def describe_setup(self) -> list[Any]:
        import torch
        import vllm

        config, runner = self.vllm_config, self.model_runner
        layers = config.compilation_config.static_forward_context.values()
        backends = {
            it.get_attn_backend().get_name() for it in layers if hasattr(it, "get_attn_backend")
        }
        is_reserved = getattr(runner, "extensible_kv_cache", None) is not None
        block_tokens = config.cache_config.block_size
        facts = [
            f"vLLM {vllm.__version__}",
            f"torch {torch.__version__}",
            torch.cuda.get_device_name() if runner.device.type == "cuda" else "no GPU",
            type(runner).__module__,
            *sorted(backends),
            f"async scheduling {'on' if config.scheduler_config.async_scheduling else 'off'}",
            f"CUDA graphs {config.compilation_config.cudagraph_mode}",
            f"blocks of {block_tokens} tokens",
            "reserved addresses" if is_reserved else "torch's allocator",
        ]
        return [runner.device.type, block_tokens, is_reserved, ", ".join(facts)]


def import_vllm() -> None:
    for module in ("entrypoints.llm", "v1.engine.core", "v1.worker.gpu_worker"):
        importlib.import_module(f"vllm.{module}")


def start(model: str, folder: Path, options: dict[str, Any]) -> Setup:
    global llm
    from vllm import LLM

    models.make(model, folder, has_weights=options.get("load_format") != "dummy")
    llm = LLM(
        str(folder),
        served_model_name=model,
        dtype="bfloat16",
        skip_tokenizer_init=True,
        worker_extension_cls=f"{__name__}.{WorkerExtension.__name__}",
        **options,
    )
    return Setup(*llm.collective_rpc("describe_setup")[0])


def shut_down() -> None:
    if llm is not None:
        llm.llm_engine.engine_core.shutdown()


def generate(prompts: list[Prompt], tokens: int, logprobs: int | None = None) -> list[Any]:
    from vllm import SamplingParams

    greedy = SamplingParams(
        temperature=0, max_tokens=tokens, logprobs=logprobs, ignore_eos=True, detokenize=False
    )
    outputs = llm.generate([{"prompt_token_ids": it} for it in prompts], greedy, use_tqdm=False)
    for output in outputs:
        if (ending := output.outputs[0].finish_reason) != "length":
            raise RuntimeError(f"a request ended early, with the reason {ending!r}")
    return list(outputs)


def ask(prompt: Prompt) -> Answer:
    [output] = generate([prompt], tokens=8, logprobs=5)
    steps = output.outputs[0].logprobs
    logprobs = [{token: entry.logprob for token, entry in step.items()} for step in steps]
    return Answer(output.num_cached_tokens, logprobs)


def time_requests(prompts: list[Prompt], tokens: int) -> tuple[float, int]:
    """The seconds until all have ended, and how many of their tokens were not computed."""
    started = time.perf_counter()
    outputs = generate(prompts, tokens)
    return time.perf_counter() - started, sum(output.num_cached_tokens for output in outputs)


def forget() -> None:
    """Empties vLLM's own cache, once the connector's saves have ended."""
    while not llm.reset_prefix_cache():
        # vLLM's offloading holds blocks until a later step has seen their copies end.
        generate([_SHORT], tokens=1)
    # kvrack reads all the weights in the first step after a reset, which no timing should include.
    generate([_SHORT], tokens=1)


def zero_kv() -> None:
    llm.collective_rpc("zero_kv")
