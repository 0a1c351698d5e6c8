//! Checks of a backend that lends its records where they lie.

use kvrack_backend::{Hint, Record};

use super::capabilities::offered;
use crate::{
    report::{Outcome, Stop, require},
    sample::{Sample, keys_of},
    subject::Subject,
};

pub(super) async fn borrow(subject: &Subject<'_>) -> Outcome {
    offered(subject.info.lends_records)?;
    let samples = subject.samples(9, 20_000)?;
    let (lent, others) = samples.split_at(3);
    subject.put(lent).await?;
    let answers = borrow_all(subject, &samples[..4]).await?;
    require!(answers[3].is_none(), "a key that was never stored is lent");
    let loans = &answers[..3];
    verify(lent, loans).map_err(after("its put"))?;

    for hint in [Hint::Purge, Hint::Prefetch] {
        for keys in keys_of(&samples).chunks(subject.info.max_batch) {
            subject.backend().hint(keys.to_vec(), hint).await.map_err(|it| it.context("hint"))?;
        }
        verify(lent, loans).map_err(after("a hint"))?;
        subject.expect_all(lent).await?;
    }

    subject.remove(keys_of(&lent[..1])).await?;
    require!(borrow_all(subject, &lent[..1]).await?[0].is_none(), "a removed record is lent");
    let replacement = [subject.sample_at(lent[1].key, lent[1].len())?];
    subject.put(&replacement).await?;
    verify(&replacement, &borrow_all(subject, &replacement).await?).map_err(after("its put"))?;
    subject.put(&others[..3]).await?;
    verify(lent, loans).map_err(after("a removal or a replacement"))?;

    if subject.outlasts_close() {
        subject.reopen().await?;
        subject.remove(keys_of(lent)).await?;
        subject.put(&others[3..]).await?;
        verify(lent, loans).map_err(after("the store was opened again"))?;
    }
    Ok(())
}

async fn borrow_all(subject: &Subject<'_>, samples: &[Sample]) -> Outcome<Vec<Option<Record>>> {
    subject.all("borrow", keys_of(samples), |backend, keys| backend.borrow(keys)).await
}

fn verify(samples: &[Sample], loans: &[Option<Record>]) -> Outcome {
    for (sample, loan) in samples.iter().zip(loans) {
        let loan = loan.as_ref().ok_or(Stop::Fail("a stored record is not lent".to_owned()))?;
        require!(loan.key == sample.key, "a loan has another key than the one asked for");
        require!(loan.header == sample.header, "a loan has another header than the one stored");
        sample.verify_payload(loan.payload.bytes()?)?;
    }
    Ok(())
}

fn after(event: &str) -> impl Fn(Stop) -> Stop {
    move |stop| match stop {
        Stop::Fail(problem) => Stop::Fail(format!("{problem}, after {event}")),
        other => other,
    }
}
