//! The forward pass of Llama and Qwen3. candle multiplies the matrices, and kvrack attends.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_nn::{ops::rms_norm, rotary_emb::rope_thd};
use kvrack::radix::Sequence;

use crate::config::Config;

pub(crate) struct Network {
    pub(crate) config: Config,
    frequencies: Vec<f32>,
    embedding: Tensor,
    layers: Vec<Layer>,
    norm: Tensor,
    head: Tensor,
}

struct Layer {
    attention_norm: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    /// Qwen3 normalises each head of the queries and the keys.
    query_norm: Option<Tensor>,
    key_norm: Option<Tensor>,
    output: Tensor,
    mlp_norm: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
}

impl Network {
    pub(crate) fn new(config: Config, mut weights: HashMap<String, Tensor>) -> Result<Self> {
        let mut take = |name: &str, shape: &[usize]| {
            let name = format!("{name}.weight");
            let found = weights.remove(&name).with_context(|| format!("{name} is missing"))?;
            ensure!(
                found.dims() == shape,
                "{name} is {:?}; the config says {shape:?}",
                found.dims()
            );
            Ok(found.to_dtype(DType::F32)?)
        };
        let (hidden, inner, dim) =
            (config.hidden_size, config.intermediate_size, config.head_dim());
        let (wide, narrow) = (config.num_attention_heads * dim, config.kv_heads() * dim);
        let qwen = config.model_type == "qwen3";
        let layer = |number| {
            let mut take =
                |name: &str, shape: &[usize]| take(&format!("model.layers.{number}.{name}"), shape);
            Ok(Layer {
                attention_norm: take("input_layernorm", &[hidden])?,
                query: take("self_attn.q_proj", &[wide, hidden])?,
                key: take("self_attn.k_proj", &[narrow, hidden])?,
                value: take("self_attn.v_proj", &[narrow, hidden])?,
                query_norm: qwen.then(|| take("self_attn.q_norm", &[dim])).transpose()?,
                key_norm: qwen.then(|| take("self_attn.k_norm", &[dim])).transpose()?,
                output: take("self_attn.o_proj", &[hidden, wide])?,
                mlp_norm: take("post_attention_layernorm", &[hidden])?,
                gate: take("mlp.gate_proj", &[inner, hidden])?,
                up: take("mlp.up_proj", &[inner, hidden])?,
                down: take("mlp.down_proj", &[hidden, inner])?,
            })
        };
        let layers = (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?;
        let embedding = take("model.embed_tokens", &[config.vocab_size, hidden])?;
        let head = match config.tie_word_embeddings {
            true => embedding.clone(),
            false => take("lm_head", &[config.vocab_size, hidden])?,
        };
        let norm = take("model.norm", &[hidden])?;
        Ok(Self { frequencies: config.frequencies()?, config, embedding, layers, norm, head })
    }

    /// Adds `tokens` to the sequence, and gives the logits of the token after them.
    pub(crate) fn forward(&self, sequence: &mut Sequence, tokens: &[u32]) -> Result<Vec<f32>> {
        let (count, eps) = (tokens.len(), self.config.rms_norm_eps);
        let (heads, dim) = (self.config.num_attention_heads, self.config.head_dim());
        let angles = (sequence.len()..sequence.len() + count)
            .flat_map(|position| self.frequencies.iter().map(move |it| it * position as f32));
        let angles = Tensor::from_vec(angles.collect(), (count, dim / 2), &Device::Cpu)?;
        let (cos, sin) = (angles.cos()?, angles.sin()?);
        let rotate = |rows: Tensor, norm: &Option<Tensor>| {
            let mut rows = rows.reshape((1, count, (), dim))?;
            if let Some(norm) = norm {
                rows = rms_norm(&rows, norm, eps)?;
            }
            floats(&rope_thd(&rows, &cos, &sin)?)
        };

        sequence.extend(tokens)?;
        let mut state = self.embedding.index_select(&Tensor::new(tokens, &Device::Cpu)?, 0)?;
        for (number, layer) in self.layers.iter().enumerate() {
            let input = rms_norm(&state, &layer.attention_norm, eps)?;
            let queries = rotate(project(&input, &layer.query)?, &layer.query_norm)?;
            let keys = rotate(project(&input, &layer.key)?, &layer.key_norm)?;
            sequence.write(number, &keys, &floats(&project(&input, &layer.value)?)?)?;
            let mut attended = vec![0.0; queries.len()];
            sequence.attend(number, &queries, heads, &mut attended)?;
            let attended = Tensor::from_vec(attended, (count, heads * dim), &Device::Cpu)?;
            state = (state + project(&attended, &layer.output)?)?;

            let input = rms_norm(&state, &layer.mlp_norm, eps)?;
            let inner = (project(&input, &layer.gate)?.silu()? * project(&input, &layer.up)?)?;
            state = (state + project(&inner, &layer.down)?)?;
        }
        let last = rms_norm(&state.narrow(0, count - 1, 1)?, &self.norm, eps)?;
        floats(&project(&last, &self.head)?)
    }
}

fn project(rows: &Tensor, weight: &Tensor) -> Result<Tensor> {
    Ok(rows.matmul(&weight.t()?)?)
}

fn floats(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.flatten_all()?.to_vec1()?)
}
