//! From a model's name to a folder with its files.
//!
//! Downloads go into the cache that Hugging Face's own clients use, so each finds the other's.

use std::{
    collections::{BTreeSet, HashMap},
    env,
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use ureq::{
    Agent, Body, RequestBuilder,
    config::RedirectAuthHeaders,
    http::{Response, Uri},
    tls::{RootCerts, TlsConfig},
    typestate::WithoutBody,
};

use crate::{
    config::{Config, read_json},
    interrupt::Interrupt,
};

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const OPTIONAL: [&str; 4] =
    ["tokenizer_config.json", "generation_config.json", "chat_template.jinja", INDEX];
/// The most bytes that are still read of a download that was given up.
const BLOCK: u64 = 1 << 20;

/// The folder of a model: `name` itself, or a download of `OWNER/MODEL[@REVISION]` from the hub.
///
/// Soon after `interrupted` says so, a download fails, and keeps only the files that are whole.
pub fn locate(name: &str, interrupted: &dyn Fn() -> bool) -> Result<PathBuf> {
    if Path::new(name).is_dir() {
        return Ok(name.into());
    }
    let (repo, revision) = name.split_once('@').unwrap_or((name, "main"));
    let named = repo.split_once('/').is_some_and(|(owner, it)| is_plain(owner) && is_plain(it));
    ensure!(named && is_plain(revision), "{name} is neither a folder nor OWNER/MODEL[@REVISION]");
    let hub = Hub::new(repo, Interrupt(interrupted))?;
    let commit = hub.commit(revision)?;
    let folder = hub.cache.join("snapshots").join(&commit);
    let require = |file: &str| {
        ensure!(hub.fetch(&commit, file)?, "{name} has no {file} on the hub");
        Ok(())
    };
    require("config.json")?;
    // Before gigabytes of weights that could not be used.
    Config::read(&folder)?;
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

/// The hub's address, and the same without its user and password.
fn endpoint() -> Result<[String; 2]> {
    let given = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
    let given = given.trim_end_matches('/');
    let shown = || {
        let uri: Uri = given.parse().ok()?;
        let scheme = uri.scheme_str().filter(|it| ["http", "https"].contains(it))?;
        let host = uri.authority()?.as_str().rsplit('@').next()?;
        let path = uri.path().trim_end_matches('/');
        // With one of these, a part of a password could pass for the host or the path.
        let unclear = given.contains(['?', '#']) || path.contains('@');
        (!unclear).then(|| format!("{scheme}://{host}{path}"))
    };
    let shown = shown().context("HF_ENDPOINT must be http[s]://[USER:PASSWORD@]HOST[/PATH]")?;
    Ok([given.into(), shown])
}

struct Hub<'a> {
    agent: Agent,
    /// It may hold a password. Messages use `shown`.
    url: String,
    shown: String,
    cache: PathBuf,
    interrupt: Interrupt<'a>,
}

impl<'a> Hub<'a> {
    fn new(repo: &str, interrupt: Interrupt<'a>) -> Result<Self> {
        let caches = variable("XDG_CACHE_HOME").map(PathBuf::from);
        let caches = caches.or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = variable("HF_HOME").map(PathBuf::from);
        let home = home.or_else(|| Some(caches?.join("huggingface"))).context("set HF_HOME")?;
        let [url, shown] = endpoint()?.map(|it| format!("{it}/{repo}/resolve"));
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
            url,
            shown,
            interrupt,
            cache: home.join("hub").join(format!("models--{}", repo.replace('/', "--"))),
        })
    }

    /// Where a branch or a tag points. Without the hub, where it pointed last time.
    fn commit(&self, revision: &str) -> Result<String> {
        if is_commit(revision) {
            return Ok(revision.into());
        }
        let [url, shown] = self.address(revision, "config.json");
        let known = self.cache.join("refs").join(revision);
        let commit = match self.call(self.agent.head(url))? {
            Ok(answer) => {
                let commit = answer.headers().get("x-repo-commit").and_then(|it| it.to_str().ok());
                commit.unwrap_or_default().to_owned()
            }
            Err(error) => fs::read_to_string(&known).map_err(|_| failed(&shown, &error))?,
        };
        ensure!(is_commit(&commit), "{shown} names no commit; check HF_ENDPOINT");
        save(&known, |file| Ok(file.write_all(commit.as_bytes())?))?;
        Ok(commit)
    }

    /// Says whether the model has such a file.
    fn fetch(&self, commit: &str, file: &str) -> Result<bool> {
        let [path, absent] =
            ["snapshots", ".no_exist"].map(|it| self.cache.join(it).join(commit).join(file));
        if path.exists() || absent.exists() {
            return Ok(path.exists());
        }
        let [url, shown] = self.address(commit, file);
        match self.call(self.agent.get(url))? {
            Ok(answer) => {
                // Standard error can block too.
                self.interrupt.run(move || eprintln!("downloading {shown}"))?;
                save(&path, |file| self.download(answer.into_body(), file)).map(|()| true)
            }
            Err(ureq::Error::StatusCode(404)) if OPTIONAL.contains(&file) => {
                save(&absent, |_| Ok(())).map(|()| false)
            }
            Err(error) => Err(failed(&shown, &error)),
        }
    }

    /// A file's address to ask for, and to show.
    fn address(&self, revision: &str, file: &str) -> [String; 2] {
        [&self.url, &self.shown].map(|it| format!("{it}/{revision}/{file}"))
    }

    /// The outer error is an interruption.
    fn call(
        &self,
        request: RequestBuilder<WithoutBody>,
    ) -> Result<Result<Response<Body>, ureq::Error>> {
        let request = match variable("HF_TOKEN") {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        };
        self.interrupt.run(move || request.call())
    }

    fn download(&self, body: Body, file: &mut File) -> Result<()> {
        let mut rest = body.into_reader();
        loop {
            let block;
            (block, rest) = self.interrupt.run(move || {
                let mut block = Vec::new();
                rest.by_ref().take(BLOCK).read_to_end(&mut block)?;
                io::Result::Ok((block, rest))
            })??;
            if block.is_empty() {
                return Ok(());
            }
            file.write_all(&block)?;
        }
    }
}

fn failed(url: &str, error: &ureq::Error) -> anyhow::Error {
    anyhow::anyhow!(
        "{url}: {error}; check the name and the network, or set HF_TOKEN if it is gated"
    )
}

/// The file appears whole or not at all.
fn save(path: &Path, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
    let write = || {
        let folder = path.parent().context("it has no folder")?;
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        fill(file.as_file_mut())?;
        file.as_file().sync_all()?;
        anyhow::Ok(file.persist(path).map(drop)?)
    };
    write().with_context(|| format!("cannot save {}", path.display()))
}
