//! The arguments that name a prompt, and its keys in each namespace that a server knows of.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Read},
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use clap::builder::NonEmptyStringValueParser;
use kvrack_backend::{Error, Result, did_you_mean};
use kvrack_chunk::with_fields;
use kvrack_connector::engine::{chain_of_text, is_keyed_by_tokens};
use kvrack_manager::{
    Chain, Manager, Namespace,
    service::{self, Fields, Owner},
};
use kvrack_server::Report;
use serde::Deserialize;
use serde_json::Value;

use super::output;

/// More than the 16 Mi tokens that a prompt may have take as JSON.
const MAX_FILE_BYTES: u64 = 256 << 20;

#[derive(clap::Args)]
#[group(id = "prompt")]
pub(super) struct Prompt {
    /// The model, as `kvrack status` names it
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    model: String,
    /// A JSON list of tokens, or the answer of vLLM's /tokenize, or - for standard input
    #[arg(long, value_name = "FILE")]
    tokens: PathBuf,
    /// The tenant's salt, which is a request's cache_salt [default: none]
    #[arg(long, value_name = "SALT")]
    tenant: Option<OsString>,
}

/// A prompt on a running server.
pub(super) struct Located {
    pub(super) manager: Manager,
    pub(super) tokens: Vec<u32>,
    pub(super) salt: Vec<u8>,
    /// The model's namespaces, the latest used first.
    pub(super) known: Vec<Fields>,
    /// Those that a connected client uses, or else the latest.
    pub(super) current: Vec<Fields>,
}

impl Prompt {
    pub(super) async fn locate(self, socket: &Path) -> Result<Located> {
        let tokens = read_tokens(&self.tokens).map_err(|it| it.context(self.tokens.display()))?;
        let manager = crate::connect(socket).await?;
        let mut known = service::of(&manager).namespaces(&self.model).await?;
        if !known.is_empty() && !known.iter().any(is_keyed_by_tokens) {
            return Err(Error::input(format!(
                "the engine of {:?} names its chunks by hashes of its own, as SGLang and LMCache \
                 do, so kvrack cannot find a prompt's",
                self.model
            )));
        }
        known.retain(is_keyed_by_tokens);
        let server = kvrack_server::inspect(socket).await?;
        let Some(latest) = known.first() else { return Err(unknown_model(&self.model, &server)) };
        let mut current = known.clone();
        current.retain(|fields| server.is_in_use(fields));
        if current.is_empty() {
            current.push(latest.clone());
        }
        let salt = self.tenant.unwrap_or_default().into_vec();
        note_tenant(&salt, &server);
        Ok(Located { manager, tokens, salt, known, current })
    }
}

impl Located {
    /// The prompt's keys in each current namespace.
    pub(super) fn chains(&self) -> Result<Vec<Chain>> {
        self.current.iter().map(|fields| self.chain(fields, &self.salt)).collect()
    }

    /// It has no fields, so that the server does not take this command for a user of the namespace.
    pub(super) fn chain(&self, fields: &Fields, salt: &[u8]) -> Result<Chain> {
        let chain = chain_of_text(&Namespace::from_fields(fields, salt)?, &self.tokens)?;
        Ok(with_fields(chain, Fields::new()))
    }
}

/// A prompt is never found under the wrong salt, and nothing else would say that this is why.
fn note_tenant(salt: &[u8], server: &Report) {
    let (tenants, own) = (&server.status.by_tenant, service::tenant_name(Owner::tenant_id(salt)));
    if !tenants.is_empty() && !tenants.iter().any(|tenant| tenant.name == own) {
        output::note(
            "note: the server knows only other tenants; --tenant takes the cache_salt of the \
             requests, and not the name that `kvrack status` shows",
        );
    }
}

fn unknown_model(model: &str, server: &Report) -> Error {
    let names: Vec<_> = server.models.iter().map(String::as_str).collect();
    let advice = match names.is_empty() {
        true => String::new(),
        false => format!(", or correct the name: {}", did_you_mean(model, &names)),
    };
    Error::input(format!(
        "no client has used the model {model:?} with this server; send its engine one request \
         first{advice}"
    ))
}

fn read_tokens(path: &Path) -> Result<Vec<u32>> {
    #[derive(Deserialize)]
    struct Answer {
        tokens: Vec<u32>,
    }

    let unreadable = |error: io::Error| Error::input(format!("cannot be read: {error}"));
    let file: Box<dyn Read> = match path == "-" {
        true => Box::new(io::stdin()),
        false => Box::new(File::open(path).map_err(unreadable)?),
    };
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(Error::input("it is over the limit of 256 MiB"));
    }
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let tokens = match text.trim_start().starts_with('{') {
        true => serde_json::from_str(&text).map(|answer: Answer| answer.tokens),
        false => serde_json::from_str(&text),
    };
    tokens.map_err(|error| {
        let answer: Value = serde_json::from_str(&text).unwrap_or_default();
        if let Some(message) = answer["error"]["message"].as_str() {
            return Error::input(format!("it is vLLM's error {message:?}, and has no tokens"));
        }
        Error::input(format!(
            "{error}; give a JSON list of tokens, such as [1, 2, 3], or the answer of vLLM's /tokenize"
        ))
    })
}
