//! A tiny random Llama whose tokens are bytes, and a service over it.

use std::{
    collections::HashMap,
    fs,
    path::Path,
    sync::mpsc::{self, Receiver, Sender},
};

use candle_core::{Device, Tensor};
use kvrack::{Config, Manager, radix::Dtype};
use kvrack_chat::{Options, Prompt, Request, Response, Service, Ticket};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokio::runtime::Runtime;

pub(crate) const CONTEXT: usize = 1024;
pub(crate) const THINK: u32 = 256;
pub(crate) const END_THINK: u32 = 257;

/// `changes` go over its config.
pub(crate) fn write_model(folder: &Path, seed: u64, changes: Value) {
    fs::create_dir_all(folder).unwrap();
    let write = |file, json: Value| fs::write(folder.join(file), json.to_string()).unwrap();
    let mut config = json!({
        "model_type": "llama", "vocab_size": 258, "hidden_size": 16, "intermediate_size": 16,
        "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-5, "tie_word_embeddings": true,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    write("config.json", config);

    let mut words: Vec<_> = ByteLevel::alphabet().into_iter().map(String::from).collect();
    words.sort();
    words.extend(["<think>".into(), "</think>".into()]);
    let vocab: HashMap<_, u32> = words.into_iter().zip(0..).collect();
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let model = json!({"type": "BPE", "vocab": vocab, "merges": []});
    write("tokenizer.json", json!({"model": model, "pre_tokenizer": bytes, "decoder": bytes}));

    let mut random = fastrand::Rng::with_seed(seed);
    let mut weights = HashMap::new();
    let mut add = |name: &str, shape: &[usize]| {
        let values = (0..shape.iter().product()).map(|_: usize| random.f32() - 0.5).collect();
        let tensor = Tensor::from_vec(values, shape, &Device::Cpu).unwrap();
        weights.insert(format!("model.{name}.weight"), tensor);
    };
    add("embed_tokens", &[258, 16]);
    for norm in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"] {
        add(norm, &[16]);
    }
    for it in ["q", "k", "v", "o"] {
        add(&format!("layers.0.self_attn.{it}_proj"), &[16, 16]);
    }
    for it in ["gate", "up", "down"] {
        add(&format!("layers.0.mlp.{it}_proj"), &[16, 16]);
    }
    candle_core::safetensors::save(&weights, folder.join("model.safetensors")).unwrap();
}

/// It serves the models `a` and `b`, one loaded at a time, and two requests may wait.
pub(crate) struct Rig {
    pub(crate) service: Service,
    _manager: Manager,
    _tokio: Runtime,
    folder: TempDir,
}

impl Rig {
    pub(crate) fn new(workers: usize) -> Self {
        let (folder, tokio) = (tempfile::tempdir().unwrap(), Runtime::new().unwrap());
        let models = [("a", 1), ("b", 2)].map(|(name, seed)| {
            write_model(&folder.path().join(name), seed, json!({}));
            folder.path().join(name).display().to_string()
        });
        let tiers = json!([{"type": "mmap", "capacity": "128MiB"}]);
        let config = json!({"state_dir": folder.path().join("state"), "tiers": tiers});
        let manager = tokio.block_on(kvrack::builder(Config::from_value(config).unwrap()).open());
        let manager = manager.unwrap();
        let [loaded_models, workers, queue] = [1, workers, 2].map(|it| it.try_into().unwrap());
        let options =
            Options { models: models.into(), loaded_models, workers, queue, dtype: Dtype::F32 };
        let service = Service::start(options, manager.clone(), tokio.handle().clone()).unwrap();
        Self { service, _manager: manager, _tokio: tokio, folder }
    }

    pub(crate) fn model(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    pub(crate) fn send(&self, request: Request) -> Call {
        self.send_with(request, |_| {})
    }

    pub(crate) fn ask(&self, request: Request) -> Vec<Response> {
        self.send(request).responses()
    }

    pub(crate) fn send_with(
        &self,
        request: Request,
        mut watch: impl FnMut(&Response) + Send + 'static,
    ) -> Call {
        let (sender, responses) = mpsc::channel();
        let ticket = self.service.submit(request, move |response| {
            watch(&response);
            drop(sender.send(response));
        });
        Call { ticket, responses }
    }

    /// Returns once the request stands at a response that `at` picks. It goes on when the gate drops.
    pub(crate) fn hold(&self, request: Request, at: fn(&Response) -> bool) -> (Call, Sender<()>) {
        let ((arrive, arrived), (gate, opened)) = (mpsc::channel(), mpsc::channel());
        let call = self.send_with(request, move |response| {
            if at(response) {
                let _ = (arrive.send(()), opened.recv());
            }
        });
        arrived.recv().unwrap();
        (call, gate)
    }
}

pub(crate) struct Call {
    pub(crate) ticket: Ticket,
    responses: Receiver<Response>,
}

impl Call {
    pub(crate) fn has_ended(self) -> bool {
        self.responses.try_iter().any(|it| it.is_final())
    }

    /// All of them. The last must be final, and no other.
    pub(crate) fn responses(self) -> Vec<Response> {
        let all: Vec<_> = self.responses.iter().collect();
        assert_eq!(all.iter().position(Response::is_final), Some(all.len() - 1), "{all:?}");
        all
    }
}

pub(crate) fn request(tokens: impl IntoIterator<Item = u32>) -> Request {
    let prompt = Prompt::Tokens(tokens.into_iter().collect());
    Request { prompt, max_tokens: 4, ..Request::default() }
}
