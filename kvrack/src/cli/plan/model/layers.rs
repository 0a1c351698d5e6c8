//! What kind each layer of a model is. Configs have many ways to say so.

use kvrack_backend::Result;
use serde_json::Value;

use super::{config::Config, size::refusal};

/// Fields that only a model with recurrent layers has.
const STATE_SIZES: [&str; 5] =
    ["ssm_state_size", "mamba_d_state", "linear_key_head_dim", "linear_head_dim", "conv_L_cache"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Full,
    /// Full attention with a key for each token in an index too, as in MiniMax M3.
    Indexed,
    Window,
    Recurrent,
    /// Both side by side, as in Falcon-H1.
    FullAndRecurrent,
    /// A layer that keeps nothing.
    FeedForward,
}

pub(super) fn kinds(config: &Config) -> Result<Vec<Kind>> {
    let mut kinds = match listed(config)? {
        // Nemotron-H counts its layers by this list alone.
        Some((_, kinds)) if config.model_type() == "nemotron_h" => kinds,
        Some((name, kinds)) if kinds.len() != config.layers()? => {
            return Err(refusal(format_args!("{name} does not have one entry for each layer")));
        }
        Some((_, kinds)) => kinds,
        None => {
            (0..config.layers()? as u64).map(|it| by_rule(config, it)).collect::<Result<_>>()?
        }
    };
    // These last layers read the KV of earlier ones.
    kinds.truncate(kinds.len().saturating_sub(config.count("num_kv_shared_layers")? as usize));
    Ok(kinds)
}

/// The field that names each layer's kind, and those kinds.
fn listed(config: &Config) -> Result<Option<(&'static str, Vec<Kind>)>> {
    let name = ["layer_types", "layers_block_type", "hybrid_override_pattern"]
        .into_iter()
        .find(|name| config.has(name));
    let Some(name) = name else { return Ok(None) };
    let kind = |word: &str| match word {
        // A hit needs the blocks of chunked attention at most lengths, so nearly all are stored.
        "attention" | "full_attention" | "chunked_attention" | "*" => Ok(Kind::Full),
        "deepseek_sparse_attention" | "indexed_attention" if config.has("kv_lora_rank") => {
            Ok(Kind::Full)
        }
        "minimax_m3_sparse" => Ok(Kind::Indexed),
        "sliding_attention" => Ok(Kind::Window),
        "linear_attention" | "mamba" | "conv" | "M" if config.is_checked() => Ok(Kind::Recurrent),
        "hybrid" if config.model_type() == "falcon_h1" => Ok(Kind::FullAndRecurrent),
        "mlp" | "moe" | "-" | "E" => Ok(Kind::FeedForward),
        _ => Err(refusal(format_args!("{name}: the size of a layer \"{word:.60}\" is not known"))),
    };
    let kinds: Result<_> = match config.get(name) {
        Value::String(letters) => letters.chars().map(|it| kind(&it.to_string())).collect(),
        Value::Array(words) => words.iter().map(|it| kind(it.as_str().unwrap_or("?"))).collect(),
        _ => Err(refusal(format_args!("{name} is not a list"))),
    };
    Ok(Some((name, kinds?)))
}

/// The kind of a layer of a config that does not list them by name.
fn by_rule(config: &Config, layer: u64) -> Result<Kind> {
    let full_if = |is_full, other| if is_full { Kind::Full } else { other };
    let ends_period = |period| (layer + 1).is_multiple_of(period);
    let kda_layers = &config.get("linear_attn_config")["kda_layers"];
    let sparse_layers = &config.get("sparse_attention_config")["sparse_attention_freq"];

    if config.model_type() == "falcon_h1" {
        Ok(Kind::FullAndRecurrent)
    } else if let Some(period) = config.optional(&["full_attention_interval"])? {
        Ok(full_if(ends_period(period), Kind::Recurrent))
    } else if let Some(from_one) = kda_layers.as_array() {
        Ok(full_if(from_one.iter().all(|it| *it != layer + 1), Kind::Recurrent))
    } else if let Some(full) = config.get("full_attn_idxs").as_array() {
        Ok(full_if(full.iter().any(|it| *it == layer), Kind::Recurrent))
    } else if sparse_layers.is_array() {
        Ok(full_if(sparse_layers[layer as usize] == 0, Kind::Indexed))
    } else if STATE_SIZES.iter().any(|name| config.has(name)) {
        Err(refusal("layer_types is missing, and some layers may be recurrent"))
    } else if config.get("use_sliding_window") == false || config.count("sliding_window")? == 0 {
        Ok(Kind::Full)
    } else if let Some(letters) = config.get("sliding_window_pattern").as_str() {
        let letter = letters.bytes().cycle().nth(layer as usize % letters.len().max(1));
        Ok(full_if(letter != Some(b'L'), Kind::Window))
    } else if let Some(period) = config.optional(&["sliding_window_pattern"])? {
        Ok(full_if(ends_period(period), Kind::Window))
    } else {
        Ok(full_if(layer < config.count("max_window_layers")?, Kind::Window))
    }
}
