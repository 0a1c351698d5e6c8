//! The `mock` backend as `libkvrack_mock.so`.
#![forbid(unsafe_code)]

kvrack_sdk::export!(kvrack_mock::MockFactory, never_blocks);
