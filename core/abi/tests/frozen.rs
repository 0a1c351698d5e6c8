//! What plugins that are already built rely on. A change here needs a new major version.
#![cfg(test)]

use kvrack_abi::*;

/// The layout check at load does not see constants.
#[test]
fn codes_keep_their_values() {
    let statuses = [
        STATUS_OK,
        STATUS_ABSENT,
        STATUS_CONFIG,
        STATUS_INPUT,
        STATUS_INCOMPATIBLE,
        STATUS_UNSUPPORTED,
        STATUS_FULL,
        STATUS_DAMAGED,
        STATUS_TIMEOUT,
        STATUS_IO,
        STATUS_CLOSED,
        STATUS_INTERNAL,
    ];
    assert_eq!(statuses, [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]);
    let ops = [OP_PUT, OP_GET, OP_CONTAINS, OP_REMOVE, OP_SCAN, OP_FLUSH, OP_CLOSE, OP_TOUCH];
    assert_eq!(ops, [1, 2, 3, 4, 5, 6, 7, 8]);
    assert_eq!([LOG_ERROR, LOG_WARN, LOG_INFO, LOG_DEBUG, LOG_TRACE], [1, 2, 3, 4, 5]);
    assert_eq!([STORAGE_MEMORY, STORAGE_PERSISTENT, STORAGE_SHARED], [0, 1, 2]);
    assert_eq!([LOCATION_HOST, LOCATION_CUDA, FLAG_RETRYABLE], [0, 1, 1]);
    assert_eq!([NO_CAPACITY, NO_SEGMENT], [u64::MAX; 2]);
    assert_eq!([ENTRY_SYMBOL, layout::SYMBOL], ["kvrack_plugin", "kvrack_layout_abi_stable_0_11"]);
}

#[test]
fn structs_keep_their_sizes() {
    assert_eq!([size_of::<Plugin>(), size_of::<Host>()], [96, 40]);
    assert_eq!([size_of::<Bytes>(), size_of::<Status>(), size_of::<Span>()], [16, 24, 48]);
    assert_eq!([size_of::<Settings>(), size_of::<Description>(), size_of::<Info>()], [80, 32, 112]);
    assert_eq!([size_of::<Request>(), size_of::<Item>()], [48, 96]);
    assert_eq!([size_of::<Answer>(), size_of::<Outcome>()], [64, 80]);
}

/// The layout check compares the crate's version.
#[test]
fn the_crate_has_the_version_of_the_interface() {
    assert!(env!("CARGO_PKG_VERSION").starts_with(&format!("{VERSION_MAJOR}.{VERSION_MINOR}.")));
}
