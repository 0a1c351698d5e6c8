//! Bare SDK requests, for `kvrack bench remote` to measure the backend against.

use aws_sdk_s3::{Client, types::ChecksumAlgorithm};
use bytes::Bytes;
use kvrack_backend::{Buffer, Result, Settings};

use crate::{
    client::Clients, config::Config, download::receive, failure::Failure, limited::unheard,
};

/// The backend's client, with none of its parts, ranges, limits, deadlines or retries. Names are
/// under the tier's prefix.
pub struct Baseline {
    client: Client,
    config: Config,
}

impl Baseline {
    /// Sets up the client, and sends nothing to the store.
    pub async fn open(settings: &Settings) -> Result<Self> {
        let config = Config::read(settings)?;
        Ok(Self { client: Clients::new(&config, settings.timeout).await?.make(), config })
    }

    /// One `PutObject`, with no copy. Like the backend's, it is spared a SHA-256 of the payload.
    pub async fn put(&self, name: &str, data: Buffer) -> Result<()> {
        data.bytes()?;
        let put = self.client.put_object().bucket(&self.config.bucket).key(self.key(name));
        let put =
            put.set_checksum_algorithm(self.config.checksums.then_some(ChecksumAlgorithm::Crc32));
        let put = put.body(Bytes::from_owner(OnHost(data)).into());
        unheard(put.customize().disable_payload_signing().send()).await.map_err(Failure::from)?;
        Ok(())
    }

    /// One `GetObject`, of an object that is as long as `into`.
    pub async fn get(&self, name: &str, into: &mut [u8]) -> Result<()> {
        let get = self.client.get_object().bucket(&self.config.bucket).key(self.key(name));
        let object = unheard(get.send()).await.map_err(Failure::from)?;
        Ok(unheard(receive(object.body, into)).await?)
    }

    /// One `DeleteObject`.
    pub async fn remove(&self, name: &str) -> Result<()> {
        let delete = self.client.delete_object().bucket(&self.config.bucket).key(self.key(name));
        Ok(unheard(delete.send()).await.map(drop).map_err(Failure::from)?)
    }

    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.config.prefix)
    }
}

struct OnHost(Buffer);

impl AsRef<[u8]> for OnHost {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes().unwrap_or_default()
    }
}
