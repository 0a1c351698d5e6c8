"""Tiny random checkpoints."""

import json
import shutil

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

SHAPE = {
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,
    "num_hidden_layers": 2,
}
IMAGE_TOKEN = 1023
K_PROJ = "model.layers.1.self_attn.k_proj.weight"


def make(folder):
    deeper = SHAPE | {"num_hidden_layers": 4}
    configs = {
        "llama": transformers.LlamaConfig(**SHAPE),
        "retrained": transformers.LlamaConfig(**SHAPE),
        "one KV head": transformers.LlamaConfig(**SHAPE | {"num_key_value_heads": 1}),
        "window": transformers.Gemma3TextConfig(
            **deeper,
            layer_types=["sliding_attention", "full_attention"] * 2,
            sliding_window=256,
            query_pre_attn_scalar=64,
        ),
        "recurrent": transformers.Qwen3_5TextConfig(
            **deeper,
            layer_types=["linear_attention", "full_attention"] * 2,
            linear_key_head_dim=128,
            linear_value_head_dim=128,
            linear_num_key_heads=2,
            linear_num_value_heads=2,
        ),
    }
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    for name in ("experts", "retrained experts"):
        configs[name] = transformers.Qwen3MoeConfig(**SHAPE, **experts)
    configs["windows first"] = transformers.Gemma3TextConfig(
        **deeper,
        layer_types=["sliding_attention"] * 2 + ["full_attention"] * 2,
        sliding_window=256,
        query_pre_attn_scalar=64,
    )
    torch.manual_seed(0)
    for name, config in configs.items():
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.to(torch.bfloat16).save_pretrained(folder / name)
    _tokenizer().save_pretrained(folder / "llama")
    for name in ("adapter-a", "adapter-b"):
        _adapter(folder / name)
    _vision(folder / "vision")
    _edit(folder / "llama", folder / "one k_proj", K_PROJ)
    # Of two tensor ranks, one hashes that tensor and the other hashes this one.
    _edit(folder / "llama", folder / "one up_proj", "model.layers.0.mlp.up_proj.weight")
    _quantize(folder / "llama", folder / "int8")
    _edit(folder / "int8", folder / "one int8 k_proj", K_PROJ)


def _tokenizer():
    words = {f"w{token}": token for token in range(IMAGE_TOKEN)} | {"<image>": IMAGE_TOKEN}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="w0", extra_special_tokens={"image_token": "<image>"}
    )


def _adapter(folder):
    folder.mkdir()
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    module = "base_model.model.model.layers.0.self_attn.v_proj"
    shapes = {f"{module}.lora_A.weight": (8, 128), f"{module}.lora_B.weight": (128, 8)}
    weights = {key: torch.randn(shape) / 8 for key, shape in shapes.items()}
    save_file(weights, folder / "adapter_model.safetensors")


def _vision(folder):
    """An image takes 16 tokens."""
    side, patch = 32, 8
    tower = transformers.CLIPVisionConfig(
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=1,
        image_size=side,
        patch_size=patch,
    )
    config = transformers.LlavaConfig(
        vision_config=tower,
        text_config=transformers.LlamaConfig(**SHAPE),
        image_token_index=IMAGE_TOKEN,
    )
    transformers.LlavaForConditionalGeneration(config).to(torch.bfloat16).save_pretrained(folder)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": side}, crop_size=side)
    transformers.LlavaProcessor(
        images,
        _tokenizer(),
        patch_size=patch,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(folder)
    # vLLM expects the names of published checkpoints.
    weights = load_file(folder / "model.safetensors")
    published = "vision_tower.vision_model."
    _save(folder, {name.replace("vision_tower.", published): it for name, it in weights.items()})


def _edit(source, folder, name):
    """A copy in which one number of one tensor differs."""
    weights = load_file(shutil.copytree(source, folder) / "model.safetensors")
    weights[name][77, 5] += 1
    _save(folder, weights)


def _quantize(source, folder):
    weights = load_file(shutil.copytree(source, folder) / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        scales = weights[name].float().abs().amax(1, keepdim=True) / 120
        weights |= {name: (weights[name] / scales).round().to(torch.int8), f"{name}_scale": scales}
    _save(folder, weights)
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": "channel", "dynamic": False},
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"all": group},
        "ignore": ["lm_head"],
    }
    (folder / "config.json").write_text(json.dumps(config))


def _save(folder, weights):
    """The tensors are mapped from the file that they replace."""
    save_file(weights, folder / "new", metadata={"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
