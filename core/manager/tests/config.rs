//! A config means the same however it is spelt, and a mistake names its place and its fix.
#![cfg(test)]

use std::{fs, path::Path, time::Duration};

use kvrack_backend::{ErrorKind, Result};
use kvrack_manager::config::{Config, Source, memory_limit};
use kvrack_memory::Numa;
use serde_json::json;

const YAML: &str = "\
pool: {staging: 64MiB, preallocate: yes, hugepages: off, numa: 1}
tiers:
  - type: cpu
    capacity: 4GiB
  - type: disk
    name: fast-nvme
    capacity: 1.5t
    eviction: fifo
    timeout: 2s
    options: {path: data}
";

const TOML: &str = r#"
pool = {staging = "64MiB", preallocate = true, hugepages = false, numa = 1}
[[tiers]]
type = "cpu"
capacity = "4GiB"
[[tiers]]
type = "disk"
name = "fast-nvme"
capacity = "1.5t"
eviction = "fifo"
timeout = "2s"
options.path = "data"
"#;

fn load(name: &str, bytes: impl AsRef<[u8]>, variables: &[(&str, &str)]) -> Result<Config> {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join(name);
    fs::write(&file, bytes).unwrap();
    Config::load_with(Some(&file), variables.iter().copied())
}

#[track_caller]
fn refusal(result: Result<Config>, expected: &[&str]) -> String {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    let message = error.to_string();
    assert!(expected.iter().all(|part| message.contains(part)), "{expected:?} in {message}");
    message
}

#[test]
fn every_key_is_read() {
    let Config { pool, tiers, .. } = load("a.yaml", YAML, &[]).unwrap();
    assert_eq!((pool.staging, pool.preallocate), (64 << 20, true));
    assert_eq!((pool.hugepages, pool.numa), (Some(false), Numa::Node(1)));
    let [cpu, disk] = &tiers[..] else { panic!("{tiers:?}") };
    assert_eq!((&*cpu.name, cpu.capacity, &cpu.eviction), ("cpu", Some(4 << 30), &None));
    assert_eq!((cpu.timeout, disk.timeout), (Duration::from_secs(10), Duration::from_secs(2)));
    assert_eq!((&*disk.name, disk.capacity), ("fast-nvme", Some(1_500_000_000_000)));
    assert_eq!(
        (&disk.source, disk.eviction.as_deref()),
        (&Source::Type("disk".into()), Some("fifo"))
    );
    assert_eq!(disk.options, json!({"path": "data"}));
}

#[test]
fn format_encoding_and_case_change_nothing() {
    let plain = load("a.yaml", YAML, &[]).unwrap();
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let shouted = ["tiers", "type", "cpu", "disk", "fifo", "yes", "4GiB", "2s"]
        .iter()
        .fold(YAML.to_owned(), |text, word| text.replace(word, &word.to_uppercase()));
    for (name, bytes) in [
        ("a.toml", TOML.into()),
        ("a.TOML", windows(TOML).into_bytes()),
        ("toml.conf", TOML.into()),
        ("yaml.conf", YAML.into()),
        ("a.yml", windows(YAML).into_bytes()),
        ("a.yaml", windows(YAML).encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("a.yaml", windows(YAML).encode_utf16().flat_map(u16::to_be_bytes).collect()),
        ("a.yaml", YAML.replace("numa: 1", "numa: ' 1 '").replace(": yes", ": \"On\"").into()),
        ("a.yaml", shouted.into_bytes()),
    ] {
        let config = load(name, bytes, &[]).unwrap();
        assert_eq!((&config.pool, &config.tiers), (&plain.pool, &plain.tiers), "{name}");
    }
}

#[test]
fn text_that_looks_like_a_number_keeps_its_spelling() {
    let texts = ["1.10", "1e3", "12e345", "0xbeef", "0o17", "1_000", "+1", "007"];
    let options = format!(
        "{{<<: {{merged: &a 1.50}}, again: *a, plain: [8, 0.5], list: [{}]}}",
        texts.join(", ")
    );
    let config =
        load("a.yaml", format!("tiers: [{{type: a, name: 2.10, options: {options}}}]"), &[]);
    let tier = &config.unwrap().tiers[0];
    assert_eq!(tier.name, "2.10");
    assert_eq!(
        tier.options,
        json!({"merged": "1.50", "again": "1.50", "plain": [8, 0.5], "list": texts})
    );
}

#[test]
fn a_file_in_another_format_or_encoding_is_told_so() {
    refusal(load("a.yaml", TOML, &[]), &["this is TOML"]);
    refusal(load("a.toml", YAML, &[]), &["this is YAML"]);
    refusal(load("a.conf", TOML.replace("\"cpu\"", "cpu"), &[]), &["line 4", "must be quoted"]);
    let unmarked: Vec<u8> = YAML.encode_utf16().flat_map(u16::to_le_bytes).collect();
    refusal(load("a.yaml", unmarked, &[]), &["no byte-order mark", "UTF-8"]);
}

#[test]
fn the_variables_of_an_env_file_with_crlf_read_like_clean_ones() {
    let variables = [
        ("KVRACK_POOL_STAGING", "\r"),
        ("KVRACK_PLUGIN_DIRS", "/données\r"),
        ("KVRACK_TIERS_1_OPTIONS_PATH", " [/a, /b]\r"),
    ];
    let config = load("a.yaml", YAML, &variables).unwrap();
    assert_eq!((config.pool.staging, &*config.plugin_dirs[0]), (64 << 20, Path::new("/données")));
    assert_eq!(config.tiers[1].options, json!({"path": ["/a", "/b"]}));
}

#[test]
fn paths_start_at_the_file_and_plugin_folders_keep_their_order() {
    let text = "plugin_dirs: [lib, ~/lib]\nstate_dir: state\ntiers: [{library: ./libacme.so}]";
    let config = load("a.yaml", text, &[("KVRACK_PLUGIN_DIRS", "/one::/two")]).unwrap();
    let base = config.file.as_ref().unwrap().parent().unwrap();
    let home = std::env::home_dir().unwrap();
    let command = std::env::current_exe().unwrap().parent().unwrap().to_owned();
    let expected = ["/one".into(), "/two".into(), base.join("lib"), home.join("lib"), command];
    assert_eq!(config.plugin_dirs, expected);
    assert_eq!(config.state_dir, base.join("state"));
    assert_eq!(config.tiers[0].source, Source::Library(base.join("libacme.so")));
}

#[test]
fn unnamed_tiers_get_distinct_names() {
    let tiers = json!([
        {"type": "mock"}, {"type": "mock"}, {"type": "cpu", "name": "Mock"},
        {"library": "libkvrack_disk.so"}, {"library": "/opt/libacme.so.1"},
    ]);
    let config = Config::from_value(json!({"tiers": tiers})).unwrap();
    let names: Vec<_> = config.tiers.iter().map(|tier| &*tier.name).collect();
    assert_eq!(names, ["mock-2", "mock-3", "Mock", "disk", "acme"]);
}

#[test]
fn a_mistake_names_the_file_the_place_and_the_fix() {
    for (text, place, fix) in [
        ("", "tiers:", "write a list"),
        ("tier: []", "tier:", "did you mean \"tiers\""),
        ("- type: cpu", "expected keys", "start with `tiers:`"),
        ("tiers: {type: cpu}", "tiers:", "write a list"),
        ("tiers: [{type: cpu, capcity: 1GiB}]", "tiers[0].capcity", "did you mean \"capacity\""),
        ("tiers: [{type: cpu, capacity: 4}]", "tiers[0].capacity", "write 4GiB"),
        ("tiers: [{type: cpu, capacity: 0B}]", "tiers[0].capacity", "write a size"),
        ("tiers: [{type: cpu, timeout: 0s}]", "tiers[0].timeout", "write a duration"),
        ("tiers: [{type: cpu, library: a.so}]", "tiers[0].library", "keep one"),
        ("tiers: [{type: ./a.so}]", "tiers[0].type", "`library`"),
        ("tiers: [{type: ｃｐｕ}]", "tiers[0].type", "in ASCII"),
        ("pool:\u{a0}{}\ntiers: []", "line 1", "no-break space"),
        ("tiers: [{capacity: 1GiB}]", "tiers[0].type", "add `type"),
        ("tiers: [{type: cpu, options: fast}]", "tiers[0].options", "such as"),
        ("tiers: [{type: a, name: \"\\e[2J\"}]", "tiers[0].name", "printable"),
        ("tiers: [{type: a, name: x}, {type: b, name: X}]", "tiers[1].name", "rename one"),
        ("tiers: [{type: a, Type: b}]", "tiers[0].type", "keep one"),
        ("tiers:\n- type: a\n  type: b", "line 3", "keep one"),
        ("tiers:\n\t- type: a", "line 2", "spaces only"),
        ("tiers: [{type: a}]\n---\ntiers: []", "line", "keep one"),
        ("{tiers: [{type: a}], pool: {preallocate: nope}}", "pool.preallocate", "true or false"),
        ("{tiers: [{type: a}], pool: {numa: -1}}", "pool.numa", "auto, off"),
    ] {
        refusal(load("a.yaml", text, &[]), &["a.yaml: ", place, fix]);
    }
    refusal(load("a.toml", "a = 1\na = 2", &[]), &["a.toml: line 2", "keep one"]);
    refusal(load("a.yaml", b"a: 1\nb: \xff", &[]), &["a.yaml: line 2", "UTF-8"]);
    let missing = Config::load_with(Some(Path::new("/no/such.yaml")), [("", "")]);
    refusal(missing, &["/no/such.yaml: cannot be read", "give the path"]);
}

#[test]
fn secrets_are_never_echoed() {
    for value in ["token: \"hunter2", "token: *hunter2", "token: !hunter2 ", "token:hunter2"] {
        let text = format!("tiers: [{{type: a, options: {{{value}}}}}]");
        assert!(!refusal(load("a.yaml", text, &[]), &[]).contains("hunter2"), "{value}");
    }
    assert!(!refusal(load("a.toml", "token = hunter2", &[]), &["line 1"]).contains("hunter2"));
    let config = load("a.yaml", YAML, &[("KVRACK_TIERS_0_OPTIONS_TOKEN", "hunter2")]).unwrap();
    assert!(!format!("{config:?} {}", config.origin()).contains("hunter2"));
}

#[test]
fn limits_are_exact_and_named() {
    let tiers = |count| json!({"tiers": vec![json!({"type": "mock"}); count]});
    assert_eq!(Config::from_value(tiers(16)).unwrap().tiers.len(), 16);
    refusal(Config::from_value(tiers(17)), &["limit of 16"]);

    // The config, `tiers`, the tier and `options` are four levels.
    let lists = |levels: usize| "[".repeat(levels - 4) + &"]".repeat(levels - 4);
    let yaml = |levels| format!("tiers: [{{type: a, options: {{x: {}}}}}]", lists(levels));
    let toml = |levels| format!("[[tiers]]\ntype = 'a'\noptions.x = {}", lists(levels));
    assert!(load("a.yaml", yaml(32), &[]).is_ok() && load("a.toml", toml(32), &[]).is_ok());
    for levels in [33, 100_000] {
        refusal(load("a.yaml", yaml(levels), &[]), &["32 levels"]);
        refusal(load("a.toml", toml(levels), &[]), &["32 levels"]);
    }

    let padded = |bytes: usize| YAML.to_owned() + &"#".repeat(bytes - YAML.len());
    assert!(load("a.yaml", padded(1 << 20), &[]).is_ok());
    refusal(load("a.yaml", padded((1 << 20) + 1), &[]), &["1 MiB"]);
    let wide = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a, ".repeat(10_000));
    refusal(load("a.yaml", wide, &[]), &["1 MiB"]);
    let doubling: String =
        (1..28).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
    refusal(load("a.yaml", format!("a0: &a0 x\n{doubling}"), &[]), &["1 MiB"]);
}

#[test]
fn a_huge_key_or_value_is_not_echoed_whole() {
    let huge = "é".repeat(200_000);
    for (tier, place, fix) in [
        (format!("type: cpu, capacity: {huge}"), "a.yaml: tiers[0].capacity", "like 4GiB"),
        (format!("type: cpu, ? {huge}: 1"), "a.yaml: tiers[0].éé", "unknown key"),
        (format!("? {huge}: 1, ? {huge}: 1"), "a.yaml: line 1", "keep one"),
    ] {
        let message = refusal(load("a.yaml", format!("tiers: [{{{tier}}}]"), &[]), &[place, fix]);
        assert!(message.len() < 2100 && message.matches("[...]").count() == 1, "{message}");
    }
}

#[test]
fn anchors_and_merges_are_expanded() {
    let text = "tiers:\n- &first {type: mock, capacity: 1GiB}\n- {<<: *first, name: copy}";
    assert_eq!(load("a.yaml", text, &[]).unwrap().tiers[1].capacity, Some(1 << 30));
}

#[test]
fn variables_override_keys_and_tiers_by_position_or_name() {
    let variables = [
        ("KVRACK_TIERS_2_TYPE", "mock"),
        ("KVRACK_TIERS_2_CAPACITY", "1MiB"),
        ("KVRACK_TIERS__0__CAPACITY", "1GiB"),
        ("KVRACK_TIERS_FAST_NVME_OPTIONS_PATH", "[/a, /b]"),
        ("KVRACK_TIERS_FAST_NVME_OPTIONS_QUEUE_DEPTH", "007"),
        ("KVRACK_TIERS_FAST_NVME_LIBRARY", "/lib/libx.so"),
        ("KVRACK_POOL_PREALLOCATE", "False"),
        ("KVRACK_POOL_STAGING", ""),
        ("KVRACK_STATE_DIR", "/state"),
    ];
    let config = load("a.yaml", YAML.replace("pool", "Pool"), &variables).unwrap();
    assert_eq!(config.tiers[0].capacity, Some(1 << 30));
    assert_eq!(config.tiers[1].options, json!({"path": ["/a", "/b"], "queue_depth": "007"}));
    assert_eq!(config.tiers[1].source, Source::Library("/lib/libx.so".into()));
    assert_eq!((&*config.tiers[2].name, config.tiers[2].capacity), ("mock", Some(1 << 20)));
    assert_eq!((config.pool.preallocate, config.pool.staging), (false, 64 << 20));
    assert_eq!(config.state_dir, Path::new("/state"));

    let whole = [("KVRACK_TIERS_MOCK_NAME", "only"), ("KVRACK_TIERS", "[{type: mock}]")];
    let tiers = load("a.yaml", YAML, &whole).unwrap().tiers;
    assert_eq!((tiers.len(), &*tiers[0].name), (1, "only"));
}

#[test]
fn a_mistake_is_blamed_on_the_variable_or_the_file_that_made_it() {
    let innocent = ("KVRACK_TIERS_1_TIMEOUT", "1s");
    for (variable, value, fix) in [
        ("KVRACK_TIERS_0_CAPACITY", "4", "write 4GiB"),
        ("KVRACK_TIERS_CPU_CAPCITY", "4GiB", "did you mean \"capacity\""),
        ("KVRACK_TIERS_SSD_CAPACITY", "4GiB", "CPU, FAST_NVME"),
        ("KVRACK_TIERS_7_CAPACITY", "4GiB", "from 0"),
        ("KVRACK_POOL_STAGEING", "1GiB", "did you mean \"staging\""),
        ("KVRACK_PLUGIN_DIR", "/lib", "did you mean \"plugin_dirs\""),
    ] {
        let message = refusal(load("a.yaml", YAML, &[(variable, value), innocent]), &[fix]);
        assert!(message.starts_with(&format!("{variable}: ")), "{message}");
    }
    refusal(load("a.yaml", YAML.replace("4GiB", "4"), &[innocent]), &["a.yaml: tiers[0]"]);
}

#[test]
fn what_kubernetes_injects_is_passed_over() {
    let injected = [
        ("KVRACK_PORT", "tcp://10.0.0.1:9470"),
        ("KVRACK_PORT_9470_TCP_ADDR", "10.0.0.1"),
        ("KVRACK_SERVICE_HOST", "10.0.0.1"),
        ("KVRACK_POOL_SERVICE_PORT_HTTP", "9470"),
        ("KVRACK_METRICS_PORT", "tcp://10.0.0.2:9470"),
        ("KVRACK_METRICS_PORT_9470_TCP_PROTO", "tcp"),
    ];
    assert_eq!(load("a.yaml", YAML, &injected).unwrap().variables, [""; 0]);
}

#[test]
fn the_default_config_fits_in_memory_and_takes_variables() {
    let config = Config::load_with(None, [("KVRACK_TIERS_DISK_CAPACITY", "1GiB")]).unwrap();
    let [cpu, disk] = &config.tiers[..] else { panic!("{config:?}") };
    assert_eq!((&*cpu.name, &*disk.name, disk.capacity), ("cpu", "disk", Some(1 << 30)));
    assert!(cpu.capacity.unwrap() + config.pool.staging <= memory_limit().unwrap() / 4);
    assert!(disk.options["path"].as_str().unwrap().ends_with("/kvrack"));
}
