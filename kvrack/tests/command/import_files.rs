//! Where `kvrack import-lmcache` finds LMCache's settings, as people really save them.

use std::fs::File;

use serde_json::{Value, json};

use crate::{
    import::{import, refused},
    sandbox::{Run, Sandbox},
};

const YAML: &str = "# Try LMCACHE_MAX_LOCAL_CPU_SIZE=1
max_local_cpu_size: 3 # GB
local_disk: file:///kv
max_local_disk_size: '20'
extra_config:
  use_odirect: yes
";

const ENV: &str = r#"# LMCACHE_LOCAL_CPU=False
HF_TOKEN=s3cr3t's
export LMCACHE_MAX_LOCAL_CPU_SIZE=3 # GB
LMCACHE_LOCAL_DISK = "file:///kv"
LMCACHE_REMOTE_URL= # none
LMCACHE_MAX_LOCAL_DISK_SIZE='20'
LMCACHE_EXTRA_CONFIG={"use_odirect": true, "token": "s3cr3t"}
"#;

const SCRIPT: &str = r#"export LMCACHE_MAX_LOCAL_CPU_SIZE=3 LMCACHE_REMOTE_SERDE="NULL";
declare -x LMCACHE_EXTRA_CONFIG="{
  \"use_odirect\": true }"
docker run -e LMCACHE_LOCAL_DISK=/kv -e "LMCACHE_MAX_LOCAL_DISK_SIZE=20" \
  engine
"#;

fn tiers() -> Value {
    json!([
        {"type": "cpu", "capacity": "3GiB"},
        {"type": "disk", "capacity": "20GiB", "options": {"path": "/kv", "direct": true}},
    ])
}

#[test]
fn every_form_and_encoding_gives_the_same_tiers() {
    for text in [YAML, ENV, SCRIPT] {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let pasted = text.replace(' ', "\u{a0}");
        for bytes in [text.into(), windows.into_bytes(), utf16, pasted.into_bytes()] {
            assert_eq!(import(bytes, "", &[])["tiers"], tiers(), "{text}");
        }
    }
}

#[test]
fn a_value_that_looks_like_a_variable_leaves_yaml_as_yaml() {
    let text = format!("{YAML}  launch: LMCACHE_LOG_LEVEL=DEBUG");
    assert_eq!(import(text, "", &["extra_config.launch"])["tiers"], tiers());
}

#[test]
fn what_helm_charts_write_is_understood() {
    let text = r#"LMCACHE_LOCAL_CPU="False"
LMCACHE_LOCAL_DISK="True"
LMCACHE_MAX_LOCAL_DISK_SIZE="20"
LMCACHE_REMOTE_URL="NULL"
LMCACHE_SERVER_SERVICE_PORT=81"#;
    let config =
        import(text, "", &["names no folder", "SERVICE_PORT: not carried over: Kubernetes"]);
    let disk = json!({"type": "disk", "capacity": "20GiB", "options": {"path": "~/.cache/kvrack"}});
    assert_eq!(config["tiers"], json!([disk]));
}

#[test]
fn variables_override_files_and_may_name_one() {
    let sandbox = Sandbox::new();
    sandbox.write("a.yaml", YAML);
    sandbox.write("b.env", "LMCACHE_CONFIG_FILE=/absent.yaml\nLMCACHE_MAX_LOCAL_CPU_SIZE=4");
    let run = |args: &str, variables: &[(&str, &str)]| {
        let mut command = sandbox.command(&format!("import-lmcache --json {args}"));
        let input = File::open(sandbox.path("a.yaml")).unwrap();
        Run::of(command.env_remove("HOME").envs(variables.iter().copied()).stdin(input))
    };
    let cpu = |run: Run| run.ok().json()["tiers"][0]["capacity"].clone();
    let (named, size) = (("LMCACHE_CONFIG_FILE", "a.yaml"), ("LMCACHE_MAX_LOCAL_CPU_SIZE", "'7'"));

    assert_eq!(run("", &[named]).ok().json()["tiers"], tiers());
    assert_eq!(run("-", &[]).ok().json()["tiers"], tiers());
    assert_eq!(cpu(run("", &[size])), "7GiB");
    assert_eq!(cpu(run("", &[named, size]).ends(0, &["overrides max_local_cpu_size"])), "7GiB");
    assert_eq!(cpu(run("a.yaml b.env", &[])), "4GiB");
    assert_eq!(cpu(run("a.yaml b.env", &[size])), "7GiB");
    assert_eq!(cpu(run("a.yaml", &[("LMCACHE_MAX_LOCAL_CPU_SIZE", "")])), "3GiB");
    run("b.env", &[]).ends(2, &["b.env: line 1", "/absent.yaml", "first argument"]);
    run("", &[]).ends(2, &["no LMCACHE_* variable"]);
    run("absent.yaml", &[]).ends(2, &["absent.yaml", "cannot be read"]);
}

#[test]
fn a_bad_file_is_status_2_with_the_line_and_the_cause() {
    for (text, parts) in [
        ("local_cpu: true\nextra_config: {key: s3cr3t, \\\n  b: 1}", ["line 2", "backslash"]),
        ("local_cpu: true\nkey: s3cr3t\n  b: 1", ["line 3", "indentation"]),
        ("local_cpu: true\nlocal_cpu: false", ["line 2", "given twice"]),
        ("A=1\nLMCACHE_REMOTE_URL=\"redis://:s3cr3t@x\n", ["line 2", "never closed"]),
        ("LMCACHE_LOCAL_DISK=/my disk", ["line 1", "in quotes"]),
        ("\n\nLMCACHE_EXTRA_CONFIG='{\"key\": \"s3cr3t\"'", ["line 3", "LMCACHE_EXTRA_CONFIG"]),
        ("", ["lmcache", "none of LMCache's settings"]),
        ("plugin_dirs: /x\ntiers: [{type: mock}]", ["lmcache", "none of LMCache's settings"]),
    ] {
        refused(text, &parts);
    }
}

#[test]
fn other_commands_point_to_the_importer() {
    let sandbox = Sandbox::new();
    for text in [YAML, ENV, SCRIPT, r#"{"local_cpu": true}"#, "chunk_size: [unclosed"] {
        sandbox.write("kv.yaml", text);
        for command in ["check", "verify --config", "replay --config"] {
            sandbox
                .run(&format!("{command} kv.yaml"))
                .ends(2, &["kv.yaml", "kvrack import-lmcache"]);
        }
    }
    sandbox.write("kv.yaml", "chunk_size: 256\ntiers: [{type: mock}]");
    sandbox.run("check kv.yaml").ends(2, &["chunk_size: unknown key"]);
}
