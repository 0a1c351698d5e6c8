"""The connector's settings, and the engines that it refuses."""

import os
from dataclasses import dataclass
from typing import Any, Self

from vllm.platforms import current_platform

from kvrack import ConfigError, Store, _native
from kvrack._engines import check_settings, lack_of_room, refusal
from kvrack.vllm import _compat
from kvrack.vllm._plugin import PREFIX_CACHING_DECLINED

_TYPES = {
    "socket": str,
    "config": str,
    "revision": str,
    "chunk_tokens": int,
    "threads": int,
    "kernel_threshold": int,
    "multiprocessors": int,
    "cache_media": bool,
}


@dataclass(frozen=True)
class Settings:
    """What `kv_connector_extra_config` says."""

    socket: str | None = None
    config: str | None = None
    revision: str = ""
    chunk_tokens: int | None = None
    threads: int = min(4, len(os.sched_getaffinity(0)))
    kernel_threshold: int | None = None
    multiprocessors: int | None = None
    cache_media: bool = True
    is_prefix_caching_declined: bool = False

    @classmethod
    def read(cls, extra: dict[str, Any]) -> Self:
        extra = dict(extra)
        is_declined = extra.pop(PREFIX_CACHING_DECLINED, False)
        check_settings(extra, _TYPES, "kv_connector_extra_config of KvrackConnector")
        return cls(**extra, is_prefix_caching_declined=is_declined)


def geometry(vllm_config: Any, groups: list[_compat.Group], settings: Settings) -> _native.Geometry:
    """Raises for an engine whose KV cannot be served exactly."""
    parallel = vllm_config.parallel_config
    # ROCm calls its devices cuda too.
    device = "ROCm" if current_platform.is_rocm() else vllm_config.device_config.device_type
    if device not in ("cpu", "cuda"):
        raise refusal(f"its KV cache is on {device}, and only host memory and CUDA are supported")
    if parallel.nnodes_within_dp > 1:
        raise several_hosts(f"{parallel.nnodes_within_dp} nodes")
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
    if not groups:
        raise refusal("the model has no KV cache")
    for group in groups:
        _check_group(vllm_config, group)
    return _native.Geometry(
        groups,
        (parallel.tensor_parallel_size, parallel.pipeline_parallel_size),
        (parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size),
        settings.chunk_tokens,
        vllm_config.num_prefill_lookahead_tokens,
    )


def _check_group(vllm_config: Any, group: _compat.Group) -> None:
    if group.kind not in _compat.KNOWN_KINDS:
        raise refusal(
            f"it has layers of {group.kind}, and only full attention, sliding windows and "
            "recurrent state are supported"
        )
    is_cached = group.is_cacheable and vllm_config.cache_config.enable_prefix_caching
    if group.kind == "recurrent" and not is_cached:
        raise refusal(
            "vLLM hands off recurrent state only in the cache mode align; give "
            "--enable-prefix-caching, which selects it (with MLA, that needs a CPU with AMX)"
        )
    if group.has_prefill_checkpoints and not _is_qwens_recurrence(group):
        raise refusal(
            "its recurrent layers save their state within a prefill step, as Mamba2 does, "
            "which has not been shown to be exact"
        )
    if not group.is_cacheable:
        raise refusal(f"vLLM leaves its {group.kind} layers out of prefix caching")
    if not group.layers:
        stages = vllm_config.parallel_config.pipeline_parallel_size
        raise refusal(
            f"one of its {stages} pipeline stages has no layer of a {group.kind} group; move the "
            "cuts with VLLM_PP_LAYER_PARTITION, or give --pipeline-parallel-size 1"
        )
    # With drafts, vLLM moves a state into its block only after it knows which were accepted.
    if (drafts := vllm_config.speculative_config) is not None and (
        group.kind == "recurrent" or (group.kind == "window" and drafts.method != "ngram")
    ):
        raise refusal(
            f"{drafts.method} drafts are not supported with {group.kind} layers; "
            "leave out --speculative-config"
        )


def _is_qwens_recurrence(group: _compat.Group) -> bool:
    """Hits on its checkpoints are tested. Other models' layers use the same backend."""
    is_gated_delta = all(spec.mamba_type.name == "GDN_ATTN" for spec in group.specs)
    return is_gated_delta and group.classes <= {"QwenGatedDeltaNetAttention"}


def may_reuse_prefixes(vllm_config: Any, settings: Settings) -> bool:
    """False where vLLM has ruled its own prefix cache out, as it does for mean pooling.

    An operator who turns that cache off still wants kvrack's.
    """
    model = vllm_config.model_config
    if model.pooler_config is not None and not model.is_prefix_caching_supported:
        return False
    is_declined = settings.is_prefix_caching_declined and model.is_prefix_caching_supported
    return bool(vllm_config.cache_config.enable_prefix_caching or is_declined)


def check_room(store: Store, chunk_bytes: int, chunk_tokens: int) -> None:
    if room := lack_of_room(store, chunk_bytes):
        raise refusal(
            f"a chunk of {chunk_tokens} tokens is {chunk_bytes} bytes, but {room}; "
            "raise those, or lower chunk_tokens"
        )


def several_servers() -> ConfigError:
    return refusal('its ranks have joined different servers; give all of them one "socket"')


def several_hosts(where: str) -> ConfigError:
    return refusal(f"its ranks are on {where}, and all must share the server of one host")
