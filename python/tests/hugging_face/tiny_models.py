"""Tiny random models, one for each kind of cache, and what the tests do with them."""

import torch
import transformers

CHUNK = 8
VOCABULARY = 128
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 8,
    "first_k_dense_replace": 1,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 32,
}
GATED_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
WINDOW = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
INDEX = {"index_topk": 12, "index_head_dim": 32, "index_n_heads": 8}
# Each kind's model type and settings.
KINDS = {
    "full": ("llama", {}),
    "latent": ("deepseek_v3", LATENT),
    "sparse": ("deepseek_v32", LATENT | INDEX),
    "window": ("gpt_oss", WINDOW | {"num_local_experts": 2, "num_experts_per_tok": 2}),
    "only-windows": ("mistral", {"sliding_window": 12}),
    "recurrent": ("qwen3_5_text", GATED_DELTA),
    "parallel-hybrid": (
        "falcon_h1",
        {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_state": 8, "mamba_chunk_size": 8},
    ),
    "compressed": (
        "deepseek_v4",
        INDEX
        | {
            "num_key_value_heads": 1,
            "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
            "mlp_layer_types": ["moe", "moe"],
            "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 6},
            "sliding_window": 12,
            "q_lora_rank": 16,
            "o_lora_rank": 16,
            "o_groups": 2,
            "n_routed_experts": 2,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
        },
    ),
}
WITH_STATE = {"window", "only-windows", "recurrent", "parallel-hybrid", "compressed"}


def tiny(kind="full", device="cpu", dtype=torch.bfloat16, **changes):
    """Every process draws the same weights."""
    model_type, settings = KINDS.get(kind, (kind, {}))
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | settings | changes)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()


def prompt(length, device="cpu", seed=0):
    """A longer prompt with the same seed begins with a shorter one."""
    draws = torch.randint(VOCABULARY - 8, (1, 256), generator=torch.Generator().manual_seed(seed))
    return draws[:, :length].to(device)


def generate(model, ids, past, tokens=3, **options):
    return model.generate(
        ids,
        past_key_values=past,
        max_new_tokens=tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )


def logits(model, ids, past):
    """Of a few greedy steps."""
    return torch.cat(generate(model, ids, past).logits).cpu()


@torch.no_grad()
def own_cache(model, ids, *lengths):
    """What transformers alone holds after a call up to each of the lengths."""
    past = transformers.DynamicCache(config=model.config)
    for length in lengths:
        model(ids[:, past.get_seq_length() : length], past_key_values=past)
    return past


@torch.no_grad()
def warm(cache, model, ids, **options):
    """Computes and stores a prompt, and says how many tokens had hit."""
    past = cache.load(ids, **options)
    model(ids[:, past.get_seq_length() :], past_key_values=past)
    cache.save(past)
    return past.hit_tokens
