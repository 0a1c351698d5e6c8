"""All that changes the KV of one request, and what the request may do with the cache."""

from typing import Any, NamedTuple

from kvrack._hashing import content_hash
from kvrack.vllm import _compat
from kvrack.vllm._hints import Hint, Hints

Input = tuple[int, int, bytes | None]


class Terms(NamedTuple):
    """The part of a request's description that can change while the request is in the engine."""

    adapter: str | None
    """Empty without an adapter, and `None` with one whose content is unknown."""
    media: tuple[bytes | None, ...]
    may_store: bool


class Handover(NamedTuple):
    tokens: int
    nonce: bytes | None
    """Only for a prompt that is not to be stored."""
    timeout_ms: int | None
    """How long a decoder waits. A prefiller has none."""


class Prompt(NamedTuple):
    tokens: list[int]
    salt: bytes
    adapter: str
    inputs: list[Input]
    load: bool
    store: bool
    handover: Handover | None
    hint: Hint | None


class Prompts:
    def __init__(self, vllm_config: Any, chunk_tokens: int, is_enabled: bool, hints: Hints) -> None:
        transfer = vllm_config.kv_transfer_config
        self.loads = is_enabled and transfer.is_kv_consumer
        self.stores = is_enabled and transfer.is_kv_producer
        self._chunk_tokens = chunk_tokens
        self._hints = hints

    def describe(self, request: Any, terms: Terms, handover: Handover | None) -> Prompt | None:
        """`None` for a request that must pass the cache by."""
        # A streaming session takes tokens back, and a pooler's extras are inputs of the model.
        extras = request.pooling_params and request.pooling_params.extra_kwargs
        if terms.adapter is None or request.resumable or extras:
            return None
        places = [feature.mm_position for feature in request.mm_features]
        media = [
            (place.offset, place.offset + place.length, content)
            for place, content in zip(places, terms.media, strict=True)
        ]
        is_barred = handover is not None and handover.timeout_ms is None and not terms.may_store
        load = self.loads and _compat.may_read(request)
        store = self.stores and terms.may_store and wants_storing(request)
        # A request that was preempted has its reply so far among its tokens.
        is_new = request.num_tokens == request.num_prompt_tokens
        return Prompt(
            tokens=request.all_token_ids[:],
            salt=(request.cache_salt or "").encode(errors="surrogatepass"),
            adapter=terms.adapter,
            inputs=[*media, *self._embeddings(request)],
            load=load,
            store=store,
            handover=None if is_barred else handover,
            hint=self._hints.of(request, may_store=store, may_load=load) if is_new else None,
        )

    def _embeddings(self, request: Any) -> list[Input]:
        """A hash for each chunk, so that prompts which start alike share their first chunks."""
        if request.prompt_embeds is None:
            return []
        inputs: list[Input] = []
        for start in range(0, len(request.prompt_embeds), self._chunk_tokens):
            rows = request.prompt_embeds[start : start + self._chunk_tokens]
            are_tokens = bytes((request.prompt_is_token_ids or [])[start : start + len(rows)])
            inputs.append((start, start + len(rows), content_hash([rows, are_tokens])))
        return inputs


def params_of(request: Any) -> dict[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}


def wants_storing(request: Any) -> bool:
    extra = request.sampling_params and request.sampling_params.extra_args
    return allows_storing(request.kv_transfer_params or {}, extra or {})


def allows_storing(params: Any, extra: dict[str, Any]) -> bool:
    """Whatever is not clearly a yes is a no. Clients that were written for LMCache use its key.

    A router replaces `kv_transfer_params`, but forwards `vllm_xargs`, which become `extra_args`.
    vLLM turns a boolean there into a number.
    """
    return (
        isinstance(params, dict)
        and params.get("kvrack_store", True) is True
        and not params.get("lmcache.skip_save")
        and extra.get("kvrack_store", True) == 1
    )
