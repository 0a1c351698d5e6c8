//! Keeps what the eviction policies have learnt, in `state_dir`, from one start to the next.

use std::{fs::File, io::Read, path::Path};

use kvrack_backend::EvictionPolicy;
use kvrack_kernels::checksum;

use crate::{marks::hash_of, state_files::StateFiles};

const MAX_BYTES: usize = 1 << 20;

/// The file of one tier's policy. All of this blocks, and a failure costs only some learning.
#[derive(Clone)]
pub(crate) struct PolicyFile {
    files: StateFiles,
    name: String,
}

impl PolicyFile {
    /// `tier` is whatever tells the tier from any other that uses this `state_dir`.
    pub(crate) fn new(state_dir: &Path, tier: &str, policy: &str) -> Self {
        let files = StateFiles { folder: state_dir.join("policies") };
        Self { files, name: hash_of(&format!("{policy}:{tier}")) }
    }

    pub(crate) fn load_into(&self, policy: &mut dyn EvictionPolicy) {
        let (path, mut bytes) = (self.files.folder.join(&self.name), Vec::new());
        if !path.is_file() {
            return;
        }
        match File::open(&path).and_then(|it| it.take(MAX_BYTES as u64 + 8).read_to_end(&mut bytes))
        {
            Ok(_) => match bytes.split_last_chunk() {
                Some((saved, sum)) if *sum == checksum(&[saved]).to_le_bytes() => {
                    policy.load(saved)
                }
                _ => tracing::warn!("{} is damaged, so its policy starts afresh", path.display()),
            },
            Err(error) => tracing::warn!("{} is passed over: {error}", path.display()),
        }
    }

    pub(crate) fn write(&self, bytes: &[u8]) {
        let summed = [bytes, &checksum(&[bytes]).to_le_bytes()].concat();
        let folder = self.files.folder.display();
        if bytes.len() > MAX_BYTES {
            tracing::warn!("an eviction policy has saved over 1 MiB, which is not kept");
        } else if let Err(error) = self.files.write(&self.name, &summed) {
            tracing::warn!("what an eviction policy has learnt is not kept in {folder}: {error}");
        }
    }
}
