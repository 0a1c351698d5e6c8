"""The connector's settings."""

import os
from dataclasses import dataclass
from typing import Any, Self

from kvrack import ConfigError, Store
from kvrack._engines import check_settings, lack_of_room, refusal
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
    "keep_tokens": bool,
    "allow_hints": bool,
    "handover": bool,
    "handover_timeout_ms": int,
}
# A prefiller's RAM keeps a handover for 30 seconds.
_MAX_HANDOVER_TIMEOUT_MS = 15_000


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
    keep_tokens: bool = False
    allow_hints: bool = False
    handover: bool | None = None
    handover_timeout_ms: int = 5000
    is_prefix_caching_declined: bool = False

    @classmethod
    def read(cls, extra: dict[str, Any]) -> Self:
        extra = dict(extra)
        is_declined = extra.pop(PREFIX_CACHING_DECLINED, False)
        where = "kv_connector_extra_config of KvrackConnector"
        check_settings(extra, _TYPES, where)
        if (timeout := extra.get("handover_timeout_ms", 0)) > _MAX_HANDOVER_TIMEOUT_MS:
            raise ConfigError(
                f"{where}: handover_timeout_ms is {timeout}; give 1 to {_MAX_HANDOVER_TIMEOUT_MS}"
            )
        return cls(**extra, is_prefix_caching_declined=is_declined)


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
