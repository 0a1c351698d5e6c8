"""All that differs between releases of vLLM, as far as the connector is concerned.

Each attribute is read with no default, so a check cannot go quiet because its attribute has moved.
"""

from typing import Any, NamedTuple

# Kinds are matched by name, because a subclass may keep other tokens' KV than its base does.
_KINDS = {
    "FullAttentionSpec": "full",
    "MLAAttentionSpec": "full",
    "SlidingWindowSpec": "window",
    "SlidingWindowMLASpec": "window",
    "ChunkedLocalAttentionSpec": "chunked local",
    "MambaSpec": "recurrent",
    "CircularBufferSpec": "ring",
    "FullAttentionManager": "full",
    "SlidingWindowManager": "window",
    "ChunkedLocalAttentionManager": "chunked local",
    "MambaManager": "recurrent",
    "CircularBufferManager": "ring",
}
KNOWN_KINDS = frozenset(_KINDS.values())


class Group(NamedTuple):
    """Layers that share a block table. A process sees only those of one pipeline stage."""

    layers: list[str]
    specs: list[Any]
    kind: str
    """One of `KNOWN_KINDS`, or else vLLM's name for it."""
    block_tokens: int
    window_tokens: int
    is_causal: bool
    is_context_sharded: bool
    replicated_layers: set[str]
    """Those whose pages are the same on all tensor ranks."""
    is_cacheable: bool
    """Whether vLLM can take up a prefix from its blocks."""
    hashes_whole_windows: bool
    """Whether the blocks that vLLM's prefix cache keeps are all that a load needs."""


def groups(vllm_config: Any, kv_cache_config: Any) -> list[Group]:
    cacheable = kv_cache_config.prefix_cacheable_group_ids
    numbered = enumerate(kv_cache_config.kv_cache_groups)
    return [_group(vllm_config, group, number in cacheable) for number, group in numbered]


def _group(vllm_config: Any, group: Any, is_cacheable: bool) -> Group:
    modules = vllm_config.compilation_config.static_forward_context
    classes = {type(modules[name]).__name__ for name in group.layer_names if name in modules}
    is_causal = not any("PrefixLM" in name for name in classes)
    if hasattr(group, "kv_cache_spec"):
        spec = group.kv_cache_spec
        is_mixed = type(spec).__name__ == "UniformTypeKVCacheSpecs"
        by_layer = spec.kv_cache_specs if is_mixed else dict.fromkeys(group.layer_names, spec)
        specs = list(dict.fromkeys(by_layer.values() if is_mixed else [spec]))
        table = policy = specs[0]
        names = {type(spec).__name__ for spec in specs}
        kind = "+".join(sorted({_KINDS.get(name, name) for name in names}))
        is_aligned = kind != "recurrent" or policy.mamba_cache_mode == "align"
        is_causal &= kind != "full" or not any(spec.non_causal for spec in specs)
        # With a draft, its hits stop a block short, and it keeps other blocks for that.
        hashes_like_kvrack = not vllm_config.num_prefill_lookahead_tokens
    else:
        # From 0.35 a spec says only how a page is laid out, and the manager says which are kept.
        by_layer = group.kv_cache_specs
        specs = list(dict.fromkeys(by_layer.values()))
        table, policy = group, group.manager_config.params
        kind = _KINDS.get(manager := group.manager_cls.__name__, manager)
        is_aligned = kind != "recurrent" or policy.enable_prefix_caching
        hashes_like_kvrack = True
    window_tokens, hashes_whole_windows = 0, False
    if kind == "window":
        window_tokens = policy.sliding_window + policy.extra_retained_tokens
        hashes_whole_windows = hashes_like_kvrack and not policy.extra_retained_tokens
    elif kind == "chunked local":
        window_tokens = policy.attention_chunk_size
    return Group(
        layers=list(group.layer_names),
        specs=specs,
        kind=kind,
        block_tokens=table.block_size,
        window_tokens=window_tokens,
        is_causal=is_causal,
        is_context_sharded=table.dcp_sharded,
        replicated_layers={name for name, spec in by_layer.items() if _is_replicated(kind, spec)},
        is_cacheable=is_cacheable and is_aligned,
        hashes_whole_windows=hashes_whole_windows,
    )


def _is_replicated(kind: str, spec: Any) -> bool:
    if kind == "recurrent":
        return bool(spec.tp_replicated)
    return kind in KNOWN_KINDS and spec.max_tp_shards == 1


def lookahead_tokens(vllm_config: Any) -> int:
    """How many of the tokens after a position a draft's KV at that position depends on."""
    if hasattr(vllm_config, "num_hash_lookahead_tokens"):
        return int(vllm_config.num_hash_lookahead_tokens)
    return int(vllm_config.num_prefill_lookahead_tokens)


def cache_last_state(manager: Any, request: Any) -> None:
    """From 0.36, vLLM caches the last state of a reply as it frees a request. This does it now."""
    if hasattr(manager, "cache_blocks_on_free"):
        manager.cache_blocks_on_free(request)


def is_causal(vllm_config: Any, groups: list[Group]) -> bool:
    """A prefix LM is marked in its specs, in its layers' class, or by a scheduler of its own."""
    model = vllm_config.model_config
    return all(group.is_causal for group in groups) and not (
        "PrefixLM" in str(vllm_config.scheduler_config.scheduler_cls)
        or vllm_config.attention_config.use_non_causal
        or model.is_diffusion
        # Only the configs of some models have this key.
        or not getattr(model.hf_text_config, "is_causal", True)
    )


def may_read(request: Any) -> bool:
    """False for a request whose hit vLLM would discard, such as one for prompt logprobs."""
    if hasattr(request, "skip_reading_external_kv"):
        return not request.skip_reading_external_kv
    return not request.skip_reading_prefix_cache
