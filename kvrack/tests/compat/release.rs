//! One release's folder of fixtures.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use kvrack::Config;
use serde_json::{Value, json};
use tempfile::TempDir;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures");

pub(crate) struct Release {
    folder: PathBuf,
    _scratch: Option<TempDir>,
}

impl Release {
    /// `v1`, `v2` and so on.
    pub(crate) fn all() -> Vec<Self> {
        let named = (1..).map(|number| Self::named(&format!("v{number}")));
        let all: Vec<_> = named.take_while(|release| release.folder.is_dir()).collect();
        assert!(!all.is_empty() && all.len() == fs::read_dir(FIXTURES).unwrap().count());
        all
    }

    /// Where this build writes: a scratch folder, unless a release is being made.
    pub(crate) fn draft() -> Self {
        if let Ok(name) = env::var("KVRACK_TEST_NEW_FIXTURES") {
            return Self::named(&name);
        }
        let (latest, scratch) = (Self::all().pop().unwrap(), tempfile::tempdir().unwrap());
        fs::copy(latest.path("contents.json"), scratch.path().join("contents.json")).unwrap();
        Self { folder: scratch.path().into(), _scratch: Some(scratch) }
    }

    fn named(name: &str) -> Self {
        Self { folder: Path::new(FIXTURES).join(name), _scratch: None }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// Makes a folder to write in. One that is there is refused, so no fixture is ever replaced.
    pub(crate) fn create(&self, name: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        path
    }

    pub(crate) fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }

    /// A config with this one tier, which is compressed and encrypted as its fixture is.
    pub(crate) fn config(&self, mut tier: Value, state: &Path, key_file: &Path) -> Config {
        let encoding = self.contents("encodings")[text(&tier["type"])].take();
        tier["compression"] = encoding["compression"].clone();
        let mut config = json!({"state_dir": state, "pool": {"staging": "8MiB"}, "tiers": [tier]});
        if let Some(key) = encoding["key"].as_str() {
            fs::write(key_file, key).unwrap();
            config["encryption"] = json!({"key_files": [key_file]});
        }
        Config::from_value(config).unwrap()
    }

    /// What was stored in one kind of fixture, as its author wrote it down.
    pub(crate) fn contents(&self, kind: &str) -> Value {
        self.json("contents.json")[kind].take()
    }
}

/// Copies the files of a folder to a new one, since opening a store writes to it.
pub(crate) fn copy(from: &Path, to: &Path) {
    fs::create_dir(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        fs::write(to.join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
}

#[track_caller]
pub(crate) fn number(value: &Value) -> usize {
    value.as_u64().unwrap() as usize
}

#[track_caller]
pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

#[track_caller]
pub(crate) fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

/// Asserts that `new` says all that `old` does. It may have more fields. Under a key that is
/// `free`, only the types have to agree.
#[track_caller]
pub(crate) fn assert_covers(new: &Value, old: &Value, free: &[&str]) {
    assert_eq!(difference(new, old, Some(free)), None, "\n new: {new}\n old: {old}");
}

/// Where they differ. `free` is `None` below a key that is.
fn difference(new: &Value, old: &Value, free: Option<&[&str]>) -> Option<String> {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => old.iter().find_map(|(key, old)| {
            let free = free.filter(|free| !free.contains(&key.as_str()));
            let rest = new.get(key).map_or(Some(String::new()), |new| difference(new, old, free));
            Some(format!(".{key}{}", rest?))
        }),
        (Value::Array(new), Value::Array(old)) if free.is_none() || new.len() == old.len() => {
            let mut pairs = new.iter().zip(old).enumerate();
            pairs
                .find_map(|(at, (new, old))| Some(format!("[{at}]{}", difference(new, old, free)?)))
        }
        _ if free.is_none() && std::mem::discriminant(new) == std::mem::discriminant(old) => None,
        _ => (new != old).then(String::new),
    }
}
