//! Copy and checksum kernels for CUDA devices. They know nothing of storage.
//!
//! The driver is loaded by the first [`Device::open`], so a program starts without one. A
//! [`CopyStream`] moves blocks of [`DevicePages`] to and from contiguous chunks, and a [`Summer`]
//! sums one.
//!
//! Any call may block. Each leaves the thread's current context as it found it.
#![allow(unsafe_code)]

mod checksum;
mod copy_stream;
mod device;
mod driver;
mod error;
mod kernel;
mod memory;
mod pages;
mod reserved;
mod stream;
mod task;

pub use checksum::Summer;
pub use copy_stream::CopyStream;
pub use device::{Bound, Device};
pub use error::{Cause, Error, Result};
pub use memory::{DeviceMemory, PinnedMemory, Registration, rest_of_piece};
pub use pages::DevicePages;
pub use reserved::VirtualMemory;
pub use stream::{Event, Stream};
pub use task::{BOUNCE_BYTES, Direction, Place, Task, Tuning};
