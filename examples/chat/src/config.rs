//! A model's `config.json`: its sizes, and whether this network computes what it describes.

use std::{f32::consts::TAU, fs, path::Path};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

#[derive(Deserialize)]
pub(crate) struct Config {
    pub(crate) model_type: String,
    pub(crate) vocab_size: usize,
    pub(crate) hidden_size: usize,
    pub(crate) intermediate_size: usize,
    pub(crate) num_hidden_layers: usize,
    pub(crate) num_attention_heads: usize,
    pub(crate) max_position_embeddings: usize,
    pub(crate) rms_norm_eps: f32,
    #[serde(default)]
    pub(crate) tie_word_embeddings: bool,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    /// The whole file.
    #[serde(skip)]
    pub(crate) json: Value,
}

impl Config {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let json = read_json(&path)?.with_context(|| format!("{} is missing", path.display()))?;
        Self::check(json).with_context(|| path.display().to_string())
    }

    fn check(json: Value) -> Result<Self> {
        let supported = [
            ("model_type", vec![json!("llama"), json!("qwen3")]),
            ("hidden_act", vec![json!("silu")]),
            ("attention_bias", vec![json!(false)]),
            ("mlp_bias", vec![json!(false)]),
            ("use_sliding_window", vec![json!(false)]),
            ("rope_interleaved", vec![json!(false)]),
            ("partial_rotary_factor", vec![json!(1), json!(1.0)]),
            ("quantization_config", vec![Value::Null]),
        ];
        for (key, values) in supported {
            if let Some(found) = json.get(key).filter(|it| !it.is_null() && !values.contains(it)) {
                bail!("{key} {found} is not supported; use a model with {}", json!(values));
            }
        }
        let mut config = Self::deserialize(&json)?;
        config.json = json;
        let (heads, kv_heads) = (config.num_attention_heads, config.kv_heads());
        ensure!(
            heads > 0 && heads.is_multiple_of(kv_heads),
            "num_attention_heads must be a multiple of num_key_value_heads"
        );
        let even = (2..=4096).contains(&config.head_dim()) && config.head_dim().is_multiple_of(2);
        ensure!(even, "head_dim must be even, and from 2 to 4096");
        config.frequencies()?;
        Ok(config)
    }

    pub(crate) fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub(crate) fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// By how many radians each pair of a head's dimensions turns from one token to the next.
    pub(crate) fn frequencies(&self) -> Result<Vec<f32>> {
        // transformers 5 writes the first, and older versions the others.
        let places = [&self.json["rope_parameters"], &self.json["rope_scaling"], &self.json];
        let find = |key: &str| places.iter().find_map(|it| it.get(key));
        let number = |key: &str| {
            let found = find(key).and_then(Value::as_f64).map(|it| it as f32);
            found.with_context(|| format!("the rope's {key} is missing"))
        };
        let (theta, dim) = (number("rope_theta").unwrap_or(10_000.0), self.head_dim());
        let plain = (0..dim / 2).map(|pair| 1.0 / theta.powf((2 * pair) as f32 / dim as f32));
        match find("rope_type").or(find("type")).and_then(Value::as_str) {
            None | Some("default") => Ok(plain.collect()),
            Some("llama3") => {
                let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
                let factor = number("factor")?;
                let trained = number("original_max_position_embeddings")?;
                // Pairs that turned often within the trained context stay, and the others slow down.
                let scale = |frequency: f32| {
                    let kept = ((trained * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                    frequency * (kept + (1.0 - kept) / factor)
                };
                Ok(plain.map(scale).collect())
            }
            Some(other) => bail!("rope_type {other:?} is not supported; use default or llama3"),
        }
    }
}

/// Gives nothing for a file that does not exist.
pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    path.exists().then(read).transpose().with_context(|| path.display().to_string())
}
