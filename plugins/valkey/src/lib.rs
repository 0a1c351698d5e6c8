//! The `valkey` backend as `libkvrack_valkey.so`.
#![forbid(unsafe_code)]
