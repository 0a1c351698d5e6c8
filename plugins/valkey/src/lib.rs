//! The `valkey` backend as `libkvrack_valkey.so`.
#![forbid(unsafe_code)]

kvrack_sdk::export!(kvrack_valkey::ValkeyFactory);
