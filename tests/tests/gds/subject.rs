//! The backend that `rig` opens.

use kvrack_tests::nvidia;
use serde_json::{Value, json};

/// Without udev's database, as in a container, cuFile takes files only on tmpfs.
pub(crate) const SCRATCH: &str = "/dev/shm";

pub(crate) fn factory() -> kvrack_gds::GdsFactory {
    kvrack_gds::GdsFactory
}

pub(crate) fn engines() -> Vec<Value> {
    vec![json!({"cufile": nvidia::cufile()}), json!({"cufile": nvidia::cufile(), "direct": false})]
}
