//! The cpu backend: chunks in RAM.
