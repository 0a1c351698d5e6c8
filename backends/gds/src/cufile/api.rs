//! The part of `cufile.h` that is used. Its enums are plain numbers here, since a newer library
//! may give values that this does not know.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};

use kvrack_backend::Result;
use kvrack_vendor::Library;

use super::Status;

/// `CUfileHandle_t` and `CUfileBatchHandle_t`, and addresses that only cuFile follows.
pub(super) type Pointer = usize;

/// `CUfileDescr_t`.
#[repr(C)]
pub(super) struct Descriptor {
    kind: c_int,
    handle: Handle,
    operations: Pointer,
}

#[repr(C)]
union Handle {
    fd: c_int,
    other: *mut c_void,
}

impl Descriptor {
    pub(super) fn of(fd: c_int) -> Self {
        let mut handle = Handle { other: std::ptr::null_mut() };
        handle.fd = fd;
        Self { kind: 1, handle, operations: 0 }
    }
}

/// `CUfileDrvProps_t`.
#[repr(C)]
#[derive(Default)]
pub(super) struct Properties {
    _nvidia_fs_version: [c_uint; 2],
    _poll_threshold: usize,
    pub(super) max_direct_io_kib: usize,
    /// A bit for each kind of storage that the kernel can reach directly.
    pub(super) direct_storage: c_uint,
    _control_flags: c_uint,
    _features_and_caches: [c_uint; 4],
    pub(super) max_batch: c_uint,
    _batch_timeout: c_uint,
    /// The library is not told the size, and the struct has grown before.
    _spare: [u64; 32],
}

/// `CUfileIOParams_t`.
#[repr(C)]
pub(super) struct Parameters {
    pub(super) mode: c_int,
    pub(super) base: Pointer,
    pub(super) file_offset: i64,
    pub(super) base_offset: i64,
    pub(super) len: usize,
    pub(super) file: Pointer,
    pub(super) opcode: c_int,
    pub(super) cookie: usize,
}

/// `CUfileIOEvents_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Event {
    pub(super) cookie: usize,
    pub(super) status: c_int,
    pub(super) count: isize,
}

pub(super) const MODE_BATCH: c_int = 1;
pub(super) const READ: c_int = 0;
pub(super) const WRITE: c_int = 1;
pub(super) const WAITING: c_int = 0x1;
pub(super) const PENDING: c_int = 0x2;
pub(super) const COMPLETE: c_int = 0x10;
pub(super) const FORCE_COMPAT_MODE: c_int = 2;
pub(super) const USE_PCI_P2PDMA: c_int = 7;

macro_rules! api {
    ($($field:ident = $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        #[derive(Clone, Copy)]
        pub(super) struct Api {
            $(pub(super) $field: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            /// Older libraries lack it.
            pub(super) get_flag: Option<unsafe extern "C" fn(c_int, *mut bool) -> Status>,
        }

        impl Api {
            pub(super) fn bind(library: &Library) -> Result<Self> {
                // SAFETY: each type is the one in `cufile.h`.
                unsafe {
                    Ok(Self {
                        $($field: library.function(stringify!($name))?,)*
                        get_flag: library.function("cuFileGetParameterBool").ok(),
                    })
                }
            }
        }
    };
}

api! {
    open = cuFileDriverOpen() -> Status;
    properties = cuFileDriverGetProperties(*mut Properties) -> Status;
    register_file = cuFileHandleRegister(*mut Pointer, *mut Descriptor) -> Status;
    deregister_file = cuFileHandleDeregister(Pointer);
    register_memory = cuFileBufRegister(Pointer, usize, c_int) -> Status;
    deregister_memory = cuFileBufDeregister(Pointer) -> Status;
    read = cuFileRead(Pointer, Pointer, usize, i64, i64) -> isize;
    write = cuFileWrite(Pointer, Pointer, usize, i64, i64) -> isize;
    set_up = cuFileBatchIOSetUp(*mut Pointer, c_uint) -> Status;
    submit = cuFileBatchIOSubmit(Pointer, c_uint, *mut Parameters, c_uint) -> Status;
    wait = cuFileBatchIOGetStatus(Pointer, c_uint, *mut c_uint, *mut Event, *mut libc::timespec)
        -> Status;
    destroy = cuFileBatchIODestroy(Pointer);
}
