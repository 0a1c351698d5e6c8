//! cuFile behind owned handles. Every call here may block.
#![allow(unsafe_code)]

mod api;
mod batch;
mod status;

use std::{
    fs::File,
    io,
    os::fd::AsRawFd,
    path::Path,
    process,
    sync::{Arc, OnceLock},
};

use kvrack_backend::{ALIGNMENT, Error, Result};
use kvrack_lock::Mutex;
use kvrack_store::Direction;

use self::api::{Api, Descriptor, Pointer, Properties};
pub(crate) use self::{
    batch::{Batch, End},
    status::Status,
};

/// One read or write. cuFile knows registered memory only by its start, so `base` is that.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub(crate) direction: Direction,
    pub(crate) file: Pointer,
    pub(crate) file_offset: u64,
    pub(crate) base: usize,
    pub(crate) base_offset: usize,
    pub(crate) len: usize,
}

/// The started library. It is never stopped, since other code in the process may use it too.
#[derive(Clone, Copy)]
pub(crate) struct CuFile {
    api: Api,
    /// The most pieces in a batch, and the most bytes in a piece.
    pub(crate) max_batch: usize,
    pub(crate) max_piece: usize,
    /// Why it is in compatibility mode, if it is.
    compatibility: Option<&'static str>,
}

static STARTED_BY: OnceLock<u32> = OnceLock::new();

impl CuFile {
    /// A forked child has cuFile's state without its threads, and would wait for them.
    pub(crate) fn check_process() -> Result<()> {
        if STARTED_BY.get().is_some_and(|&id| id != process::id()) {
            return Err(Error::config(
                "cuFile was started before this process forked, and does not survive that; open \
                 the tier only after forking, or spawn the process",
            ));
        }
        Ok(())
    }

    pub(crate) fn start(library: Option<&Path>) -> Result<Self> {
        static STARTING: Mutex<()> = Mutex::new(());
        let _alone = STARTING.lock();
        let api = Api::bind(&kvrack_vendor::cufile::load(library)?)?;
        STARTED_BY.get_or_init(process::id);
        let mut properties = Properties::default();
        // SAFETY: the first takes nothing, and the second has room for its answer.
        let started = unsafe {
            match (api.open)() {
                Status { code: 0 | Status::ALREADY_OPEN, .. } => {
                    (api.properties)(&raw mut properties)
                }
                refusal => refusal,
            }
        };
        started.check().map_err(|it| Error::config(format!("starting cuFile: {it}")))?;

        // cufile.json can lower both.
        let at_most = |limit, set: usize| if set == 0 { limit } else { set.min(limit) };
        let max_piece = at_most(16 << 10, properties.max_direct_io_kib) << 10;
        Ok(Self {
            api,
            max_batch: at_most(128, properties.max_batch as usize),
            max_piece: (max_piece - max_piece % ALIGNMENT).max(ALIGNMENT),
            compatibility: compatibility(&api, &properties),
        })
    }

    pub(crate) fn notice(&self) -> String {
        match self.compatibility {
            Some(reason) => format!(
                "cuFile is in compatibility mode, so it copies through host memory: {reason}"
            ),
            None => "cuFile is not in compatibility mode: it uses DMA on the file systems that \
                     `gdscheck -p` lists as supported"
                .to_owned(),
        }
    }

    pub(crate) fn register_file(&self, file: Arc<File>) -> Result<Handle> {
        let own = kvrack_vendor::cufile::reopen(&file).map_err(|error| {
            Error::config(format!("opening the data file for cuFile: {error}; mount /proc"))
        })?;
        let (mut raw, mut descriptor) = (0, Descriptor::of(own.as_raw_fd()));
        // SAFETY: both are valid for the call, and the handle keeps the file open.
        let status = unsafe { (self.api.register_file)(&raw mut raw, &raw mut descriptor) };
        status.check().map_err(|status| Error::config(status.to_string()))?;
        Ok(Handle { api: self.api, raw, file, _own: own })
    }

    /// # Safety
    ///
    /// The bytes stay mapped until they are deregistered. A device's context is current.
    pub(crate) unsafe fn register_memory(&self, base: usize, len: usize) -> Result<(), Status> {
        // SAFETY: the caller's promise.
        unsafe { (self.api.register_memory)(base, len, 0) }.check()
    }

    /// # Safety
    ///
    /// No piece in this memory is running.
    pub(crate) unsafe fn deregister_memory(&self, base: usize) {
        // SAFETY: the caller's promise. A failure leaves nothing to be done.
        let _ = unsafe { (self.api.deregister_memory)(base) };
    }

    /// Moves a piece from byte `done` on, until it is whole or gets no further, and gives the total.
    ///
    /// # Safety
    ///
    /// Its handle lives and its memory is valid, with the context current if it is a device's.
    /// Nothing else writes that memory, nor reads it if the piece reads the file.
    pub(crate) unsafe fn finish(&self, piece: &Piece, mut done: usize) -> io::Result<usize> {
        let call = match piece.direction {
            Direction::Read => self.api.read,
            Direction::Write => self.api.write,
        };
        while done < piece.len {
            // Direct I/O can resume only at a block.
            let from = done - done % ALIGNMENT;
            let file_offset = (piece.file_offset + from as u64).cast_signed();
            let base_offset = (piece.base_offset + from) as i64;
            // SAFETY: `errno` is this thread's own, and the rest is the caller's promise.
            let (returned, errno) = unsafe {
                *libc::__errno_location() = 0;
                let returned =
                    call(piece.file, piece.base, piece.len - from, file_offset, base_offset);
                (returned, *libc::__errno_location())
            };
            match status::count(returned, errno)? {
                moved if from + moved > done => done = from + moved,
                // The end of the file.
                _ => break,
            }
        }
        Ok(done)
    }
}

fn compatibility(api: &Api, properties: &Properties) -> Option<&'static str> {
    let is_set = |flag| {
        let mut value = false;
        // SAFETY: it writes one `bool`.
        api.get_flag.is_some_and(|get| unsafe { get(flag, &raw mut value) }.check().is_ok())
            && value
    };
    if is_set(api::FORCE_COMPAT_MODE) {
        Some("CUFILE_FORCE_COMPAT_MODE or cufile.json forces that")
    } else if properties.direct_storage == 0 && !is_set(api::USE_PCI_P2PDMA) {
        Some("no driver gives it DMA to storage; load nvidia-fs, and check with `gdscheck -p`")
    } else {
        None
    }
}

/// A registered file.
pub(crate) struct Handle {
    api: Api,
    pub(crate) raw: Pointer,
    /// The file as the store knows it, and as cuFile does.
    pub(crate) file: Arc<File>,
    _own: File,
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: it is registered, its file is still open, and whoever runs a piece keeps it alive.
        unsafe { (self.api.deregister_file)(self.raw) }
    }
}
