//! cuFile's limits are kept, and its failures cost no more than they must.

use kvrack::{Config, Namespace, Wait};
use serde_json::json;

use crate::{
    rig::{Disk, KIB, MIB, assert_says, folder, samples},
    stand_in::{factory, library, turn},
};

const LEN: usize = 16 * KIB;

#[test]
fn pieces_go_in_batches_within_the_limits_and_closing_lets_go_of_everything() {
    let ((_turn, knobs), folder) = (turn(), folder());
    let disk = Disk::open(&folder, 64 * MIB);
    let (small, large) = (samples(0..300, LEN), samples([300], 17 * MIB));
    disk.put(&small);
    assert_eq!(knobs.submissions.get(), 3);
    disk.put(&large);
    disk.assert_holds(&[small, large].concat());
    disk.close();
    assert_eq!((knobs.files.get(), knobs.batches.get()), (0, 0));
}

#[test]
fn short_counts_and_batches_that_fail_cost_no_record() {
    let (_turn, knobs) = turn();
    for (knob, value) in [
        (&knobs.most_per_call, 4096),
        (&knobs.set_up_error, 5039),
        (&knobs.submit_error, 5035),
        (&knobs.failed_polls, 20),
    ] {
        let folder = folder();
        knob.set(value);
        let disk = Disk::open(&folder, MIB);
        disk.put(&samples(0..10, LEN));
        disk.assert_holds(&samples(0..10, LEN));
        knob.set(0);
    }
}

#[tokio::test]
async fn a_batch_that_is_refused_with_dma_fails_keeps_its_buffers_and_is_the_last() {
    let ((_turn, knobs), folder) = (turn(), folder());
    knobs.direct_storage.set(1 << 4);
    let options = json!({"path": folder.path().join("chunks"), "cufile": library()});
    let tier = json!({"type": "gds", "capacity": "8MiB", "options": options});
    let config = Config::from_value(json!({"state_dir": folder.path(), "tiers": [tier]}));
    let manager = kvrack::Manager::builder(config.unwrap()).backend(factory());
    let manager = manager.open().await.unwrap();
    let chain = Namespace::builder("m").chunk_tokens(1).build().unwrap().chain(&[1; 3]).unwrap();
    let (chunks, mut loaded) = ([1, 2, 3].map(|byte| [byte; LEN]), [[0; LEN]; 3]);
    manager.put(&chain, &chunks, Wait::ForRoom).await.unwrap();
    manager.flush().await.unwrap();

    knobs.submit_error.set(5035);
    knobs.submissions.set(0);
    assert_eq!(manager.lookup(&chain).await.read_into(&mut loaded).await, Ok(0));
    assert_eq!(manager.lookup(&chain).await.read_into(&mut loaded).await, Ok(3));
    assert!(loaded == chunks);
    let status = manager.status().await.unwrap();
    assert_eq!((status.pool.used_bytes, knobs.submissions.get()), (3 * LEN as u64, 1));
    assert!(status.tiers[0].last_error.as_ref().unwrap().contains("a batch was refused"));
    manager.close().await.unwrap();
    assert_eq!((knobs.files.get(), knobs.registrations.get()), (1, 1));
}

#[test]
fn a_piece_that_fails_spares_the_rest_of_its_batch_and_says_why() {
    let ((_turn, knobs), folder) = (turn(), folder());
    let (disk, records) = (Disk::open(&folder, MIB), samples(0..10, LEN));
    disk.put(&records);
    knobs.bad_offset.set(8 * LEN as i64);
    for (errno, reason) in [(libc::EIO, "Input/output error"), (5019, "options.direct")] {
        knobs.bad_errno.set(errno.into());
        let mut results = disk.get(&records);
        assert_says(&results.remove(8).unwrap_err(), &["reading record", reason]);
        assert_eq!(results, vec![Ok(true); 9]);
    }
}

#[test]
fn a_refusal_at_the_start_has_the_fix_and_leaves_the_folder_usable() {
    let ((_turn, knobs), folder) = (turn(), folder());
    for (knob, code, parts) in [
        (&knobs.open_error, 5001, ["starting cuFile", "load the nvidia-fs module"]),
        (&knobs.open_error, 5999, ["cuFile error 5999", "CUFILE_LOGFILE_PATH"]),
        (&knobs.file_error, 5027, ["options.path: ", "mount /run/udev"]),
        (&knobs.file_error, 5008, ["options.path: ", "does not support this file system"]),
    ] {
        knob.set(code);
        assert_says(&Disk::refusal(json!({"path": folder.path(), "cufile": library()})), &parts);
        knob.set(0);
    }
    knobs.open_error.set(5026);
    assert!(Disk::open(&folder, MIB).notices().contains("is in compatibility mode"));
    knobs.direct_storage.set(1 << 4);
    assert!(Disk::open(&folder, MIB).notices().contains("is not in compatibility mode"));
}

#[tokio::test]
async fn two_tiers_share_the_pools_registration_and_work_without_one() {
    let (_turn, knobs) = turn();
    for memory_error in [0, 5036] {
        knobs.memory_error.set(memory_error);
        let folder = folder();
        let tiers = ["a", "b"].map(|name| {
            let options = json!({"path": folder.path().join(name), "cufile": library()});
            json!({"type": "gds", "name": name, "capacity": "8MiB", "options": options})
        });
        let config = Config::from_value(json!({"state_dir": folder.path(), "tiers": tiers}));
        let manager = kvrack::Manager::builder(config.unwrap()).backend(factory());
        let manager = manager.open().await.unwrap();
        let chain =
            Namespace::builder("m").chunk_tokens(1).build().unwrap().chain(&[1; 3]).unwrap();
        let (chunks, mut loaded) = ([1, 2, 3].map(|byte| [byte; LEN]), [[0; LEN]; 3]);
        manager.put(&chain, &chunks, Wait::ForRoom).await.unwrap();
        manager.flush().await.unwrap();
        assert_eq!(manager.lookup(&chain).await.read_into(&mut loaded).await, Ok(3));
        assert!(loaded == chunks);
        assert_eq!(knobs.unregistered_bytes.get() == 0, memory_error == 0);
        manager.close().await.unwrap();
        assert_eq!(knobs.registrations.get(), 0);
    }
}
