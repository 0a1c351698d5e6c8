//! Tells a config of LMCache's from one of kvrack's, so that its owner is shown the way.

use kvrack_backend::{Error, Result};

const KEYS: &[&str] = &[
    "cache_policy",
    "chunk_size",
    "enable_nixl",
    "enable_pd",
    "extra_config",
    "gds_path",
    "local_cpu",
    "local_disk",
    "max_local_cpu_size",
    "max_local_disk_size",
    "remote_storage_plugins",
    "remote_url",
];

/// Goes by the words that lines start with, since the file may be a `.env` file, or not parse.
pub(super) fn refuse(text: &str) -> Result<()> {
    let lines = || text.lines().map(|line| line.split('#').next().unwrap_or_default());
    let is_own = |word: &str| ["tiers", "listeners"].iter().any(|it| it.eq_ignore_ascii_case(word));
    let mut keys = lines().filter_map(|line| words(line).find(|word| *word != "export"));
    if keys.any(|key| KEYS.contains(&key) || key.starts_with("LMCACHE_"))
        && !lines().flat_map(words).any(is_own)
    {
        let fix = "convert it with `kvrack import-lmcache FILE > kvrack.yaml`";
        return Err(Error::config(format!("this is a config for LMCache; {fix}")));
    }
    Ok(())
}

fn words(line: &str) -> impl Iterator<Item = &str> {
    line.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}
