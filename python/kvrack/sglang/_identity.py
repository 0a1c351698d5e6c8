"""All that changes the KV of every request of an engine. No path or time is part of it."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from sglang.srt import runtime_context
from sglang.version import __version__

from kvrack import ConfigError
from kvrack._engines import chosen, digest, hub_name, portable

_WEIGHT_FILES = (".bin", ".gguf", ".pt", ".pth", ".safetensors")
_V4_VARIABLE = re.compile(r"SGLANG_\w*DSV4")


def split_model_name(name: str | None, pool: Any) -> tuple[str, str]:
    """The served name, and the pool's format and KV dtype, which SGLang has appended to it."""
    tag = f"(?:{re.escape(tag)}-)?" if (tag := pool.storage_format_tag) else ""
    parts = re.fullmatch(rf"(.*?)(?:(?:^|-)({tag}dtype_\w+))?", name or "", re.DOTALL)
    assert parts is not None
    return hub_name(parts[1]), parts[2] or ""


def engine_fields(revision: str) -> dict[str, str]:
    """A backend's own config has only the model's name, so this reads the process's."""
    model, options = runtime_context.process_model_config(), runtime_context.get_model()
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
        "config": digest(config),
        "quantization": model.quantization or "",
        "attention": " ".join(map(str, runtime_context.attention_backends())),
    }
    # A draft model's KV lies in the same pages.
    drafts = runtime_context.get_spec()
    if drafts.speculative_algorithm:
        names = ("speculative_draft_kv_cache_dtype", "speculative_draft_model_quantization")
        fields["draft"] = f"{drafts.speculative_algorithm} {digest(chosen(drafts, *names))}"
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


def is_first_replica(config: Any) -> bool:
    """Whether this rank stores the pages that tensor ranks replicate. Each host needs a copy."""
    parallel = runtime_context.get_parallel()
    ranks_on_host = parallel.tp_size // max(parallel.nnodes // parallel.pp_size, 1)
    # With data-parallel attention the config counts ranks within their group. Context ranks
    # share no page.
    return bool(
        config.tp_rank == 0 or parallel.tp_rank % ranks_on_host == 0 or config.attn_cp_size > 1
    )


def deepseek_v4_encoding() -> str:
    """These host pools hold untyped bytes, and several encodings give pages of the same size."""
    from sglang.kernels.ops.quantization.fp8_kernel import fp8_dtype
    from sglang.srt.layers.attention.dsa.utils import aiter_can_use_preshuffle_paged_mqa

    options = runtime_context.get_exec()
    kernels = ("dsv4_attn_backend", "enable_deepseek_v4_fp4_indexer", "enable_fp4_indexer")
    replays = ("enable_encoder_swa_bounded_replay", "enable_decoder_swa_bounded_replay")
    variables = {name: value for name, value in os.environ.items() if _V4_VARIABLE.match(name)}
    settings = chosen(options.kernel, *kernels) | chosen(options.features, *replays) | variables
    return digest([settings, fp8_dtype, aiter_can_use_preshuffle_paged_mqa()])


def file_fields() -> dict[str, str]:
    """For a process that uses a backend but loads no model, there are only the files to go by."""
    model, drafts = runtime_context.process_model_config(), runtime_context.get_spec()
    sources = [(model.model_path, model.revision)]
    if path := drafts.speculative_draft_model_path:
        sources.append((path, drafts.speculative_draft_model_revision))
    for adapter in runtime_context.get_lora().lora_paths or ():
        # SGLang parses `NAME=PATH` only when it launches an engine.
        path = adapter.split("=", 1)[-1] if isinstance(adapter, str) else adapter.lora_path
        sources.append((path, None))
    return {"weights": "files " + digest([_hash_files(*source) for source in sources])}


def _hash_files(source: str, version: str | None) -> dict[str, str]:
    folder, hashes = Path(source), {}
    if not folder.exists():
        cache = runtime_context.get_model().download_dir
        folder = Path(
            str(snapshot_download(source, revision=version, cache_dir=cache, local_files_only=True))
        )
    for path in [folder] if folder.is_file() else folder.iterdir():
        if path.suffix in _WEIGHT_FILES or path.name == "adapter_config.json":
            with path.open("rb") as file:
                hashes[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    if not hashes:
        raise ConfigError(f"no model is loaded, and kvrack finds no weight files in {source}")
    return hashes
