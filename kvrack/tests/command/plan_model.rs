//! `kvrack plan --model`: a size is the one that vLLM has, or is refused with the cause.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::sandbox::{Run, Sandbox};

/// Configs with the sizes of vLLM's pages, which `python/tests/vllm/simulated_sizes.py` records.
const RECORDED: &str = include_str!("model_sizes.jsonl");
const CHECKED_TYPES: &str = include_str!("../../src/cli/plan/model/types.json");

fn recorded() -> impl Iterator<Item = Value> {
    RECORDED.lines().map(|line| serde_json::from_str(line).unwrap())
}

fn model_type(config: &Value) -> &str {
    config.get("text_config").unwrap_or(config)["model_type"].as_str().unwrap()
}

/// The first recorded config of this type.
fn config_of(wanted: &str) -> Value {
    recorded().map(|case| case["config"].clone()).find(|it| model_type(it) == wanted).unwrap()
}

fn plan(config: &Value, args: &str) -> Run {
    let sandbox = Sandbox::new();
    sandbox.write("model/config.json", format!("\u{feff}{config}"));
    sandbox.run(&format!("plan --requests 1 --policy lru --model model {args}"))
}

fn token_bytes(run: Run) -> u64 {
    run.ok().json()["chunk_bytes"].as_u64().unwrap() / 512
}

fn llama() -> Value {
    json!({"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
           "hidden_size": 4096, "head_dim": null, "torch_dtype": "bfloat16"})
}

fn with(mut config: Value, fields: Value) -> Value {
    config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    config
}

#[test]
fn every_checked_type_has_the_sizes_of_vllms_own_pages() {
    let (mut seen, mut wrong) = (BTreeSet::new(), Vec::new());
    for case in recorded() {
        let dtype = case["kv_dtype"].as_str().map(|it| format!("--kv-dtype {it}"));
        let run = plan(&case["config"], &format!("--json {}", dtype.unwrap_or_default())).ok();
        assert!(!run.stderr.contains("not been checked"), "{run:#?}");
        let report = run.json();
        let sizes = with(report["kept"].clone(), json!({"chunk_bytes": report["chunk_bytes"]}));
        if sizes != case["sizes"] {
            wrong.push(format!("{sizes} for {case}"));
        }
        seen.insert(model_type(&case["config"]).to_owned());
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    let checked: Value = serde_json::from_str(CHECKED_TYPES).unwrap();
    assert_eq!(seen, checked.as_object().unwrap().keys().cloned().collect());
}

#[test]
fn a_type_that_was_not_checked_is_ordinary_attention_with_a_warning() {
    let latent = json!({"num_hidden_layers": 2, "num_key_value_heads": 128, "kv_lora_rank": 512,
                        "qk_rope_head_dim": 64, "dtype": "bfloat16",
                        "layer_types": ["deepseek_sparse_attention", "deepseek_sparse_attention"]});
    let nested = json!({"torch_dtype": "float32", "text_config": {"num_hidden_layers": 2,
                        "num_key_value_heads": 4, "head_dim": 256, "hidden_size": 8}});
    let old = json!({"n_layer": 12, "n_head": 12, "n_embd": 768});
    let mistrals_own = json!({"n_layers": 2, "n_heads": 32, "n_kv_heads": 8, "head_dim": 128});
    for (config, args, bytes, warning) in [
        (llama(), "", 131_072, ""),
        (with(llama(), json!({"model_type": "new", "qkv_bias": true})), "", 131_072, ""),
        (llama(), "--kv-dtype fp8_e4m3", 65_536, ""),
        (latent, "", 2304, ""),
        (nested, "", 16_384, "vLLM serves in 16 bits"),
        (old.clone(), "", 36_864, "names no dtype"),
        (with(old, json!({"multi_query": true})), "", 3072, ""),
        (mistrals_own, "", 8192, ""),
    ] {
        let run = plan(&config, &format!("--json {args}")).ends(0, &["not been checked", warning]);
        assert_eq!(token_bytes(run), bytes, "{config}");
    }
}

#[test]
fn a_capacity_is_in_whole_chunks() {
    let report = plan(&llama(), "--json --capacity 100MiB,1TiB").ok().json();
    let chunks = [0, 1].map(|row| report["results"][row]["capacity_chunks"].as_u64().unwrap());
    assert_eq!(chunks, [1, 16_384]);
    plan(&llama(), "--capacity 1MiB").ends(2, &["less than one chunk of 64 MiB"]);
    plan(&llama(), "--capacity 1000PiB").ends(2, &["give a smaller size"]);
}

#[test]
fn the_table_says_what_windows_and_states_keep() {
    let windows = plan(&config_of("gpt_oss"), "").ok().stdout;
    for part in [" of 6 MiB, ", "3 MiB of each chunk", "768 KiB of windows wherever"] {
        assert!(windows.contains(part), "{windows}");
    }
    let states = plan(&config_of("qwen3_next"), "").ends(0, &["states need room"]).stdout;
    assert!(
        states.contains("6.3 MiB of states wherever") && !states.contains("windows"),
        "{states}"
    );
    assert!(!plan(&llama(), "").ok().stdout.contains("kept"));
}

#[test]
fn fp8_that_a_file_beside_the_config_asks_for_counts_unless_the_flag_is_given() {
    let sandbox = Sandbox::new();
    sandbox.write("config.json", llama().to_string());
    let asked =
        json!({"producer": {"name": "modelopt"}, "quantization": {"kv_cache_quant_algo": "FP8"}});
    sandbox.write("hf_quant_config.json", asked.to_string());
    let run = |args| sandbox.run(&format!("plan --requests 1 --model config.json --json {args}"));
    assert_eq!(token_bytes(run("").ends(0, &["asks for fp8"])), 65_536);
    assert_eq!(token_bytes(run("--kv-dtype bf16")), 131_072);
}

#[test]
fn what_cannot_be_sized_is_refused_with_the_cause() {
    let nvfp4 = json!({"quant_method": "modelopt", "kv_cache_quant_algo": "NVFP4"});
    let most = 1 << 20;
    for (config, fields, message) in [
        (json!({}), json!({"tokenizer_class": "GPT2Tokenizer"}), "give the model's config.json"),
        (llama(), json!({"hidden_size": null}), "hidden_size is missing"),
        (llama(), json!({"num_attention_heads": 0}), "num_attention_heads is not a whole number"),
        (llama(), json!({"num_key_value_heads": [8, 4]}), "num_key_value_heads is not a whole"),
        (llama(), json!({"torch_dtype": "int3"}), "give --kv-dtype"),
        (llama(), json!({"quantization_config": nvfp4}), "not fp8"),
        (
            llama(),
            json!({"layer_types": ["linear_attention"]}),
            "\"linear_attention\" is not known",
        ),
        (llama(), json!({"layer_types": ["full_attention"]}), "one entry for each layer"),
        (llama(), json!({"mamba_d_state": 16}), "mamba_d_state: "),
        (llama(), json!({"attn_type_list": [0, 1]}), "attn_type_list: "),
        (llama(), json!({"swa_num_key_value_heads": 4}), "swa_num_key_value_heads: "),
        (llama(), json!({"model_type": "minicpm3", "kv_lora_rank": 256}), "type \"minicpm3\""),
        (
            llama(),
            json!({"num_hidden_layers": most, "num_key_value_heads": most, "head_dim": most}),
            "this large",
        ),
        (config_of("llama"), json!({"is_encoder_decoder": true}), "is_encoder_decoder: "),
        (config_of("gemma4_text"), json!({"num_global_key_value_heads": 1}), "attention_k_eq_v"),
        (config_of("lfm2"), json!({"full_attn_idxs": []}), "no attention layer"),
        (config_of("lfm2"), json!({"full_attn_idxs": null}), "layer_types is missing"),
        (config_of("deepseek_v4"), json!({"compress_ratios": [0, 4]}), "no number for layer 2"),
        (config_of("deepseek_v4"), json!({"compress_ratios": [8]}), "a ratio of 8"),
    ] {
        let run = plan(&with(config, fields), "").ends(2, &["model/config.json", message]);
        assert_eq!(run.stdout, "");
    }
    plan(&config_of("deepseek_v4"), "--kv-dtype bfloat16").ends(2, &["KV in fp8"]);
}
