//! How `kvrack replay` reads a trace.

use crate::sandbox::{Sandbox, request};

#[test]
fn a_request_means_the_same_however_a_tool_wrote_it() {
    let trace = [
        "\u{feff}{\"timestamp\": 0, \"input_length\": 1024, \"hash_ids\": [1, -1]}\r\n\r\n",
        r#" {"hash_ids": [1.0, "-1"], "input_length": "1024", "timestamp": 2.5, "user": null} "#,
        "\n",
        r#"{"timestamp": 1, "input_length": 1535.0, "hash_ids": [1, 18446744073709551615, 3]}"#,
    ];
    assert_eq!(Sandbox::new().replay(trace.concat()).ok().counts(), [3, 6, 4, 0]);
}

#[test]
fn ids_that_differ_only_in_their_high_bits_are_different_chunks() {
    let trace = [1, 1 + (1 << 32), 1 + (1 << 63)].map(|id| request([id])).concat();
    assert_eq!(Sandbox::new().replay(trace).ok().counts(), [3, 3, 0, 0]);
}

#[test]
fn a_broken_line_names_itself_and_what_came_before_it_is_kept() {
    let sandbox = Sandbox::new();
    let run = sandbox.replay(request([1, 2]) + "\n{\"timestamp\": 1, \"inp");
    let run = run.ends(2, &["trace.jsonl: line 3: ", "cut short", "write one request a line"]);
    assert_eq!(run.json()["complete"], false);
    assert_eq!(sandbox.replay(request([1, 2])).ok().counts(), [1, 2, 2, 0]);
}

#[test]
fn each_kind_of_broken_line_says_what_is_wrong() {
    let sandbox = Sandbox::new();
    let line = |timestamp: &str, tokens: &str, ids: &str| {
        format!(r#"{{"timestamp": {timestamp}, "input_length": {tokens}, "hash_ids": {ids}}}"#)
    };
    for (text, message) in [
        (line("-1", "512", "[1]"), "timestamp: out of range"),
        (line("1e300", "512", "[1]"), "timestamp: out of range"),
        (line("0", "-512", "[1]"), "input_length: write a whole number"),
        (line("0", "16777217", "[1]"), "limit of 16 Mi"),
        (line("0", "1024", "[1]"), "hash_ids: 1 are too few"),
        (line("0", "512", "[1.5]"), "hash_ids: write whole numbers"),
        (line("0", "512", "[18446744073709551616]"), "hash_ids: write whole numbers"),
        (line("0", "512", "[null]"), "expected a number"),
        (line("0", "512", "[1]").repeat(2), "trailing characters"),
        (r#"{"timestamp": 0, "input_length": 0}"#.to_owned(), "missing field `hash_ids`"),
        ((line("0", "512", "[1]") + "\r").repeat(2), "end in CR alone"),
        ("{\0}\0".to_owned(), "as UTF-16 does"),
        ("[0, 512, [1]]".to_owned(), "not a JSON object"),
        ("\x1f".repeat((16 << 20) + 1), "limit of 16 MiB"),
    ] {
        assert_eq!(sandbox.replay(text).ends(2, &["trace.jsonl: line 1: ", message]).stdout, "");
    }
    sandbox.replay(b"\xfd7zXZ\0").ends(2, &["xz -dc TRACE | kvrack replay -"]);
}

#[test]
fn a_line_may_fill_its_limit() {
    let line = request([1]).trim_end().to_owned();
    let full = " ".repeat((16 << 20) - line.len()) + &line + "\r\n";
    assert_eq!(Sandbox::new().replay(full + &line).ok().counts(), [2, 2, 1, 0]);
}

#[test]
fn an_endless_file_is_refused_within_a_little_memory() {
    let sandbox = Sandbox::new();
    for (args, limit) in [
        ("check /dev/zero", "limit of 1 MiB"),
        ("import-lmcache /dev/zero", "limit of 1 MiB"),
        ("plan /dev/zero --capacity-chunks 1", "limit of 16 MiB"),
    ] {
        sandbox.run_capped(args).ends(2, &[limit]);
    }
}

#[test]
fn what_is_probably_not_meant_is_a_warning() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.replay("").ends(0, &["no request"]).counts(), [0; 4]);
    let small_blocks = r#"{"timestamp": 0, "input_length": 512, "hash_ids": [1, 2, 3, 4]}"#;
    assert_eq!(sandbox.replay(small_blocks).ends(0, &["512 tokens"]).counts(), [1, 1, 0, 0]);
}
