//! Generates `include/kvrack.h` from the crate's source, and fails if the file is stale.
#![cfg(test)]

use std::{
    collections::HashMap,
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use cbindgen::{Builder, Config, DocumentationStyle, ItemType, Language, Style};

/// The files that declare the interface, in the order in which to read them.
const MODULES: [&str; 8] =
    ["bytes", "status", "setup", "call", "table", "extension", "listener", "options"];

/// What cbindgen cannot say.
const START: &str = r#"
// Generated from the crate kvrack-abi. Valid as C99 and as C++11.

#ifndef KVRACK_H
#define KVRACK_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Initialises a kvrack_bytes_t with a string literal.
#define KVRACK_TEXT(literal) {(const uint8_t *)("" literal), sizeof(literal) - 1}
"#;

const END: &str = r#"
// Finds the host's kvrack_options_t. On a host from before version 1.2 it fails, with a status
// that `describe` and `open` can return.
__attribute__((unused)) static inline kvrack_status_t kvrack_find_options(
    const kvrack_settings_t *settings, const kvrack_options_t **out) {
  const kvrack_bytes_t name = KVRACK_TEXT(KVRACK_EXTENSION_OPTIONS);
  const kvrack_status_t found = {KVRACK_STATUS_OK, 0, KVRACK_TEXT("")};
  const kvrack_status_t missing = {KVRACK_STATUS_INCOMPATIBLE, 0, KVRACK_TEXT(
      "the plugin needs plugin interface 1.2 to read its options; upgrade kvrack")};
  *out = (const kvrack_options_t *)settings->host->extension(name);
  return *out ? found : missing;
}

// The one function that a plugin exports. See kvrack_entry_t.
__attribute__((visibility("default"))) const kvrack_plugin_t *kvrack_plugin(void);

#ifdef __cplusplus
}
#endif

#endif
"#;

fn in_crate(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn generate() -> String {
    let paths = MODULES.map(|module| in_crate(&format!("src/{module}.rs")));
    let source = paths.each_ref().map(|path| fs::read_to_string(path).unwrap()).concat();
    let names: HashMap<_, _> = source.lines().filter_map(name_in_c).collect();
    let (by_hand, opaque) = texts_and_opaque_types(&source, &names);

    let mut config = Config {
        language: Language::C,
        style: Style::Type,
        documentation_style: DocumentationStyle::C99,
        no_includes: true,
        usize_is_size_t: true,
        ..Config::default()
    };
    config.export.item_types = vec![ItemType::Constants, ItemType::Structs, ItemType::Typedefs];
    config.export.include = source.lines().filter_map(name_in_c).map(|(rust, _)| rust).collect();
    config.export.exclude = opaque;
    config.export.rename = names.clone();
    let builder = paths.iter().fold(Builder::new().with_config(config), Builder::with_src);
    let mut tables = Vec::new();
    builder.generate().unwrap().write(&mut tables);
    let tables = String::from_utf8(tables).unwrap();

    let root = fs::read_to_string(in_crate("src/lib.rs")).unwrap();
    assert_eq!(root.matches("\nmod ").count(), MODULES.len(), "a module is missing from MODULES");
    let rules = root.lines().map_while(|line| Some(format!("//{}\n", line.strip_prefix("//!")?)));
    let header = format!("{}{START}{by_hand}\n{}\n{END}", String::from_iter(rules), tables.trim());
    header.lines().flat_map(|line| [comment_in_c(line, &names), "\n".into()]).collect()
}

/// The name that a line declares, in Rust and in C. Types end in `_t`, as `kvrack_plugin` is taken.
fn name_in_c(line: &str) -> Option<(String, String)> {
    let mut words = line.strip_prefix("pub ")?.split([' ', ':']);
    let (kind, name) = (words.next()?, words.next()?);
    let in_c = match kind {
        "const" => format!("KVRACK_{name}"),
        "struct" | "type" => {
            let snake =
                name.chars().map(|c| if c.is_uppercase() { format!("_{c}") } else { c.into() });
            format!("kvrack{}_t", String::from_iter(snake).to_lowercase())
        }
        _ => return None,
    };
    Some((name.to_owned(), in_c))
}

/// Declares the strings, which cbindgen skips, and the types that it would give an empty array.
/// Also gives the names of those types.
fn texts_and_opaque_types(source: &str, names: &HashMap<String, String>) -> (String, Vec<String>) {
    let (mut declared, mut opaque, mut comment) = (String::new(), Vec::new(), String::new());
    for (line, next) in source.lines().zip(source.lines().skip(1)) {
        if let Some(text) = line.strip_prefix("///") {
            comment += &format!("//{text}\n");
        } else if !line.starts_with("#[") {
            let comment = std::mem::take(&mut comment);
            let Some((rust, _)) = name_in_c(line) else { continue };
            let name = &names[&rust];
            if let Some((_, text)) = line.split_once(": &str = ") {
                declared += &format!("\n{comment}#define {name} {}\n", text.trim_end_matches(';'));
            } else if next.contains("_opaque") {
                declared += &format!("\n{comment}typedef struct {name} {name};\n");
                opaque.push(rust);
            }
        }
    }
    (declared, opaque)
}

/// Turns rustdoc's links and names in a comment into the names of C.
fn comment_in_c(line: &str, names: &HashMap<String, String>) -> String {
    let mut line = line.replace("[`", "`").replace("`]", "`");
    while let Some((before, after)) = line.split_once("`(crate::") {
        line = format!("{before}`{}", after.split_once(')').unwrap().1);
    }
    let code = |code: &str| {
        let (name, field) = code.split_once("::").map_or((code, None), |(a, b)| (a, Some(b)));
        match (names.get(name), field) {
            (Some(name), None) => name.clone(),
            (Some(name), Some(field)) => format!("{name}.{field}"),
            _ if code.ends_with("_*") => format!("KVRACK_{code}"),
            _ => format!("`{code}`"),
        }
    };
    line.split('`')
        .enumerate()
        .map(|(i, part)| if i % 2 == 1 { code(part) } else { part.into() })
        .collect()
}

#[test]
fn the_header_is_what_the_source_generates() {
    let (path, header) = (in_crate("include/kvrack.h"), generate());
    if env::var_os("KVRACK_TEST_WRITE_HEADER").is_some() {
        fs::write(&path, &header).unwrap();
    }
    let is_fresh = fs::read_to_string(&path).unwrap() == header;
    assert!(is_fresh, "kvrack.h is stale; run this test with KVRACK_TEST_WRITE_HEADER=1");
}

#[test]
fn the_header_is_valid_c_and_cpp() {
    for standard in ["c99", "c11", "c++11", "c++17"] {
        let (compiler, language) =
            if standard.contains('+') { ("c++", "c++") } else { ("cc", "c") };
        let output = Command::new(compiler)
            .args(["-Wall", "-Wextra", "-pedantic", "-Werror", "-fsyntax-only", "-x", language])
            .arg(format!("-std={standard}"))
            .arg(in_crate("include/kvrack.h"))
            .output()
            .unwrap();
        assert!(output.status.success(), "{standard}: {}", String::from_utf8_lossy(&output.stderr));
    }
}
