//! The codec, through its public interface. Random inputs have fixed seeds.
#![cfg(test)]

mod compression;
mod keys;
mod real_kv;
mod records;
mod rig;
mod vectors;
