"""All that changes the KV of one request, and what the request may do with the cache."""

import hashlib
import re
from typing import Any, NamedTuple

import torch

from kvrack.vllm import _compat
from kvrack.vllm._adapters import Adapters

_HASH = re.compile(r"[0-9a-f]{64,}")

Input = tuple[int, int, bytes | None]


class Prompt(NamedTuple):
    tokens: list[int]
    salt: bytes
    adapter: str
    inputs: list[Input]
    load: bool
    store: bool


class Prompts:
    def __init__(self, vllm_config: Any, chunk_tokens: int, cache_media: bool) -> None:
        transfer = vllm_config.kv_transfer_config
        multimodal = vllm_config.model_config.multimodal_config
        self._loads, self._stores = transfer.is_kv_consumer, transfer.is_kv_producer
        self._chunk_tokens = chunk_tokens
        self._adapters = Adapters()
        # With both of its caches off, vLLM numbers media instead of hashing them.
        self._media_are_hashed = cache_media and bool(
            vllm_config.cache_config.enable_prefix_caching
            or (multimodal and multimodal.mm_processor_cache_gb)
        )

    def describe(self, request: Any) -> Prompt | None:
        """`None` for a request that must pass the cache by."""
        adapter = self.adapter(request)
        # A streaming session takes tokens back, and a pooler's extras are inputs of the model.
        extras = request.pooling_params and request.pooling_params.extra_kwargs
        if adapter is None or request.resumable or extras:
            return None
        params = request.kv_transfer_params or {}
        # Whatever is not clearly a yes is a no.
        wanted = isinstance(params, dict) and params.get("kvrack_store", True) is True
        return Prompt(
            tokens=request.all_token_ids[:],
            salt=(request.cache_salt or "").encode(errors="surrogatepass"),
            adapter=adapter,
            inputs=[*map(self._medium, request.mm_features), *self._embeddings(request)],
            load=self._loads and _compat.may_read(request),
            store=self._stores and wanted,
        )

    def adapter(self, request: Any) -> str | None:
        """Empty without an adapter, and `None` with one whose content is unknown."""
        lora = request.lora_request
        return "" if lora is None else self._adapters.identify(lora)

    def _medium(self, feature: Any) -> Input:
        """An id that a client chose means nothing to another engine, or after a restart.

        vLLM may hash such an id, and then it looks like a hash of the content. So media are
        cached only on the operator's word.
        """
        place, name = feature.mm_position, feature.mm_hash or feature.identifier
        is_hash = self._media_are_hashed and _HASH.fullmatch(name)
        content = f"{feature.modality} {name}".encode() if is_hash else None
        return place.offset, place.offset + place.length, content

    def _embeddings(self, request: Any) -> list[Input]:
        """A hash for each chunk, so that prompts which start alike share their first chunks."""
        if request.prompt_embeds is None:
            return []
        inputs: list[Input] = []
        for start in range(0, len(request.prompt_embeds), self._chunk_tokens):
            rows = request.prompt_embeds[start : start + self._chunk_tokens]
            digest = hashlib.sha256(f"{rows.dtype} {tuple(rows.shape)}".encode())
            digest.update(rows.detach().cpu().contiguous().view(torch.uint8).numpy())
            digest.update(bytes((request.prompt_is_token_ids or [])[start : start + len(rows)]))
            inputs.append((start, start + len(rows), digest.digest()))
        return inputs
