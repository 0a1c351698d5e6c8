//! Sets up the SDK: TLS, proxies, credentials, region and timeouts.

use std::{env, fs::File, io::Read, path::Path, sync::Arc, time::Duration};

use aws_config::{
    environment::EnvironmentVariableRegionProvider, meta::region::RegionProviderChain,
    profile::ProfileFileRegionProvider,
};
use aws_sdk_s3::{
    Client,
    config::{
        Builder, Region, RequestChecksumCalculation, ResponseChecksumValidation, SharedHttpClient,
        StalledStreamProtectionConfig, retry::RetryConfig, timeout::TimeoutConfig,
    },
};
use aws_smithy_http_client::{
    Connector,
    proxy::ProxyConfig,
    tls::{Provider, TlsContext, TrustStore, rustls_provider::CryptoMode},
};
use kvrack_backend::{Error, Result};
use rustls::pki_types::{CertificateDer, pem::PemObject};

use crate::{
    config::Config,
    credentials::{self, CredentialSource},
};

const MAX_CA_FILE: u64 = 4 << 20;

/// Makes clients that share their credentials, and no connection.
pub(crate) struct Clients {
    builder: Builder,
    tls: TlsContext,
    /// From the options, the environment or the profile. `None` is Amazon S3.
    pub(crate) endpoint: Option<String>,
    pub(crate) credentials: Arc<CredentialSource>,
}

impl Clients {
    pub(crate) async fn new(config: &Config, timeout: Duration) -> Result<Self> {
        let tls = tls(config.ca_file.as_deref())?;
        let keys = config.keys.as_ref().map(credentials::read).transpose()?;
        let mut loader = credentials::loader(http(&tls), keys.clone());
        if let Some(region) = &config.region {
            loader = loader.region(Region::new(region.clone()));
        } else if config.endpoint.is_some() {
            // The instance metadata service is slow to ask, and knows nothing of another store.
            let chain = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new());
            loader =
                loader.region(chain.or_else(ProfileFileRegionProvider::new()).or_else("us-east-1"));
        }
        let shared = loader.load().await;
        if shared.region().is_none() {
            return Err(Error::config("options.region: is missing; name the bucket's region"));
        }
        // Short enough to leave time for a second attempt.
        let patience = (timeout / 3).clamp(Duration::from_secs(1), Duration::from_secs(3));
        let mut builder = Builder::from(&shared)
            .force_path_style(config.path_style)
            .timeout_config(TimeoutConfig::builder().connect_timeout(patience).build())
            .stalled_stream_protection(
                StalledStreamProtectionConfig::enabled().grace_period(patience).build(),
            )
            // `LimitedClient` retries, since the SDK covers neither a body nor a deadline.
            .retry_config(RetryConfig::disabled())
            // An upload brings its own.
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
            // The manager checks every record, and a failure here would pass for an outage.
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
        if let Some(endpoint) = &config.endpoint {
            builder = builder.endpoint_url(endpoint);
        }
        let endpoint = (config.endpoint.clone())
            .or_else(|| env::var("AWS_ENDPOINT_URL_S3").ok())
            .or_else(|| shared.endpoint_url().map(str::to_owned));
        let credentials = Arc::new(CredentialSource::new(config.keys.clone(), keys, shared));
        Ok(Self { builder, tls, endpoint, credentials })
    }

    pub(crate) fn make(&self) -> Client {
        Client::from_conf(self.builder.clone().http_client(http(&self.tls)).build())
    }
}

/// What `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` say.
fn proxies() -> ProxyConfig {
    // The SDK's `*` matches every name, and no IP address.
    match env::var("NO_PROXY").or_else(|_| env::var("no_proxy")) {
        Ok(hosts) if hosts.trim() == "*" => ProxyConfig::disabled(),
        _ => ProxyConfig::from_env(),
    }
}

fn http(tls: &TlsContext) -> SharedHttpClient {
    let tls = tls.clone();
    // `build_https` takes no proxy. This is how the SDK makes its own default client.
    aws_smithy_http_client::Builder::new().build_with_connector_fn(move |settings, components| {
        let mut builder = Connector::builder().proxy_config(proxies());
        builder.set_connector_settings(settings.cloned());
        builder.set_sleep_impl(components.and_then(|it| it.sleep_impl()));
        builder.tls_provider(Provider::Rustls(CryptoMode::Ring)).tls_context(tls.clone()).build()
    })
}

fn tls(ca_file: Option<&Path>) -> Result<TlsContext> {
    let mut trusted = TrustStore::default();
    if let Some(path) = ca_file {
        trusted.add_pem_certificate(read_ca(path).map_err(|error| {
            let path = path.display();
            Error::config(format!(
                "options.ca_file: {path}: {error}; name a PEM file of certificates"
            ))
        })?);
    }
    let context = TlsContext::builder().with_trust_store(trusted).build();
    context.map_err(|error| Error::config(format!("cannot set up TLS: {error}")))
}

/// The SDK panics on a certificate that it cannot parse.
fn read_ca(path: &Path) -> Result<Vec<u8>, Box<dyn std::error::Error>> {
    let (mut pem, mut roots) = (Vec::new(), rustls::RootCertStore::empty());
    if File::open(path)?.take(MAX_CA_FILE + 1).read_to_end(&mut pem)? as u64 > MAX_CA_FILE {
        return Err("it is over the limit of 4 MiB".into());
    }
    for certificate in CertificateDer::pem_slice_iter(&pem) {
        roots.add(certificate.map_err(|_| "it is not valid PEM")?)?;
    }
    if roots.is_empty() { Err("it holds no certificate".into()) } else { Ok(pem) }
}
