//! Makes connections, with the password and the certificates that their files hold just then.
//!
//! A server checks both only when a connection is made, so reading them for each one is enough to
//! follow a rotation.

use std::{
    fmt::Display,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use kvrack_backend::{Error, ErrorKind, Result, Secret};
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionAddr, IntoConnectionInfo,
    ProtocolVersion, RedisConnectionInfo, TlsCertificates, aio::MultiplexedConnection, cmd,
    io::tcp::TcpSettings,
};
use rustls::{
    RootCertStore,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};
use tokio::task::spawn_blocking;

use crate::errors;

const MAX_PEM_FILE: u64 = 4 << 20;
const ALERT_WAIT: Duration = Duration::from_secs(1);

/// What a tier shows to each of its servers.
#[derive(Clone)]
pub(crate) struct Login {
    /// The user, the database, and a password from the URL.
    pub(crate) settings: RedisConnectionInfo,
    pub(crate) password: Option<Secret>,
    pub(crate) ca_file: Option<PathBuf>,
    /// The files of the client's certificate and of its key.
    pub(crate) certificate: Option<(PathBuf, PathBuf)>,
}

impl Login {
    /// The same TLS, with no user, password or database.
    pub(crate) fn anonymous(&self) -> Self {
        Self { settings: RedisConnectionInfo::default(), password: None, ..self.clone() }
    }

    pub(crate) async fn connect(
        self: Arc<Self>,
        address: ConnectionAddr,
    ) -> Result<MultiplexedConnection> {
        let is_tls = matches!(address, ConnectionAddr::TcpTls { .. });
        let (login, own_address) = (self.clone(), address.clone());
        let client = blocking(move || login.client(own_address)).await?;
        let connect = async {
            let config = AsyncConnectionConfig::new()
                .set_connection_timeout(None)
                .set_response_timeout(None);
            let mut connection =
                client.get_multiplexed_async_connection_with_config(&config).await?;
            if is_tls {
                // In TLS 1.3 the handshake ends before the server has judged the certificate.
                connection.send_packed_command(cmd("HELLO").arg(2)).await?;
            }
            Ok(connection)
        };
        match connect.await.map_err(|error| errors::explain(&error)) {
            Err(error) if is_tls && error.kind() == ErrorKind::Io => {
                blocking(move || self.check_for_alert(address)).await.and(Err(error))
            }
            connection => connection,
        }
    }

    /// A server that refuses a certificate says so and hangs up, and a client that writes just then
    /// may see only a broken pipe. This connects and only listens. Blocks.
    fn check_for_alert(&self, address: ConnectionAddr) -> Result<()> {
        let connection = self.anonymous().client(address)?.get_connection_with_timeout(ALERT_WAIT);
        let heard = connection.and_then(|mut connection| {
            connection.set_read_timeout(Some(ALERT_WAIT))?;
            connection.recv_response()
        });
        match heard.map_err(|error| errors::explain(&error)) {
            Err(error) if error.kind() == ErrorKind::Config => Err(error),
            _ => Ok(()),
        }
    }

    /// Reads the files that the options name, and connects to nothing. Blocks.
    pub(crate) fn client(&self, address: ConnectionAddr) -> Result<Client> {
        let is_tls = matches!(address, ConnectionAddr::TcpTls { .. });
        let mut settings =
            self.settings.clone().set_protocol(ProtocolVersion::RESP2).set_skip_set_lib_name();
        if let Some(password) = &self.password {
            settings = settings.set_password(password.reveal()?);
        }
        let refused = |_| Error::config("options.url: the client refuses the address");
        let info = address.into_connection_info().map_err(refused)?.set_redis_settings(settings);
        let info = info.set_tcp_settings(TcpSettings::default().set_nodelay(true));
        if !is_tls {
            return Client::open(info).map_err(refused);
        }
        #[allow(deprecated, reason = "only for its lack of post-quantum key exchange")]
        let provider = rustls::crypto::ring::default_provider();
        let root_cert = self.ca_file.as_deref().map(read_authorities).transpose()?;
        let client_tls =
            self.certificate.as_ref().map(|(chain, key)| read_identity(chain, key, &provider));
        let certificates = TlsCertificates { client_tls: client_tls.transpose()?, root_cert };
        // rustls panics for want of a default if a program links two providers.
        let _ = provider.install_default();
        Client::build_with_tls(info, certificates).map_err(refused)
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    spawn_blocking(work)
        .await
        .map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))?
}

fn read_authorities(path: &Path) -> Result<Vec<u8>> {
    let file = PemFile::read("ca_file", path, "PEM certificates")?;
    let mut roots = RootCertStore::empty();
    for certificate in file.certificates()? {
        roots.add(certificate).map_err(|error| file.error(error))?;
    }
    Ok(file.pem)
}

/// The client's own errors would name no file, and may quote a line of the key.
fn read_identity(chain: &Path, key: &Path, provider: &CryptoProvider) -> Result<ClientTlsConfig> {
    let chain = PemFile::read("cert_file", chain, "PEM certificates, the client's first")?;
    let certificates = chain.certificates()?;
    let key = PemFile::read("key_file", key, "the certificate's private key, in unencrypted PEM")?;
    let parsed =
        PrivateKeyDer::from_pem_slice(&key.pem).map_err(|_| key.error("it holds no key"))?;
    CertifiedKey::from_der(certificates, parsed, provider)
        .map_err(|error| key.error(format!("it does not fit options.cert_file ({error})")))?;
    Ok(ClientTlsConfig { client_cert: chain.pem, client_key: key.pem })
}

struct PemFile<'a> {
    option: &'static str,
    path: &'a Path,
    /// What it should hold, for an error.
    content: &'static str,
    pem: Vec<u8>,
}

impl<'a> PemFile<'a> {
    fn read(option: &'static str, path: &'a Path, content: &'static str) -> Result<Self> {
        let mut file = Self { option, path, content, pem: Vec::new() };
        let read = File::open(path).and_then(|it| it.take(MAX_PEM_FILE).read_to_end(&mut file.pem));
        read.map_err(|error| file.error(error))?;
        Ok(file)
    }

    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>> {
        match CertificateDer::pem_slice_iter(&self.pem).collect::<Result<Vec<_>, _>>() {
            Ok(certificates) if certificates.is_empty() => {
                Err(self.error("it holds no certificate"))
            }
            Ok(certificates) => Ok(certificates),
            Err(_) => Err(self.error("it is not valid PEM")),
        }
    }

    fn error(&self, problem: impl Display) -> Error {
        let (Self { option, content, .. }, path) = (self, self.path.display());
        Error::config(format!("options.{option}: {path}: {problem}; name a file of {content}"))
    }
}
