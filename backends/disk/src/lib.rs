//! The disk backend: chunks in local folders.
