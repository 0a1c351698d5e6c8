//! `kvrack pin`, `unpin`, `prefetch` and `explain`, against a real server.

use std::fs;

use kvrack::{Chain, Namespace};
use serde_json::{Value, json};

use crate::rig::{CHUNK, Rig, get, put};

const PROMPT: &str = "--config kv.yaml --model llama --tokens tokens.json";

fn rig() -> Rig {
    let disk = json!({"type": "disk", "capacity": "8MiB", "options": {"path": "chunks"}});
    let rig = Rig::with(json!({"tiers": [{"type": "cpu", "capacity": "1MiB"}, disk]}));
    let answer =
        json!({"count": 7, "max_model_len": 8192, "tokens": vec![1; 7], "token_strs": null});
    fs::write(rig.path("tokens.json"), answer.to_string()).unwrap();
    rig
}

fn prompt(dtype: &str, salt: &str, tokens: &[u32]) -> Chain {
    let namespace = Namespace::builder("llama").chunk_tokens(2).dtype(dtype).salt(salt);
    namespace.build().unwrap().chain(tokens).unwrap()
}

fn json_of(rig: &Rig, command: &str) -> Value {
    serde_json::from_str(&rig.run(&format!("kvrack {command} --json"), 0)).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pin_outlasts_a_flood_and_a_kill_and_is_ended_by_its_prompt_or_its_id() {
    let (rig, pinned) = (rig(), prompt("bf16", "a", &[1; 7]));
    let server = rig.serve();
    let client = rig.connect().await;
    put(&client, &pinned, CHUNK).await;
    let said = rig.run(&format!("kvrack pin {PROMPT} --tenant a --for 8h"), 0);
    assert!(said.starts_with("Pinned 6 tokens as ") && said.contains(", until 20"), "{said}");
    for other in 2..100 {
        put(&client, &prompt("bf16", "", &[other; 8]), CHUNK).await;
    }
    client.flush().await.unwrap();
    drop((server, client));

    let _server = rig.serve();
    let report = rig.until(|it| it.status.pins[0].held_tokens == 6).await;
    let said = rig.run(&format!("kvrack prefetch {PROMPT} --tenant a"), 0);
    assert!(said.ends_with("Tokens 1 to 6 are in tier \"cpu\".\n"), "{said}");
    assert_eq!(get(&rig.connect().await, &pinned).await, 3);

    assert!(rig.run(&format!("kvrack unpin {PROMPT}"), 2).contains("there is no such pin"));
    let ended = json_of(&rig, &format!("unpin {PROMPT} --tenant a"));
    assert_eq!(ended["unpinned"], json!([report.status.pins[0].id]));
    let id = json_of(&rig, &format!("pin {PROMPT}"))["pins"][0]["id"].clone();
    rig.run(&format!("kvrack unpin --config kv.yaml --id {}", id.as_str().unwrap()), 0);
    let status = json_of(&rig, "status --config kv.yaml");
    assert_eq!([&status["pins"], &status["models"]], [&json!([]), &json!(["llama"])]);
    rig.run("kvrack unpin --config kv.yaml", 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn explain_names_the_field_in_which_the_namespace_with_the_prompt_differs() {
    let rig = rig();
    let _server = rig.serve();
    let before = rig.connect().await;
    put(&before, &prompt("bf16", "", &[1; 7]), CHUNK).await;
    before.close().await.unwrap();
    rig.until(|it| it.clients.is_empty()).await;
    let said = rig.run(&format!("kvrack explain {PROMPT} --tenant secret"), 0);
    assert!(said.contains("salt: (that of tenant ") && !said.contains("secret"), "{said}");
    assert!(said.contains("the server knows only other tenants"), "{said}");

    let now = rig.connect().await;
    put(&now, &prompt("fp8", "", &[1; 2]), CHUNK).await;
    let said = rig.run(&format!("kvrack explain {PROMPT}"), 0);
    for line in [
        "2 of the 6 tokens in the prompt's full chunks are cached.\n  Tokens 1 to 2 are in tier",
        "The next chunk was never stored",
        "6 tokens are cached under a namespace that differs in:\n  dtype: fp8 here, and bf16 there\n",
    ] {
        assert!(said.contains(line), "{said}");
    }
    let beside = rig.connect().await;
    put(&beside, &prompt("f16", "", &[2; 2]), CHUNK).await;
    let said = rig.run(&format!("kvrack explain {PROMPT}"), 0);
    assert!(said.contains("In the namespace with dtype fp8:\n2 of the 6"), "{said}");
    rig.run("kvrack clear --all --config kv.yaml", 0);
    let found = &json_of(&rig, &format!("explain {PROMPT}"))["namespaces"][1];
    assert_eq!([&found["miss"]["cause"], &found["elsewhere"]], [&json!("cleared"), &json!(null)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_or_a_model_that_does_not_fit_is_refused_with_the_cause() {
    let rig = rig();
    let _server = rig.serve();
    let client = rig.connect().await;
    put(&client, &prompt("bf16", "", &[1; 2]), CHUNK).await;
    let utf16: Vec<_> = "\u{feff}[1,\r\n1]".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (bytes, status, said) in [
        (&utf16[..], 0, "Pinned 2 tokens"),
        (b"[1]", 2, "shorter than one chunk of 2 tokens"),
        (b"[1, -1]", 2, "tokens.json: invalid value: integer `-1`"),
        (b"{\"error\": \"no such model\"}", 2, "missing field `tokens`"),
        (br#"{"error": {"message": "no such model"}}"#, 2, "vLLM's error \"no such model\""),
        (b"", 2, "give a JSON list of tokens"),
    ] {
        fs::write(rig.path("tokens.json"), bytes).unwrap();
        let output = rig.run(&format!("kvrack pin {PROMPT}"), status);
        assert!(output.contains(said), "{output}");
    }
    fs::write(rig.path("tokens.json"), "[1, 1]").unwrap();
    let line = format!("kvrack explain {}", PROMPT.replace("llama", "lama"));
    assert!(rig.run(&line, 2).contains("did you mean"));

    let named = Namespace::builder("other").field("engine", "sglang 1.0").build().unwrap();
    put(&client, &named.opaque(["a page"]).unwrap(), CHUNK).await;
    let line = format!("kvrack pin {}", PROMPT.replace("llama", "other"));
    assert!(rig.run(&line, 2).contains("hashes of its own"));
}
