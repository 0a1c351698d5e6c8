//! What plugins that are already built rely on. A change here needs a new major version.
#![cfg(test)]

use kvrack_abi::{VERSION_MAJOR, VERSION_MINOR, layout};

const PUBLISHED: &str = include_str!("../../../tests/c/v1.0/kvrack.h");
/// Another test holds this to the crate's source.
const CURRENT: &str = include_str!("../include/kvrack.h");

/// Each struct, constant and function of a header, whatever its comments and line breaks.
fn declarations(header: &str) -> Vec<String> {
    let declaration = |paragraph: &str| {
        let code = paragraph.lines().filter(|line| !line.trim_start().starts_with("//"));
        code.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ")
    };
    header.split("\n\n").map(declaration).collect()
}

/// The published declarations that `header` lacks. Only the minor version may move.
fn broken_by(header: &str) -> Vec<String> {
    let (mut published, current) = (declarations(PUBLISHED), declarations(header));
    published
        .retain(|it| !current.contains(it) && !it.starts_with("#define KVRACK_VERSION_MINOR "));
    published
}

#[test]
fn every_published_declaration_still_stands() {
    assert_eq!(broken_by(CURRENT), [""; 0], "leave these as they are, and add a new table");
}

#[test]
fn a_change_is_noticed_and_an_addition_or_a_comment_is_not() {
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
        assert!(PUBLISHED.contains(old), "{old}");
        assert_eq!(broken_by(&PUBLISHED.replace(old, new)).len(), broken, "{new}");
    }
}

/// The layout check, which the header knows nothing of, also compares the crate's version.
#[test]
fn plugins_in_rust_keep_passing_the_layout_check() {
    assert_eq!(layout::SYMBOL, "kvrack_layout_abi_stable_0_11");
    assert!(env!("CARGO_PKG_VERSION").starts_with(&format!("{VERSION_MAJOR}.{VERSION_MINOR}.")));
}
