//! `nixl` with the POSIX plugin against bare NIXL transfers: the backend alone, which does the same
//! work, and a full tier through the manager, which also copies and sums.

use std::{collections::BTreeMap, fs::File, path::Path, sync::Arc};

use kvrack_backend::{
    Backend, Buffer, BufferMut, Error, Factory, Header, Key, Read, Record, Result, Segment,
    Settings,
};
use kvrack_nixl::{Baseline, NixlFactory};
use rustix::fs::{FallocateFlags, fallocate};
use serde_json::json;

use super::{
    args::{Args, MIB},
    chunks::Chunks,
    driver::{Driver, WAYS, capacity, random_data},
    harness::{Row, Unit, paired, seconds},
    setup::direct_file,
};

pub(super) async fn run(args: &Args, scratch: &Path) -> Result<Vec<Row>> {
    let (mut data, mut rows) = (random_data(args)?, Vec::new());
    for chunk_mib in [1, 32] {
        let folder = tempfile::tempdir_in(scratch)?;
        let options = |name| json!({"path": folder.path().join(name), "direct": true});
        let chunks = Chunks::new(data.bytes()?, chunk_mib * MIB)?;
        let file = Arc::new(direct_file(&folder.path().join("raw"))?);
        // As the store's data file is, it is backed before it is written.
        fallocate(&file, FallocateFlags::empty(), 0, args.data as u64)
            .map_err(|it| Error::input(format!("--dir: {it}; give a disk with room")))?;
        let mut baseline = Baseline::new(file.clone(), chunks.segments())?;
        let mut raw = async || chunks.raw_round(&mut baseline, &file).await;

        let settings = Settings::new("nixl", Some(capacity(args) as u64), options("backend"));
        let backend = NixlFactory.open(&settings).await?;
        for segment in chunks.segments() {
            backend.register(segment).await?;
        }
        let alone = paired(args.rounds, async || chunks.round(&*backend).await, &mut raw).await?;
        backend.close().await?;

        let tier = json!({"type": "nixl", "options": options("tier")});
        let mut tier = Driver::open(args, folder.path(), tier, chunk_mib * MIB).await?;
        let round = async || Ok(tier.round(data.bytes_mut()?).await?.map(|spent| spent.wall));
        let managed = paired(args.rounds, round, &mut raw).await?;
        tier.finish(data.bytes()?).await?;

        for (what, costs) in [("backend", alone), ("tier", managed)] {
            rows.extend(WAYS.into_iter().zip(costs).map(|(way, costs)| {
                let work = format!("{what}: {way}, {chunk_mib} MiB chunks");
                Row::new("nixl", work, Unit::Throughput(args.data), "raw NIXL", &costs)
            }));
        }
    }
    Ok(rows)
}

impl Chunks {
    fn segments(&self) -> Vec<Segment> {
        let targets = self.targets.take();
        let all = (self.sources.iter().map(Buffer::segment))
            .chain(targets.iter().map(BufferMut::segment));
        let by_id: BTreeMap<_, _> = all.flatten().map(|segment| (segment.id(), segment)).collect();
        self.targets.set(targets);
        by_id.into_values().collect()
    }

    async fn raw_round(&self, baseline: &mut Baseline, file: &File) -> Result<[f64; 2]> {
        let write = async { baseline.write(&self.sources).and_then(|()| Ok(file.sync_data()?)) };
        let write = seconds(write).await?;
        let mut targets = self.targets.take();
        let read = seconds(async { baseline.read(&mut targets) }).await?;
        self.check(targets).map(|()| [write, read])
    }

    async fn round(&self, backend: &dyn Backend) -> Result<[f64; 2]> {
        let key = |index: usize| {
            Key::new(std::array::from_fn(|at| index.to_le_bytes()[at % size_of::<usize>()]))
        };
        let (keys, most) =
            (Vec::from_iter((0..self.sources.len()).map(key)), backend.info().max_batch);
        let write = async {
            for (keys, sources) in keys.chunks(most).zip(self.sources.chunks(most)) {
                let record = |(&key, payload)| Record { key, header: Header::default(), payload };
                let records = keys.iter().zip(sources.iter().cloned()).map(record).collect();
                backend.put(records).await.into_iter().collect::<Result<()>>()?;
            }
            backend.flush().await
        };
        let write = seconds(write).await?;

        let (mut empty, mut filled) = (self.targets.take().into_iter(), Vec::new());
        let read = async {
            for keys in keys.chunks(most) {
                let reads = keys.iter().zip(&mut empty).map(|(&key, into)| Read { key, into });
                for found in backend.get(reads.collect()).await {
                    filled.extend(found?.map(|found| found.buffer));
                }
            }
            Ok(())
        };
        let read = seconds(read).await?;

        for keys in keys.chunks(most) {
            backend.remove(keys.to_vec()).await.into_iter().collect::<Result<()>>()?;
        }
        backend.flush().await?;
        self.check(filled).map(|()| [write, read])
    }
}
