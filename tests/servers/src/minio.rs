//! A real MinIO with one bucket, and a way to change its objects from outside.

use std::{collections::HashMap, fs, net::TcpStream, panic::resume_unwind, thread};

use aws_sdk_s3::{
    Client,
    config::{BehaviorVersion, Credentials, Region, SharedHttpClient, retry::RetryConfig},
};
use aws_smithy_http_client::tls::{Provider, TlsContext, TrustStore, rustls_provider::CryptoMode};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    Certificates, free_port,
    process::{Process, retry},
};

const BUCKET: &str = "kvrack";
const REGION: &str = "us-east-1";
const USER: &str = "testkey";

/// A MinIO on loopback, until it is dropped. Every method blocks, also inside a runtime.
pub struct Minio {
    process: Option<Process>,
    folder: TempDir,
    port: u16,
    tls: Option<Certificates>,
}

impl Minio {
    /// The `secret_access_key` in [`options`](Self::options).
    pub const SECRET: &str = "testsecret123";

    /// Starts one that speaks plain HTTP, and makes its bucket.
    pub fn start() -> Self {
        Self::new(false)
    }

    /// Starts one that speaks TLS, with a certificate from a private CA.
    pub fn start_tls() -> Self {
        Self::new(true)
    }

    /// A tier's `options`, with credentials and no prefix.
    pub fn options(&self) -> Value {
        self.options_at(self.port)
    }

    /// The same, for a [`Proxy`](crate::Proxy) at `port`.
    pub fn options_at(&self, port: u16) -> Value {
        let mut options = json!({
            "bucket": BUCKET, "endpoint": self.endpoint(port), "region": REGION, "path_style": true,
            "access_key_id": USER, "secret_access_key": Self::SECRET,
        });
        if let Some(tls) = &self.tls {
            options["ca_file"] = json!(tls.ca);
        }
        options
    }

    /// Options with temporary credentials that allow only `actions`, such as `s3:GetObject`.
    pub fn options_allowing(&self, actions: &[&str]) -> Value {
        let statement = json!({"Effect": "Allow", "Action": actions, "Resource": "arn:aws:s3:::*"});
        let policy = json!({"Version": "2012-10-17", "Statement": [statement]});
        let keys = self.assume_role(Some(policy.to_string())).unwrap();
        let mut options = self.options();
        options["access_key_id"] = keys.access_key_id.into();
        options["secret_access_key"] = keys.secret_access_key.into();
        options["session_token"] = keys.session_token.into();
        options
    }

    /// Its port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Kills it.
    pub fn stop(&mut self) {
        self.process = None;
    }

    /// Starts it again, with the same port and data.
    pub fn restart(&mut self) {
        self.stop();
        self.process = Some(retry(|| self.launch()));
    }

    /// Deletes the bucket, which must be empty.
    pub fn delete_bucket(&self) {
        block_on(async { self.client().delete_bucket().bucket(BUCKET).send().await.unwrap() });
    }

    /// Makes the bucket again.
    pub fn create_bucket(&self) {
        block_on(async { self.client().create_bucket().bucket(BUCKET).send().await.unwrap() });
    }

    /// The name of every object, in order.
    pub fn names(&self) -> Vec<String> {
        block_on(async {
            let pages = self.client().list_objects_v2().bucket(BUCKET).into_paginator();
            let pages = pages.send().try_collect().await.unwrap().into_iter();
            pages.flat_map(|page| page.contents).flatten().filter_map(|it| it.key).collect()
        })
    }

    /// How many multipart uploads are neither complete nor aborted.
    pub fn open_uploads(&self) -> usize {
        block_on(async {
            let list = self.client().list_multipart_uploads().bucket(BUCKET).send();
            list.await.unwrap().uploads().len()
        })
    }

    /// Removes an object.
    pub fn delete(&self, name: &str) {
        block_on(async {
            self.client().delete_object().bucket(BUCKET).key(name).send().await.unwrap();
        });
    }

    /// An object's body and metadata.
    pub fn read(&self, name: &str) -> (Vec<u8>, Option<HashMap<String, String>>) {
        block_on(async {
            let object = self.client().get_object().bucket(BUCKET).key(name).send().await.unwrap();
            (object.body.collect().await.unwrap().to_vec(), object.metadata)
        })
    }

    /// Flips a bit in the middle of an object, and keeps its metadata.
    pub fn damage(&self, name: &str) {
        let (mut bytes, metadata) = self.read(name);
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        self.put(name, bytes, metadata);
    }

    /// Stores an object with no metadata.
    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        self.put(name, bytes.as_ref().to_vec(), None);
    }

    /// Stores an object.
    pub fn put(&self, name: &str, bytes: Vec<u8>, metadata: Option<HashMap<String, String>>) {
        block_on(async {
            let put = self.client().put_object().bucket(BUCKET).key(name).set_metadata(metadata);
            put.body(bytes.into()).send().await.unwrap();
        });
    }

    fn new(tls: bool) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let tls = tls.then(|| Certificates::create(&folder.path().join("certs")));
        let mut minio = Self { process: None, folder, port: 0, tls };
        minio.process = Some(retry(|| {
            minio.port = free_port();
            minio.launch()
        }));
        minio.create_bucket();
        minio
    }

    fn launch(&self) -> Result<Process, String> {
        let path = |name: &str| self.folder.path().join(name);
        let mut command = Process::command("minio");
        command.args(["server", "--quiet", "--address", &format!("127.0.0.1:{}", self.port)]);
        command.arg("--certs-dir").arg(path("certs")).arg(path("data"));
        command.envs([
            ("MINIO_ROOT_USER", USER),
            ("MINIO_ROOT_PASSWORD", Self::SECRET),
            // Without one, it takes requests that are signed for any region.
            ("MINIO_SITE_REGION", REGION),
            ("MINIO_UPDATE", "off"),
            ("MINIO_BROWSER", "off"),
            ("MINIO_CALLHOME_ENABLE", "off"),
            ("AWS_EC2_METADATA_DISABLED", "true"),
        ]);
        Process::start(&mut command, &path("log"), || {
            TcpStream::connect(("127.0.0.1", self.port)).is_ok()
                && block_on(async { self.client().list_buckets().send().await.is_ok() })
                // Its accounts are ready later than its buckets.
                && self.assume_role(None).is_some()
        })
    }

    fn assume_role(&self, policy: Option<String>) -> Option<aws_sdk_sts::types::Credentials> {
        block_on(async {
            let config = aws_sdk_sts::Config::builder()
                .behavior_version(BehaviorVersion::latest())
                .http_client(self.http())
                .credentials_provider(root())
                .region(Region::new(REGION))
                .endpoint_url(self.endpoint(self.port));
            let sts = aws_sdk_sts::Client::from_conf(config.build());
            sts.assume_role().set_policy(policy).send().await.ok()?.credentials
        })
    }

    fn endpoint(&self, port: u16) -> String {
        format!("{}://127.0.0.1:{port}", if self.tls.is_some() { "https" } else { "http" })
    }

    fn client(&self) -> Client {
        let config = aws_sdk_s3::Config::builder()
            .behavior_version(BehaviorVersion::latest())
            .retry_config(RetryConfig::disabled())
            .http_client(self.http())
            .credentials_provider(root())
            .region(Region::new(REGION))
            .endpoint_url(self.endpoint(self.port))
            .force_path_style(true);
        Client::from_conf(config.build())
    }

    fn http(&self) -> SharedHttpClient {
        let builder = aws_smithy_http_client::Builder::new();
        let Some(tls) = &self.tls else { return builder.build_http() };
        let trusted = TrustStore::empty().with_pem_certificate(fs::read(&tls.ca).unwrap());
        let context = TlsContext::builder().with_trust_store(trusted).build().unwrap();
        builder.tls_provider(Provider::Rustls(CryptoMode::Ring)).tls_context(context).build_https()
    }
}

fn root() -> Credentials {
    Credentials::new(USER, Minio::SECRET, None, None, "test")
}

/// On a thread of its own, since the caller's may be a runtime's.
fn block_on<T: Send>(work: impl Future<Output = T> + Send) -> T {
    let (work, mut runtime) = (Box::pin(work), tokio::runtime::Builder::new_current_thread());
    let run = move || runtime.enable_all().build().unwrap().block_on(work);
    thread::scope(|scope| scope.spawn(run).join()).unwrap_or_else(|panic| resume_unwind(panic))
}
