//! The `mmap` backend as `libkvrack_mmap.so`.
#![forbid(unsafe_code)]

kvrack_sdk::export!(kvrack_mmap::MmapFactory);
