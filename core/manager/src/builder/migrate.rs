//! Brings the records of persistent stores under the config's first key, or erases those that it
//! cannot read. It can be stopped at any point and run again.

use futures_util::{StreamExt, stream};
use kvrack_backend::{BufferMut, Error, ErrorKind, Key, Listing, Read, Record, Result, Storage};
use kvrack_chunk::{Codec, Described, MARKS_KEY, Unreadable};
use serde::Serialize;
use tokio::sync::RwLock;

use super::Builder;
use crate::{
    embedded::close_backends,
    marks::Marks,
    tier::{MarksRecord, PROBE_KEY, Tier, blocking, list, only},
};

const RECORDS_AT_ONCE: usize = 8;

/// What a migration has done in one tier.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Migrated {
    /// The tier's name.
    pub name: String,
    /// The chunks that were encrypted with the first key.
    pub converted_chunks: u64,
    /// Those that were erased: on request, or because they were damaged or no longer fitted.
    pub erased_chunks: u64,
    /// Those that were left as they were.
    pub kept_chunks: u64,
}

/// A record to convert, and the codec that reads it.
struct Outdated<'a> {
    name: Key,
    key: Key,
    len: usize,
    codec: &'a Codec,
}

impl Builder {
    /// Migrates every persistent tier. If it `erases`, it converts nothing. `progress` hears how many
    /// chunks of a tier are done, and of how many.
    #[doc(hidden)]
    pub async fn migrate(
        self,
        erases: bool,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<Vec<Migrated>> {
        let all = async {
            let mut plans = self.plan()?.0;
            plans.retain(|plan| plan.description.storage == Storage::Persistent);
            let (tiers, mut reports) = (self.open_tiers(&plans).await?, Vec::new());
            for tier in &tiers {
                reports
                    .push(migrate(tier, erases, &mut progress).await.map_err(|it| tier.blame(it)));
            }
            let closed = close_backends(&tiers).await;
            reports.into_iter().collect::<Result<_>>().and_then(|reports| closed.map(|()| reports))
        };
        all.await.map_err(|error| self.blame(error))
    }
}

async fn migrate(
    tier: &Tier,
    erases: bool,
    progress: &mut impl FnMut(u64, u64),
) -> Result<Migrated> {
    let (plain, mut listings) = (tier.codec.without_keys(), Vec::new());
    list(tier, |listing| {
        listings.push(listing);
        Ok(())
    })
    .await?;
    let describe = |codec: &Codec, it: &Listing| codec.describe(it.key, None, &it.header, it.len);
    // Once the marks are sealed, a plain record is none that kvrack has written.
    let is_sealed =
        listings.iter().any(|it| it.key == MARKS_KEY && describe(&tier.codec, it).is_ok());
    let mut report = Migrated { name: tier.name.to_string(), ..Migrated::default() };
    let (mut outdated, mut useless, mut marks_codec) = (Vec::new(), Vec::new(), &tier.codec);
    for listing in listings.iter().filter(|it| it.key != PROBE_KEY) {
        let (name, mut codec) = (listing.key, &tier.codec);
        let mut described = describe(codec, listing);
        let is_plain = matches!(described, Err(Unreadable::Unsealed));
        if is_plain && !is_sealed && (!erases || name == MARKS_KEY) {
            (codec, described) = (&plain, describe(&plain, listing));
        }
        match described {
            Ok(_) if name == MARKS_KEY => marks_codec = codec,
            Ok(Described { meta, stored, .. }) if !erases && (is_plain || stored.name > 0) => {
                outdated.push(Outdated { name, key: meta.key, len: meta.len, codec });
            }
            Ok(_) => report.kept_chunks += 1,
            Err(Unreadable::UnknownKey) if !erases => return Err(tier.lacks_key()),
            Err(Unreadable::Invalid(error)) if error.kind() == ErrorKind::Incompatible => {
                return Err(error);
            }
            Err(_) => useless.push(name),
        }
    }
    tier.remove_names(&useless).await?;
    report.erased_chunks = useless.iter().filter(|name| **name != MARKS_KEY).count() as u64;
    let marks = match tier.read_marks(marks_codec, 0, None).await? {
        MarksRecord::Found(_, json, _) => json,
        _ => Marks::default().to_json()?,
    };

    let (mut done, total, room) = (0, outdated.len() as u64, RwLock::new(()));
    let mut results =
        stream::iter(outdated).map(|it| convert(tier, it, &room)).buffer_unordered(RECORDS_AT_ONCE);
    while let Some(is_converted) = results.next().await {
        report.converted_chunks += u64::from(is_converted?);
        done += 1;
        progress(done, total);
    }
    report.erased_chunks += total - report.converted_chunks;
    tier.call(|backend| async move { backend.flush().await }).await.result?;
    // Sealed marks say that nothing plain is left.
    tier.wipe().await?;
    if tier.codec.seals() {
        match tier.write_marks(marks).await {
            // The next start makes room for them.
            Err(error) if error.kind() == ErrorKind::Full => {}
            written => _ = written?,
        }
    }
    Ok(report)
}

/// Says whether the chunk is still there afterwards.
async fn convert(
    tier: &Tier,
    Outdated { name, key, len, codec }: Outdated<'_>,
    room: &RwLock<()>,
) -> Result<bool> {
    let (from, to) = (codec.clone(), tier.codec.clone());
    let read = Read { key: name, into: BufferMut::zeroed(len) };
    let recoded = async {
        let found = tier.call(|it| async move { only(it.get(vec![read]).await) }).await.result?;
        let found = found.ok_or_else(|| Error::new(ErrorKind::Damaged, "it is missing"))?;
        blocking(move || {
            to.encode(&*from.decode((name, key), found, None, None)?, BufferMut::zeroed)
        })
        .await?
    };
    let put = async |record: Record| match tier
        .call(|it| async move { only(it.put(vec![record]).await) })
        .await
        .result
    {
        Err(error) if error.kind() == ErrorKind::Full => Ok(false),
        put => put.map(|()| true),
    };
    let record = match recoded.await {
        Err(error) if error.kind() == ErrorKind::Damaged => {
            return tier.remove_names(&[name]).await.map(|()| false);
        }
        record => record?,
    };
    let beside_others = room.read().await;
    if put(record.clone()).await? {
        return tier.remove_names(&[name]).await.map(|()| true);
    }
    drop(beside_others);
    // A full store has room only when the old record has gone, and no other may take that room.
    let _alone = room.write().await;
    tier.remove_names(&[name]).await?;
    put(record).await
}
