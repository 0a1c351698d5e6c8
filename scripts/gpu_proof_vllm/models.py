"""Models with random weights, so that nothing is downloaded."""

from pathlib import Path
from typing import Any

VOCABULARY = 1024
"""Every model here knows at least this many tokens."""

# Weights as large as these make the logprobs depend on every page.
_SMALL: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_hidden_layers": 4,
    "initializer_range": 0.1,
    "max_position_embeddings": 8192,
}
_CONFIGS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "llama": ("LlamaConfig", "llama.LlamaForCausalLM", _SMALL),
    "gemma": (
        "Gemma3TextConfig",
        "gemma3.Gemma3ForCausalLM",
        _SMALL
        | {
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "sliding_window": 256,
            "query_pre_attn_scalar": 128,
        },
    ),
    "qwen": (
        "Qwen3_5TextConfig",
        "qwen3_5.Qwen3_5ForCausalLM",
        _SMALL
        | {
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
        },
    ),
    "llama-8b": (
        "LlamaConfig",
        "llama.LlamaForCausalLM",
        {
            "vocab_size": 128256,
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "num_hidden_layers": 32,
            "max_position_embeddings": 65536,
        },
    ),
}


def make(name: str, folder: Path, has_weights: bool) -> None:
    """Writes the model's config, and with `has_weights` the same checkpoint in every process."""
    import pkgutil

    import torch
    import transformers
    from vllm import ModelRegistry

    config_class, vllm_class, fields = _CONFIGS[name]
    architecture = pkgutil.resolve_name(f"vllm.model_executor.models.{vllm_class}")
    # Given a class, vLLM starts no process to inspect it.
    ModelRegistry.register_model(architecture.__name__, architecture)
    config = getattr(transformers, config_class)(**fields, architectures=[architecture.__name__])
    if has_weights:
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.to(torch.bfloat16).save_pretrained(folder)
    else:
        config.save_pretrained(folder)
