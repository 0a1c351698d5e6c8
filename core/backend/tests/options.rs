//! Options read as people type them, and mistakes name the key and the fix.
#![cfg(test)]

use std::{path::Path, time::Duration};

use kvrack_backend::{Options, Result};
use serde_json::{Value, json};

fn read<T>(value: Value, ask: impl Fn(&mut Options) -> Result<T>) -> Result<T, String> {
    let section = json!({ "key": value });
    let mut options = Options::new("options", &section, Path::new("/etc/kvrack")).unwrap();
    ask(&mut options).map_err(|error| error.to_string())
}

#[test]
fn every_usual_boolean_spelling_is_read_and_anything_else_is_an_error() {
    for yes in [json!(true), json!("True"), json!("YES"), json!(" on "), json!(1), json!("1")] {
        assert_eq!(read(yes, |o| o.bool("key", false)), Ok(true));
    }
    for no in [json!(false), json!("FALSE"), json!("no"), json!("Off"), json!(0), json!("0")] {
        assert_eq!(read(no, |o| o.bool("key", true)), Ok(false));
    }
    for wrong in [json!("flase"), json!(2), json!(""), json!([true])] {
        assert!(read(wrong, |o| o.bool("key", true)).unwrap_err().starts_with("options.key: "));
    }
}

#[test]
fn a_number_may_have_underscores_or_another_base() {
    let integer = |text| read(json!(text), |o| o.integer("key", 0, 0..=1000));
    for (text, meant) in
        [("1_000", 1000), ("0x40", 64), ("0X3_E8", 1000), ("0o17", 15), ("0b11", 3), ("010", 10)]
    {
        assert_eq!(integer(text), Ok(meant), "{text}");
    }
    for wrong in ["1_001", "0x3e9", "0x", "0o8", "_1", "1_", "1__0", "-0x1", "1,000", "0é", ""] {
        assert!(integer(wrong).unwrap_err().contains("from 0 to 1000"), "{wrong}");
    }
    for (text, meant) in [("0.000_5", 0.0005), ("0x1", 1.0), ("1E-3", 0.001)] {
        assert_eq!(read(json!(text), |o| o.number("key", 0.0, 0.0..=1.0)), Ok(meant), "{text}");
    }
}

#[test]
fn sizes_need_a_unit() {
    let size = |value| read(value, |o| o.size("key"));
    assert_eq!(size(json!("4GiB")), Ok(Some(4 << 30)));
    assert_eq!(size(json!("4 gib")), Ok(Some(4 << 30)));
    assert_eq!(size(json!("4Gi")), Ok(Some(4 << 30)));
    assert_eq!(size(json!("4 GB")), Ok(Some(4_000_000_000)));
    assert_eq!(size(json!("1.5t")), Ok(Some(1_500_000_000_000)));
    assert_eq!(size(json!(4)).unwrap_err(), "options.key: 4 has no unit; write 4GiB, 4MiB or 4B");
    for wrong in ["4.5", "-1GiB", "1,5GB", "4 gigs", "99999999999TiB", "GiB", ""] {
        assert!(size(json!(wrong)).is_err(), "{wrong}");
    }
}

#[test]
fn durations_need_a_unit() {
    let duration = |value| read(value, |o| o.duration("key", Duration::ZERO));
    assert_eq!(duration(json!("1.5S")), Ok(Duration::from_millis(1500)));
    assert_eq!(duration(json!("500 ms")), Ok(Duration::from_millis(500)));
    assert!(duration(json!(2)).unwrap_err().contains("write 2s or 2ms"));
    assert!(duration(json!("9999999 years")).unwrap_err().contains("over the limit"));
}

#[test]
fn paths_start_at_the_config_or_at_home() {
    let paths = read(json!(["./kv", "/data/é", "~/kv"]), |o| o.paths("key")).unwrap();
    let home = std::env::home_dir().unwrap().join("kv");
    assert_eq!(paths, [Path::new("/etc/kvrack/kv"), Path::new("/data/é"), &home]);
}

#[test]
fn what_only_linux_would_take_for_a_path_is_refused() {
    let path = |text| read(json!(text), |o| o.path("key"));
    for (text, cause) in [
        ("$HOME/kv", "variable"),
        ("/scratch/kv-${USER}", "variable"),
        ("/data/$kv", "$$ for a $"),
        ("/data/$$${USER}", "variable"),
        ("~llm/kv", "write ~/"),
        ("\"/data\"", "quote"),
        ("“/data”", "quote"),
        ("[/a, /b", "bracket"),
        ("file:///data", "URL"),
        ("None", "./"),
    ] {
        assert!(path(text).unwrap_err().contains(cause), "{text}");
    }
    for (text, meant) in [
        ("./None", "/etc/kvrack/None"),
        ("/mnt/c$/~a", "/mnt/c$/~a"),
        ("$$kv/a$${b}/$$$$", "/etc/kvrack/$kv/a${b}/$$"),
    ] {
        assert_eq!(path(text), Ok(Some(meant.into())));
    }
}

#[test]
fn a_choice_takes_any_case_and_boolean_spelling() {
    let choices = [("auto", None), ("true", Some(true)), ("false", Some(false))];
    let choice = |value| read(value, |o| o.choice("key", &choices));
    assert_eq!(choice(json!(null)), Ok(None));
    assert_eq!(choice(json!("OFF")), Ok(Some(false)));
    assert!(choice(json!("atuo")).unwrap_err().ends_with("did you mean \"auto\"?"));
}

#[test]
fn unknown_and_repeated_keys_are_refused() {
    let finish = |section: Value| {
        let mut options = Options::new("options", &section, Path::new("/")).unwrap();
        options.path("path").and_then(|_| options.finish()).unwrap_err().to_string()
    };
    assert_eq!(finish(json!({"pth": "x"})), "options.pth: unknown key; did you mean \"path\"?");
    assert_eq!(finish(json!({"colour": "x"})), "options.colour: unknown key; use one of: path");
    assert!(finish(json!({"path": "x", "PATH": "y"})).contains("given twice"));
}
