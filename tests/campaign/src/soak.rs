//! A long run over failing tiers, with clients that stay and clients that are killed.

use std::{
    env,
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
    process::Command,
    time::{Duration, UNIX_EPOCH},
};

use kvrack::{Manager, Namespace, Scope, Status, Wait};
use kvrack_tests::prompts;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    Result, ensure, in_time,
    server::{Process, Rig},
    until,
};

/// The processes that live through the run.
const NAMES: [&str; 4] = ["the server", "client 1", "client 2", "client 3"];

fn tiers() -> Value {
    let faults = json!({"error": 0.02, "short_read": 0.02, "damage": 0.02, "late": 0.0005});
    let flaky = json!({"faults": faults, "late_by": "1s", "seed": fastrand::u32(..)});
    json!([
        {"type": "cpu", "capacity": "8MiB"},
        {"type": "mock", "capacity": "16MiB", "timeout": "500ms", "options": flaky},
        {"type": "mmap", "capacity": "32MiB", "eviction": "lru", "options": {"path": "mmap"}},
        {"type": "disk", "capacity": "64MiB", "options": {"path": "disk"}},
    ])
}

pub(crate) async fn run(rig: &Rig, seconds: u32) -> Result {
    ensure(seconds >= 20, "a soak needs 20 seconds or more")?;
    let (server, operator) = rig.serve(&tiers()).await?;
    let mut processes = [server, spawn_client(rig)?, spawn_client(rig)?, spawn_client(rig)?];
    let mut samples: [Vec<Usage>; NAMES.len()] = Default::default();
    for second in 1..=seconds {
        let doomed = spawn_client(rig)?;
        sleep(Duration::from_secs(1)).await;
        doomed.kill("a short-lived client")?;
        for ((process, samples), name) in processes.iter_mut().zip(&mut samples).zip(NAMES) {
            process.check_alive(name)?;
            samples.push(Usage::of(process)?);
        }
        in_time("the operator's call", disturb(rig, &operator, second)).await??;
    }

    let [server, clients @ ..] = processes;
    drop(clients);
    report(&operator.status().await?)?;
    operator.clear(Scope::All).await?;
    until("leases, queues and the pool to empty", async || {
        let Status { leases, pool, tiers, .. } = operator.status().await?;
        Ok(leases == 0 && pool.used_bytes == 0 && tiers.iter().all(|it| it.queued_bytes == 0))
    })
    .await?;
    server.kill(NAMES[0])?;
    NAMES.iter().zip(&samples).try_for_each(|(name, samples)| check_flat(name, samples))
}

fn spawn_client(rig: &Rig) -> Result<Process> {
    let mut command = Command::new(env::current_exe()?);
    Ok(Process(command.args([&rig.kvrack, &rig.folder]).arg("client").spawn()?))
}

/// Works until it is killed, or its server is gone.
pub(crate) async fn client(rig: &Rig) -> Result {
    let client = kvrack::connect(rig.socket()).await?;
    loop {
        // All clients draw from the same prompts, of which five are new each second.
        let newest = (UNIX_EPOCH.elapsed()?.as_millis() / 200) as u32;
        let prompt = newest.wrapping_sub(fastrand::u32(..=fastrand::u32(..400)));
        in_time("a client's call", act(&client, prompt)).await??;
    }
}

async fn act(client: &Manager, prompt: u32) -> Result {
    match fastrand::u8(..100) {
        0 => drop(client.flush().await),
        1 => drop(client.status().await?),
        2..10 => {
            // An engine's store, in a namespace that is never used again, and a load that it abandons.
            let tenant =
                Namespace::builder("model").chunk_tokens(1).salt(fastrand::u64(..).to_le_bytes());
            let (chain, chunk) =
                (tenant.build()?.chain(&[prompt; 4])?, prompt.to_le_bytes().repeat(999));
            client.put(&chain, &[&chunk; 4], Wait::Never).await?;
            if let Some(first) = client.lookup(&chain).await.load(0..4).next().await {
                ensure(first.bytes()? == chunk, "a tenant's chunk has wrong bytes")?;
            }
        }
        _ => {
            if prompts::load(client, prompt).await? < prompts::CHUNKS {
                prompts::store(client, prompt).await?;
            }
        }
    }
    Ok(())
}

/// What operators and failing media do.
async fn disturb(rig: &Rig, operator: &Manager, second: u32) -> Result {
    damage(&rig.folder.join("disk"))?;
    if second.is_multiple_of(7) {
        // It is refused while the tier is bypassed, or an earlier resize is under way.
        let _ = operator.resize("cpu", fastrand::u64(4..=8) << 20, Duration::ZERO).await;
    }
    if second.is_multiple_of(97) {
        operator.clear(Scope::All).await?;
    }
    Ok(())
}

/// Overwrites a few bytes of the payloads in a `disk` tier's folder.
fn damage(folder: &Path) -> Result {
    for path in fs::read_dir(folder)?.flatten().map(|entry| entry.path()) {
        if path.extension().is_some_and(|it| it == "data") {
            let file = File::options().write(true).open(path)?;
            file.write_all_at(b"rot", fastrand::u64(..=file.metadata()?.len()))?;
        }
    }
    Ok(())
}

fn report(status: &Status) -> Result {
    let mut faults = 0;
    for tier in &status.tiers {
        let (hits, written) = (tier.hit_chunks, tier.written_chunks);
        let (failed, damaged) = (tier.failed_reads + tier.failed_writes, tier.damaged_chunks);
        println!(
            "{}: {hits} chunks hit, {written} written, {failed} failed, {damaged} damaged",
            tier.name
        );
        ensure(hits > 0, format!("tier {} never served a chunk", tier.name))?;
        faults += failed + damaged;
    }
    ensure(faults > 0, "no tier ever failed")
}

struct Usage {
    /// Without the pool and mapped files, whose capacity bounds them.
    private_kib: usize,
    descriptors: usize,
    mappings: usize,
}

impl Usage {
    fn of(process: &Process) -> Result<Self> {
        let folder = Path::new("/proc").join(process.0.id().to_string());
        let status = fs::read_to_string(folder.join("status"))?;
        let private = status.lines().find_map(|it| it.strip_prefix("RssAnon:")?.strip_suffix("kB"));
        Ok(Self {
            private_kib: private.ok_or("the kernel shows no RssAnon")?.trim().parse()?,
            descriptors: fs::read_dir(folder.join("fd"))?.count(),
            mappings: fs::read_to_string(folder.join("maps"))?.lines().count(),
        })
    }
}

/// Compares the medians of the run's second and last quarter. The first fills the tiers.
fn check_flat(name: &str, samples: &[Usage]) -> Result {
    let quarter = samples.len() / 4;
    let check = |what: &str, slack: usize, figure: fn(&Usage) -> usize| {
        let medians @ [_, early, _, late] = [0, 1, 2, 3].map(|number| {
            let mut figures: Vec<_> =
                samples[number * quarter..][..quarter].iter().map(figure).collect();
            *figures.select_nth_unstable(quarter / 2).1
        });
        println!("{name}: {medians:?} {what}, by quarter");
        ensure(late <= early + early / 10 + slack, format!("{name} gains {what}"))
    };
    check("KiB of private memory", 4096, |it| it.private_kib)?;
    check("descriptors", 4, |it| it.descriptors)?;
    check("mappings", 32, |it| it.mappings)
}
