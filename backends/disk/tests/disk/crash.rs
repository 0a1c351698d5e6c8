//! An abrupt end during writes loses nothing that was flushed, and leaves no wrong byte.

use std::{fs, future::poll_fn, pin::pin, task::Poll};

use serde_json::json;

use crate::rig::{Disk, KIB, MIB, file, folder, overwrite, record, samples};

#[test]
fn a_runtime_that_ends_during_writes_leaves_whole_records_or_none() {
    for io in ["auto", "threads"] {
        let folder = folder();
        let disk = Disk::open_with(json!({"path": folder.path(), "io": io}), 64 * MIB).unwrap();
        // The file grows now, so that the first poll of the next put starts its I/O.
        disk.put(&[(0, 8 * MIB)]);
        let backend = disk.backend.clone();
        let records = samples(1..5, 4 * MIB).into_iter().map(record).collect();
        disk.runtime.block_on(async move {
            let mut put = pin!(backend.put(records));
            let _ = poll_fn(|context| Poll::Ready(put.as_mut().poll(context))).await;
        });
        drop(disk);

        let disk = Disk::open(&folder, 64 * MIB);
        let held = disk.scan();
        assert_eq!(held[0], (0, 8 * MIB));
        disk.assert_holds(&held);
    }
}

/// Puts `boot` in the table's mark, in place of this boot.
fn change_boot(table: &std::path::Path, boot: u64) {
    let bytes = fs::read(table).unwrap();
    let (store_id, synced, boot) = (&bytes[16..24], &bytes[1024..1032], boot.to_le_bytes());
    let sum = kvrack_kernels::checksum(&[store_id, synced, &boot]);
    overwrite(table, 1032, &[boot, sum.to_le_bytes()].concat());
}

#[test]
fn only_what_was_flushed_is_listed_after_a_reboot_or_a_failed_sync() {
    let (another_boot, sync_failed) = (77, 1);
    for boot in [another_boot, sync_failed] {
        let (folder, records) = (folder(), samples(0..6, KIB));
        let disk = Disk::open(&folder, MIB);
        disk.put(&records);
        disk.flush();
        // The highest sequence numbers go, and must not be given out again.
        disk.remove(&records[3..]);
        drop(disk);
        Disk::open(&folder, MIB).put(&records[3..]);
        change_boot(&file(&folder, "table"), boot);

        let disk = Disk::open(&folder, MIB);
        assert!(disk.notices().contains("failed sync: 3"), "{}", disk.notices());
        disk.assert_holds(&records[..3]);
        disk.put(&records[3..4]);
        drop(disk);
        Disk::open(&folder, MIB).assert_holds(&records[..4]);
    }
}
