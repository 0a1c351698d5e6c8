"""All that differs between releases of vLLM, as far as the connector is concerned.

Each attribute is read with no default, so a check cannot go quiet because its attribute has moved.
"""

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
# The pages that a manager of each kind is known to serve exactly.
_PAGES = {
    "full": {"AttentionSpec", "MLAAttentionSpec"},
    "window": {"AttentionSpec"},
    "recurrent": {"MambaSpec"},
}


class Group(NamedTuple):
    """Layers that share a block table."""

    layers: list[str]
    classes: set[str]
    """Those of its layers. It is empty in a process that holds no model."""
    specs: list[Any]
    kind: str
    """One of `KNOWN_KINDS`, or else vLLM's name for it."""
    block_tokens: int
    window_tokens: int
    has_prefill_checkpoints: bool
    """Its recurrent layers save their state within a step."""
    is_causal: bool
    is_context_sharded: bool
    replicas: int
    """How many neighbouring tensor ranks hold the same pages."""
    is_cacheable: bool
    """Whether vLLM can take up a prefix from its blocks."""


def groups(vllm_config: Any, kv_cache_config: Any) -> list[Group]:
    modules = vllm_config.compilation_config.static_forward_context
    cacheable = kv_cache_config.prefix_cacheable_group_ids
    numbered = enumerate(kv_cache_config.kv_cache_groups)
    ranks = vllm_config.parallel_config.tensor_parallel_size
    return [_group(group, modules, number in cacheable, ranks) for number, group in numbered]


def _group(group: Any, modules: dict[str, Any], is_cacheable: bool, ranks: int) -> Group:
    classes = {type(modules[name]).__name__ for name in group.layer_names if name in modules}
    is_causal = not any("PrefixLM" in name for name in classes)
    if hasattr(group, "kv_cache_spec"):
        spec = group.kv_cache_spec
        is_mixed = type(spec).__name__ == "UniformTypeKVCacheSpecs"
        specs = list(dict.fromkeys(spec.kv_cache_specs.values() if is_mixed else [spec]))
        table = policy = specs[0]
        names = {type(spec).__name__ for spec in specs}
        kind = "+".join(sorted({_KINDS.get(name, name) for name in names}))
        is_aligned = kind != "recurrent" or policy.mamba_cache_mode == "align"
        is_causal &= kind != "full" or not any(spec.non_causal for spec in specs)
    else:
        # From 0.35 a spec says only how a page is laid out, and the manager says which are kept.
        specs = list(dict.fromkeys(group.kv_cache_specs.values()))
        table, policy = group, group.manager_config.params
        kind = _KINDS.get(manager := group.manager_cls.__name__, manager)
        is_aligned = kind != "recurrent" or policy.enable_prefix_caching
        if kind in _PAGES and (pages := {type(spec).__name__ for spec in specs} - _PAGES[kind]):
            kind = f"{manager} with {'+'.join(sorted(pages))}"
    is_known, is_recurrent = kind in KNOWN_KINDS, kind == "recurrent"
    is_replicated = is_known and all(
        spec.tp_replicated if is_recurrent else spec.max_tp_shards == 1 for spec in specs
    )
    return Group(
        layers=list(group.layer_names),
        classes=classes,
        specs=specs,
        kind=kind,
        block_tokens=table.block_size,
        window_tokens=policy.sliding_window + policy.extra_retained_tokens
        if kind == "window"
        else 0,
        has_prefill_checkpoints=is_recurrent and policy.num_prefill_checkpoint_blocks > 0,
        is_causal=is_causal,
        is_context_sharded=table.dcp_sharded,
        replicas=ranks if is_replicated else 1,
        is_cacheable=is_cacheable and is_aligned,
    )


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
