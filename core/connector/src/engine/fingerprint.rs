//! Tells one set of weights from another in milliseconds, wherever and whenever they were copied.

use std::{
    fs::{self, File},
    io,
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use kvrack_backend::{Error, Result};
use serde_json::Value;
use sha2::{Digest, Sha256};

const WEIGHTS: [&str; 6] = ["safetensors", "bin", "pt", "pth", "gguf", "tensors"];
/// What a trainer leaves beside the weights.
const TRAINING: [&str; 4] = ["training_args", "optimizer", "scheduler", "scaler"];
/// Files up to this size are read whole.
const SMALL: u64 = 4 << 20;
const SAMPLE: u64 = 1024;
/// The limit that the safetensors format sets.
const MAX_HEADER: u64 = 100_000_000;

/// A hash of a model's or an adapter's folder, or of one file. It is `None` if there are no weights.
///
/// It covers the configs, the model's own code, every tensor's header, and three samples of each
/// tensor. Training changes those. An edit to a few rows of a large tensor may not.
pub fn fingerprint(path: &Path) -> Result<Option<String>> {
    let blame = |error: io::Error, path: &Path| {
        Error::from(error).context(format_args!("reading {} to identify it", path.display()))
    };
    let files = if path.is_dir() {
        files(path).map_err(|error| blame(error, path))?
    } else {
        vec![path.into()]
    };
    if !files.iter().any(|file| has_extension(file, &WEIGHTS)) {
        return Ok(None);
    }
    let mut digest = Sha256::new();
    for file in &files {
        sample(file, &mut digest).map_err(|error| blame(error, file))?;
    }
    Ok(Some(digest.finalize().iter().take(16).map(|byte| format!("{byte:02x}")).collect()))
}

fn has_extension(file: &Path, extensions: &[&str]) -> bool {
    file.extension().is_some_and(|found| extensions.iter().any(|extension| found == *extension))
}

fn files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_config = (name.ends_with("config.json") || name == "params.json")
            && !["tokenizer_config.json", "generation_config.json"].contains(&&*name);
        let is_training = TRAINING.iter().any(|stem| path.file_stem() == Some(stem.as_ref()));
        let is_weights = has_extension(&path, &WEIGHTS) && !is_training;
        if (is_config || name.ends_with(".py") || is_weights) && path.is_file() {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}

fn sample(path: &Path, digest: &mut Sha256) -> io::Result<()> {
    let file = File::open(path)?;
    let len = file.metadata()?.len();
    digest.update(len.to_le_bytes());
    if len <= SMALL {
        digest.update(read(&file, 0..len)?);
        return Ok(());
    }
    let tensors = has_extension(path, &["safetensors"]).then(|| tensors(&file, len)).flatten();
    let samples: Vec<_> = match tensors {
        Some((header, tensors)) => {
            digest.update(header);
            tensors.into_iter().flat_map(|tensor| spread(tensor, 3)).collect()
        }
        None => spread(0..len, SMALL / SAMPLE).collect(),
    };
    for range in samples {
        digest.update(read(&file, range)?);
    }
    Ok(())
}

/// A safetensors file's header, and where its tensors are.
fn tensors(file: &File, len: u64) -> Option<(Vec<u8>, Vec<Range<u64>>)> {
    let size = u64::from_le_bytes(read(file, 0..8).ok()?.try_into().ok()?);
    let data = (size <= MAX_HEADER).then(|| 8 + size)?;
    let header = read(file, 8..data).ok()?;
    let entries: Value = serde_json::from_slice(&header).ok()?;
    let place = |entry: &Value| {
        let at = |index: usize| entry.get("data_offsets")?.get(index)?.as_u64()?.checked_add(data);
        Some(at(0)?..at(1)?).filter(|range| range.start <= range.end && range.end <= len)
    };
    let mut tensors: Vec<_> = entries.as_object()?.values().filter_map(place).collect();
    tensors.sort_by_key(|tensor| (tensor.start, tensor.end));
    Some((header, tensors))
}

/// Samples at even steps from one end of `range` to the other.
fn spread(range: Range<u64>, count: u64) -> impl Iterator<Item = Range<u64>> {
    let each = SAMPLE.min(range.end - range.start);
    let step = (range.end - range.start - each) / (count - 1);
    (0..count).map(move |index| range.start + index * step).map(move |start| start..start + each)
}

fn read(file: &File, range: Range<u64>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    file.read_exact_at(&mut bytes, range.start)?;
    Ok(bytes)
}
