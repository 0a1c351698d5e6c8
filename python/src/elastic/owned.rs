//! Lets go of the GIL for a drop that may unmap.
#![allow(unsafe_code)]

use std::{mem::ManuallyDrop, ops::Deref};

use pyo3::Python;

/// A model, a region or a lease. The last of them to drop unmaps, and waits for the device.
pub(super) struct Owned<T: Send>(ManuallyDrop<T>);

impl<T: Send> Owned<T> {
    pub(super) fn new(value: T) -> Self {
        Self(ManuallyDrop::new(value))
    }
}

impl<T: Send> Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Send> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: nothing uses the field after this.
        let value = unsafe { ManuallyDrop::take(&mut self.0) };
        // With no interpreter left, the value drops with the closure.
        Python::try_attach(move |py| py.detach(move || drop(value)));
    }
}
