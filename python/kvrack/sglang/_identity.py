"""All that changes the KV of every request of an engine. No path or time is part of it."""

import os
from pathlib import Path
from typing import Any

from sglang.srt import runtime_context
from sglang.version import __version__

from kvrack import ConfigError
from kvrack._engines import chosen, digest, portable, weights

_SETTINGS = "the backend's extra config"
# With these, the weights that serve are not those at the model's path.
_REPLACING = ("checkpoint_engine_wait_weights_before_ready", "modelopt_checkpoint_restore_path")


def engine_fields(revision: str) -> dict[str, str]:
    """A backend's own config has only the model's name, so this reads the process's."""
    model, options = runtime_context.process_model_config(), runtime_context.get_model()
    for name in _REPLACING:
        if getattr(options, name) and not revision:
            raise ConfigError(
                f"--{name.replace('_', '-')} replaces the weights, so kvrack could not tell them "
                f'from others; name their version as "revision" in {_SETTINGS}'
            )
    scales = options.quantization_param_path
    config = [
        portable(model.hf_config.to_dict()),
        chosen(options, "model_impl", "context_length", "modelopt_quant", "qsa_indexer_dtype"),
        Path(scales).read_bytes() if scales else None,
    ]
    fields = {
        "revision": revision,
        "engine": f"sglang {__version__}",
        # A pool shows every 8-bit type as uint8.
        "dtype": f"{model.dtype} with {options.kv_cache_dtype} KV".removeprefix("torch."),
        "weights": _weights(model.model_path, model.revision, options, revision),
        "config": digest(config),
        "quantization": model.quantization or "",
        "attention": " ".join(map(str, runtime_context.attention_backends())),
    }
    # A draft model's KV lies in the same pages.
    drafts = runtime_context.get_spec()
    if drafts.speculative_algorithm:
        path, version = drafts.speculative_draft_model_path, drafts.speculative_draft_model_revision
        files = _weights(path, version, options, revision) if path else ""
        names = ("speculative_draft_kv_cache_dtype", "speculative_draft_model_quantization")
        described = digest([files, chosen(drafts, *names)])
        fields["draft"] = f"{drafts.speculative_algorithm} {described}"
    return fields


def rank_field(config: Any, is_replicated: bool) -> str:
    """Which share of the KV a pool holds. Data-parallel ranks hold the same."""
    shares = {
        "tensor": (0, 1) if is_replicated else (config.tp_rank, config.tp_size),
        "pipeline": (config.pp_rank, config.pp_size),
        "context": (config.attn_cp_rank, config.attn_cp_size),
        "decode context": (config.dcp_rank, config.dcp_size),
    }
    parts = [f"{kind} {at} of {size}" for kind, (at, size) in shares.items() if size > 1]
    # A hybrid model's pools do not say which layers their stage has.
    if config.pp_size > 1 and (partition := os.environ.get("SGLANG_PP_LAYER_PARTITION")):
        parts.append(f"stages of {partition} layers")
    return ", ".join(parts)


def _weights(source: str, version: str | None, options: Any, revision: str) -> str:
    if options.load_format == "dummy":
        return "dummy"
    return weights(source, version, options.download_dir, revision, _SETTINGS)
