//! The `s3` and `valkey` tiers of a config: their speed against the bare client, the round trips of
//! a cold lookup, and the memory that they take beyond the pool.
//!
//! Each round removes what it wrote, however it ends. So no part of this is ever dropped: an
//! interrupt ends it from the inside.

mod client;
mod relay;
mod tier;

use std::{cell::Cell, pin::pin, sync::Arc, time::Duration};

use kvrack_backend::Result;
use kvrack_manager::{Manager, Scope, Wait};
use tokio::time::timeout;

use self::{client::Client, tier::SharedTier};
use super::{
    args::{Args, MIB},
    chunks::Chunks,
    driver::{Driver, random_data},
    harness::{Costs, Row, Unit, ensure, paired, timed},
    setup::{MODEL, chain_of, heap_bytes},
};
use crate::cli::{interrupt::Interrupt, outcome::gravest, output};

/// A chunk's MiB, and how many such chunks the manager has in flight.
const SIZES: [(usize, usize); 2] = [(1, 32), (32, 4)];
const PREFIX_CHUNKS: usize = 128;
const DELAY: Duration = Duration::from_millis(20);
const MOST_ROUND_TRIPS: f64 = 5.0;
const MOST_HEAP_MIB: f64 = 128.0;

pub(super) fn check(args: &Args) -> Result<()> {
    SharedTier::all(args).map(|(_, notes)| notes.into_iter().for_each(output::note))
}

pub(super) async fn run(args: &Args, interrupt: &Interrupt) -> Result<Vec<Row>> {
    let (tiers, mut data, mut rows) = (SharedTier::all(args)?.0, random_data(args)?, Vec::new());
    let (data, idle_heap) = (data.bytes_mut()?, heap_bytes()?);
    // These are first, since the heap that the bare client leaves behind would count too.
    for tier in &tiers {
        let bench = Bench { args, tier, interrupt };
        rows.push(bench.memory(data, idle_heap).await.map_err(|error| tier.blame(error))?);
    }
    for tier in &tiers {
        let bench = Bench { args, tier, interrupt };
        rows.push(bench.lookup().await.map_err(|error| tier.blame(error))?);
        for size in SIZES {
            rows.extend(bench.speed(data, size).await.map_err(|error| tier.blame(error))?);
        }
    }
    Ok(rows)
}

struct Bench<'a> {
    args: &'a Args,
    tier: &'a SharedTier,
    interrupt: &'a Interrupt,
}

impl Bench<'_> {
    fn row(&self, work: &str, unit: Unit, baseline: &'static str, costs: &Costs) -> Row {
        Row::new("remote", format!("{}: {work}", self.tier.name()), unit, baseline, costs)
    }

    async fn speed(&self, data: &mut [u8], (mib, in_flight): (usize, usize)) -> Result<Vec<Row>> {
        let (chunks, rounds) = (Chunks::new(data, mib * MIB)?, self.args.rounds);
        let (backend, bare) = self.tier.clients().await?;
        let round =
            async |client: &Arc<Client>| client.round(&chunks, in_flight, self.interrupt).await;
        let alone = paired(rounds, async || round(&backend).await, async || round(&bare).await);
        let alone = alone.await?;
        backend.close().await?;

        let managed = self.tier.with_manager(async |manager| {
            let mut driver = Driver::new(manager.clone(), mib * MIB)?;
            let ours = async || self.managed_round(manager, &mut driver, data).await;
            paired(rounds, ours, async || round(&bare).await).await
        });
        let managed = managed.await?;

        let mut rows = Vec::new();
        for (what, costs) in [("backend", alone), ("tier", managed)] {
            rows.extend(["write", "read"].into_iter().zip(costs).map(|(way, costs)| {
                let work = format!("{what}: {way}, {mib} MiB chunks");
                self.row(&work, Unit::Throughput(self.args.data), "bare client", &costs)
            }));
        }
        Ok(rows)
    }

    async fn managed_round(
        &self,
        manager: &Manager,
        driver: &mut Driver,
        data: &mut [u8],
    ) -> Result<[f64; 2]> {
        let round = async {
            let spent = driver.round(data).await?;
            driver.verify(data).await.map(|()| spent.map(|spent| spent.wall))
        };
        self.tidily(manager, round).await
    }

    /// How far the heap rises over `idle_heap` while chunks of both sizes go both ways.
    async fn memory(&self, data: &mut [u8], idle_heap: u64) -> Result<Row> {
        let rounds = self.tier.with_manager(async |manager| {
            for (mib, _) in SIZES {
                let mut driver = Driver::new(manager.clone(), mib * MIB)?;
                self.managed_round(manager, &mut driver, data).await?;
            }
            Ok(())
        });
        let (mut rounds, mut peak) = (pin!(rounds), idle_heap);
        let ended = loop {
            peak = peak.max(heap_bytes().unwrap_or(peak));
            if let Ok(ended) = timeout(Duration::from_millis(1), &mut rounds).await {
                break ended;
            }
        };
        let costs =
            Costs(vec![(ended.map(|()| peak - idle_heap)? as f64 / MIB as f64, MOST_HEAP_MIB)]);
        Ok(self.row("peak RAM beyond the pool", Unit::Plain("MiB"), "the budget", &costs))
    }

    async fn lookup(&self) -> Result<Row> {
        let relayed = self.tier.behind_relay(DELAY)?;
        let (far, prompts) = (relayed.as_ref().map_or(self.tier, |(tier, _)| tier), Cell::new(0));
        let cold_lookup = async |writer: &Manager, reader: &Manager, chunks| {
            let chain = chain_of(&vec![prompts.replace(prompts.get() + 1); chunks])?;
            writer.put(&chain, &vec![[1]; chunks], Wait::ForRoom).await?;
            writer.flush().await?;
            let (hits, spent) = timed(async { Ok(reader.lookup(&chain).await.chunks()) }).await?;
            ensure(hits == chunks, "every chunk to hit").map(|()| [spent.wall])
        };
        let rounds = async |writer: &Manager, reader: &Manager| {
            let prefix = async || cold_lookup(writer, reader, PREFIX_CHUNKS).await;
            let one = async || cold_lookup(writer, reader, 1).await;
            self.tidily(writer, paired(self.args.rounds, prefix, one)).await
        };
        let times = self.tier.with_manager(async |writer| {
            far.with_manager(async |reader| rounds(writer, reader).await).await
        });
        let [Costs(times)] = times.await?;

        // The lookup of one chunk is the round trip, whether or not it went through the relay.
        let millis = times.iter().map(|(_, trip)| trip * 1e3).sum::<f64>() / times.len() as f64;
        let trips = times.iter().map(|(lookup, trip)| (lookup / trip, MOST_ROUND_TRIPS));
        let work = format!("cold lookup of {PREFIX_CHUNKS} chunks, {millis:.1} ms away");
        Ok(self.row(&work, Unit::Plain("round trips"), "the budget", &Costs(trips.collect())))
    }

    /// Does `work` unless it is interrupted, and then removes what it stored.
    async fn tidily<T>(
        &self,
        manager: &Manager,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let result = self.interrupt.clone().unless(work).await;
        // The flush ends the writes that are under way, which would outlive the clear.
        let flushed = manager.flush().await;
        let cleared = flushed.and(manager.clear_shared(Scope::Model(MODEL.into())).await);
        let cause = manager.status().await?.tiers.pop().and_then(|tier| tier.last_error);
        let result = result.map_err(|error| match cause {
            Some(cause) => error.context(format_args!("after {cause:?}")),
            None => error,
        });
        gravest([result.as_ref().map(drop).map_err(Clone::clone), cleared]).and(result)
    }
}
