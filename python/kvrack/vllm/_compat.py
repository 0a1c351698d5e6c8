"""All that differs between vLLM 0.32 and 0.35, as far as the connector is concerned."""

from typing import Any, NamedTuple

# Kinds are matched by name, because a subclass may keep other tokens' KV than its base does.
_KINDS = {
    "FullAttentionSpec": "full",
    "MLAAttentionSpec": "full",
    "SlidingWindowSpec": "window",
    "MambaSpec": "recurrent",
    "FullAttentionManager": "full",
    "SlidingWindowManager": "window",
    "MambaManager": "recurrent",
}
KNOWN_KINDS = frozenset(_KINDS.values())


class Group(NamedTuple):
    """Layers that share a block table."""

    layers: list[str]
    specs: list[Any]
    kind: str
    """One of `KNOWN_KINDS`, or else vLLM's name for it."""
    block_tokens: int
    window_tokens: int
    is_context_sharded: bool
    is_replicated: bool
    is_cacheable: bool
    """Whether vLLM can take up a prefix from its blocks."""


def groups(kv_cache_config: Any) -> list[Group]:
    cacheable = kv_cache_config.prefix_cacheable_group_ids
    numbered = enumerate(kv_cache_config.kv_cache_groups)
    return [_group(group, number in cacheable) for number, group in numbered]


def _group(group: Any, is_cacheable: bool) -> Group:
    if hasattr(group, "manager_config"):
        # 0.35: a spec says only how a page is laid out, and the manager says which are kept.
        specs, table, policy = list(group.distinct_specs), group, group.manager_config.params
        names = [group.manager_cls.__name__]
        is_aligned = getattr(policy, "enable_prefix_caching", True)
    else:
        spec = group.kv_cache_spec
        specs = list(dict.fromkeys(getattr(spec, "kv_cache_specs", {"": spec}).values()))
        table = policy = specs[0]
        names = [type(spec).__name__ for spec in specs]
        is_aligned = getattr(policy, "mamba_cache_mode", "align") == "align"
    kind = "+".join(sorted({_KINDS.get(name, name) for name in names}))
    return Group(
        layers=list(group.layer_names),
        specs=specs,
        kind=kind,
        block_tokens=table.block_size,
        window_tokens=policy.sliding_window + policy.extra_retained_tokens
        if kind == "window"
        else 0,
        is_context_sharded=table.dcp_sharded,
        is_replicated=all(map(_is_replicated, specs)),
        is_cacheable=is_cacheable and is_aligned,
    )


def _is_replicated(spec: Any) -> bool:
    return getattr(spec, "max_tp_shards", None) == 1 or getattr(spec, "tp_replicated", False)


def is_causal(vllm_config: Any, groups: list[Group]) -> bool:
    """0.32 marks a prefix LM in its specs, and 0.35 gives it a scheduler of its own."""
    model = vllm_config.model_config
    return not (
        any(getattr(spec, "non_causal", False) for group in groups for spec in group.specs)
        or "PrefixLM" in str(vllm_config.scheduler_config.scheduler_cls)
        or vllm_config.attention_config.use_non_causal
        or model.is_diffusion
        or not getattr(model.hf_text_config, "is_causal", True)
    )


def may_read(request: Any) -> bool:
    """False for a request whose hit vLLM would discard, such as one for prompt logprobs."""
    if hasattr(request, "skip_reading_external_kv"):
        return not request.skip_reading_external_kv
    return not request.skip_reading_prefix_cache
