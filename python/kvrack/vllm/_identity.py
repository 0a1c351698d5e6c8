"""All that changes the KV of every request of an engine. No path or time is part of it."""

import json
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends

from kvrack._engines import SCALED_ROPES, chosen, digest, hub_name, portable
from kvrack._processor import processor
from kvrack.vllm import _compat

_MULTIMODAL = (
    "language_model_only",
    "media_io_kwargs",
    "mm_processor_kwargs",
    "mm_encoder_attn_dtype",
    "video_pruning_method",
    "video_pruning_rate",
)


def model_name(vllm_config: Any) -> str:
    """The first name that the model is served under."""
    return hub_name(str(vllm_config.model_config.served_model_name))


def engine_fields(vllm_config: Any, revision: str) -> dict[str, str]:
    """The ranks add what only they know, such as the weights."""
    model, cache = vllm_config.model_config, vllm_config.cache_config
    lora = vllm_config.lora_config
    fields = {
        "revision": revision,
        "engine": f"vllm {vllm.__version__}",
        "dtype": f"{model.dtype} with {cache.cache_dtype} KV".removeprefix("torch."),
        "worker": str(vllm_config.parallel_config.worker_cls).rpartition(".")[2],
        **_model_fields(model),
    }
    if vllm_config.quant_config is not None:
        fields["quantization"] += " " + digest(_scalars(vars(vllm_config.quant_config)))
    if model.multimodal_config is not None:
        fields["multimodal"] = digest(chosen(model.multimodal_config, *_MULTIMODAL))
    if lora is not None:
        names = ("lora_dtype", "target_modules", "enable_tower_connector_lora")
        fields["lora"] = digest(chosen(lora, *names))
    # A draft model's KV lies in the same blocks.
    if (speculative := vllm_config.speculative_config) is not None:
        draft = speculative.draft_model_config
        if draft is not None and draft is not model:
            fields["draft"] = f"{speculative.method} {digest(_model_fields(draft))}"
    return fields


def rank_fields(
    vllm_config: Any, groups: list[_compat.Group], layouts: list[str]
) -> dict[str, str]:
    """A page is opaque: the backend arranges it, and may do so by the kind of processor."""
    backends = sorted(backend.get_name() for backend in get_current_attn_backends(vllm_config))
    device = vllm_config.device_config.device_type
    return {
        "layout": " + ".join(layouts),
        "attention": f"{' '.join(backends)} on {processor(device)}",
        "layers": digest([(group.layers, group.specs) for group in groups]),
    }


def merged(ranks: list[dict[str, str]]) -> dict[str, str]:
    """The fields of all ranks, in their order. A value that all share is given once."""
    values = {name: [rank[name] for rank in ranks] for name in ranks[0]}
    return {
        name: " | ".join(each if len(set(each)) > 1 else each[:1]) for name, each in values.items()
    }


def _model_fields(model: Any) -> dict[str, str]:
    config = json.dumps(portable(model.hf_config.to_dict()), sort_keys=True, default=repr)
    names = ("model_impl", "disable_sliding_window", "quantization_config")
    fields = {
        "config": digest([config, chosen(model, *names)]),
        "quantization": model.quantization or "",
    }
    if any(rope in config for rope in SCALED_ROPES):
        fields["max_model_len"] = str(model.max_model_len)
    return fields


def _scalars(settings: dict[str, Any]) -> dict[str, Any]:
    """Some quantized checkpoints have their settings in a file beside the model's config."""
    return {name: value for name, value in settings.items() if isinstance(value, str | int | float)}
