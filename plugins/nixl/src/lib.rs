//! The `nixl` backend as `libkvrack_nixl.so`.
#![forbid(unsafe_code)]

kvrack_sdk::export!(kvrack_nixl::NixlFactory, never_blocks);
