//! Loads a model, and opens the prefix cache of exactly those weights.

use std::{collections::HashMap, fs};

use anyhow::{Context, Result};
use candle_core::{Device, safetensors::load_buffer};
use kvrack::{
    Manager, Namespace,
    radix::{Dtype, Geometry, PrefixCache},
};
use sha2::{Digest, Sha256};
use tokio::runtime::Handle;

use crate::{config::Config, hub, interrupt::Interrupt, network::Network, text::Text};

const PAGE_TOKENS: usize = 32;

pub(crate) struct Model {
    pub(crate) network: Network,
    pub(crate) text: Text,
    pub(crate) cache: PrefixCache,
}

impl Model {
    pub(crate) fn load(
        name: &str,
        manager: &Manager,
        dtype: Dtype,
        tokio: &Handle,
        interrupt: Interrupt,
    ) -> Result<Self> {
        let folder = hub::locate(name, interrupt.0)?;
        let config = Config::read(&folder)?;
        let text = Text::load(&folder, &config.json)?;

        // Neither a name nor a file's date says which weights these are. The bytes that we load do.
        let mut identity = Sha256::new_with_prefix(config.json.to_string());
        let mut weights = HashMap::new();
        for file in hub::weight_files(&folder)? {
            interrupt.check()?;
            let path = folder.join(file);
            let mut read = || {
                let bytes = fs::read(&path)?;
                identity.update(&bytes);
                anyhow::Ok(load_buffer(&bytes, &Device::Cpu)?)
            };
            weights.extend(read().with_context(|| path.display().to_string())?);
        }
        let revision: String = identity.finalize().iter().map(|it| format!("{it:02x}")).collect();
        let namespace = Namespace::builder(&config.model_type).revision(&revision);

        let (layers, dim) = (config.num_hidden_layers, config.head_dim());
        let geometry = Geometry::new(layers, config.kv_heads(), dim, dtype, PAGE_TOKENS);
        let network = Network::new(config, weights)?;
        let cache = tokio.block_on(PrefixCache::open(manager, namespace, geometry))?;
        Ok(Self { network, text, cache })
    }
}
