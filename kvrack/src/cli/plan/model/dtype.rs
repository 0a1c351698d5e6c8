//! The type of the KV cache's elements.

use clap::ValueEnum;
use kvrack_backend::{Error, Result};
use serde_json::Value;

use super::config::Config;
use crate::cli::output;

/// The names are those of vLLM's `--kv-cache-dtype`, whose 8-bit types differ for sparse MLA.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Dtype {
    #[value(alias = "fp32", alias = "float")]
    Float32,
    #[value(alias = "fp16", alias = "half")]
    Float16,
    #[value(alias = "bf16")]
    Bfloat16,
    #[value(aliases = ["fp8_ds_mla", "float8"])]
    Fp8,
    #[value(name = "fp8_e4m3", aliases = ["fp8_e5m2", "float8_e4m3fn", "float8_e5m2"])]
    Fp8E4m3,
    Int8,
}

impl Dtype {
    pub(super) fn bytes(self) -> u64 {
        match self {
            Self::Float32 => 4,
            Self::Float16 | Self::Bfloat16 => 2,
            Self::Fp8 | Self::Fp8E4m3 | Self::Int8 => 1,
        }
    }

    /// The size of an element that stays in the model's own type when the KV is quantized.
    pub(super) fn unquantized_bytes(self) -> u64 {
        self.bytes().max(2)
    }

    /// The type that the checkpoint asks for, or else that of its weights.
    pub(super) fn of(config: &Config) -> Result<Self> {
        if asks_for_fp8(config)? {
            output::note("note: the checkpoint asks for fp8 KV, which vLLM obeys; see --kv-dtype");
            return Ok(Self::Fp8E4m3);
        }
        let Some(name) = config.dtype() else {
            output::note(
                "warning: the model names no dtype, so 16 bits are assumed; see --kv-dtype",
            );
            return Ok(Self::Float16);
        };
        let dtype = Self::from_str(name.trim_start_matches("torch."), true)
            .map_err(|_| Error::input(format!("unknown dtype {name:?}; give --kv-dtype")))?;
        if dtype == Self::Float32 {
            output::note(
                "warning: the size is for float32, which vLLM serves in 16 bits by default; for \
                 that, give --kv-dtype bfloat16",
            );
        }
        Ok(dtype)
    }
}

fn asks_for_fp8(config: &Config) -> Result<bool> {
    let section = config.quantization();
    let method = section["quant_method"].as_str().unwrap_or_default();
    if method.starts_with("compressed") {
        // vLLM's MLA layers do not look at this method's scheme.
        return Ok(!section["kv_cache_scheme"].is_null() && !config.has("kv_lora_rank"));
    }
    if !method.starts_with("modelopt") && section["producer"]["name"] != "modelopt" {
        return Ok(false);
    }
    let in_both = |name| [&section["quantization"][name], &section[name]];
    let mut schemes = ["kv_cache_scheme", "kv_cache_quant_algo"].into_iter().flat_map(in_both);
    match schemes.find(|scheme| !scheme.is_null()) {
        None => Ok(false),
        Some(Value::String(name)) if name.eq_ignore_ascii_case("fp8") => Ok(true),
        Some(it) if it["num_bits"] == 8 && it["type"] == "float" && it["dynamic"] == false => {
            Ok(true)
        }
        Some(_) => Err(Error::input(
            "quantization_config asks for a KV cache that is not fp8, whose size is not known; \
             give --kv-dtype, or give --capacity-chunks and leave out --model",
        )),
    }
}
