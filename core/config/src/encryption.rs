//! The `encryption` section, and its key files.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use kvrack_backend::{Error, Options, Result};
use kvrack_chunk::Keyring;
use serde_json::Value;
use zeroize::Zeroizing;

/// A lookup in a shared store may ask once for each.
const MAX_KEYS: usize = 8;
const MIN_KEY_BYTES: usize = 32;
const MAX_KEY_BYTES: usize = 4096;

/// The `encryption` section.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Encryption {
    /// The first seals, and any opens. Without any, nothing is encrypted.
    pub key_files: Vec<PathBuf>,
}

impl Encryption {
    pub(super) fn read(section: Option<&Value>, base_dir: &Path) -> Result<Self> {
        let Some(section) = section else { return Ok(Self::default()) };
        let mut keys = Options::new("encryption", section, base_dir)?;
        let key_files = keys.paths("key_files")?;
        keys.finish()?;
        // A template that has lost its list must not turn encryption off.
        if !(1..=MAX_KEYS).contains(&key_files.len()) {
            let problem = format!("list 1 to {MAX_KEYS} files, or remove `encryption`");
            return Err(keys.error("key_files", problem));
        }
        Ok(Self { key_files })
    }

    /// Reads the files.
    pub fn keyring(&self) -> Result<Keyring> {
        let secrets = self.key_files.iter().map(|path| {
            read_key(path).map_err(|error| {
                Error::config(format!(
                    "encryption.key_files: {}: {error}; name a file that holds a key, such as \
                     `openssl rand -hex 32` writes",
                    path.display()
                ))
            })
        });
        Keyring::new(secrets.collect::<Result<Vec<_>>>()?)
    }
}

/// Hosts must get the same key however its file was saved, so a byte-order mark and the white space
/// around a text do not count.
fn read_key(path: &Path) -> io::Result<Zeroizing<Vec<u8>>> {
    // With room for all of it, no copy is left behind as it grows.
    let mut bytes = Zeroizing::new(Vec::with_capacity(2 * MAX_KEY_BYTES));
    if File::open(path)?.take(MAX_KEY_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_KEY_BYTES {
        return Err(io::Error::other("it is over the limit of 4 KiB"));
    }
    let (text, _, is_binary) = encoding_rs::UTF_8.decode(&bytes);
    let text = Zeroizing::new(text.into_owned());
    let key = match is_binary {
        true => bytes.strip_suffix(b"\n").filter(|it| it.len() >= MIN_KEY_BYTES).unwrap_or(&bytes),
        false => text.trim().as_bytes(),
    };
    match key.len() {
        MIN_KEY_BYTES.. => Ok(Zeroizing::new(key.to_vec())),
        len => {
            Err(io::Error::other(format!("it has {len} bytes, and a key needs {MIN_KEY_BYTES}")))
        }
    }
}
