//! Pages in the files of an `mmap` tier, across restarts.

use std::{fs, ops::Range, os::unix::fs::FileExt, path::Path};

use kvrack_backend::Hint;
use kvrack_manager::Scope;
use serde_json::json;

use crate::rig::*;

/// A tier with the 2,000-token prompt in it.
async fn filled() -> Rig {
    let mut rig = Rig::new(64, 0);
    let options = json!({"path": rig.folder.path().join("pages")});
    rig.tier = json!({"type": "mmap", "capacity": "1MiB", "options": options});
    let (manager, cache) = rig.open().await;
    serve(&cache, &prompt(2000)).await;
    manager.close().await.unwrap();
    rig
}

/// Where this process has mapped the files under `folder`.
fn mappings(folder: &Path) -> Vec<Range<usize>> {
    let (maps, folder) = (fs::read_to_string("/proc/self/maps").unwrap(), folder.to_str().unwrap());
    let range = |line: &str| {
        let mut ends = line.split(['-', ' ']).map(|it| usize::from_str_radix(it, 16).unwrap());
        ends.next().unwrap()..ends.next().unwrap()
    };
    maps.lines().filter(|line| line.contains(folder)).map(range).collect()
}

/// Flips a bit on disk, `offset` bytes into the page that starts at this position of the prompt.
fn flip(rig: &Rig, position: u32, offset: usize) {
    let start: Vec<_> = (1000 + position..).take(8).flat_map(u32::to_le_bytes).collect();
    for entry in fs::read_dir(rig.folder.path().join("pages")).unwrap() {
        let path = entry.unwrap().path();
        let bytes = fs::read(&path).unwrap();
        if let Some(block) = bytes.chunks(64).position(|block| block.starts_with(&start)) {
            let (file, at) = (fs::File::options().write(true).open(path), block * 64 + offset);
            return file.unwrap().write_all_at(&[bytes[at] ^ 1], at as u64).unwrap();
        }
    }
    panic!("no file has the page at {position}");
}

#[tokio::test]
async fn after_a_restart_all_but_the_last_token_is_reused_in_place() {
    let rig = filled().await;
    let (manager, cache) = rig.open().await;
    let sequence = find(&cache, SALT, &prompt(1999)).await;
    assert_eq!((sequence.len(), manager.status().await.unwrap().pool.used_bytes), (1999, 0));
    let mappings = mappings(&rig.folder.path().canonicalize().unwrap());
    let is_mapped = |bytes: &[u8]| mappings.iter().any(|it| it.contains(&bytes.as_ptr().addr()));
    let (pages, _) = sequence.pages(1).unwrap();
    assert_eq!(pages.iter().filter(|it| is_mapped(it.keys) && is_mapped(it.values)).count(), 32);

    sequence.hint(Hint::Purge).await.unwrap();
    check(rig.geometry, &sequence, SALT);
    manager.close().await.unwrap();
    drop((manager, cache));
    check(rig.geometry, &sequence, SALT);
}

#[tokio::test]
async fn a_flipped_bit_on_disk_ends_the_match_at_its_page_until_that_is_stored_again() {
    // In a page's rows, in its tokens, and in the rows of the tail.
    for (position, offset) in [(640, 1000), (640, 5), (1984, 300)] {
        let rig = filled().await;
        flip(&rig, position, offset);
        let (manager, cache) = rig.open().await;
        assert_eq!(matched(&cache, &prompt(1999)).await, position as usize);
        assert_eq!(manager.status().await.unwrap().tiers[0].damaged_chunks, 1);
        serve(&cache, &prompt(2000)).await;
        manager.flush().await.unwrap();
        assert_eq!(matched(&cache, &prompt(1999)).await, 1999);
    }
}

#[tokio::test]
async fn pages_that_a_sequence_holds_are_not_written_over_once_they_are_cleared() {
    let rig = filled().await;
    let (manager, cache) = rig.open().await;
    let held = find(&cache, SALT, &prompt(1999)).await;
    manager.clear(Scope::All).await.unwrap();
    for first in 0..12 {
        serve(&cache, &[vec![first], prompt(1999)].concat()).await;
        manager.flush().await.unwrap();
    }
    assert_eq!(matched(&cache, &prompt(1999)).await, 0);
    check(rig.geometry, &held, SALT);
}
