//! Tiers under `encryption`, the change of its keys, and migration.

use std::sync::Arc;

use futures_util::FutureExt;
use kvrack_backend::{Backend, BufferMut, ErrorKind, Factory, Header, Key, Read, Record, Settings};
use kvrack_manager::Migrated;
use kvrack_mock::{Fault, Mock, Op};
use serde_json::{Value, json};

use crate::{
    clearing::{chain_of_tenant, tenant},
    compression::compressed,
    rig::*,
    shared::{fleet, put_all, store},
};

/// The mock as one who can read and write the store sees it.
struct Outside(Arc<dyn Backend>);

impl Outside {
    async fn of(mock: &Mock) -> Self {
        Self(mock.open(&Settings::new("slow", None, json!({}))).await.unwrap())
    }

    async fn read(&self, key: Key) -> (Vec<u8>, Vec<u8>) {
        let read = Read { key, into: BufferMut::zeroed(2 * PAGE) };
        let mut found = self.0.get(vec![read]).await.remove(0).unwrap().unwrap();
        (found.header.as_bytes().into(), found.buffer.bytes_mut().unwrap()[..found.len].into())
    }

    /// With a right checksum, which needs no key.
    async fn write(&self, key: Key, (mut header, payload): (Vec<u8>, Vec<u8>)) {
        let (body, sum) = header.split_last_chunk_mut().unwrap();
        *sum = kvrack_kernels::checksum(&[key.as_bytes(), body]).to_le_bytes();
        let record = Record { key, header: Header::new(&header).unwrap(), payload: payload.into() };
        assert_eq!(self.0.put(vec![record]).await, [Ok(())]);
    }
}

async fn refusal(rig: &Rig) -> String {
    let before = rig.slow.keys();
    let error = rig.builder(&[slow(MIB)]).open().await.unwrap_err();
    assert_eq!(rig.builder(&[slow(MIB)]).probe().await.unwrap_err().kind(), error.kind());
    pass(100).await;
    assert_eq!((error.kind(), rig.slow.keys()), (ErrorKind::Incompatible, before));
    error.to_string()
}

/// The converted, the erased and the kept.
async fn migrate(rig: &Rig, tier: Value, erases: bool) -> [u64; 3] {
    let [Migrated { converted_chunks, erased_chunks, kept_chunks, .. }] =
        rig.builder(&[tier]).migrate(erases, |_, _| {}).await.unwrap()[..]
    else {
        panic!()
    };
    [converted_chunks, erased_chunks, kept_chunks]
}

#[tokio::test(start_paused = true)]
async fn ten_thousand_altered_records_give_only_misses() {
    const PROMPTS: u32 = 1250;
    let mut random = fastrand::Rng::with_seed(19);
    for round in 0..8 {
        let (rig, tier) =
            if round % 2 == 0 { (Rig::new(), slow(32 * MIB)) } else { (fleet(), store()) };
        let tiers = [if round % 4 < 2 { tier } else { compressed(tier) }];
        let rig = Rig { keys: "k", ..rig };
        let mut manager = rig.open(&tiers).await;
        for prompt in 0..PROMPTS {
            put(&manager, &chain(prompt, 1), 500).await;
        }
        manager.flush().await.unwrap();
        assert_eq!(get(&manager, &chain(0, 1), 500).await, 1);

        let (outside, names) = (Outside::of(&rig.slow).await, records(&rig.slow));
        assert_eq!(names.len(), PROMPTS as usize);
        let mut previous = outside.read(names[names.len() - 1]).await;
        for name in names {
            let sound = outside.read(name).await;
            let (mut header, mut payload) = sound.clone();
            let (at, bit) = (random.usize(..payload.len() - 1), 1 << random.u8(..8));
            match random.u8(..6) {
                // Bytes 4 to 7 name the key, and an unknown one stops a start.
                0 => {
                    header[random.choice((0..4).chain(8..184).collect::<Vec<_>>()).unwrap()] ^= bit
                }
                1 => payload[at] ^= bit,
                2 => payload.truncate(at + 1),
                3 => payload.push(bit),
                4 => payload = previous.1,
                _ => (header, payload) = previous,
            }
            outside.write(name, (header, payload)).await;
            previous = sound;
        }
        // Half of the managers meet them in a scan or a lookup, and the others in a load.
        if round < 4 {
            manager.close().await.unwrap();
            manager = rig.open(&tiers).await;
        }
        for prompt in 0..PROMPTS {
            assert_eq!(get(&manager, &chain(prompt, 1), 500).await, 0, "round {round}");
        }
        put_all(&manager, &chain(0, 1)).await;
        assert_eq!(get(&manager, &chain(0, 1), PAGE).await, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_plain_record_is_never_served_from_an_encrypted_tier() {
    let (plain, prompt) = (Rig::new(), chain(1, 1));
    plain.cold(&[slow(MIB)], &prompt, PAGE).await.close().await.unwrap();
    let record = Outside::of(&plain.slow).await.read(prompt.keys()[0]).await;

    let rig = Rig { keys: "k", ..Rig::new() };
    rig.cold(&[slow(MIB)], &prompt, PAGE).await.close().await.unwrap();
    for name in [records(&rig.slow)[0], prompt.keys()[0]] {
        Outside::of(&rig.slow).await.write(name, record.clone()).await;
    }
    assert_eq!(hits(&rig.open(&[slow(MIB)]).await, &prompt).await, 0);
    assert_eq!(records(&rig.slow), []);

    let mut shared = fleet();
    put_all(&shared.open(&[store()]).await, &prompt).await;
    shared.keys = "k";
    assert_eq!(hits(&shared.open(&[store()]).await, &prompt).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_missing_or_wrong_key_stops_the_start_before_anything_is_removed() {
    let (mut rig, prompt) = (Rig { keys: "k", ..Rig::new() }, chain(1, 3));
    rig.cold(&[slow(MIB)], &prompt, PAGE).await.close().await.unwrap();
    for keys in ["", "x"] {
        rig.keys = keys;
        let error = refusal(&rig).await;
        assert!(error.contains("key_files") && error.contains("kvrack migrate --clear"), "{error}");
        rig.builder(&[slow(MIB)]).migrate(false, |_, _| {}).await.unwrap_err();
    }
    // The refused starts have not made `state_dir` forget the store's key.
    rig.open(&[cpu(MIB)]).await.clear(tenant("nobody")).await.unwrap();
    rig.keys = "xk";
    let manager = rig.open(&[slow(MIB)]).await;
    assert_eq!(get(&manager, &prompt, PAGE).await, 3);
    put_all(&manager, &chain(2, 2)).await;
    manager.close().await.unwrap();

    rig.keys = "x";
    assert_eq!(migrate(&rig, slow(MIB), true).await, [0, 3, 2]);
    assert_eq!(get(&rig.open(&[slow(MIB)]).await, &chain(2, 2), PAGE).await, 2);
}

#[tokio::test(start_paused = true)]
async fn a_plain_store_stops_the_start_until_it_is_migrated_or_erased() {
    for (erases, done, left) in [(false, [3, 0, 0], 3), (true, [0, 3, 0], 0)] {
        let (mut rig, prompt) = (Rig::new(), chain(1, 3));
        rig.cold(&[slow(MIB)], &prompt, PAGE).await.close().await.unwrap();
        rig.keys = "k";
        let error = refusal(&rig).await;
        assert!(error.contains("3 chunks that are not encrypted; run `kvrack migrate`"), "{error}");
        assert_eq!((migrate(&rig, slow(MIB), erases).await, rig.slow.count(Op::Wipe)), (done, 1));
        assert_eq!(get(&rig.open(&[slow(MIB)]).await, &prompt, PAGE).await, left);
        assert!(!rig.slow.keys().iter().any(|name| prompt.keys().contains(name)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_migration_that_fails_midway_can_be_run_again_and_keeps_the_clears() {
    let (mut rig, a, b) = (Rig::new(), chain_of_tenant("a", 2), chain_of_tenant("b", 30));
    let manager = rig.cold(&[slow(MIB)], &b, PAGE).await;
    put_all(&manager, &a).await;
    let (outside, name) = (Outside::of(&rig.slow).await, a.keys()[0]);
    let record = outside.read(name).await;
    manager.clear(tenant("a")).await.unwrap();
    manager.close().await.unwrap();
    // As a late write leaves it.
    outside.write(name, record).await;

    rig.keys = "k";
    rig.slow.fail_key(Op::Remove, b.keys()[15], Fault::Error);
    rig.builder(&[slow(MIB)]).migrate(false, |_, _| {}).await.unwrap_err();
    rig.slow.heal();
    refusal(&rig).await;
    migrate(&rig, slow(MIB), false).await;
    let manager = rig.with_new_state().open(&[slow(MIB)]).await;
    assert_eq!((hits(&manager, &a).await, get(&manager, &b, PAGE).await), (0, 30));
}

#[tokio::test(start_paused = true)]
async fn a_full_store_moves_to_a_new_key_with_no_loss() {
    let (mut rig, prompt) = (Rig { keys: "o", ..Rig::new() }, chain(1, 20));
    let capacity = 20 * PAGE + 1000;
    let tier = with(slow(capacity), "options", json!({"capacity": bytes(capacity)}));
    let manager = rig.open(std::slice::from_ref(&tier)).await;
    put_all(&manager, &prompt).await;
    manager.close().await.unwrap();
    rig.keys = "no";
    assert_eq!(migrate(&rig, tier.clone(), false).await, [20, 0, 0]);
    rig.keys = "n";
    assert_eq!(get(&rig.open(&[tier]).await, &prompt, PAGE).await, 20);
}

#[tokio::test(start_paused = true)]
async fn a_fleet_rotates_its_key_with_no_loss_and_clears_hold_throughout() {
    for (behind, ahead) in [("o", "on"), ("on", "no"), ("no", "n")] {
        let store_rig = Rig { slow: fleet().slow.giving_headers(), ..Rig::new() };
        let rigs = [behind, ahead].map(|keys| Rig { keys, ..store_rig.with_new_state() });
        for (writer, reader) in [(&rigs[0], &rigs[1]), (&rigs[1], &rigs[0])] {
            let tiers = [cpu(MIB), store()];
            let (writer, reader) = (writer.open(&tiers).await, reader.open(&tiers).await);
            let prompt = chain_of_tenant("a", 40);
            pass(5).await;
            put_all(&writer, &prompt.prefix(30)).await;
            assert_eq!(get(&reader, &prompt, PAGE).await, 30, "{behind} and {ahead}");
            put_all(&reader, &prompt).await;
            assert_eq!(get(&writer, &prompt, PAGE).await, 40, "{behind} and {ahead}");

            writer.clear_shared(tenant("a")).await.unwrap();
            pass(9).await;
            assert_eq!(hits(&reader, &prompt).await, 0, "{behind} and {ahead}");
            assert!(store_rig.slow.keys().len() <= 2, "only the marks are left, under each key");
            writer.close().await.and(reader.close().await).unwrap();
        }
    }
}

/// An engine may poll the manager's futures on its own thread.
#[test]
fn the_codec_runs_only_on_threads_for_blocking_work_however_small_a_chunk_is() {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().max_blocking_threads(1).build().unwrap().block_on(async {
        for (keys, tier, waits) in
            [("", slow(MIB), false), ("k", slow(MIB), true), ("", compressed(slow(MIB)), true)]
        {
            let (rig, old, new) = (Rig { keys, ..Rig::new() }, chain(1, 1), chain(2, 1));
            let manager = rig.open(&[tier]).await;
            put_all(&manager, &old).await;
            let (release, released) = std::sync::mpsc::channel::<()>();
            tokio::task::spawn_blocking(move || released.recv());
            put(&manager, &new, PAGE).await;
            let mut loading = Box::pin(get(&manager, &old, PAGE));
            let mut loaded = None;
            for _ in 0..100 {
                loaded = loaded.or_else(|| (&mut loading).now_or_never());
                tokio::task::yield_now().await;
            }
            assert_eq!((loaded.is_none(), records(&rig.slow).len() == 1), (waits, waits));
            drop(release);
            assert_eq!((manager.flush().await, get(&manager, &old, PAGE).await), (Ok(()), 1));
        }
    });
}
