//! DeepSeek V4 and V4.1. Each layer has a window, and some also keep one entry for every few tokens.

use kvrack_backend::{Error, Result};
use serde_json::Value;

use super::{
    attention::{scaled_fp8_bytes, window_tokens},
    config::Config,
    dtype::Dtype,
    size::{Sizes, refusal},
};

const HEAD: u64 = 512;
/// An entry in vLLM's fp8_ds_mla: 448 values in fp8, 64 in 16 bits, and 8 bytes of scales.
const ENTRY_BYTES: u64 = 584;

pub(super) fn is_used(config: &Config) -> bool {
    matches!(config.model_type(), "deepseek_v4" | "deepseek_v41")
}

pub(super) fn add(config: &Config, dtype: Option<Dtype>, sizes: &mut Sizes) -> Result<()> {
    if dtype.is_some_and(|dtype| !matches!(dtype, Dtype::Fp8 | Dtype::Fp8E4m3)) {
        return Err(Error::input("vLLM keeps this model's KV in fp8; leave out --kv-dtype"));
    }
    if config.needed(&["head_dim"])? != HEAD {
        return Err(refusal(format_args!("head_dim: vLLM has pages only for {HEAD}")));
    }
    let add_layer = if config.model_type() == "deepseek_v4" { add_v4 } else { add_v41 };
    (0..config.layers()?).try_for_each(|layer| add_layer(config, layer, sizes))
}

fn add_v4(config: &Config, layer: usize, sizes: &mut Sizes) -> Result<()> {
    // A compressor holds a float32 value and score for each token that it has yet to compress.
    let state_bytes = |width: u64, tokens: u64| width * 2 * 4 * tokens;
    sizes.add_window(ENTRY_BYTES, window_tokens(config)?);
    match ratio(config, layer)? {
        0 => {}
        4 => {
            let index = config.needed(&["index_head_dim"])?;
            sizes.add_full(ENTRY_BYTES + scaled_fp8_bytes(index), 4);
            // Its entries overlap, which doubles both the width and the tokens.
            sizes.add_state(state_bytes(2 * (HEAD + index), 8));
        }
        128 => {
            sizes.add_full(ENTRY_BYTES, 128);
            sizes.add_state(state_bytes(HEAD, 128));
        }
        other => return Err(unknown_ratio(other)),
    }
    Ok(())
}

/// Its layers share the entries of a few, and vLLM computes the windows again after a hit.
fn add_v41(config: &Config, layer: usize, sizes: &mut Sizes) -> Result<()> {
    let is_in = |name| match config.get(name) {
        Value::Array(layers) => Ok(layers.iter().any(|it| *it == layer)),
        _ => Err(refusal(format_args!("{name} is missing"))),
    };
    sizes.add_window(ENTRY_BYTES, 0);
    if is_in("kv_source_layer_ids")? {
        let tokens = ratio(config, layer)?;
        if !matches!(tokens, 1 | 2) {
            return Err(unknown_ratio(tokens));
        }
        sizes.add_full(ENTRY_BYTES, tokens);
        if is_in("index_source_layer_ids")? {
            sizes.add_full(scaled_fp8_bytes(config.needed(&["index_head_dim"])?), tokens);
        }
    }
    Ok(())
}

/// The tokens that one entry of a layer stands for, or 0 if it has only its window.
fn ratio(config: &Config, layer: usize) -> Result<u64> {
    let rate = |kind, usual| config.get("compress_rates")[kind].as_u64().or(Some(usual));
    let ratio = match config.get("layer_types")[layer].as_str() {
        Some("sliding_attention") => Some(0),
        Some(kind @ "compressed_sparse_attention") => rate(kind, 4),
        Some(kind @ "heavily_compressed_attention") => rate(kind, 128),
        _ => None,
    };
    let ratio = config.get("compress_ratios")[layer].as_u64().or(ratio);
    ratio.ok_or_else(|| refusal(format_args!("compress_ratios has no number for layer {layer}")))
}

fn unknown_ratio(ratio: u64) -> Error {
    refusal(format_args!("compress_ratios: the pages for a ratio of {ratio} are not known"))
}
