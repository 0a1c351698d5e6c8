//! Checks of calls that overlap, or that their caller abandons.

use std::{slice, sync::Arc};

use futures_util::{
    FutureExt,
    future::{join, join_all, try_join_all},
};
use kvrack_backend::{Backend, Found, Result};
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
    let settled = subject.get(vec![samples[0].read(room)]).await?;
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
    for sample in abandoned {
        drop(backend.put(vec![sample.record()?]).now_or_never());
        drop(backend.get(vec![stored[0].read(room)]).now_or_never());
    }
    subject.expect_all(stored).await?;
    backend.flush().await.map_err(|error| error.context("flush"))?;
    for sample in abandoned {
        subject.expect_whole_or_absent(sample, room).await?;
        subject.put(slice::from_ref(sample)).await?;
    }
    subject.expect_all(&samples).await
}

pub(super) async fn close_in_flight(subject: &Subject<'_>) -> Outcome {
    let (samples, backend) = (subject.samples(CALLERS * 2, 30_000)?, subject.backend());
    let (stored, racing) = samples.split_at(CALLERS);
    subject.put(stored).await?;
    backend.flush().await.map_err(|error| error.context("flush"))?;
    let caller = async |(old, new): (&Sample, &Sample)| {
        let (put, get) = (backend.put(vec![new.record()?]), backend.get(vec![old.read(old.len())]));
        // Each may fail, but must end, and a get that succeeds must be right.
        let (put, get) = join(put, get).await;
        require!(put.len() == 1 && get.len() == 1, "a call lost its result in the close");
        get.iter().flatten().flatten().try_for_each(|found| old.verify(Some(found)))
    };
    let callers = || join_all(stored.iter().zip(racing).map(&caller));
    let (during, closed) = join(callers(), backend.close()).await;
    let (after, _) = (callers().await, backend.close().await);
    subject.open_again().await?;
    closed.map_err(|error| error.context("close"))?;
    during.into_iter().chain(after).collect::<Outcome>()?;
    for sample in racing {
        subject.expect_whole_or_absent(sample, sample.len()).await?;
    }
    if subject.outlasts_close() { subject.expect_all(stored).await } else { Ok(()) }
}
