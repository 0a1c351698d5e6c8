//! The s3 backend: chunks in a bucket that hosts share.
