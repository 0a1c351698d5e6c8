//! The `disk` backend as `libkvrack_disk.so`.
#![forbid(unsafe_code)]

kvrack_sdk::export!(kvrack_disk::DiskFactory, never_blocks);
