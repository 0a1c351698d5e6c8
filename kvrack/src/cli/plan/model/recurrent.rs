//! The state of one recurrent layer: the last inputs of its convolution, and a matrix for each head.

use kvrack_backend::Result;

use super::{
    config::{Config, number},
    dtype::Dtype,
    size::{product, refusal},
};

struct State {
    channels: u64,
    kernel: u64,
    /// The elements of all heads' matrices.
    elements: u64,
    is_float32: bool,
}

pub(super) fn state_bytes(config: &Config, dtype: Dtype) -> Result<u64> {
    let state = match config.model_type() {
        "qwen3_5_text" | "qwen3_5_moe_text" => {
            gated_delta(config, config.get("mamba_ssm_dtype") == "float32")?
        }
        "qwen3_next" | "olmo_hybrid" => gated_delta(config, false)?,
        "nemotron_h" => mamba2(config, config.get("mamba_ssm_cache_dtype") == "float32")?,
        "falcon_h1" | "granitemoehybrid" => mamba2(config, false)?,
        "kimi_linear" => kimi_delta(config)?,
        "lfm2" | "lfm2_moe" => State {
            channels: config.needed(&["conv_dim", "hidden_size"])?,
            kernel: config.needed(&["conv_L_cache"])?,
            elements: 0,
            is_float32: false,
        },
        _ => return Err(refusal("the size of its recurrent layers' state is not known")),
    };
    let bytes = dtype.unquantized_bytes();
    let matrices = product([state.elements, if state.is_float32 { 4 } else { bytes }]);
    Ok(product([state.channels, state.kernel - 1, bytes]).saturating_add(matrices))
}

fn gated_delta(config: &Config, is_float32: bool) -> Result<State> {
    let field = |name| config.needed(&[name]);
    let key = field("linear_key_head_dim")?;
    let values = field("linear_num_value_heads")? * field("linear_value_head_dim")?;
    Ok(State {
        channels: 2 * field("linear_num_key_heads")? * key + values,
        kernel: field("linear_conv_kernel_dim")?,
        elements: values * key,
        is_float32,
    })
}

fn mamba2(config: &Config, is_float32: bool) -> Result<State> {
    let size = config.needed(&["ssm_state_size", "mamba_d_state"])?;
    let inner = config.needed(&["mamba_num_heads", "mamba_n_heads"])?
        * config.needed(&["mamba_head_dim", "mamba_d_head"])?;
    Ok(State {
        channels: inner + 2 * config.needed(&["n_groups", "mamba_n_groups"])? * size,
        kernel: config.needed(&["conv_kernel", "mamba_d_conv"])?,
        elements: inner * size,
        is_float32,
    })
}

fn kimi_delta(config: &Config) -> Result<State> {
    // The checkpoints have a section for these, and transformers saves them at the top.
    let field = |in_section, at_top| match config.get("linear_attn_config").get(in_section) {
        Some(value) => number(value, in_section),
        None => config.needed(&[at_top]),
    };
    let head = field("head_dim", "linear_head_dim")?;
    let inner = field("num_heads", "linear_num_heads")? * head;
    Ok(State {
        channels: 3 * inner,
        kernel: field("short_conv_kernel_size", "linear_conv_kernel_dim")?,
        elements: inner * head,
        is_float32: true,
    })
}
