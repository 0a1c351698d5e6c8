//! A chunk on its way between tiers, and the check of its bytes.

use std::sync::{Arc, OnceLock};

use kvrack_backend::{Buffer, BufferMut, Found, Key, Location, Record, Result};
use kvrack_kernels::checksum;

use crate::{
    chain::Chain,
    header::{Meta, Stamp, damaged},
};

/// Memory of a device, through which chunks go straight to and from a tier that takes it.
///
/// It is used only for a chunk that no other tier wants in the pool.
pub trait Staging: Send + Sync + 'static {
    /// An aligned buffer whose padding is zeroed. It is called under the manager's lock, and never
    /// waits. With `None` the chunk goes through the pool.
    fn reserve(&self, len: usize) -> Option<BufferMut>;

    /// What [`kvrack_kernels::checksum`] would give for the payload. It may block.
    fn checksum(&self, payload: &Buffer) -> Result<u64>;
}

/// One rank of a chunk, with its bytes.
#[allow(missing_docs)]
pub struct Chunk {
    pub meta: Meta,
    pub payload: Buffer,
    /// Made once, when the first tier outside the pool needs it.
    checksum: OnceLock<Result<u64>>,
    /// Where the payload lies, if that is on a device.
    staging: Option<Arc<dyn Staging>>,
}

impl Chunk {
    /// The chunk at `index` of `chain`.
    pub fn new(
        chain: &Chain,
        index: usize,
        stamp: Stamp,
        payload: Buffer,
        staging: Option<Arc<dyn Staging>>,
    ) -> Arc<Self> {
        let meta = Meta::of(chain, index, stamp, payload.len());
        Arc::new(Self { meta, payload, checksum: OnceLock::new(), staging })
    }

    /// A chunk whose payload is in the pool.
    pub fn pooled(meta: Meta, payload: Buffer) -> Arc<Self> {
        Arc::new(Self { meta, payload, checksum: OnceLock::new(), staging: None })
    }

    /// What a backend gave for `key`, if every byte of it is as it was stored. A `stamp`
    /// takes the place of the record's own.
    pub fn check(
        key: Key,
        found: Found,
        stamp: Option<Stamp>,
        staging: Option<Arc<dyn Staging>>,
    ) -> Result<Arc<Self>> {
        let (mut meta, sum) = Meta::decode(key, &found.header, found.len)?;
        meta.stamp = stamp.unwrap_or(meta.stamp);
        let chunk = Self { meta, payload: found.buffer.seal(), checksum: Ok(sum).into(), staging };
        if chunk.payload.len() != chunk.meta.len || chunk.sum()? != sum {
            return Err(damaged(key, "its payload fails the checksum"));
        }
        Ok(Arc::new(chunk))
    }

    /// What a backend lent for `key`. Its payload is not read if it `was_checked` before.
    pub fn lent(
        key: Key,
        Record { header, payload, .. }: Record,
        stamp: Option<Stamp>,
        was_checked: bool,
    ) -> Result<Arc<Self>> {
        let (mut meta, sum) = Meta::decode(key, &header, payload.len())?;
        meta.stamp = stamp.unwrap_or(meta.stamp);
        let bytes = payload.bytes()?;
        if !was_checked && checksum(&[bytes]) != sum {
            return Err(damaged(key, "its payload fails the checksum"));
        }
        Ok(Arc::new(Self { meta, payload, checksum: Ok(sum).into(), staging: None }))
    }

    /// Whether the payload is in a device's memory.
    pub fn is_on_device(&self) -> bool {
        self.payload.location() != Location::Host
    }

    fn sum(&self) -> Result<u64> {
        match self.staging.as_ref().filter(|_| self.is_on_device()) {
            Some(staging) => staging.checksum(&self.payload),
            None => Ok(checksum(&[self.payload.bytes()?])),
        }
    }

    /// The record for a tier outside the pool.
    pub fn record(&self) -> Result<Record> {
        let header = self.meta.encode(self.checksum.get_or_init(|| self.sum()).clone()?)?;
        Ok(Record { key: self.meta.key, header, payload: self.payload.clone() })
    }
}
