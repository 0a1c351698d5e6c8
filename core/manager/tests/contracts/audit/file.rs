//! The audit's file: its mode, its rotation, and what happens when it takes no more.

use std::{
    env,
    fs::{self, File, Permissions},
    io::Read,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use kvrack_backend::{Backend, Factory, Key};
use kvrack_cpu::CpuFactory;
use rustix::{
    fs::{CWD, Mode, OFlags},
    process::{Resource, Rlimit, getrlimit, setrlimit},
};
use serde_json::{Value, json};

use super::{
    audited, counts, lines, lines_in, parse,
    wrapper::{settings, wrap},
};
use crate::rig::*;

pub(super) fn make_fifo(path: &Path) {
    rustix::fs::mkfifoat(CWD, path, Mode::RWXU).unwrap();
}

/// A reader that reads nothing until it is asked to.
fn fifo_with_reader(rig: &Rig) -> File {
    let path = rig.state.path().join("log");
    make_fifo(&path);
    let reader =
        rustix::fs::open(&path, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()).unwrap();
    rustix::fs::fcntl_setfl(&reader, OFlags::empty()).unwrap();
    reader.into()
}

async fn open(rig: &Rig) -> Arc<dyn Backend> {
    let tier = audited(rig, cpu(MIB), json!({"exclude": ["close"]}));
    wrap(CpuFactory.open(&settings()).await.unwrap(), with(tier, "timeout", json!("1m")))
}

/// Makes `count` lines, and waits for them: a `cpu` backend works on after a close.
async fn log(backend: &Arc<dyn Backend>, count: usize) {
    backend.contains(vec![Key::new([1; 32]); count]).await;
    backend.close().await.unwrap();
}

/// How many lines are there, and how many are admitted to be lost.
fn account(lines: &[Value]) -> (usize, usize) {
    let lost = lines.iter().filter_map(|line| line["count"].as_u64()).sum::<u64>();
    (lines.iter().filter(|line| line["operation"] == "contains").count(), lost as usize)
}

#[tokio::test]
async fn it_is_appended_to_kept_private_and_followed_through_both_kinds_of_rotation() {
    let rig = Rig::new();
    let (path, old) = (rig.state.path().join("log"), rig.state.path().join("log.1"));
    let state = |path: &Path| {
        (lines_in(path).len(), fs::metadata(path).unwrap().permissions().mode() & 0o777)
    };
    fs::write(&path, "{}\n").unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
    let backend = open(&rig).await;
    log(&backend, 1).await;
    fs::rename(&path, &old).unwrap();
    log(&backend, 3).await;
    assert_eq!([state(&old), state(&path)], [(2, 0o600), (3, 0o600)]);

    File::create(&path).unwrap();
    log(&backend, 4).await;
    assert_eq!(state(&path), (4, 0o600));

    // The path is unusable for now, so the renamed file serves on.
    fs::rename(&path, &old).unwrap();
    fs::create_dir(&path).unwrap();
    log(&backend, 1).await;
    assert_eq!(state(&old), (5, 0o600));
}

#[tokio::test]
async fn tiers_share_a_file_or_a_fifo_without_torn_lines() {
    let write = async |rig: &Rig| {
        let (one, other) = (open(rig).await, open(rig).await);
        tokio::join!(log(&one, 2000), log(&other, 2000));
    };
    let rig = Rig::new();
    write(&rig).await;
    assert_eq!(lines(&rig, "contains").len(), 4000);

    let rig = Rig::new();
    let mut reader = fifo_with_reader(&rig);
    let keeps_it_open = open(&rig).await;
    let reading = thread::spawn(move || std::io::read_to_string(&mut reader).unwrap());
    write(&rig).await;
    drop(keeps_it_open);
    assert_eq!(account(&parse(&reading.join().unwrap())), (4000, 0));
}

#[tokio::test]
async fn a_stalled_fifo_holds_up_nothing_and_hears_later_of_what_it_missed() {
    let rig = Rig::new();
    let mut reader = fifo_with_reader(&rig);
    let backend = open(&rig).await;
    backend.contains(vec![Key::new([1; 32]); 70_000]).await;
    // The thread is now writing far more than the pipe holds.
    let mut text = vec![0];
    reader.read_exact(&mut text).unwrap();
    backend.contains(vec![Key::new([1; 32]); 10]).await;
    drop(backend);
    reader.read_to_end(&mut text).unwrap();
    let lines = parse(str::from_utf8(&text).unwrap());
    assert_eq!(account(&lines), ((1 << 16) + 10, 70_000 - (1 << 16)));
}

#[tokio::test(start_paused = true)]
async fn a_close_gives_up_on_a_stalled_fifo_and_the_status_counts_the_rest() {
    let (rig, chain) = (Rig::new(), chain(1, 1000));
    let _reader = fifo_with_reader(&rig);
    let tier = audited(&rig, cpu(8 * MIB), json!({"exclude": ["scan", "flush", "close"]}));
    let manager = rig.open(&[with(tier, "timeout", json!("200ms"))]).await;
    assert_eq!(put(&manager, &chain, PAGE).await, 1000);
    manager.flush().await.unwrap();
    assert_eq!(get(&manager, &chain, PAGE).await, 1000);
    manager.close().await.unwrap();
    let counts = counts(&manager, "cpu");
    assert!(counts.lost_lines > 0 && counts.lines + counts.lost_lines == 2000, "{counts:?}");
}

/// A limit on the size of files stands in for the disk. It binds a whole process, so the test runs
/// itself again in one of its own.
#[tokio::test]
async fn a_full_disk_tears_no_line_and_the_losses_are_counted() {
    if env::var_os("KVRACK_TEST_FULL_DISK").is_none() {
        let mut again = Command::new("sh");
        again.args(["-c", "trap '' XFSZ; exec \"$0\" a_full_disk_tears_no_line"]);
        again.arg(env::current_exe().unwrap()).env("KVRACK_TEST_FULL_DISK", "1");
        let said = String::from_utf8(again.output().unwrap().stdout).unwrap();
        return assert!(said.contains("ok. 1 passed"), "{said}");
    }
    let (rig, limit) = (Rig::new(), getrlimit(Resource::Fsize));
    let backend = open(&rig).await;
    let overfill = async || {
        setrlimit(Resource::Fsize, Rlimit { current: Some(100_000), ..limit }).unwrap();
        log(&backend, 1000).await;
        setrlimit(Resource::Fsize, limit).unwrap();
    };
    overfill().await;
    log(&backend, 1).await;
    let path = rig.state.path().join("log");
    let (written, lost) = account(&lines_in(&path));
    assert!(lost > 0 && written + lost == 1001, "{written} and {lost}");

    // No line follows these losses.
    overfill().await;
    drop(backend);
    let is_whole = |text: String| {
        let (written, lost) = if text.ends_with('\n') { account(&parse(&text)) } else { (0, 0) };
        written + lost == 2001
    };
    let start = Instant::now();
    while !is_whole(fs::read_to_string(&path).unwrap()) {
        assert!(start.elapsed().as_secs() < 60, "the last losses are not admitted");
        thread::sleep(Duration::from_millis(20));
    }
}
