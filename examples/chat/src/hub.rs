//! From a model's name to a folder with its files.
//!
//! Downloads go into the cache that Hugging Face's own clients use, so each finds the other's.

use std::{
    collections::{BTreeSet, HashMap},
    env, fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, de::DeserializeOwned};
use ureq::{
    Agent, RequestBuilder,
    config::RedirectAuthHeaders,
    tls::{RootCerts, TlsConfig},
};

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const OPTIONAL: [&str; 4] =
    ["tokenizer_config.json", "generation_config.json", "chat_template.jinja", INDEX];

/// The folder of a model: `name` itself, or a download of `OWNER/MODEL[@REVISION]` from the hub.
pub fn locate(name: &str) -> Result<PathBuf> {
    if Path::new(name).is_dir() {
        return Ok(name.into());
    }
    let (repo, revision) = name.split_once('@').unwrap_or((name, "main"));
    let named = repo.split_once('/').is_some_and(|(owner, it)| is_plain(owner) && is_plain(it));
    ensure!(named && is_plain(revision), "{name} is neither a folder nor OWNER/MODEL[@REVISION]");
    let hub = Hub::new(repo)?;
    let commit = hub.commit(revision)?;
    let folder = hub.cache.join("snapshots").join(&commit);
    let require = |file: &str| {
        ensure!(hub.fetch(&commit, file)?, "{name} has no {file} on the hub");
        Ok(())
    };
    require("config.json")?;
    // Before gigabytes of weights that could not be used.
    crate::config::Config::read(&folder)?;
    require("tokenizer.json")?;
    OPTIONAL.iter().try_for_each(|file| hub.fetch(&commit, file).map(drop))?;
    weight_files(&folder)?.iter().try_for_each(|file| require(file))?;
    Ok(folder)
}

/// The names of a model's safetensors files.
pub(crate) fn weight_files(folder: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let Some(Index { weight_map }) = read_json(&folder.join(INDEX))? else {
        return Ok([WEIGHTS.to_owned()].into());
    };
    if let Some(file) = weight_map.values().find(|file| !is_plain(file)) {
        bail!("{INDEX} names {file:?}, which is not a file beside it");
    }
    Ok(weight_map.into_values().collect())
}

/// Gives nothing for a file that does not exist.
pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    path.exists().then(read).transpose().with_context(|| path.display().to_string())
}

/// Whether it is safe as one part of a path or a URL.
fn is_plain(part: &str) -> bool {
    let allowed = |it: char| it.is_ascii_alphanumeric() || "-_.".contains(it);
    !part.is_empty() && !part.starts_with('.') && part.chars().all(allowed)
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.chars().all(|it| it.is_ascii_hexdigit())
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|it| !it.is_empty())
}

struct Hub {
    agent: Agent,
    url: String,
    cache: PathBuf,
}

impl Hub {
    fn new(repo: &str) -> Result<Self> {
        let caches = variable("XDG_CACHE_HOME").map(PathBuf::from);
        let caches = caches.or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = variable("HF_HOME").map(PathBuf::from);
        let home = home.or_else(|| Some(caches?.join("huggingface"))).context("set HF_HOME")?;
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but builds far sooner"
        )]
        let provider = rustls::crypto::ring::default_provider();
        // The system's roots include those of a company's proxy.
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(15)))
            .timeout_per_read(Some(Duration::from_secs(300)));
        Ok(Self {
            agent: config.build().new_agent(),
            url: format!("{}/{repo}/resolve", endpoint.trim_end_matches('/')),
            cache: home.join("hub").join(format!("models--{}", repo.replace('/', "--"))),
        })
    }

    /// Where a branch or a tag points. Without the hub, where it pointed last time.
    fn commit(&self, revision: &str) -> Result<String> {
        if is_commit(revision) {
            return Ok(revision.into());
        }
        let url = format!("{}/{revision}/config.json", self.url);
        let known = self.cache.join("refs").join(revision);
        let commit = match authorised(self.agent.head(&url)).call() {
            Ok(answer) => {
                let commit = answer.headers().get("x-repo-commit").and_then(|it| it.to_str().ok());
                commit.unwrap_or_default().to_owned()
            }
            Err(error) => fs::read_to_string(&known).map_err(|_| failed(&url, &error))?,
        };
        ensure!(is_commit(&commit), "{url} names no commit; check HF_ENDPOINT");
        save(&known, commit.as_bytes())?;
        Ok(commit)
    }

    /// Says whether the model has such a file.
    fn fetch(&self, commit: &str, file: &str) -> Result<bool> {
        let [path, absent] =
            ["snapshots", ".no_exist"].map(|it| self.cache.join(it).join(commit).join(file));
        if path.exists() || absent.exists() {
            return Ok(path.exists());
        }
        let url = format!("{}/{commit}/{file}", self.url);
        match authorised(self.agent.get(&url)).call() {
            Ok(answer) => {
                eprintln!("downloading {url}");
                save(&path, answer.into_body().into_reader()).map(|()| true)
            }
            Err(ureq::Error::StatusCode(404)) if OPTIONAL.contains(&file) => {
                save(&absent, io::empty()).map(|()| false)
            }
            Err(error) => Err(failed(&url, &error)),
        }
    }
}

fn authorised<T>(request: RequestBuilder<T>) -> RequestBuilder<T> {
    match variable("HF_TOKEN") {
        Some(token) => request.header("authorization", format!("Bearer {token}")),
        None => request,
    }
}

fn failed(url: &str, error: &ureq::Error) -> anyhow::Error {
    anyhow::anyhow!(
        "{url}: {error}; check the name and the network, or set HF_TOKEN if it is gated"
    )
}

/// The file appears whole or not at all.
fn save(path: &Path, mut content: impl io::Read) -> Result<()> {
    let mut write = || {
        let folder = path.parent().context("it has no folder")?;
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        io::copy(&mut content, &mut file)?;
        file.as_file().sync_all()?;
        anyhow::Ok(file.persist(path).map(drop)?)
    };
    write().with_context(|| format!("cannot save {}", path.display()))
}
