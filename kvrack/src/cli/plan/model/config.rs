//! The fields of a model's `config.json`, with the defaults that its class in transformers has.

use std::{fs::File, io::Read, path::Path};

use kvrack_backend::{Error, Result};
use serde_json::Value;

use super::size::refusal;

const MAX_FILE: u64 = 16 << 20;
const MAX_FIELD: u64 = 1 << 20;
/// The model types that the tests hold to vLLM's sizes, each with the defaults that matter here.
const CHECKED_TYPES: &str = include_str!("types.json");
/// Where a decoder's fields lie in the config of a model that also sees or hears.
const NESTS: [&str; 4] = ["text_config", "llm_config", "language_config", "thinker_config"];

pub(super) const KV_HEADS: [&str; 6] = [
    "num_key_value_heads",
    "num_kv_heads",
    "n_head_kv",
    "n_kv_heads",
    "multi_query_group_num",
    "num_attention_groups",
];
/// Fields for a layout that no rule here covers, in any type of model.
const UNSUPPORTED: [&str; 4] =
    ["is_encoder_decoder", "cross_attention_layers", "use_cla", "dsa_config"];
/// Parts of the names of fields that show more than ordinary attention. What such a field means
/// differs between models, so it is trusted only in a type that has been checked.
const UNUSUAL: &str = "mamba ssm state_size linear_att linear_key conv_ _conv hybrid recurren \
    block_type block_configs per_layer_config attn_config attention_other full_attention_interval \
    kv_ _kv key_value query_group swa_ global_head compress_ra index_ sparse_att _cycles ut_steps \
    num_loops value_scale";

pub(super) struct Config {
    /// The decoder's fields.
    fields: Value,
    /// The whole file, which is more than `fields` for a multimodal model.
    outer: Value,
    quantization: Value,
    is_checked: bool,
}

impl Config {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let outer = read_json(path)?;
        if ["tokenizer_class", "added_tokens"].iter().any(|it| !outer[it].is_null())
            && outer["model_type"].is_null()
        {
            return Err(Error::input("it is a tokenizer's file; give the model's config.json"));
        }
        let mut fields = &outer;
        while let Some(inner) = NESTS.iter().map(|it| &fields[it]).find(|it| it.is_object()) {
            fields = inner;
        }
        let mut fields = fields.clone();

        let types: Value = serde_json::from_str(CHECKED_TYPES).map_err(refusal)?;
        let defaults = types[fields["model_type"].as_str().unwrap_or_default()].as_object();
        if let (Some(defaults), Some(fields)) = (defaults, fields.as_object_mut()) {
            for (name, value) in defaults {
                fields.entry(name).or_insert_with(|| value.clone());
            }
        }

        // NVIDIA's older checkpoints have this section in a file of its own.
        let beside = path.with_file_name("hf_quant_config.json");
        let sections = [&outer, &fields].map(|it| &it["quantization_config"]);
        let quantization = match sections.into_iter().find(|it| it.is_object()) {
            Some(section) => section.clone(),
            None if beside.is_file() => {
                read_json(&beside).map_err(|error| error.context("hf_quant_config.json"))?
            }
            None => Value::Null,
        };
        Ok(Self { fields, outer, quantization, is_checked: defaults.is_some() })
    }

    pub(super) fn is_checked(&self) -> bool {
        self.is_checked
    }

    pub(super) fn model_type(&self) -> &str {
        self.get("model_type").as_str().unwrap_or_default()
    }

    /// A field, or null.
    pub(super) fn get(&self, name: &str) -> &Value {
        &self.fields[name]
    }

    pub(super) fn has(&self, name: &str) -> bool {
        !self.get(name).is_null()
    }

    pub(super) fn quantization(&self) -> &Value {
        &self.quantization
    }

    pub(super) fn dtype(&self) -> Option<&str> {
        let mut configs = [&self.fields, &self.outer].into_iter();
        configs.find_map(|it| it["dtype"].as_str().or(it["torch_dtype"].as_str()))
    }

    /// The first of these fields that is set.
    pub(super) fn optional(&self, names: &[&str]) -> Result<Option<u64>> {
        let name = names.iter().find(|name| self.has(name));
        name.map(|name| number(self.get(name), name)).transpose()
    }

    pub(super) fn needed(&self, names: &[&str]) -> Result<u64> {
        self.optional(names)?.ok_or_else(|| refusal(format_args!("{} is missing", names[0])))
    }

    /// A field that may be 0, and is so if it is missing.
    pub(super) fn count(&self, name: &str) -> Result<u64> {
        if self.get(name) == 0 { Ok(0) } else { Ok(self.optional(&[name])?.unwrap_or(0)) }
    }

    pub(super) fn layers(&self) -> Result<usize> {
        Ok(self.needed(&["num_hidden_layers", "num_layers", "n_layer", "n_layers"])? as usize)
    }

    /// Refuses a model whose fields show a layout that would be sized wrongly.
    pub(super) fn refuse_unknown_layouts(&self) -> Result<()> {
        let mut kinds = self.get("attn_type_list").as_array().into_iter().flatten();
        if kinds.any(|kind| kind != 1) {
            return Err(refusal("attn_type_list: the size of its linear attention is not known"));
        }
        let is_read = |name: &str| {
            // A config with no type is a person's own, and can only mean the usual by these.
            let is_latent = name == "kv_lora_rank" || name.starts_with("index_");
            KV_HEADS.contains(&name)
                || name == "kv_channels"
                || is_latent && self.model_type().is_empty()
        };
        let is_unusual = |name: &str| {
            let is_about_bias = name.ends_with("bias") || name.contains("qkv");
            let fits = UNUSUAL.split_whitespace().any(|part| name.contains(part));
            fits && !is_read(name) && !is_about_bias
        };
        let is_set = |value: &Value| !(value.is_null() || value == false || value == 0);
        let fields = self.fields.as_object().into_iter().flatten();
        let mut names = fields.filter(|(_, value)| is_set(value)).map(|(name, _)| name.as_str());
        match names.find(|name| UNSUPPORTED.contains(name) || !self.is_checked && is_unusual(name))
        {
            Some(name) => Err(refusal(format_args!(
                "{name:.60}: what this does to the KV cache of a model of type {:?} is not known",
                format!("{:.60}", self.model_type())
            ))),
            None => Ok(()),
        }
    }
}

/// The value of the field `name`, as a size or a count.
pub(super) fn number(value: &Value, name: &str) -> Result<u64> {
    let number = value.as_u64().filter(|number| (1..=MAX_FIELD).contains(number));
    number.ok_or_else(|| refusal(format_args!("{name} is not a whole number from 1 to 1 Mi")))
}

fn read_json(path: &Path) -> Result<Value> {
    let fix = "give a model's config.json, or the folder that holds it";
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::input(format!("cannot be read: {error}; {fix}")))?;
    if bytes.len() as u64 > MAX_FILE {
        return Err(Error::input(format!("over the limit of 16 MiB; {fix}")));
    }
    // Python writes this where JSON has no such number. It is in no field that matters here.
    let text = encoding_rs::UTF_8.decode(&bytes).0.replace("Infinity", "0");
    serde_json::from_str(&text).map_err(|error| Error::input(format!("not JSON: {error}; {fix}")))
}
