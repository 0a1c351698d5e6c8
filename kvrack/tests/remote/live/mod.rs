//! Tests against MinIO, Valkey and a cluster of Valkey.

use std::time::Duration;

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(120);

/// Makes a test for each kind of store from each of these functions.
macro_rules! on_every_store {
    ($($test:ident),* $(,)?) => {
        on_every_store!(@ minio: $($test)*);
        on_every_store!(@ valkey: $($test)*);
        on_every_store!(@ cluster: $($test)*);
    };
    (@ $store:ident: $($test:ident)*) => {
        mod $store {
            $(#[test] fn $test() { super::$test(super::Store::$store()) })*
        }
    };
}

mod bench;
mod clearing;
mod encryption;
mod eviction;
mod long_prompts;
mod outages;
mod server;
mod sharing;
mod starting;
mod store;
