"""The shapes of the simulated models, and the flags that they are served with.

A shape is the defaults of the model's config class in transformers, which names the checkpoint
given here. The layers are cut to a few, with each kind of layer among them.
"""

from typing import NamedTuple


class Model(NamedTuple):
    architecture: str
    model_type: str
    shape: dict
    """What differs from the defaults of its config class."""
    options: dict
    """For vLLM's `LLM`."""

    def served_with(self, **options):
        return self._replace(options=self.options | options)


MTP = {"method": "mtp", "num_speculative_tokens": 2}

# deepseek-ai/DeepSeek-V3.2-Exp
DEEPSEEK_V32 = Model(
    "DeepseekV32ForCausalLM",
    "deepseek_v32",
    {"num_hidden_layers": 4, "num_nextn_predict_layers": 1},
    {"kv_cache_dtype": "fp8_ds_mla"},
)
# deepseek-ai/DeepSeek-V4-Flash-Base. Four of these layers compress by 128, and two by 4.
DEEPSEEK_V4 = Model(
    "DeepseekV4ForCausalLM",
    "deepseek_v4",
    {"num_hidden_layers": 6},
    # Its compressors take a block for each 4 or 8 tokens of a step.
    {"kv_cache_dtype": "fp8_ds_mla", "num_gpu_blocks_override": 2048},
)
# deepseek-ai/DeepSeek-V4.1-Flash has no class in transformers, so these are from its config.json,
# as other projects quote it. Its n-gram embeddings, which have no KV, are left out.
DEEPSEEK_V41 = Model(
    "DeepseekV41ForCausalLM",
    "deepseek_v41",
    {
        "num_hidden_layers": 6,
        "compress_ratios": [0, 0, 2, 2, 1, 1],
        "kv_source_layer_ids": [2, 4],
        "index_source_layer_ids": [2, 4, 5],
        "candidate_source_layer_id": 4,
        "candidate_topk_blocks": 2048,
        "candidate_block_size": 8,
        "engram_layer_ids": [],
        "sliding_window": 128,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "index_head_dim": 128,
        "index_n_heads": 32,
        "index_topk": 512,
        "num_attention_heads": 64,
        "num_key_value_heads": 1,
        "hidden_size": 5120,
        "q_lora_rank": 1280,
        "o_lora_rank": 1024,
        "o_groups": 8,
        "n_routed_experts": 384,
        "n_shared_experts": 1,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 2304,
        "norm_topk_prob": True,
        "hidden_act": "silu",
        "swiglu_limit": 10.0,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
        "rms_norm_eps": 1e-20,
        "rope_theta": 10000,
        "compress_rope_theta": 160000,
        "max_position_embeddings": 1048576,
        "vocab_size": 129280,
    },
    {"kv_cache_dtype": "fp8_ds_mla", "language_model_only": True, "num_gpu_blocks_override": 1024},
)
# zai-org/GLM-5
GLM_5 = Model("GlmMoeDsaForCausalLM", "glm_moe_dsa", {"num_hidden_layers": 4}, {})
# MiniMaxAI/MiniMax-M3. Its class does not say which layers have an index, so here are both kinds.
MINIMAX_M3 = Model(
    "MiniMaxM3SparseForCausalLM",
    "minimax_m3_vl_text",
    {"num_hidden_layers": 4, "layer_types": ["full_attention"] + ["minimax_m3_sparse"] * 3},
    {},
)
