//! What holds for each of NIXL's plugins.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    path::Path,
    thread,
    time::Duration,
};

use kvrack::{Config, Namespace, Wait};
use kvrack_backend::{ErrorKind, Factory, Key, Record, Settings};
use kvrack_loader::Plugin;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::{
    rig::{Disk, KIB, MIB, assert_says, file, folder, record, samples, truncate},
    subject::{engines, factory},
};
use crate::is_alone;

fn at(path: impl AsRef<Path>, mut options: Value) -> Value {
    options["path"] = json!(path.as_ref());
    options
}

async fn assert_conforms(factory: &dyn Factory, options: Value) {
    let folder = folder();
    let settings = Settings::new("nvme", Some(64 << 20), at(&folder, options));
    kvrack_conformance::run(factory, &settings).await.assert_passed();
}

#[tokio::test(flavor = "multi_thread")]
async fn it_conforms() {
    for options in engines() {
        assert_conforms(&factory(), options).await;
    }
}

#[tokio::test]
async fn it_conforms_as_a_plugin() {
    let plugin = Plugin::load(&kvrack_tests::plugin("kvrack-plugin-nixl")).unwrap();
    assert_conforms(&plugin, engines().remove(0)).await;
}

#[test]
fn more_than_the_queue_holds_goes_through_to_several_folders() {
    for mut options in engines() {
        let folders = [folder(), folder()];
        options["path"] = json!([folders[0].path(), folders[1].path()]);
        let disk = Disk::open_with(options, 128 * MIB).unwrap();
        let records = [samples(0..300, 5 * KIB), samples(300..308, 9 * MIB + 1)].concat();
        disk.put(&records);
        disk.assert_holds(&records);
    }
}

#[test]
fn one_buffer_can_be_written_under_many_keys_at_once() {
    let folder = folder();
    let disk = Disk::open(&folder, 64 * MIB);
    let Record { header, payload, .. } = record((0, 100 * KIB));
    let under = |key| Record { key, header: header.clone(), payload: payload.clone() };
    let keys = (1..100).map(|byte| Key::new([byte; 32])).chain([record((0, 1)).key]);
    let results = disk.runtime.block_on(disk.backend.put(keys.map(under).collect()));
    assert_eq!(results, vec![Ok(()); 100]);
    assert_eq!(disk.get(&[(0, 100 * KIB)]), [Ok(true)]);
}

#[test]
fn a_read_of_which_only_the_last_request_is_past_the_end_is_damage() {
    let (folder, records) = (folder(), samples(0..1, 9 * MIB));
    let disk = Disk::open(&folder, 64 * MIB);
    disk.put(&records);
    truncate(&file(&folder, "data"), 8 * MIB);
    assert_eq!(disk.get(&records).remove(0).unwrap_err().kind(), ErrorKind::Damaged);
}

/// Writes of this process end at `bytes`, even inside a longer file.
#[allow(unsafe_code)]
fn limit_files_to(bytes: libc::rlim_t) {
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: no handler is installed, and the limit is read during the call.
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        assert_eq!(libc::setrlimit(libc::RLIMIT_FSIZE, &raw const limit), 0);
    }
}

#[test]
fn a_short_write_fails_alone_and_the_next_one_works() {
    if !is_alone(module_path!(), "a_short_write_fails_alone_and_the_next_one_works") {
        return;
    }
    for options in engines() {
        let folder = folder();
        let disk = Disk::open_with(at(&folder, options), 64 * MIB).unwrap();
        // These leave their room in the file, so that it is the write that meets the limit.
        let (old, new) = (samples(0..4, 64 * KIB), samples(4..8, 64 * KIB));
        disk.put(&old);
        disk.remove(&old);
        disk.flush();

        limit_files_to(160 << 10);
        let results = disk.try_put(&new);
        limit_files_to(libc::RLIM_INFINITY);
        assert_eq!(results[..2], [Ok(()), Ok(())]);
        for result in &results[2..] {
            assert_says(result.as_ref().unwrap_err(), &["writing record", "NIXL", "check the disk"]);
        }
        disk.assert_holds(&new[..2]);
        disk.put(&new[2..]);
        disk.assert_holds(&new);
    }
}

#[tokio::test]
async fn each_segment_and_each_file_is_registered_once() {
    if !is_alone(module_path!(), "each_segment_and_each_file_is_registered_once") {
        return;
    }
    let (folder, log) = (folder(), NamedTempFile::new().unwrap());
    let logger = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).without_time();
    logger.with_writer(File::create(&log).unwrap()).init();
    let mut options = engines().remove(0);
    options["path"] = json!([folder.path().join("a"), folder.path().join("b")]);
    let config = Config::from_value(json!({
        "state_dir": folder.path().join("state"),
        "pool": {"staging": "32MiB"},
        "tiers": [{"type": "nixl", "capacity": "128MiB", "options": options}],
    }));
    let manager = kvrack::builder(config.unwrap()).backend(factory()).open().await.unwrap();

    let namespace = Namespace::builder("m").chunk_tokens(1).build().unwrap();
    let chain = namespace.chain(&[1; 100]).unwrap();
    let chunks: Vec<_> = (0..100).map(|fill| vec![fill; MIB]).collect();
    manager.put(&chain, &chunks, Wait::ForRoom).await.unwrap();
    manager.flush().await.unwrap();
    let mut loaded = vec![vec![0; MIB]; 100];
    assert_eq!(manager.lookup(&chain).await.read_into(&mut loaded).await.unwrap(), 100);
    assert!(loaded == chunks);
    manager.close().await.unwrap();

    let log = fs::read_to_string(&log).unwrap();
    let lines = |what| log.lines().filter(|line| line.contains(what)).collect::<Vec<_>>();
    let segments = lines("registered segment");
    assert!(!segments.is_empty() && BTreeSet::from_iter(&segments).len() == segments.len(), "{log}");
    assert_eq!((lines("a data file").len(), lines("a loose buffer").len()), (2, 0), "{log}");
}

/// For each other thread, whether it sleeps and how often it has left the CPU.
fn other_threads() -> BTreeMap<String, Vec<String>> {
    let own = fs::canonicalize("/proc/thread-self").unwrap();
    let tasks = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    let read = |task: &Path| {
        let status = fs::read_to_string(task.join("status")).unwrap_or_default();
        let tells = |it: &&str| ["Name:", "State:", "ctxt_switches"].iter().any(|of| it.contains(of));
        (task.display().to_string(), status.lines().filter(tells).map(str::to_owned).collect())
    };
    tasks.filter(|task| task.file_name() != own.file_name()).map(|task| read(&task)).collect()
}

#[test]
fn when_idle_no_thread_wakes_and_nothing_listens() {
    if !is_alone(module_path!(), "when_idle_no_thread_wakes_and_nothing_listens") {
        return;
    }
    let sockets = || {
        let links = fs::read_dir("/proc/self/fd").unwrap().map(|it| it.unwrap().path().read_link());
        links.flatten().filter(|link| link.to_string_lossy().starts_with("socket:")).count()
    };
    let (folder, records, sockets_before) = (folder(), samples(0..20, MIB), sockets());
    let disk = Disk::open(&folder, 64 * MIB);
    disk.put(&records);
    disk.assert_holds(&records);
    assert_eq!(sockets(), sockets_before);

    // The window outlasts NIXL's idle periods. A slow machine only needs more tries to settle.
    let is_still = |_| {
        let before = other_threads();
        thread::sleep(Duration::from_millis(250));
        let is_asleep = |lines: &Vec<String>| lines.iter().any(|it| it.contains("(sleeping)"));
        before.values().all(is_asleep) && other_threads() == before
    };
    assert!(format!("{:?}", other_threads()).contains("kvrack-nixl"));
    assert!((0..40).any(is_still), "{:#?}", other_threads());
}
