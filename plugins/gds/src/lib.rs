//! The `gds` backend as `libkvrack_gds.so`.
#![forbid(unsafe_code)]

kvrack_sdk::export!(kvrack_gds::GdsFactory, never_blocks);
