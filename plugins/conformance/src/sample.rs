//! A record of the suite's own, which can tell whether an answer is itself.

use std::sync::Arc;

use kvrack_backend::{Buffer, BufferMut, Found, Header, Key, Read, Record, Result};

use crate::{
    loans::{self, Loans},
    report::{Outcome, Stop, require},
};

/// Payloads repeat after this many random bytes. It is prime, so a misplaced block still shows.
const PERIOD: usize = 65_521;

#[derive(Clone)]
pub(crate) struct Sample {
    pub(crate) key: Key,
    pub(crate) header: Header,
    payload: Buffer,
    loans: Arc<Loans>,
}

impl Sample {
    /// Random bytes, with a random header of a random length. A manager that finds such a header
    /// takes the record for damaged and removes it, so what a killed run leaves is never a hit.
    pub(crate) fn new(key: Key, len: usize, loans: Arc<Loans>) -> Result<Self> {
        let mut payload = BufferMut::zeroed(len);
        let period = noise(len.min(PERIOD));
        for part in payload.bytes_mut()?.chunks_mut(PERIOD) {
            part.copy_from_slice(&period[..part.len()]);
        }
        Self { key, header: Header::default(), payload: payload.seal(), loans }
            .with_header(fastrand::usize(8..=Header::MAX_LEN))
    }

    pub(crate) fn with_header(self, len: usize) -> Result<Self> {
        Ok(Self { header: Header::new(&noise(len))?, ..self })
    }

    pub(crate) fn len(&self) -> usize {
        self.payload.len()
    }

    pub(crate) fn record(&self) -> Result<Record> {
        let payload = self.loans.for_put(&self.payload)?;
        Ok(Record { key: self.key, header: self.header.clone(), payload })
    }

    pub(crate) fn read(&self, room: usize) -> Read {
        Read { key: self.key, into: self.loans.for_get(room) }
    }

    pub(crate) fn payload(&self) -> Result<&[u8]> {
        self.payload.bytes()
    }

    pub(crate) fn verify(&self, answer: Option<&Found>) -> Outcome {
        let bytes = self.verify_answer(answer)?.buffer.bytes()?;
        self.verify_payload(bytes.get(..self.len()).unwrap_or(bytes))
    }

    /// All but the payload.
    pub(crate) fn verify_answer<'a>(&self, answer: Option<&'a Found>) -> Outcome<&'a Found> {
        let len = self.len();
        let found = answer.ok_or_else(|| {
            Stop::Fail(format!("get found nothing where a record of {len} bytes was stored"))
        })?;
        require!(found.len == len, "get reported {} bytes of a record of {len}", found.len);
        require!(found.header == self.header, "get gave another header than the one stored");
        Ok(found)
    }

    pub(crate) fn verify_payload(&self, bytes: &[u8]) -> Outcome {
        let stored = self.payload.bytes()?;
        require!(
            bytes == stored || !loans::was_returned(bytes),
            "a payload of {} bytes was read from its buffer after the put had ended",
            stored.len()
        );
        require!(
            bytes == stored,
            "a payload of {} bytes came back different from byte {} on",
            stored.len(),
            bytes.iter().zip(stored).take_while(|(a, b)| a == b).count()
        );
        Ok(())
    }
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::fill(&mut bytes);
    bytes
}

pub(crate) fn keys_of(samples: &[Sample]) -> Vec<Key> {
    samples.iter().map(|sample| sample.key).collect()
}
