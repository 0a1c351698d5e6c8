//! The `s3` backend as `libkvrack_s3.so`.
#![forbid(unsafe_code)]
