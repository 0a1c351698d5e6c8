//! Bare NIXL transfers, for `kvrack bench nixl` to measure the backend against.
#![allow(unsafe_code)]

use std::{fs::File, ptr::NonNull, sync::Arc};

use kvrack_backend::{Buffer, BufferMut, Result, Segment};
use kvrack_store::Direction;
use serde_json::Value;

use crate::{
    library::{self, Places},
    piece::Stretch,
    plugin::Plugin,
    pump::WINDOW,
    session::Session,
};

/// The POSIX plugin on one file. It has the backend's request size and queue depth, and none of
/// its store, threads or checks: the caller's thread polls without a pause.
pub struct Baseline {
    session: Session,
    plugin: Plugin,
    file: Arc<File>,
}

impl Baseline {
    /// Says how to get NIXL if it is missing.
    pub fn check() -> Result<()> {
        library::load(&Places::default(), &Plugin::read("POSIX", &Value::Null)?)
    }

    /// Registers the file and the segments that the buffers will come from.
    pub fn new(file: Arc<File>, segments: Vec<Segment>) -> Result<Self> {
        Self::check()?;
        let plugin = Plugin::read("POSIX", &Value::Null)?;
        let mut session = Session::start(&plugin)?;
        session.attach(file.clone())?;
        segments.into_iter().try_for_each(|segment| session.register(segment))?;
        Ok(Self { session, plugin, file })
    }

    /// Writes the buffers one after the other, from the start of the file.
    pub fn write(&mut self, buffers: &[Buffer]) -> Result<()> {
        self.transfer(Direction::Write, buffers.iter().map(Buffer::span))
    }

    /// Reads back what [`write`](Self::write) wrote.
    pub fn read(&mut self, buffers: &mut [BufferMut]) -> Result<()> {
        self.transfer(Direction::Read, buffers.iter().map(BufferMut::span))
    }

    fn transfer(
        &mut self,
        direction: Direction,
        spans: impl Iterator<Item = NonNull<[u8]>>,
    ) -> Result<()> {
        let (mut stretches, mut offset) = (Vec::new(), 0);
        for span in spans {
            for start in (0..span.len()).step_by(self.plugin.piece_len) {
                let address = span.as_ptr().expose_provenance() + start;
                let (len, file) =
                    (self.plugin.piece_len.min(span.len() - start), self.file.clone());
                stretches.push(Stretch { direction, address, len, file, offset });
                offset += len as u64;
            }
        }
        let depth = stretches.first().map_or(1, |first| WINDOW.div_ceil(first.len));
        let (mut waiting, mut flying, mut result) = (stretches.iter(), Vec::new(), Ok(()));
        loop {
            while result.is_ok()
                && flying.len() < depth.min(self.plugin.depth)
                && let Some(stretch) = waiting.next()
            {
                // SAFETY: the buffers are borrowed, mutably for a read, until every request has
                // ended. This plugin's Linux AIO queue reports a failure after its I/O, too.
                result = unsafe { self.session.post(stretch) }.map(|it| flying.push(it));
            }
            if flying.is_empty() {
                return Ok(result?);
            }
            flying.retain_mut(|request| match self.session.poll(request) {
                None => true,
                Some(Ok(())) => false,
                Some(failure) => {
                    result = failure;
                    false
                }
            });
        }
    }
}
