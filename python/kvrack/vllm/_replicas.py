"""Finds the tensor ranks that hold the same pages because they share a KV head."""

from typing import Any

from kvrack.vllm._compat import Group


def of_layers(vllm_config: Any, groups: list[Group], models: list[Any]) -> dict[str, int]:
    """For each layer here, how many neighbouring ranks are alike in it."""
    ranks = vllm_config.parallel_config.tensor_parallel_size
    layers = vllm_config.compilation_config.static_forward_context
    modules = (module for model in models for module in model.modules())
    parents = {child: module for module in modules for child in module.children()}

    def of_layer(layer: Any) -> int:
        return _ranks_with_one_head(layer, parents[layer], ranks) if layer in parents else 1

    return {
        name: ranks if name in group.replicated_layers else of_layer(layers.get(name))
        for group in groups
        for name in group.layers
    }


def _ranks_with_one_head(layer: Any, parent: Any, ranks: int) -> int:
    """vLLM's specs do not say, so this asks the projection that computes the layer's K and V.

    Classes are matched by name, because a subclass may deal out its heads in another way. Any
    other arrangement counts as not replicated, which costs only space.
    """
    names = [type(module).__name__ for module in parent.modules()]
    if type(layer).__name__ != "Attention" or names.count("Attention") != 1:
        return 1
    projections = [it for it in parent.modules() if type(it).__name__ == "QKVParallelLinear"]
    if len(projections) != 1 or layer.num_kv_heads != 1:
        return 1
    [projection] = projections
    # Moondream scales V by a parameter of its own that differs by rank. Sinks touch no KV.
    if {name for name, _ in parent.named_parameters(recurse=False)} - {"sinks"}:
        return 1
    # Quantized in blocks of 128 rows, K could share a scale with this rank's own part of Q.
    if projection.quant_config is not None and projection.output_partition_sizes[0] % 128:
        return 1
    replicas: int = projection.num_kv_head_replicas
    return replicas if replicas * projection.total_num_kv_heads == ranks else 1
