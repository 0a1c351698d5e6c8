"""The engines whose KV cannot be served exactly."""

from typing import Any

from vllm.platforms import current_platform

from kvrack._engines import refusal
from kvrack.vllm import _compat

# vLLM's names for layers that it caches in a way of their own, and the way to do without them.
_REASONS = {
    "CrossAttention": "an encoder's output is part of the decoder's KV",
    "DFlashSlidingWindow": "its draft keeps only the blocks at the end of each request; "
    "leave out --speculative-config",
    "HiSparse": "it keeps a part of its KV cache in a host pool of its own; turn HiSparse off",
}
_UNKNOWN = "kvrack does not know which of their blocks a hit needs"


def check(vllm_config: Any, groups: list[_compat.Group]) -> None:
    parallel = vllm_config.parallel_config
    # ROCm calls its devices cuda too.
    device = "ROCm" if current_platform.is_rocm() else vllm_config.device_config.device_type
    if device not in ("cpu", "cuda"):
        raise refusal(f"its KV cache is on {device}, and only host memory and CUDA are supported")
    if (prefill := parallel.prefill_context_parallel_size) > 1:
        raise refusal(
            f"prefill context parallelism is not supported, and it has {prefill} such ranks beside "
            f"{parallel.decode_context_parallel_size} of decode context; "
            "give --prefill-context-parallel-size 1"
        )
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise refusal(
            "with external_launcher each rank schedules alone, and their hits could differ"
        )
    if not _compat.is_causal(vllm_config, groups):
        raise refusal("its attention is not causal, so the KV of a prefix depends on what follows")
    for group in groups:
        _check_group(vllm_config, group)
    if not any(group.is_cacheable for group in groups):
        raise refusal("the model has no KV cache that vLLM can reuse")


def _check_group(vllm_config: Any, group: _compat.Group) -> None:
    if group.kind not in _compat.KNOWN_KINDS:
        reason = next((why for name, why in _REASONS.items() if name in group.kind), _UNKNOWN)
        raise refusal(f"it has layers of {group.kind}, and {reason}")
    is_cached = group.is_cacheable and vllm_config.cache_config.enable_prefix_caching
    if group.kind == "recurrent" and not is_cached:
        raise refusal(
            "vLLM hands off recurrent state only in the cache mode align; give "
            "--enable-prefix-caching, which selects it (with MLA, that needs a CPU with AMX)"
        )
    # After a hit vLLM computes such a window again, and a ring starts empty.
    if not group.is_cacheable and group.kind not in ("window", "ring"):
        raise refusal(f"vLLM leaves its {group.kind} layers out of prefix caching")
