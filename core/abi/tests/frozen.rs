//! What plugins that are already built rely on. A change here needs a new major version.
#![cfg(test)]

use std::{ffi::c_void, fs, ptr};

use abi_stable::StableAbi;
use kvrack_abi::{self as abi, Bytes, VERSION_MAJOR, VERSION_MINOR, layout};

/// Another test holds this to the crate's source.
const CURRENT: &str = include_str!("../include/kvrack.h");

/// The header as it was published with a minor version. Such a copy is never edited.
fn published(minor: u32) -> String {
    let path = format!("tests/c/v{VERSION_MAJOR}.{minor}/kvrack.h");
    fs::read_to_string(format!("{}/../../{path}", env!("CARGO_MANIFEST_DIR")))
        .unwrap_or_else(|error| panic!("{path}: {error}; copy the header there"))
}

/// Each struct, constant and function of a header, whatever its comments and line breaks.
fn declarations(header: &str) -> Vec<String> {
    let declaration = |paragraph: &str| {
        let code = paragraph.lines().filter(|line| !line.trim_start().starts_with("//"));
        code.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ")
    };
    header.split("\n\n").map(declaration).collect()
}

/// What `old` declares and `new` does not. Only the minor version may move.
fn lost(old: &str, new: &str) -> Vec<String> {
    let (mut old, new) = (declarations(old), declarations(new));
    old.retain(|it| !new.contains(it) && !it.starts_with("#define KVRACK_VERSION_MINOR "));
    old
}

#[test]
fn every_published_declaration_still_stands() {
    for header in (0..=VERSION_MINOR).map(published) {
        assert_eq!(lost(&header, CURRENT), [""; 0], "leave these as they are, and add a new table");
    }
}

#[test]
fn an_addition_comes_with_a_minor_version_of_its_own() {
    let added = lost(CURRENT, &published(VERSION_MINOR));
    assert_eq!(
        added, [""; 0],
        "raise VERSION_MINOR, and keep the header in a new folder of tests/c"
    );
}

#[test]
fn a_change_is_noticed_and_an_addition_or_a_comment_is_not() {
    let header = published(0);
    for (old, new, broken) in [
        ("OP_TOUCH 8", "OP_TOUCH 80", 1),
        ("kvrack.drops.1", "kvrack.drops.2", 1),
        ("double value;", "float value;", 1),
        ("uint32_t reason;", "uint32_t cause;", 1),
        ("uint8_t (*out)[32]", "uint8_t (*out)[16]", 1),
        ("} kvrack_listener_t;", "  void *more;\n} kvrack_listener_t;", 1),
        ("*kvrack_plugin(void)", "*kvrack_plugin(int)", 1),
        ("OP_TOUCH 8", "OP_TOUCH 8\n\n#define KVRACK_OP_NEW 9", 0),
        ("VERSION_MINOR 0", "VERSION_MINOR 1", 0),
        ("// A finite number.", "// Any number,\n  // if finite.", 0),
    ] {
        assert!(header.contains(old), "{old}");
        assert_eq!(lost(&header, &header.replace(old, new)).len(), broken, "{new}");
    }
}

/// The layout check, which the header knows nothing of, also compares the crate's name and version.
#[test]
fn plugins_in_rust_keep_passing_the_layout_check() {
    let _: unsafe extern "C" fn(Bytes) -> *const c_void = layout::describe as layout::Describe;
    assert_eq!(layout::SYMBOL, "kvrack_layout_abi_stable_0_11");
    assert_eq!(env!("CARGO_PKG_NAME"), "kvrack-abi");
    assert!(env!("CARGO_PKG_VERSION").starts_with(&format!("{VERSION_MAJOR}.{VERSION_MINOR}.")));
}

#[allow(unsafe_code)]
mod layouts {
    use super::*;

    fn ours(name: &[u8]) -> *const c_void {
        // SAFETY: the name outlives the call.
        unsafe { layout::describe(Bytes::new(name)) }
    }

    fn is(name: Bytes, table: &str) -> bool {
        // SAFETY: the check passes valid names.
        unsafe { name.get(usize::MAX) }.unwrap() == table.as_bytes()
    }

    fn check(theirs: layout::Describe) -> Result<(), String> {
        // SAFETY: each of these functions gives null or a static layout.
        unsafe { layout::check(theirs) }
    }

    #[test]
    fn each_extension_is_described_and_one_of_a_later_host_is_not() {
        let names = CURRENT.lines().filter_map(|it| it.strip_prefix("#define KVRACK_EXTENSION_"));
        let names = Vec::from_iter(names.map(|line| line.split('"').nth(1).unwrap()));
        assert!(names.contains(&abi::EXTENSION_LISTENER));
        for name in names {
            assert!(!ours(name.as_bytes()).is_null(), "add {name} to the tables in layout.rs");
        }
        assert!(ours(b"kvrack.later.1").is_null());
    }

    #[test]
    fn a_plugin_from_before_an_extension_passes() {
        extern "C" fn older(name: Bytes) -> *const c_void {
            let entry = abi::ENTRY_SYMBOL;
            if is(name, entry) { ours(entry.as_bytes()) } else { ptr::null() }
        }
        assert_eq!(check(older), Ok(()));
        assert_eq!(check(layout::describe), Ok(()));
    }

    #[test]
    fn a_field_added_to_an_extension_fails() {
        #[repr(C)]
        #[derive(StableAbi)]
        struct Resize {
            resize: Option<
                unsafe extern "C" fn(instance: *mut abi::Instance, capacity: u64) -> abi::Status,
            >,
            added: u64,
        }

        unsafe extern "C" fn edited(name: Bytes) -> *const c_void {
            if is(name, abi::EXTENSION_RESIZE) {
                return ptr::from_ref(Resize::LAYOUT).cast();
            }
            // SAFETY: the check passes valid names.
            unsafe { layout::describe(name) }
        }
        assert!(check(edited).unwrap_err().starts_with("kvrack.resize.1: "));
    }
}
