//! Checks of what only some backends offer.

use std::{
    collections::{HashMap, HashSet},
    slice,
    time::Duration,
};

use futures_util::future::{join, join3};
use kvrack_backend::{Capability, Cursor, ErrorKind, Header, Key, KeyFilter};
use tokio::time::{Instant, sleep};

use crate::{
    report::{Outcome, Stop, require},
    sample::{Sample, keys_of},
    subject::Subject,
};

/// The longest expiry that a run waits out.
const SHORT_EXPIRY: Duration = Duration::from_secs(10);

pub(super) async fn segments(subject: &Subject<'_>) -> Outcome {
    offered(subject.info.registers_segments)?;
    let (samples, backend) = (subject.samples(4, 20_000)?, subject.backend());
    let (inside, outside) = samples.split_at(3);
    // The second may get the addresses of the first, which a stale registration would claim.
    for _ in 0..2 {
        // With room for the puts and two of the gets, so that one batch has buffers of both kinds.
        let segment = subject.loans.use_segment(5, samples[0].len());
        let id = segment.id();
        backend.register(segment).await.map_err(|error| error.context("register"))?;
        subject.put(inside).await?;
        subject.expect_all(inside).await?;
        subject.loans.leave_segment();
        subject.put(outside).await?;
        backend.unregister(id).await.map_err(|error| error.context("unregister"))?;
        subject.expect_all(&samples).await?;
        subject.remove(keys_of(&samples)).await?;
    }
    Ok(())
}

pub(super) async fn touch(subject: &Subject<'_>) -> Outcome {
    offered(subject.info.expiry.is_some())?;
    let (samples, expiry) = (subject.samples(2, 5000)?, subject.info.expiry.unwrap_or_default());
    let is_short = expiry <= SHORT_EXPIRY;
    if !is_short {
        subject.note(format!("touch: an expiry over {SHORT_EXPIRY:?} is not waited out"));
    }
    let mut renewed = Instant::now();
    subject.put(&samples[..1]).await?;
    for _ in 0..if is_short { 6 } else { 1 } {
        sleep(if is_short { expiry / 4 } else { Duration::ZERO }).await;
        let now = Instant::now();
        subject.all("touch", keys_of(&samples), |backend, keys| backend.touch(keys)).await?;
        let kept = subject.expect(&samples, |index| index == 0).await;
        if kept.is_err() && renewed.elapsed() >= expiry {
            return Err(Stop::Skip(format!("the calls took longer than the expiry of {expiry:?}")));
        }
        kept?;
        renewed = now;
    }
    Ok(())
}

pub(super) async fn headers(subject: &Subject<'_>) -> Outcome {
    offered(subject.info.gives_headers)?;
    let mut samples = subject.samples(6, 5000)?;
    subject.put(&samples[..5]).await?;
    subject.remove(vec![samples[1].key]).await?;
    // These replace records, with the shortest header and the longest. The last is never stored.
    for (index, header_len) in [(2, 0), (4, Header::MAX_LEN)] {
        let len = samples[index].len().div_ceil(2);
        samples[index] = subject.sample_at(samples[index].key, len)?.with_header(header_len)?;
        subject.put(&samples[index..=index]).await?;
    }
    let listings =
        subject.all("headers", keys_of(&samples), |backend, keys| backend.headers(keys)).await?;
    for (index, (sample, listing)) in samples.iter().zip(listings).enumerate() {
        if [1, 5].contains(&index) {
            require!(listing.is_none(), "headers found a record that was removed or never stored");
            continue;
        }
        let len = sample.len();
        let listing = listing.ok_or_else(|| {
            Stop::Fail(format!("headers found nothing where a record of {len} bytes was stored"))
        })?;
        require!(listing.key == sample.key, "headers gave another key than the one asked for");
        require!(listing.len == len, "headers gave {} bytes for a record of {len}", listing.len);
        require!(listing.header == sample.header, "headers gave another header than was stored");
    }
    Ok(())
}

pub(super) async fn wipe(subject: &Subject<'_>) -> Outcome {
    if subject.is_in_use() {
        return Err(Stop::Skip("the store holds other records, which a bug would cost".to_owned()));
    }
    let (mut samples, backend) = (subject.samples(16, 20_000)?, subject.backend());
    subject.put(&samples[..12]).await?;
    // The removed ones lie between records that stay, and one of those is replaced.
    subject.remove(keys_of(&samples[..12]).into_iter().skip(1).step_by(2).collect()).await?;
    samples[0] = subject.sample_at(samples[0].key, samples[0].len().div_ceil(2))?;
    subject.put(&samples[..1]).await?;
    let (early, late) = samples.split_at(12);
    let (wiped, stored, read) =
        join3(backend.wipe(), subject.put(late), subject.expect(early, |index| index % 2 == 0))
            .await;
    wiped.map_err(|error| error.context("wipe"))?;
    stored.and(read)?;
    // One more, for which no call is in flight.
    backend.wipe().await.map_err(|error| error.context("wipe"))?;
    subject.expect(&samples, |index| index % 2 == 0 || index >= 12).await
}

pub(super) async fn purge(subject: &Subject<'_>) -> Outcome {
    if subject.is_in_use() {
        let reason = "the store holds other records, which a faulty purge would remove";
        return Err(Stop::Skip(reason.to_owned()));
    }
    if !subject.is_scan_sound() {
        let reason = "`scan` did not pass, so the store may hold records that were not listed";
        return Err(Stop::Skip(reason.to_owned()));
    }
    let random = subject.samples(16, 500)?;
    let bits = random[0].key.as_bytes().first_chunk().map_or(0, |start| u64::from_be_bytes(*start));
    let moved = |(index, sample): (usize, &Sample)| {
        // Each of the last eight differs from the purged start in another byte.
        let start = index.checked_sub(8).map_or(bits, |byte| bits ^ 1 << (9 * byte));
        let mut key = *sample.key.as_bytes();
        key[..8].copy_from_slice(&start.to_be_bytes());
        subject.sample_at(Key::new(key), sample.len())
    };
    let samples: Vec<_> = random.iter().enumerate().map(moved).collect::<Result<_, _>>()?;
    subject.put(&samples).await?;
    let (mut next, mut count) = (Some(Cursor::default()), 0_u64);
    while let Some(cursor) = next {
        let step = match subject.backend().purge(KeyFilter { mask: u64::MAX, bits }, cursor).await {
            Err(error) if error.kind() == ErrorKind::Unsupported => return offered(false),
            step => step.map_err(|error| error.context("purge"))?,
        };
        subject.shows(Capability::Purge);
        (next, count) = (step.next, count.saturating_add(step.count));
        tokio::task::yield_now().await;
    }
    subject.expect(&samples, |index| index >= 8).await?;
    require!(count == 8, "purge counted {count} records where it removed 8");
    Ok(())
}

pub(super) async fn drops(subject: &Subject<'_>) -> Outcome {
    offered(subject.info.drops_records)?;
    let (samples, backend) = (subject.samples(8, 5000)?, subject.backend());
    subject.put(&samples).await?;
    require!(backend.dropped(0).is_empty(), "asked for no dropped key, it told of some");
    let mut told = HashSet::new();
    while let keys @ [_, ..] = &*backend.dropped(3) {
        require!(keys.len() <= 3, "asked for 3 dropped keys, it told of {}", keys.len());
        require!(keys.iter().all(|key| told.insert(*key)), "a dropped key was told twice");
        tokio::task::yield_now().await;
    }
    for sample in &samples {
        let is_stored = subject.contains(vec![sample.key]).await? != [None];
        if told.contains(&sample.key) {
            require!(!is_stored, "a record that is still stored was told as dropped");
        } else {
            subject.expect_all(slice::from_ref(sample)).await?;
        }
    }
    Ok(())
}

pub(super) async fn resize(subject: &Subject<'_>) -> Outcome {
    offered(subject.info.resizable)?;
    if subject.is_in_use() {
        return Err(Stop::Skip("the store holds other records, which a bug would cost".to_owned()));
    }
    let (samples, fixed) = (subject.samples(16, 20_000)?, subject.info.footprint.fixed);
    subject.put(&samples).await?;
    let (gone, kept) = samples.split_at(8);
    subject.remove(keys_of(gone)).await?;
    let resize = async |room: u64, may_refuse: bool| -> Outcome {
        let backend = subject.backend();
        let (resized, read) = join(backend.resize(fixed + room), subject.expect_all(kept)).await;
        match resized.map_err(|error| error.context("resize")) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                return Err(Stop::Skip(error.to_string()));
            }
            Err(error) if !(may_refuse && error.kind() == ErrorKind::Full) => Err(error)?,
            _ => {}
        }
        subject.expect(&samples, |index| index >= 8).await.and(read)
    };
    resize(subject.capacity / 2, false).await?;
    // Less than the records take, and then perhaps more than the disk has left.
    resize(subject.info.footprint.of(20_000), true).await?;
    resize(subject.capacity, true).await?;
    subject.put(gone).await?;
    subject.expect_all(&samples).await
}

pub(super) async fn metrics(subject: &Subject<'_>) -> Outcome {
    let before = read_metrics(subject)?;
    offered(!before.is_empty())?;
    subject.shows(Capability::Metrics);
    subject.expect(&[subject.sample(1)?], |_| false).await?;
    for (name, now) in read_metrics(subject)? {
        let was = before.get(&name).copied().unwrap_or(now);
        require!(!name.ends_with("_total") || now >= was, "{name} fell from {was} to {now}");
    }
    Ok(())
}

pub(super) async fn declared_capabilities(subject: &Subject<'_>) -> Outcome {
    let info = &subject.info;
    let in_info = [
        (Capability::Segments, info.registers_segments),
        (Capability::Devices, info.takes_device_buffers),
        (Capability::Expiry, info.expiry.is_some()),
        (Capability::Drops, info.drops_records),
        (Capability::Resize, info.resizable),
        (Capability::Lending, info.lends_records),
        (Capability::Headers, info.gives_headers),
    ];
    let in_info = in_info.into_iter().filter_map(|(capability, has)| has.then_some(capability));
    let declared = subject.factory.capabilities();
    let lacking: Vec<_> =
        in_info.chain(subject.shown()).filter(|it| !declared.contains(it)).collect();
    require!(lacking.is_empty(), "the open backend has {lacking:?}, which is not declared");
    Ok(())
}

fn read_metrics(subject: &Subject<'_>) -> Outcome<HashMap<String, f64>> {
    let mut metrics = HashMap::new();
    for (name, value) in subject.backend().metrics() {
        let is_snake_case = name.starts_with(|c: char| c.is_ascii_lowercase())
            && name.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'_'));
        require!(is_snake_case, "the name {name:?} is not in snake case");
        require!(value.is_finite(), "{name} is {value}");
        require!(metrics.insert(name.clone(), value).is_none(), "{name} is there twice");
    }
    Ok(metrics)
}

pub(super) fn offered(is_offered: bool) -> Outcome {
    if is_offered { Ok(()) } else { Err(Stop::Skip("the backend does not offer it".to_owned())) }
}
