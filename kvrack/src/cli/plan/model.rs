//! The size of a chunk, from a model's `config.json` as Hugging Face writes it.

use std::{fs::File, io::Read, path::Path};

use clap::ValueEnum;
use kvrack_backend::{Error, Result};
use serde_json::Value;

use crate::cli::{output, trace::CHUNK_TOKENS};

const MAX_FILE: u64 = 16 << 20;
const MAX_FIELD: u64 = 1 << 20;
const INSTEAD: &str = "give --capacity-chunks and leave out --model";
/// Where a decoder's fields lie in the config of a model that also sees or hears.
const NESTS: [&str; 4] = ["text_config", "llm_config", "language_config", "thinker_config"];
/// Fields that only a model with layers of recurrent state has.
const RECURRENT: [&str; 7] = [
    "state_size",
    "ssm_state_size",
    "mamba_d_state",
    "linear_attn_config",
    "full_attention_interval",
    "attn_type_list",
    "conv_L_cache",
];

/// The type of a key's or a value's elements.
#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Dtype {
    #[value(alias = "fp32", alias = "float")]
    Float32,
    #[value(alias = "fp16", alias = "half")]
    Float16,
    #[value(alias = "bf16")]
    Bfloat16,
    #[value(aliases = ["fp8_e4m3", "fp8_e5m2", "float8", "float8_e4m3fn", "float8_e5m2"])]
    Fp8,
    Int8,
}

impl Dtype {
    fn bytes(self) -> u64 {
        match self {
            Self::Float32 => 4,
            Self::Float16 | Self::Bfloat16 => 2,
            Self::Fp8 | Self::Int8 => 1,
        }
    }
}

/// The bytes of one chunk, over all layers and ranks. `path` is the config or its folder.
pub(super) fn chunk_bytes(path: &Path, dtype: Option<Dtype>) -> Result<u64> {
    let path = if path.is_dir() { path.join("config.json") } else { path.to_owned() };
    let size = || {
        let outer = read(&path)?;
        let mut config = &outer;
        while let Some(inner) =
            NESTS.iter().find_map(|it| config.get(it).filter(|it| it.is_object()))
        {
            config = inner;
        }
        let dtype = dtype.map_or_else(|| dtype_of([config, &outer]), Ok)?;
        let layers = needed(config, &["num_hidden_layers", "num_layers", "n_layer", "n_layers"])?;
        check_layers(config)?;
        (layers * elements(config)?)
            .checked_mul(dtype.bytes() * CHUNK_TOKENS as u64)
            .ok_or_else(|| Error::input(format!("no model is this large; {INSTEAD}")))
    };
    size().map_err(|error: Error| error.context(format!("--model {}", path.display())))
}

fn read(path: &Path) -> Result<Value> {
    let fix = "give a model's config.json, or the folder that holds it";
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE).read_to_end(&mut bytes))
        .map_err(|error| Error::input(format!("cannot be read: {error}; {fix}")))?;
    let text = String::from_utf8_lossy(&bytes);
    // Python writes this where JSON has no such number. It is in no field that matters here.
    let text = text.trim_start_matches('\u{feff}').replace("Infinity", "0");
    serde_json::from_str(&text).map_err(|error| Error::input(format!("not JSON: {error}; {fix}")))
}

/// What one token takes in one layer.
fn elements(config: &Value) -> Result<u64> {
    // Latent attention keeps one compressed vector for all heads.
    if let Some(rank) = field(config, &["kv_lora_rank"])? {
        return Ok(rank + needed(config, &["qk_rope_head_dim"])?);
    }
    let heads = || needed(config, &["num_attention_heads", "n_head", "n_heads"]);
    let names = ["num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num"];
    let kv_heads = if config["multi_query"] == true && config["new_decoder_architecture"] != true {
        1
    } else {
        field(config, &names)?.map_or_else(heads, Ok)?
    };
    let key = match field(config, &["head_dim", "kv_channels"])? {
        Some(key) => key,
        None => needed(config, &["hidden_size", "n_embd", "d_model"])?.div_ceil(heads()?),
    };
    Ok(kv_heads * (key + field(config, &["v_head_dim"])?.unwrap_or(key)))
}

/// Refuses layers that keep anything but keys and values for each token.
fn check_layers(config: &Value) -> Result<()> {
    let kinds = config["layer_types"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let is_odd = |kind: &&str| {
        !matches!(*kind, "attention" | "full_attention" | "sliding_attention" | "chunked_attention")
    };
    let mut signs =
        kinds.filter(is_odd).chain(RECURRENT.into_iter().filter(|it| !config[it].is_null()));
    signs.next().map_or(Ok(()), |sign| {
        Err(Error::input(format!(
            "{sign}: the size of such layers' state depends on the engine; {INSTEAD}"
        )))
    })
}

fn dtype_of(configs: [&Value; 2]) -> Result<Dtype> {
    let named = |config: &Value| {
        let name = config["dtype"].as_str().or(config["torch_dtype"].as_str())?;
        let dtype = Dtype::from_str(name.trim_start_matches("torch."), true);
        Some(dtype.map_err(|_| Error::input(format!("unknown dtype {name:?}; give --kv-dtype"))))
    };
    configs.into_iter().find_map(named).unwrap_or_else(|| {
        output::note("warning: the model names no dtype, so 16 bits are assumed; see --kv-dtype");
        Ok(Dtype::Float16)
    })
}

/// The first of these fields that is set.
fn field(config: &Value, names: &[&str]) -> Result<Option<u64>> {
    let Some(name) = names.iter().find(|name| !config[name].is_null()) else { return Ok(None) };
    let number = config[name].as_u64().filter(|number| (1..=MAX_FIELD).contains(number));
    number.map(Some).ok_or_else(|| {
        Error::input(format!("{name} is not a whole number from 1 to 1 Mi; fix it, or {INSTEAD}"))
    })
}

fn needed(config: &Value, names: &[&str]) -> Result<u64> {
    field(config, names)?
        .ok_or_else(|| Error::input(format!("{} is missing; add it, or {INSTEAD}", names[0])))
}
