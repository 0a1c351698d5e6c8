//! What one attention layer keeps for each token.

use kvrack_backend::Result;
use serde_json::Value;

use super::{
    config::{Config, KV_HEADS, number},
    dtype::Dtype,
    layers::Kind,
    size::{Sizes, product, refusal},
};

/// vLLM's default block on a GPU. A window is kept in whole blocks.
const BLOCK_TOKENS: u64 = 64;
/// DeepSeek's fp8 formats have one float32 scale for so many values.
const VALUES_FOR_A_SCALE: u64 = 128;

pub(super) fn add(
    config: &Config,
    layer: usize,
    kind: Kind,
    dtype: Dtype,
    sizes: &mut Sizes,
) -> Result<()> {
    if matches!(kind, Kind::Recurrent | Kind::FeedForward) {
        return Ok(());
    }
    let bytes = match config.optional(&["kv_lora_rank"])? {
        Some(rank) => latent_bytes(config, layer, rank, dtype)?,
        None => product([elements(config, layer, kind)?, dtype.bytes()]),
    };
    match kind {
        Kind::Window => sizes.add_window(bytes, window_tokens(config)?),
        _ => sizes.add_full(bytes, 1),
    }
    if kind == Kind::Indexed {
        let key = match &config.get("sparse_attention_config")["sparse_index_dim"] {
            Value::Null => config.needed(&["index_head_dim"])?,
            key => number(key, "sparse_index_dim")?,
        };
        sizes.add_full(key * dtype.unquantized_bytes(), 1);
    }
    Ok(())
}

/// The tokens in the blocks that the next token's window reaches back into.
pub(super) fn window_tokens(config: &Config) -> Result<u64> {
    Ok((config.needed(&["sliding_window"])? - 1).next_multiple_of(BLOCK_TOKENS))
}

/// So many values in fp8, with their scales.
pub(super) fn scaled_fp8_bytes(values: u64) -> u64 {
    values + 4 * values.div_ceil(VALUES_FOR_A_SCALE)
}

/// Latent attention keeps one compressed vector for all heads. If it is sparse, it has an index too.
fn latent_bytes(config: &Config, layer: usize, rank: u64, dtype: Dtype) -> Result<u64> {
    let rotary = config.needed(&["qk_rope_head_dim"])?;
    let plain = (rank + rotary) * dtype.bytes();
    if !config.has("index_topk") && !config.has("index_head_dim") {
        return match config.model_type() {
            "deepseek_v32" | "glm_moe_dsa" => Err(refusal("index_head_dim is missing")),
            _ => Ok(plain),
        };
    }
    // In vLLM's fp8_ds_mla, the rotary part stays in 16 bits.
    let latent = if dtype == Dtype::Fp8 { scaled_fp8_bytes(rank) + rotary * 2 } else { plain };
    let index = scaled_fp8_bytes(config.needed(&["index_head_dim"])?);
    Ok(latent + if has_own_index(config, layer)? { index } else { 0 })
}

/// A layer without one reuses the tokens that an earlier layer's index has chosen.
fn has_own_index(config: &Config, layer: usize) -> Result<bool> {
    if config.has("indexer_types") {
        return Ok(config.get("indexer_types")[layer] != "shared");
    }
    if let Some(letters) = config.get("index_topk_pattern").as_str() {
        return Ok(letters.as_bytes().get(layer) != Some(&b'S'));
    }
    let period = config.optional(&["index_topk_freq"])?.unwrap_or(1);
    let offset = config.get("index_skip_topk_offset").as_u64().unwrap_or(2);
    Ok((layer as u64 + 1).saturating_sub(offset).is_multiple_of(period))
}

/// The keys and values of all KV heads.
fn elements(config: &Config, layer: usize, kind: Kind) -> Result<u64> {
    let heads = || config.needed(&["num_attention_heads", "n_head", "n_heads"]);
    let (own_heads, own_key) = own_shape(config, layer, kind)?;
    let kv_heads = if config.model_type() == "nemotron-nas" {
        let block = &config.get("block_configs")[layer]["attention"];
        if block["no_op"] == true || block["replace_with_linear"] == true {
            return Ok(0);
        }
        heads()? / number(&block["n_heads_in_group"], "n_heads_in_group")?
    } else if config.get("multi_query") == true && config.get("new_decoder_architecture") != true {
        1
    } else {
        own_heads.or(config.optional(&KV_HEADS)?).map_or_else(heads, Ok)?
    };
    let key = match own_key.or(config.optional(&["head_dim", "kv_channels"])?) {
        Some(key) => key,
        None => config.needed(&["hidden_size", "n_embd", "d_model"])? / heads()?,
    };
    Ok(kv_heads * (key + config.optional(&["v_head_dim"])?.unwrap_or(key)))
}

/// The KV heads and the size of a head, where a layer has others than the model, as in Gemma 4.
fn own_shape(config: &Config, layer: usize, kind: Kind) -> Result<(Option<u64>, Option<u64>)> {
    if let Some(layers) = config.get("per_layer_config").as_object() {
        let own = layers.iter().find(|(number, _)| number.parse() == Ok(layer));
        let field = |name| own.and_then(|(_, own)| own.get(name)).map(|it| number(it, name));
        return Ok((field(KV_HEADS[0]).transpose()?, field("head_dim").transpose()?));
    }
    if kind != Kind::Full {
        return Ok((None, None));
    }
    let heads = config.optional(&["num_global_key_value_heads"])?;
    let applies = config.get("attention_k_eq_v").as_bool();
    if heads.is_some() && applies.is_none() {
        return Err(refusal(
            "attention_k_eq_v is missing, and decides whether num_global_key_value_heads counts",
        ));
    }
    Ok((heads.filter(|_| applies == Some(true)), config.optional(&["global_head_dim"])?))
}
