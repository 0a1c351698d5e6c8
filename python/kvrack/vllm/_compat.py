"""All that differs between vLLM 0.32 and 0.35, as far as the connector is concerned."""

from typing import Any, NamedTuple

# Kinds are matched by name, because a subclass may keep less than every token's KV.
_FULL_SPECS = {"FullAttentionSpec", "MLAAttentionSpec"}
_FULL_MANAGER = "FullAttentionManager"


class Group(NamedTuple):
    """Layers that share a block table."""

    layers: list[str]
    block_tokens: int
    kind: str
    is_full_attention: bool
    specs: list[Any]


def groups(kv_cache_config: Any) -> list[Group]:
    return [_group(group) for group in kv_cache_config.kv_cache_groups]


def _group(group: Any) -> Group:
    if hasattr(group, "manager_config"):
        # 0.35: a spec says only how a page is laid out, and the manager says which are kept.
        specs, block_tokens = list(group.distinct_specs), group.block_size
        kind = group.manager_cls.__name__
        is_full = kind == _FULL_MANAGER
    else:
        spec = group.kv_cache_spec
        specs = list(dict.fromkeys(getattr(spec, "kv_cache_specs", {"": spec}).values()))
        names = {type(spec).__name__ for spec in specs}
        kind, block_tokens = "+".join(sorted(names)), spec.block_size
        is_full = names <= _FULL_SPECS
    return Group(list(group.layer_names), block_tokens, kind, is_full, specs)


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
