//! The check of payloads that lie in a CUDA device's memory.
#![allow(unsafe_code)]

use std::{
    ops::Range,
    ptr::{self, NonNull},
    sync::Arc,
};

use kvrack_backend::{ALIGNMENT, BufferMut, Location, Memory, Read, Record, Segment};
use kvrack_cuda::{Device, DeviceMemory};

use super::capabilities::offered;
use crate::{
    report::{Outcome, Stop, require},
    sample::Sample,
    subject::Subject,
};

/// It is no multiple of any block size.
const PAYLOAD_LEN: usize = 300_001;
/// A device's page. One lies before and after each buffer.
const PAGE: usize = 64 << 10;
const STEP: usize = PAYLOAD_LEN.next_multiple_of(PAGE) + PAGE;
const GUARD: u8 = 0xA5;
/// Two records are put from the device and one from the host. All three are read to the device.
const PUTS: usize = 2;
const GETS: usize = 3;
const ARENA_LEN: usize = PAGE + (PUTS + GETS) * STEP;

pub(super) async fn device_buffers(subject: &Subject<'_>) -> Outcome {
    offered(subject.info.takes_device_buffers)?;
    let (samples, backend) = (subject.samples(GETS, PAYLOAD_LEN)?, subject.backend());
    let arena = Arena::new().map_err(untested)?;
    let mut expected = vec![GUARD; ARENA_LEN];
    for (slot, sample) in samples[..PUTS].iter().enumerate() {
        let padded = &mut expected[padded(slot, sample.len())];
        padded.fill(0);
        padded[..sample.len()].copy_from_slice(sample.payload()?);
    }
    arena.write(&expected).map_err(untested)?;
    if subject.info.registers_segments {
        backend.register(arena.segment.clone()).await.map_err(|it| it.context("register"))?;
    }
    let checked = round_trips(subject, &samples, &arena, expected).await;
    if subject.info.registers_segments {
        backend.unregister(arena.segment.id()).await.map_err(|it| it.context("unregister"))?;
    }
    checked
}

/// `expected` is what the arena holds now.
async fn round_trips(
    subject: &Subject<'_>,
    samples: &[Sample],
    arena: &Arena,
    mut expected: Vec<u8>,
) -> Outcome {
    let record = |(slot, sample): (usize, &Sample)| Record {
        key: sample.key,
        header: sample.header.clone(),
        payload: arena.buffer(slot, sample.len()).seal(),
    };
    subject.put_records(samples[..PUTS].iter().enumerate().map(record).collect()).await?;
    subject.put(&samples[PUTS..]).await?;
    subject.expect_all(samples).await?;

    let read = |(slot, sample): (usize, &Sample)| Read {
        key: sample.key,
        into: arena.buffer(slot, sample.len()),
    };
    let answers = subject.get((PUTS..).zip(samples).map(read).collect()).await?;
    let held = arena.read().map_err(untested)?;
    for (slot, (sample, answer)) in (PUTS..).zip(samples.iter().zip(answers)) {
        let place = padded(slot, sample.len());
        sample.verify_answer(answer.as_ref())?;
        sample.verify_payload(&held[place.clone()][..sample.len()])?;
        expected[place.clone()].copy_from_slice(&held[place]);
    }
    require!(held == expected, "device memory was written outside the buffers of the get");
    Ok(())
}

fn untested(error: kvrack_cuda::Error) -> Stop {
    Stop::Skip(format!("the backend takes device buffers, and they went untested: {error}"))
}

/// Where a buffer of `len` bytes lies in the arena, with its padding.
fn padded(slot: usize, len: usize) -> Range<usize> {
    let start = PAGE + slot * STEP;
    start..start + len.next_multiple_of(ALIGNMENT)
}

/// Memory of the first device, which is one segment as the manager's staging is.
struct Arena {
    device: Device,
    segment: Segment,
}

impl Arena {
    fn new() -> kvrack_cuda::Result<Self> {
        let device = Device::open(0)?;
        let memory = Arc::new(device.allocate(ARENA_LEN + PAGE)?);
        let start = (memory.address() as usize).next_multiple_of(PAGE);
        // No allocation is at address 0.
        let start = NonNull::new(ptr::with_exposed_provenance_mut(start));
        let span = NonNull::slice_from_raw_parts(start.unwrap_or(NonNull::dangling()), ARENA_LEN);
        let (id, in_use) = (Segment::spare_id(), Arc::<DeviceMemory>::downgrade(&memory));
        // SAFETY: the span is within the allocation.
        let segment = unsafe { Segment::new(id, span, Location::Cuda(0), memory, in_use) };
        Ok(Self { device, segment })
    }

    /// Each slot is asked for once.
    fn buffer(&self, slot: usize, len: usize) -> BufferMut {
        BufferMut::new(Part { segment: self.segment.clone(), slot, len })
    }

    fn write(&self, bytes: &[u8]) -> kvrack_cuda::Result<()> {
        // SAFETY: both have this many bytes, and no buffer is lent yet.
        unsafe { self.copy(self.address(), bytes[..ARENA_LEN].as_ptr().expose_provenance()) }
    }

    fn read(&self) -> kvrack_cuda::Result<Vec<u8>> {
        let mut bytes = vec![0_u8; ARENA_LEN];
        // SAFETY: both have this many bytes, and the backend's calls have ended.
        unsafe { self.copy(bytes.as_mut_ptr().expose_provenance(), self.address()) }.map(|()| bytes)
    }

    fn address(&self) -> usize {
        self.segment.span().addr().get()
    }

    /// # Safety
    ///
    /// Both sides have the arena's length, and nothing else uses them during the call.
    unsafe fn copy(&self, to: usize, from: usize) -> kvrack_cuda::Result<()> {
        let stream = self.device.stream()?;
        // SAFETY: the caller's promise, since this waits for the end.
        unsafe { stream.copy(to as u64, from as u64, ARENA_LEN) }.and(stream.finish())
    }
}

struct Part {
    segment: Segment,
    slot: usize,
    len: usize,
}

// SAFETY: the segment keeps the arena allocated, and no other buffer has this slot.
unsafe impl Memory for Part {
    fn span(&self) -> NonNull<[u8]> {
        let (place, arena) = (padded(self.slot, self.len), self.segment.span().cast::<u8>());
        let start = arena.map_addr(|start| start.saturating_add(place.start));
        NonNull::slice_from_raw_parts(start, place.len())
    }

    fn payload_len(&self) -> usize {
        self.len
    }

    fn location(&self) -> Location {
        self.segment.location()
    }

    fn segment(&self) -> Option<Segment> {
        Some(self.segment.clone())
    }
}
