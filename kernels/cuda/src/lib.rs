//! Copy and checksum kernels for CUDA devices. They know nothing of storage.
//!
//! The driver is loaded by the first [`Device::open`], so a program starts without one. A [`Lane`]
//! moves blocks of [`DevicePages`] to and from a contiguous chunk, and a [`Summer`] sums one.
//!
//! Any call may block. Each leaves the thread's current context as it found it.
#![allow(unsafe_code)]

mod checksum;
mod device;
mod driver;
mod error;
mod kernel;
mod lane;
mod memory;
mod pages;
mod reserved;
mod stream;

pub use checksum::Summer;
pub use device::{Bound, Device};
pub use error::{Cause, Error, Result};
pub use lane::{Direction, Lane, Place, Task};
pub use memory::{DeviceMemory, PinnedMemory, Registration};
pub use pages::DevicePages;
pub use reserved::VirtualMemory;
pub use stream::{Event, Stream};
