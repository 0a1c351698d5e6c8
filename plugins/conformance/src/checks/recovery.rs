//! Checks of what the manager relies on when it starts.

use std::collections::{HashMap, HashSet};

use kvrack_backend::{Cursor, Info, Storage};

use crate::{
    report::{Outcome, require},
    sample::{Sample, keys_of},
    subject::Subject,
};

/// More than the usual page of 1,000 or 1,024 listings, twice over.
const SCANNED: usize = 2500;

/// A shared store may hold millions, and read each to list it.
const MOST_SHARED: usize = 4 * SCANNED;

/// What a close keeps, the page cache keeps too, and the suite cannot cut the power.
const DURABILITY: &str = "durability went untested: `reopen` closes the store in good order, so a \
    flush that does nothing passes it too; test yourself that flushed records survive a crash and \
    a loss of power";

pub(super) async fn scan(subject: &Subject<'_>) -> Outcome {
    let samples = subject.samples(subject.room_for(50).clamp(16, SCANNED), 50)?;
    let (removed, rest) = samples.split_at(4);
    let (coming_and_going, steady) = rest.split_at(8);
    let (going, coming) = coming_and_going.split_at(4);
    for part in [going, removed, steady] {
        subject.put(part).await?;
    }
    subject.remove(keys_of(removed)).await?;
    // A replaced record is still one record.
    subject.put(&steady[..2]).await?;
    let change = async {
        subject.remove(keys_of(going)).await?;
        subject.put(coming).await
    };
    expect_listed(subject, steady, removed, change).await?;
    subject.trust_scan();
    Ok(())
}

pub(super) async fn reopen(subject: &Subject<'_>) -> Outcome {
    subject.only_for(&[Storage::Persistent, Storage::Shared])?;
    let mut samples = subject.samples(12, 9000)?;
    subject.put(&samples).await?;
    subject.backend().flush().await.map_err(|error| error.context("flush"))?;
    samples[0] = subject.sample_at(samples[0].key, 1)?;
    subject.put(&samples[..1]).await?;
    let (kept, removed) = samples.split_at(8);
    subject.remove(keys_of(removed)).await?;
    subject.reopen().await?;
    subject.note(DURABILITY.to_owned());
    let (before, after) = (&subject.info.store_id, subject.backend().info().store_id);
    require!(*before == after, "store_id changed from {before:?} to {after:?}");
    subject.expect(&samples, |index| index < 8).await?;
    expect_listed(subject, kept, removed, async { Ok(()) }).await?;
    // New records must not take the space of those that were found.
    subject.put(removed).await?;
    subject.expect_all(&samples).await
}

pub(super) async fn steady_limits(subject: &Subject<'_>) -> Outcome {
    let limits = |info: &Info| {
        (info.storage, info.alignment, info.max_batch, info.max_payload, info.footprint)
    };
    let (before, after) = (limits(&subject.info), limits(&subject.backend().info()));
    require!(before == after, "the limits changed from {before:?} to {after:?}");
    Ok(())
}

/// Scans the whole store, with `change` made after the first page. Others' records pass unseen.
async fn expect_listed(
    subject: &Subject<'_>,
    present: &[Sample],
    absent: &[Sample],
    change: impl Future<Output = Outcome>,
) -> Outcome {
    let expected: HashMap<_, _> = present.iter().map(|sample| (sample.key, sample)).collect();
    let (absent, mut seen, mut change) = (keys_of(absent), HashSet::new(), Some(change));
    let (mut next, mut asked, mut listed) = (Some(Cursor::default()), HashSet::new(), 0);
    while let Some(cursor) = next {
        if subject.is_shared() && subject.is_in_use() && listed > MOST_SHARED {
            subject.note(format!("a scan was left after {listed} records"));
            return Ok(());
        }
        let page = subject.page(cursor, &mut asked).await?;
        listed += page.listings.len();
        for listing in page.listings {
            require!(!absent.contains(&listing.key), "a removed record is listed");
            let Some(sample) = expected.get(&listing.key) else {
                continue;
            };
            require!(seen.insert(listing.key), "a record is listed twice");
            require!(listing.header == sample.header, "a record is listed with another header");
            let (stored, len) = (sample.len(), listing.len);
            require!(len == stored, "a record of {stored} bytes is listed with {len}");
        }
        if let Some(change) = change.take() {
            change.await?;
        }
        next = page.next;
        // Lets the deadline end a scan whose pages never wait and never end.
        tokio::task::yield_now().await;
    }
    let missing = expected.len() - seen.len();
    require!(missing == 0, "{missing} of {} records are not listed", expected.len());
    Ok(())
}
