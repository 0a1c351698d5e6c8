//! The manager over a real disk: killed, overfilled, damaged and short of descriptors.
#![cfg(test)]

use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::{fs::MetadataExt, process::ExitStatusExt},
    path::Path,
    process::{Command, Stdio},
};

use kvrack::{Namespace, Wait};
use kvrack_tests::prompts::{CHUNKS, load, open, store};

const WRITER: &str = env!("CARGO_BIN_EXE_writer");

/// Kills a writer in the middle of its work, and gives the last prompt that it had flushed.
fn write_until_killed(folder: &Path, capacity: &str, first: u32, flushes: usize) -> u32 {
    let mut writer = Command::new(WRITER);
    writer.arg(folder).args([capacity, &first.to_string(), "1000000"]).stdout(Stdio::piped());
    let mut writer = writer.spawn().unwrap();
    let mut lines = BufReader::new(writer.stdout.take().unwrap()).lines().map(Result::unwrap);
    let seen = lines.nth(flushes - 1).unwrap();
    // More work for a later round, so that the kills fall at different points between two flushes.
    std::hint::black_box((0..first * 500).fold(0_u32, u32::wrapping_add));
    writer.kill().unwrap();
    assert_eq!(writer.wait().unwrap().signal(), Some(9));
    lines.last().unwrap_or(seen).parse().unwrap()
}

/// What `du` says.
fn allocated(folder: &Path) -> u64 {
    let files = fs::read_dir(folder.join("chunks")).unwrap();
    files.map(|file| file.unwrap().metadata().unwrap().blocks() * 512).sum()
}

#[tokio::test]
async fn all_that_was_flushed_survives_kill_9_and_the_rest_is_right_or_a_miss() {
    let (folder, mut next) = (tempfile::tempdir().unwrap(), 0);
    for round in 0..12 {
        let flushed = write_until_killed(folder.path(), "1GiB", next, 1 + round % 3);
        let manager = open(folder.path(), "1GiB").await.unwrap();
        for prompt in 0..flushed + 10 {
            let loaded = load(&manager, prompt).await.unwrap();
            assert!(loaded == CHUNKS || prompt > flushed, "prompt {prompt} of {flushed} flushed");
        }
        manager.close().await.unwrap();
        next = flushed + 1;
    }
}

#[tokio::test]
async fn a_full_tier_keeps_to_its_capacity_through_kills_and_then_to_a_smaller_one() {
    let (folder, mut flushed) = (tempfile::tempdir().unwrap(), 0);
    // About five times the capacity.
    for _ in 0..5 {
        flushed = write_until_killed(folder.path(), "16MiB", flushed + 1, 8);
        assert!(allocated(folder.path()) <= 16 << 20);
    }
    let manager = open(folder.path(), "8MiB").await.unwrap();
    let used = manager.status().await.unwrap().tiers[1].used_bytes;
    assert!(7 << 20 < used && used <= 8 << 20 && allocated(folder.path()) <= 8 << 20, "{used}");
    assert_eq!(load(&manager, flushed).await, Ok(CHUNKS));
    assert_eq!(load(&manager, 1).await, Ok(0));
    let report = &manager.verify(|_, _| {}).await.unwrap()[0];
    assert_eq!((report.damaged, report.missing, report.unreadable), (0, 0, 0));
    assert!(report.bytes <= allocated(folder.path()));
}

#[tokio::test]
async fn going_from_4_kib_to_32_mib_chunks_in_a_full_tier_evicts_no_more_than_it_must() {
    let folder = tempfile::tempdir().unwrap();
    let disk = serde_json::json!({"type": "disk", "capacity": "100MiB", "eviction": "lru", "options": {"path": folder.path().join("chunks")}});
    let config = kvrack::Config::from_value(serde_json::json!({"tiers": [disk]})).unwrap();
    let manager = kvrack::builder(config).open().await.unwrap();
    let namespace = Namespace::builder("model").chunk_tokens(1).build().unwrap();
    let small: Vec<_> = (0..3200).map(|prompt| namespace.chain(&[prompt; 8]).unwrap()).collect();
    for chain in &small {
        manager.put(chain, &[[1; 4096]; 8], Wait::ForRoom).await.unwrap();
    }
    let mut kept = Vec::new();
    for chain in small.iter().skip(1000).step_by(3) {
        kept.push((chain, manager.lookup(chain).await.chunks()));
    }
    let (large, mut chunks) =
        (namespace.opaque(["a", "b"]).unwrap(), [2, 3].map(|it| vec![it; 32 << 20]));
    assert_eq!(manager.put(&large, &chunks, Wait::ForRoom).await, Ok(2));
    manager.flush().await.unwrap();

    assert!(allocated(folder.path()) <= 100 << 20);
    chunks.reverse();
    assert_eq!(manager.lookup(&large).await.read_into(&mut chunks).await, Ok(2));
    assert!(chunks[0] == vec![2; 32 << 20] && chunks[1] == vec![3; 32 << 20]);
    for (chain, before) in kept {
        assert_eq!((before, manager.lookup(chain).await.chunks()), (8, 8));
    }
}

#[tokio::test]
async fn noise_in_the_files_gives_misses_and_the_chunks_can_be_stored_again() {
    let folder = tempfile::tempdir().unwrap();
    let manager = open(folder.path(), "64MiB").await.unwrap();
    for prompt in 0..40 {
        store(&manager, prompt).await.unwrap();
    }
    manager.close().await.unwrap();
    for file in fs::read_dir(folder.path().join("chunks")).unwrap().map(|it| it.unwrap().path()) {
        let mut bytes = fs::read(&file).unwrap();
        let step = bytes.len() / 20 + 1;
        bytes.iter_mut().skip(step).step_by(step).for_each(|byte| *byte ^= 1);
        fs::write(file, bytes).unwrap();
    }

    let manager = open(folder.path(), "64MiB").await.unwrap();
    let mut lost = 0;
    for prompt in 0..40 {
        while load(&manager, prompt).await.unwrap() < CHUNKS {
            lost += 1;
            assert!(lost < 100);
            store(&manager, prompt).await.unwrap();
        }
    }
    assert!(lost > 10, "{lost}");
}

#[test]
fn a_long_run_needs_few_descriptors() {
    let folder = tempfile::tempdir().unwrap();
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -n 32 && exec \"$@\"", "sh", WRITER]);
    let output = limited.arg(folder.path()).args(["16MiB", "0", "500"]).output().unwrap();
    assert!(output.status.success() && output.stdout.ends_with(b"\n499\n"), "{output:?}");
}
