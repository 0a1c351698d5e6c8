//! The mmap backend on real files and in anonymous memory.
#![cfg(test)]

mod conformance;
