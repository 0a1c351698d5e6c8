//! One tier of the user's config, moved to a prefix of its own.

use std::{sync::Arc, time::Duration};

use kvrack_backend::{Backend, Cursor, Error, Factory, KeyFilter, Result, Settings};
use kvrack_manager::{CheckedTier, Config, Manager, config::Compression};
use serde_json::{Value, json};

use super::{client::Client, relay::Relay};
use crate::cli::{bench::Args, outcome::gravest};

#[derive(Clone)]
pub(super) struct SharedTier {
    /// Has only this tier, and the default pool.
    config: Config,
    checked: CheckedTier,
}

impl SharedTier {
    /// The tiers that can be measured, of which there must be one, and why no other shared one can.
    pub(super) fn all(args: &Args) -> Result<(Vec<Self>, Vec<String>)> {
        let config = Config::load(args.config.as_deref())?;
        let (mut stores, mut notes) = (Vec::new(), Vec::new());
        let checked = crate::builder(config.clone()).check()?.tiers.into_iter().enumerate();
        for (number, tier) in checked.filter(|(_, tier)| tier.shared) {
            let has_client = matches!(&*tier.backend, "s3" | "valkey");
            let why = match (tier.read_only, has_client && tier.library.is_none()) {
                (true, _) => "it is read-only",
                (_, false) => "only the linked s3 and valkey have a bare client",
                _ => {
                    stores.push(Self::new(&config, number, tier)?);
                    continue;
                }
            };
            notes.push(format!("passing over tier {:?}: {why}", tier.name));
        }
        if stores.is_empty() {
            let fix = "add one of type s3 or valkey that is not read-only";
            let origin = config.origin();
            return Err(Error::config(format!("{origin} has no tier for `bench remote`; {fix}")));
        }
        Ok((stores, notes))
    }

    fn new(whole: &Config, number: usize, checked: CheckedTier) -> Result<Self> {
        let mut config = Config::from_value(json!({"tiers": [{"type": "cpu"}]}))?;
        let mut tier = whole.tiers[number].clone();
        // A slow lookup is to be measured, and not given up.
        tier.lookup_timeout = Some(tier.timeout);
        // The data are random, and the bare client does not compress.
        tier.compression = Compression::None;
        (config.base_dir, config.tiers) = (whole.base_dir.clone(), vec![tier]);
        let mut store = Self { config, checked };

        let outer = store.checked.options.get("prefix").and_then(Value::as_str).unwrap_or("");
        let own = format!("bench-{:016x}", fastrand::u64(..));
        let prefix = match store.is_s3() {
            true => outer.split_terminator('/').chain([&*own, ""]).collect::<Vec<_>>().join("/"),
            false => format!("{outer}{own}:"),
        };
        store.replace("prefix", prefix);
        Ok(store)
    }

    pub(super) fn name(&self) -> &str {
        &self.checked.name
    }

    pub(super) fn blame(&self, error: Error) -> Error {
        let tier = format!("tier {:?}", self.name());
        if error.to_string().starts_with(&tier) { error } else { error.context(tier) }
    }

    /// Does `work` with a manager that has a state of its own, and then empties the prefix. A clear
    /// alone would leave its marks there.
    pub(super) async fn with_manager<T>(
        &self,
        work: impl AsyncFnOnce(&Manager) -> Result<T>,
    ) -> Result<T> {
        let (mut config, state) = (self.config.clone(), tempfile::tempdir()?);
        config.state_dir = state.path().into();
        let manager = crate::builder(config).open().await?;
        let result = work(&manager).await;
        let tidied = [manager.close().await, self.purge().await];
        result.and_then(|value| gravest(tidied).map(|()| value))
    }

    /// The backend, and its bare client.
    pub(super) async fn clients(&self) -> Result<(Arc<Client>, Arc<Client>)> {
        let bare = match self.is_s3() {
            true => Client::BareS3(kvrack_s3::Baseline::open(&self.settings()).await?.into()),
            false => Client::BareValkey(kvrack_valkey::Baseline::open(&self.settings()).await?),
        };
        Ok((Client::Backend(self.backend().await?).into(), bare.into()))
    }

    async fn purge(&self) -> Result<()> {
        let (backend, mut next) = (self.backend().await?, Some(Cursor::default()));
        while let Some(cursor) = next {
            next = backend.purge(KeyFilter { mask: 0, bits: 0 }, cursor).await?.next;
        }
        backend.close().await
    }

    async fn backend(&self) -> Result<Arc<dyn Backend>> {
        match self.is_s3() {
            true => kvrack_s3::S3Factory.open(&self.settings()).await,
            false => kvrack_valkey::ValkeyFactory.open(&self.settings()).await,
        }
    }

    fn settings(&self) -> Settings {
        let tier = &self.config.tiers[0];
        let mut settings = Settings::new(&tier.name, None, tier.options.clone());
        (settings.base_dir, settings.timeout) = (self.config.base_dir.clone(), tier.timeout);
        settings
    }

    /// The same store with `delay` added to each request, unless it could tell by its address.
    pub(super) fn behind_relay(&self, delay: Duration) -> Result<Option<(Self, Relay)>> {
        if self.is_s3() && self.checked.options.get("path_style") != Some(&true.into()) {
            return Ok(None);
        }
        let (mut store, key) = (self.clone(), if self.is_s3() { "endpoint" } else { "url" });
        let url = store.replace(key, Value::Null);
        let Some([start, address, end]) = url.as_str().and_then(around_address) else {
            return Ok(None);
        };
        let relay = Relay::to(address.into(), delay)?;
        store.replace(key, format!("{start}{}{end}", relay.address));
        Ok(Some((store, relay)))
    }

    fn is_s3(&self) -> bool {
        self.checked.backend == "s3"
    }

    /// Sets an option, however the config spells its key, and gives what it was.
    fn replace(&mut self, key: &str, value: impl Into<Value>) -> Value {
        let options = &mut self.config.tiers[0].options;
        let mut keys = options.as_object().into_iter().flat_map(|options| options.keys());
        let written = keys.find(|written| written.trim().eq_ignore_ascii_case(key)).cloned();
        std::mem::replace(&mut options[written.as_deref().unwrap_or(key)], value.into())
    }
}

/// A URL without TLS in three parts, of which the second is its host and port.
fn around_address(url: &str) -> Option<[&str; 3]> {
    let url = url.trim();
    let (scheme @ ("http" | "redis" | "valkey"), rest) = url.split_once("://")? else {
        return None;
    };
    let authority = rest.split('/').next()?;
    let (front, end) = url.split_at(scheme.len() + "://".len() + authority.len());
    let address = authority.rsplit('@').next()?;
    address.rsplit_once(':')?.1.parse::<u16>().ok()?;
    Some([front.strip_suffix(address)?, address, end])
}

#[cfg(test)]
mod tests {
    use super::around_address;

    #[test]
    fn only_a_plain_url_that_names_its_port_is_relayed() {
        assert_eq!(around_address("http://[::1]:9000"), Some(["http://", "[::1]:9000", ""]));
        assert_eq!(around_address("redis://a:b@db:1/2"), Some(["redis://a:b@", "db:1", "/2"]));
        for url in ["https://db:1", "rediss://db:1", "http://db", "redis://a:1@db", "unix:///a:1"] {
            assert_eq!(around_address(url), None, "{url}");
        }
    }
}
