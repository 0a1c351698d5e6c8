//! The `s3` backend as `libkvrack_s3.so`.
#![forbid(unsafe_code)]

kvrack_sdk::export!(kvrack_s3::S3Factory);
