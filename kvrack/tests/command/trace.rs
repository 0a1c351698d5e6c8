//! How `kvrack replay` reads a trace.

use serde_json::{Value, json};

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
fn an_empty_trace_is_a_warning() {
    for text in ["", "[]", "\u{feff}[\r\n]\r\n"] {
        assert_eq!(Sandbox::new().replay(text).ends(0, &["no request"]).counts(), [0; 4]);
    }
}

/// Prompts of 1,100 tokens in blocks of this size. Each differs from the first in one token.
fn prompts_that_differ_at(tokens: &[u64], block: u64) -> String {
    let line = |token: &u64| {
        let id = |at| if at == token / block { 10_000 + token } else { at };
        let ids: Vec<u64> = (0..1100_u64.div_ceil(block)).map(id).collect();
        json!({"timestamp": 0, "input_length": 1100, "hash_ids": ids}).to_string() + "\n"
    };
    tokens.iter().map(line).collect()
}

#[test]
fn a_chunk_hits_only_if_every_block_in_it_is_the_same() {
    let sandbox = Sandbox::new();
    // A block that lies across the end of a chunk counts for both chunks.
    for (block, hits) in [(1, 4), (16, 4), (512, 4), (100, 2), (1024, 2)] {
        sandbox.write("trace", prompts_that_differ_at(&[5000, 64, 511, 512, 1023, 1099], block));
        for command in ["plan --policy lru --capacity-chunks 99", "replay -c kv.yaml"] {
            let run = sandbox.run(&format!("{command} trace --block-tokens {block} --json"));
            let report = run.ok().json();
            let found = report.get("hit_chunks").unwrap_or(&report["results"][0]["hit_chunks"]);
            assert_eq!((found, &report["chunks"]), (&json!(hits), &json!(12)), "{command} {block}");
            std::fs::remove_dir_all(sandbox.path("chunks")).ok();
        }
    }
}

#[test]
fn blocks_of_another_size_are_refused_with_that_size() {
    let sandbox = Sandbox::new();
    for (block, args, message) in [
        (16, "", "69 are too many for 1100 tokens in blocks of 512; if an id stands for 16 "),
        (256, "", "give --block-tokens 256"),
        (
            64,
            "--block-tokens 16",
            "too few for 1100 tokens in blocks of 16; if an id stands for 64 ",
        ),
        (100, "", "give --block-tokens with"),
        (16, "--block-tokens 0", "1..=65536"),
    ] {
        sandbox.write("trace", prompts_that_differ_at(&[0, 1], block));
        assert_eq!(sandbox.run(&format!("plan trace {args}")).ends(2, &[message]).stdout, "");
    }
}

#[test]
fn ids_for_the_reply_are_left_out_once_the_size_of_a_block_is_given() {
    let sandbox = Sandbox::new();
    let line =
        json!({"timestamp": 0, "input_length": 512, "output_length": 1024, "hash_ids": [1, 2, 3]});
    sandbox.write("trace", line.to_string());
    sandbox.run("plan trace").ends(2, &["too many"]);
    assert_eq!(sandbox.run("plan trace --block-tokens 512 --json").ok().json()["chunks"], 1);
}

#[test]
fn alibabas_timestamps_are_seconds() {
    // The reply's chunk is full after 15 s, so only a turn that comes later can hit it.
    let hits = |mark: &str| {
        let turn = |at, ids: &[u64]| {
            let tokens = ids.len() * 512;
            json!({mark: -1, "timestamp": at, "input_length": tokens, "output_length": 512, "hash_ids": ids})
        };
        let sandbox = Sandbox::new();
        sandbox.write("trace", format!("{}\n{}", turn(0, &[1]), turn(60, &[1, 2])));
        sandbox.run("replay trace -c kv.yaml --generate --json").ok().counts()[2]
    };
    assert_eq!([hits("parent_chat_id"), hits("other")], [2, 1]);
}

#[test]
fn an_array_or_indented_objects_are_a_trace_too() {
    let mut requests =
        [[1, 2], [1, 3]].map(|ids| serde_json::from_str::<Value>(&request(ids)).unwrap());
    requests[0]["note"] = json!({"text": "}\"],{"});
    let (array, [one, other]) = (json!(requests), &requests);
    for text in [
        array.to_string(),
        format!("\u{feff}\n{array:#}\n").replace('\n', "\r\n"),
        format!("{one:#}\n{other:#}\n"),
        format!("[{one}]\n[{other}]"),
        format!("[{one},{}{other}]", " ".repeat(17 << 20)),
    ] {
        assert_eq!(Sandbox::new().replay(text).ok().counts(), [2, 4, 1, 0]);
    }
}

#[test]
fn a_broken_array_names_the_line_and_the_request() {
    let (sandbox, good) = (Sandbox::new(), request([1]));
    for (rest, message) in [
        ("", "line 3: request 2: the array is cut short"),
        ("{\"timestamp\": ", "line 3: request 2: the request is cut short"),
        ("{\n\n1}]", "line 5: request 2: not JSON: key must be a string"),
        ("{\"timestamp\": 0}]", "missing field `input_length`"),
        ("null]", "request 2: not a JSON object"),
        (&format!("{{{}", " ".repeat(16 << 20)), "request 2: over the limit of 16 MiB"),
    ] {
        sandbox.write("trace", format!("[\n{good},{rest}"));
        sandbox.run("plan trace").ends(2, &[message]);
    }
}
