//! Reads credentials, and reads them again after the store has refused them.
//!
//! The SDK renews credentials that expire, but it reads the profile's files only once. So a rotated
//! file needs a new chain of providers.

use std::{sync::Arc, time::Duration};

use aws_config::{BehaviorVersion, ConfigLoader, SdkConfig};
use aws_sdk_s3::{
    Client,
    config::{Credentials, HttpClient},
};
use kvrack_backend::{Error, ErrorKind, Result};
use kvrack_lock::Mutex;
use tokio::{task::spawn_blocking, time::Instant};

use crate::config::Keys;

/// A new chain may call a token service, so a store that refuses every request must not make one
/// for each.
const RELOAD_INTERVAL: Duration = Duration::from_secs(3);

/// The credentials that all clients of a tier share.
pub(crate) struct CredentialSource {
    /// `None` means the standard chain.
    options: Option<Keys>,
    /// Holds the provider and its cache. Each reload that may have changed them makes a new one.
    current: Mutex<Arc<SdkConfig>>,
    /// Locked during a reload, so that requests that were refused together wait for its result.
    last_read: tokio::sync::Mutex<Reading>,
}

struct Reading {
    at: Instant,
    keys: Option<Credentials>,
}

/// A client, and the credentials that it signs with.
#[derive(Clone)]
pub(crate) struct SigningClient {
    pub(crate) client: Client,
    credentials: Arc<SdkConfig>,
}

impl CredentialSource {
    /// `loaded` was made with `keys`, which were read from `options`.
    pub(crate) fn new(options: Option<Keys>, keys: Option<Credentials>, loaded: SdkConfig) -> Self {
        let last_read = Reading { at: Instant::now(), keys }.into();
        Self { options, current: Mutex::new(Arc::new(loaded)), last_read }
    }

    /// Pairs a client that was made from the first credentials with them.
    pub(crate) fn adopt(&self, client: Client) -> SigningClient {
        SigningClient { client, credentials: self.current.lock().clone() }
    }

    /// Gives a client the latest credentials. It keeps its connections.
    pub(crate) fn update(&self, signing: &mut SigningClient) {
        if self.is_current(signing) {
            return;
        }
        let credentials = self.current.lock().clone();
        let mut config = signing.client.config().to_builder();
        config.set_credentials_provider(credentials.credentials_provider());
        if let Some(cache) = credentials.identity_cache() {
            config.set_identity_cache(cache);
        }
        *signing = SigningClient { client: Client::from_conf(config.build()), credentials };
    }

    /// Reads the credentials again if that is due. Tells whether there are newer ones than those of
    /// the client that was `refused`.
    pub(crate) async fn reload(&self, refused: &SigningClient) -> bool {
        let mut last = self.last_read.lock().await;
        if self.is_current(refused) && last.at.elapsed() >= RELOAD_INTERVAL {
            last.at = Instant::now();
            match self.read_options().await {
                Ok(keys) if keys.is_some() && keys == last.keys => {}
                Ok(keys) => {
                    self.load(&refused.credentials, keys.clone()).await;
                    last.keys = keys;
                }
                Err(error) => tracing::warn!("the old credentials stay in use: {error}"),
            }
        }
        !self.is_current(refused)
    }

    fn is_current(&self, signing: &SigningClient) -> bool {
        Arc::ptr_eq(&self.current.lock(), &signing.credentials)
    }

    async fn read_options(&self) -> Result<Option<Credentials>> {
        let options = self.options.clone();
        let keys = spawn_blocking(move || options.as_ref().map(read).transpose()).await;
        keys.map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))?
    }

    async fn load(&self, old: &SdkConfig, keys: Option<Credentials>) {
        let Some(http) = old.http_client() else { return };
        let loaded = Box::pin(loader(http, keys).region(old.region().cloned()).load()).await;
        *self.current.lock() = Arc::new(loaded);
    }
}

/// Loads the SDK's settings with these keys, or else with the standard chain.
pub(crate) fn loader(http: impl HttpClient + 'static, keys: Option<Credentials>) -> ConfigLoader {
    let loader = aws_config::defaults(BehaviorVersion::v2026_12_14()).http_client(http);
    match keys {
        Some(keys) => loader.credentials_provider(keys),
        None => loader,
    }
}

/// The keys in the options, or in the files that they name. Blocks.
pub(crate) fn read(keys: &Keys) -> Result<Credentials> {
    let token = keys.token.as_ref().map(|token| token.reveal()).transpose()?;
    let (id, secret) = (keys.id.reveal()?, keys.secret.reveal()?);
    // Both go into HTTP headers.
    if id.chars().chain(token.iter().flat_map(|it| it.chars())).any(|c| !c.is_ascii_graphic()) {
        return Err(Error::config(
            "options.access_key_id or session_token: has a space, a line break or a character \
             outside ASCII; give the value alone",
        ));
    }
    Ok(Credentials::new(id, secret, token, None, "options"))
}
