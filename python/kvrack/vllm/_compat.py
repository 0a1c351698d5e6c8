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
        settings = [group.manager_config.params, *specs]
    else:
        spec = group.kv_cache_spec
        specs = list(dict.fromkeys(getattr(spec, "kv_cache_specs", {"": spec}).values()))
        names = {type(spec).__name__ for spec in specs}
        kind, block_tokens = "+".join(sorted(names)), spec.block_size
        is_full = names <= _FULL_SPECS
        settings = specs
    if any(getattr(setting, "non_causal", False) for setting in settings):
        kind, is_full = "non-causal attention", False
    return Group(list(group.layer_names), block_tokens, kind, is_full, specs)


def may_read(request: Any) -> bool:
    """False for a request whose hit vLLM would discard, such as one for prompt logprobs."""
    if hasattr(request, "skip_reading_external_kv"):
        return not request.skip_reading_external_kv
    return not request.skip_reading_prefix_cache
