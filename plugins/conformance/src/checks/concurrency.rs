//! Checks of calls that overlap, or that their caller abandons.

use std::{slice, sync::Arc};

use futures_util::{FutureExt, future::try_join_all};
use kvrack_backend::{Backend, BufferMut, Found, Result};
use tokio::task::JoinSet;

use crate::{
    report::{Outcome, Stop, require},
    sample::{Sample, keys_of},
    subject::{Subject, all_ok},
};

const CALLERS: usize = 8;

pub(super) async fn concurrent_keys(subject: &Subject<'_>) -> Outcome {
    let samples = subject.samples(CALLERS * 4, 10_000)?;
    let callers = samples.chunks(4).map(|own| async move {
        for _ in 0..4 {
            subject.remove(keys_of(own)).await?;
            subject.expect(own, |_| false).await?;
            subject.put(own).await?;
            subject.expect_all(own).await?;
        }
        Outcome::Ok(())
    });
    try_join_all(callers).await?;
    subject.expect_all(&samples).await
}

pub(super) async fn contended_key(subject: &Subject<'_>) -> Outcome {
    let samples = subject.samples(CALLERS * 2, 20_000)?;
    let (key, room) = (samples[0].key, samples[0].len());
    let versions = samples[..CALLERS].iter().map(|sample| subject.sample_at(key, sample.len()));
    let versions: Arc<[Sample]> = versions.collect::<Result<_>>()?;
    // Tasks, so that the calls also come from several threads if the runtime has them.
    let mut writers = JoinSet::new();
    for own in 0..CALLERS {
        writers.spawn(write_and_read(subject.backend(), versions.clone(), own, room));
    }
    writers.join_all().await.into_iter().collect::<Outcome>()?;
    let settled = all_ok("get", subject.get(vec![samples[0].read(room)]).await?)?;
    let found = settled.first().and_then(Option::as_ref);
    verify_any(&versions, found.ok_or(Stop::Fail("the record is gone".to_owned()))?)
}

async fn write_and_read(
    backend: Arc<dyn Backend>,
    versions: Arc<[Sample]>,
    own: usize,
    room: usize,
) -> Outcome {
    for _ in 0..8 {
        all_ok("put", backend.put(vec![versions[own].record()?]).await)?;
        // A miss in the midst of a replacement is harmless.
        let answers = all_ok("get", backend.get(vec![versions[own].read(room)]).await)?;
        answers.iter().flatten().try_for_each(|found| verify_any(&versions, found))?;
    }
    Ok(())
}

fn verify_any(versions: &[Sample], found: &Found) -> Outcome {
    let named = versions.iter().find(|version| version.header == found.header);
    named.ok_or(Stop::Fail("get gave a header that no one stored".to_owned()))?.verify(Some(found))
}

pub(super) async fn dropped_calls(subject: &Subject<'_>) -> Outcome {
    let (samples, backend) = (subject.samples(CALLERS + 1, 30_000)?, subject.backend());
    let (stored, abandoned) = samples.split_at(1);
    let room = stored[0].len();
    subject.put(stored).await?;
    // A buffer that is freed too early tends to become the next one of its size.
    let mut canaries = Vec::new();
    for sample in abandoned {
        drop(backend.put(vec![sample.record()?]).now_or_never());
        canaries.push(BufferMut::zeroed(room));
        drop(backend.get(vec![stored[0].read(room)]).now_or_never());
        canaries.push(BufferMut::zeroed(room));
    }
    subject.expect_all(stored).await?;
    backend.flush().await.map_err(|error| error.context("flush"))?;
    for sample in abandoned {
        let answers = all_ok("get", subject.get(vec![sample.read(room)]).await?)?;
        answers.iter().flatten().try_for_each(|found| sample.verify(Some(found)))?;
        subject.put(slice::from_ref(sample)).await?;
    }
    let zeros = vec![0; room];
    for canary in canaries {
        require!(canary.bytes()? == zeros, "a dropped get wrote to memory that it had freed");
    }
    subject.expect_all(&samples).await
}
