"""Tiny random checkpoints of the architectures whose caches differ from a plain Llama's."""

import torch
import transformers
from models import SHAPE
from safetensors.torch import save_file

DEEPER = SHAPE | {"num_hidden_layers": 4}
HIDDEN = SHAPE["hidden_size"]
# The CPU's MLA kernel takes only a latent of the real size: 512 values and 64 for the position.
LATENT = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 64,
    "v_head_dim": 64,
    "num_key_value_heads": SHAPE["num_attention_heads"],
}


def make(folder):
    torch.manual_seed(0)
    models = {
        "llama 4": _llama_4(),
        "deepseek v3": _deepseek_v3(),
        "mamba2": _mamba2(),
        "nemotron-h": _nemotron_h(),
        "kimi linear": _kimi_linear(),
        "llama": _favour_two_tokens(_random(transformers.LlamaConfig(**SHAPE))),
        "gpt-oss": _favour_two_tokens(_gpt_oss()),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
    qwen = _qwen3_5(["linear_attention", "full_attention"] * 2)
    _save_with_mtp(folder / "qwen3.5", _favour_two_tokens(qwen))
    _save_eagle(folder / "eagle", SHAPE["num_key_value_heads"])
    _save_eagle(folder / "wider eagle", 2 * SHAPE["num_key_value_heads"])


def _random(config):
    return transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16)


def _llama_4():
    """Three layers attend within chunks of 256 tokens, and the fourth to everything."""
    experts = {"num_local_experts": 2, "intermediate_size_mlp": 256}
    return _random(transformers.Llama4TextConfig(**DEEPER, **experts, attention_chunk_size=256))


def _deepseek_v3():
    experts = {
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "n_group": 1,
        "topk_group": 1,
        "moe_intermediate_size": 128,
    }
    return _random(transformers.DeepseekV3Config(**SHAPE | LATENT, **experts, q_lora_rank=64))


def _gpt_oss():
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    return _random(transformers.GptOssConfig(**DEEPER, **experts, sliding_window=128))


def _qwen3_5(layer_types):
    config = transformers.Qwen3_5TextConfig(
        **SHAPE | {"num_hidden_layers": len(layer_types)},
        layer_types=layer_types,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_num_key_heads=1,
        linear_num_value_heads=1,
        mtp_num_hidden_layers=1,
    )
    return _random(config)


def _nemotron_h():
    shape = {name: value for name, value in SHAPE.items() if name != "num_hidden_layers"}
    config = transformers.NemotronHConfig(
        **shape,
        hybrid_override_pattern="M*M-",
        mamba_num_heads=4,
        mamba_head_dim=64,
        ssm_state_size=32,
        n_groups=1,
    )
    return _random(config)


def _mamba2():
    config = transformers.Mamba2Config(
        vocab_size=SHAPE["vocab_size"],
        hidden_size=HIDDEN,
        num_hidden_layers=2,
        num_heads=4,
        head_dim=64,
        state_size=32,
        n_groups=1,
    )
    return _random(config)


def _kimi_linear():
    linear = {
        "kda_layers": [1],
        "full_attn_layers": [2],
        "num_heads": 1,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
    }
    config = transformers.KimiLinearConfig(
        **SHAPE | LATENT,
        linear_attn_config=linear,
        first_k_dense_replace=0,
        num_experts=4,
        num_experts_per_token=2,
        moe_intermediate_size=128,
        mla_use_nope=True,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
    )
    return _random(config)


def _favour_two_tokens(model):
    """Makes nearly every prediction one of two tokens, whose logits are opposite.

    A random draft shares the model's output layer, so it is then right about half of the time.
    """
    with torch.no_grad():
        rows = model.lm_head.weight
        rows[0] *= 16
        rows[1] = -rows[0]
    return model


def _mixer():
    """The weight with which a draft joins a token's embedding and the model's hidden state."""
    return (torch.randn(HIDDEN, 2 * HIDDEN) / 10).to(torch.bfloat16)


def _save_eagle(folder, kv_heads):
    shape = SHAPE | {"num_hidden_layers": 1, "num_key_value_heads": kv_heads}
    model = _random(transformers.LlamaConfig(**shape, architectures=["LlamaForCausalLM"]))
    weights = model.model.layers.state_dict(prefix="layers.") | {"fc.weight": _mixer()}
    del weights["layers.0.input_layernorm.weight"]
    model.config.save_pretrained(folder)
    save_file(weights, folder / "model.safetensors")


def _save_with_mtp(folder, model):
    """transformers has no MTP module, so this adds one layer under the published names."""
    draft = _qwen3_5(["full_attention"]).model.layers.state_dict(prefix="mtp.layers.")
    for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        draft[f"mtp.{norm}.weight"] = model.model.norm.weight.detach().clone()
    weights = model.state_dict() | draft | {"mtp.fc.weight": _mixer()}
    model.save_pretrained(folder, state_dict=weights)
