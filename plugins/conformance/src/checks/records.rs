//! Checks of one call at a time.

use kvrack_backend::{ErrorKind, Header, Key, Storage};

use crate::{
    report::{Outcome, Stop, require},
    sample::{Sample, keys_of},
    subject::Subject,
};

/// Around the edges of sectors, pages and common I/O sizes.
const SIZES: [usize; 12] =
    [1, 2, 511, 512, 513, 4095, 4096, 4097, 65_536, 100_003, 1 << 20, (1 << 20) + 1];

const LARGE: usize = 64 << 20;

pub(super) async fn absent_keys(subject: &Subject<'_>) -> Outcome {
    let samples: Vec<_> = (1..=5).map(|len| subject.sample(len)).collect::<Result<_, _>>()?;
    subject.expect(&samples, |_| false).await
}

pub(super) async fn sizes(subject: &Subject<'_>) -> Outcome {
    let headers = [0, 1, Header::MAX_LEN, 100, 7].into_iter().cycle();
    for (len, header) in SIZES.into_iter().zip(headers) {
        // One byte is always tried, so that a backend cannot pass by having room for nothing.
        if len > 1 && subject.room_for(len) == 0 {
            break;
        }
        if subject.is_in_use() {
            subject.samples(1, len)?;
        }
        let sample = subject.sample(len)?.with_header(header)?;
        subject.put(std::slice::from_ref(&sample)).await?;
        for room in [len, len + 1, len + 10_000] {
            let read = sample.read(room);
            let given = read.into.span().addr();
            for answer in subject.get(vec![read]).await? {
                sample.verify(answer.as_ref())?;
                let same = answer.is_some_and(|found| found.buffer.span().addr() == given);
                require!(same, "get returned another buffer than the one that it was given");
            }
        }
        subject.remove(vec![sample.key]).await?;
    }
    Ok(())
}

pub(super) async fn large_record(subject: &Subject<'_>) -> Outcome {
    let longest = LARGE.min(subject.info.max_payload);
    let fitting = (0..5).map(|halvings| longest >> halvings).find(|&len| subject.room_for(len) > 0);
    let samples = subject.samples(1, fitting.unwrap_or(longest >> 4).max(1))?;
    if let len @ ..LARGE = samples[0].len() {
        subject.note(format!("large_record: the tier's limits allowed {len} of {LARGE} bytes"));
    }
    subject.put(&samples).await?;
    subject.expect_all(&samples).await
}

pub(super) async fn similar_keys(subject: &Subject<'_>) -> Outcome {
    let mut samples = subject.samples(33, 100)?;
    let base = *samples[32].key.as_bytes();
    for (byte, sample) in samples[..32].iter_mut().enumerate() {
        let mut key = base;
        key[byte] ^= 1 << (byte % 8);
        *sample = subject.sample_at(Key::new(key), sample.len())?;
    }
    subject.put(&samples).await?;
    subject.expect_all(&samples).await
}

pub(super) async fn mixed_batch(subject: &Subject<'_>) -> Outcome {
    let count = subject.info.max_batch.min(subject.room_for(600)).clamp(8, 1024);
    let samples = subject.samples(count, 600)?;
    subject.expect(&samples, |_| false).await?;
    // No mirror image of itself, so that answers in reverse show.
    let stored = |index: usize| index % 5 < 2 || index == 2;
    subject.put(&chosen(&samples, stored)).await?;
    subject.expect(&samples, stored).await
}

pub(super) async fn overwrite(subject: &Subject<'_>) -> Outcome {
    let versions = subject.samples(2, 20_000)?;
    let (key, longest) = (versions[0].key, versions[0].len());
    for len in [longest.div_ceil(4), longest, longest, 1] {
        let version = [subject.sample_at(key, len)?];
        subject.put(&version).await?;
        subject.expect_all(&version).await?;
    }
    subject.remove(vec![key]).await?;
    subject.expect(&versions, |_| false).await
}

pub(super) async fn remove(subject: &Subject<'_>) -> Outcome {
    let samples = subject.samples(9, 5000)?;
    subject.put(&samples[..8]).await?;
    let removed = chosen(&samples, |index| index % 2 == 0);
    for _ in 0..2 {
        subject.remove(keys_of(&removed)).await?;
        subject.expect(&samples, |index| index % 2 == 1).await?;
    }
    subject.put(&removed).await?;
    subject.expect_all(&samples).await
}

pub(super) async fn short_buffer(subject: &Subject<'_>) -> Outcome {
    let samples = subject.samples(4, 9000)?;
    subject.put(&samples).await?;
    // One byte short is still within the buffer's padding, which is no room for a payload.
    let rooms = [samples[0].len(), samples[1].len() - 1, samples[2].len() / 9, samples[3].len()];
    let reads = samples.iter().zip(rooms).map(|(sample, room)| sample.read(room)).collect();
    let answers = subject.batched("get", reads, |backend, batch| backend.get(batch)).await?;
    for ((sample, room), answer) in samples.iter().zip(rooms).zip(answers) {
        if room == sample.len() {
            sample.verify(answer.map_err(|error| error.context("a sound read"))?.as_ref())?;
        } else {
            let answer = answer.map(|found| found.map(|found| found.len)).map_err(|e| e.kind());
            let len = sample.len();
            require!(
                answer == Err(ErrorKind::Damaged),
                "reading {len} bytes into {room} gave {answer:?}"
            );
        }
    }
    subject.expect_all(&samples).await
}

pub(super) async fn peek(subject: &Subject<'_>) -> Outcome {
    subject.only_for(&[Storage::Pool])?;
    let (samples, backend) = (subject.samples(2, 5000)?, subject.backend());
    let key = samples[0].key;
    subject.put(&samples[..1]).await?;
    let lent = backend.peek(&key).ok_or(Stop::Fail("a peek misses a stored record".to_owned()))?;
    subject.remove(vec![key]).await?;
    require!(backend.peek(&key).is_none(), "a peek finds a removed record");
    subject.put(&samples[1..]).await?;
    samples[0].verify_payload(lent.bytes()?)
}

fn chosen(samples: &[Sample], choose: fn(usize) -> bool) -> Vec<Sample> {
    let indexed = samples.iter().enumerate();
    indexed.filter(|(index, _)| choose(*index)).map(|(_, sample)| sample.clone()).collect()
}
