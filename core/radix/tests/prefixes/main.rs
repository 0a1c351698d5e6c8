//! The prefix cache's promises, held against the mock and against `mmap`.
#![cfg(test)]

mod eviction;
mod listing;
mod mapped;
mod matching;
mod random;
mod rig;
mod sequences;
