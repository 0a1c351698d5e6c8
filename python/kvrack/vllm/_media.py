"""Names images and other media by their processed content.

vLLM's own name for an item, its identifier, may be a hash of a `uuid` that a client chose. vLLM
reuses KV and encoder outputs by that name. So an item is cached only while its identifier is known
to have stood for no other content in this engine.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from kvrack._engines import wrap
from kvrack._hashing import UnreadableError, content_hash
from kvrack.vllm._core import Core

# Far more than vLLM's caches hold, and they too drop what was used longest ago.
_REMEMBERED = 1 << 17


class Media:
    def __init__(self, core: Core, is_enabled: bool) -> None:
        self._core = core
        encoders = core.vllm.vllm_config.ec_transfer_config
        # Such an engine gets encoder outputs from another, by identifier.
        self._is_enabled = is_enabled and not (encoders and encoders.is_ec_consumer)
        lora = core.vllm.vllm_config.lora_config
        self._is_encoder_adapted = bool(lora and lora.enable_tower_connector_lora)
        self._contents: OrderedDict[str, bytes | None] = OrderedDict()
        self._is_prefix_cache_empty = True
        self._outdated: set[str] = set()
        """Earlier weights have computed their entries in vLLM's encoder cache."""
        wrap(core.vllm, "reset_encoder_cache", self._reset_encoder_cache)
        wrap(core.vllm, "preprocess_add_request", self._preprocess)

    def contents(self, request: Any, adapter: str | None) -> tuple[bytes | None, ...]:
        """A hash for each of the request's items, or `None` for one that must miss."""
        hashes = self._hashes(request)
        if self._is_encoder_adapted and adapter != "":
            hashes = [it + adapter.encode() if it and adapter else None for it in hashes]
        pairs = zip(request.mm_features, hashes, strict=True)
        return tuple(self._confirm(feature.identifier, content) for feature, content in pairs)

    def note_new_weights(self) -> None:
        self._outdated = set(self._encoder_cache)

    def note_reset(self) -> None:
        """vLLM's prefix cache is empty, so only its encoder cache still goes by identifiers."""
        self._is_prefix_cache_empty = True
        kept = (item for item in self._contents.items() if item[0] in self._encoder_cache)
        self._contents = OrderedDict(kept)

    @property
    def _encoder_cache(self) -> Any:
        return self._core.vllm.scheduler.encoder_cache_manager.cached

    def _reset_encoder_cache(self, reset: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """After both resets, with no request between them, vLLM holds nothing by identifier."""
        result = reset(*args, **kwargs)
        if self._is_prefix_cache_empty:
            self._contents.clear()
        return result

    def _preprocess(self, preprocess: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A server runs this on its input thread, so no step waits for the hashing."""
        result = preprocess(*args, **kwargs)
        self._hashes(result[0])
        return result

    def _hashes(self, request: Any) -> list[bytes | None]:
        hashes: list[bytes | None] = vars(request).setdefault("_kvrack_media", [])
        hashes += map(self._hash, request.mm_features[len(hashes) :])
        return hashes

    def _hash(self, feature: Any) -> bytes | None:
        # vLLM 0.32 marks no item as metadata only, since it sends none.
        is_sent = feature.data and not getattr(feature, "is_metadata_only", False)
        # With the `shm` processor cache, the scheduler gets only the address of the content.
        if not self._is_enabled or not is_sent or "monotonic_id" in feature.data:
            return None
        inputs = {name: element.data for name, element in feature.data.items()}
        if any(value is None for value in inputs.values()):
            return None
        try:
            return content_hash([feature.modality, inputs, feature.mm_position.is_embed])
        except UnreadableError:
            return None

    def _confirm(self, identifier: str, content: bytes | None) -> bytes | None:
        self._is_prefix_cache_empty = False
        if identifier in self._outdated:
            self._outdated.remove(identifier)
            content = None if identifier in self._encoder_cache else content
        if self._contents.pop(identifier, content) != content:
            content = None
        self._contents[identifier] = content
        if len(self._contents) > _REMEMBERED:
            self._contents.popitem(last=False)
        return content
