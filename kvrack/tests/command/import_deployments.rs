//! `kvrack import-lmcache` on Compose files, Kubernetes manifests and command lines.

use serde_json::{Value, json};

use crate::{
    import::{import, refused},
    sandbox::{Run, Sandbox},
};

const FLAG: &str = r#"{"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both", "kv_connector_extra_config": {"lmcache.max_local_cpu_size": 7}}"#;

const CONFIG_MAP: &str = "
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data:
  other.yaml: 'workers: 3'
  cache.yaml: |
    max_local_cpu_size: 7
";

/// A Deployment whose one container has these fields.
fn deployment(name: &str, fields: &str) -> String {
    format!(
        "apiVersion: apps/v1
kind: Deployment
metadata: {{name: {name}}}
spec:
  template:
    spec:
      volumes:
        - {{name: whole, configMap: {{name: settings}}}}
        - {{name: renamed, configMap: {{name: settings, items: [{{key: cache.yaml, path: a/b}}]}}}}
      containers:
        - {{name: proxy, env: [{{name: PORT, value: '80'}}]}}
        - {{name: vllm, {fields}}}
"
    )
}

fn sized(name: &str, gib: u32) -> String {
    deployment(name, &format!("env: [{{name: LMCACHE_MAX_LOCAL_CPU_SIZE, value: '{gib}'}}]"))
}

fn ram(gib: u32) -> Value {
    json!([{"type": "cpu", "capacity": format!("{gib}GiB")}])
}

#[track_caller]
fn tiers(run: Run) -> Value {
    run.ok().json()["tiers"].clone()
}

#[test]
fn a_setting_is_found_wherever_it_is_kept() {
    let multi = format!(
        r#"{{"kv_connector": "MultiConnector", "kv_connector_extra_config": {{"connectors": [{{"kv_connector": "NixlConnector"}}, {FLAG}]}}}}"#
    );
    let file_at = |path: &str, mount: &str| {
        let env = format!("env: [{{name: LMCACHE_CONFIG_FILE, value: {path}}}]");
        format!("{}---{CONFIG_MAP}", deployment("a", &format!("{env}, volumeMounts: [{mount}]")))
    };
    let variables = "{apiVersion: v1, kind: ConfigMap, metadata: {name: env}, data: \
                     {LMCACHE_MAX_LOCAL_CPU_SIZE: '7'}}";
    let from_key = "env: [{name: LMCACHE_MAX_LOCAL_CPU_SIZE, valueFrom: {configMapKeyRef: \
                    {name: env, key: LMCACHE_MAX_LOCAL_CPU_SIZE}}}]";
    for text in [
        "services:\n  a: {environment: {LMCACHE_MAX_LOCAL_CPU_SIZE: 7, LMCACHE_LOCAL_CPU: }}"
            .into(),
        "services:\n  a: {environment: [HF_TOKEN=s3cr3t, LMCACHE_MAX_LOCAL_CPU_SIZE=7]}".into(),
        "x-a: &a {LMCACHE_MAX_LOCAL_CPU_SIZE: 7}\nservices:\n  a: {environment: {<<: *a, N: 1}}"
            .into(),
        format!(
            "services:\n  a:\n    command: >\n      --kv-transfer-config\n      '{FLAG}'\n      --port 1"
        ),
        sized("a", 7),
        format!("---\n{}---\n# Empty\n---\n{}", sized("a", 7), sized("b", 7)),
        format!("apiVersion: v1\nkind: List\nitems: [{variables}]"),
        CONFIG_MAP.into(),
        file_at("/etc/kv/cache.yaml", "{name: whole, mountPath: /etc/kv/}"),
        file_at("/c.yml", "{name: whole, mountPath: /c.yml, subPath: cache.yaml}"),
        file_at("/etc/a/b", "{name: renamed, mountPath: /etc}"),
        format!("{variables}\n---\n{}", deployment("a", "envFrom: [{configMapRef: {name: env}}]")),
        format!("{variables}\n---\n{}", deployment("a", from_key)),
        deployment("a", &format!("args: [--kv-transfer-config, '{FLAG}', --port, 1]")),
        deployment("a", &format!("args: ['--kv-transfer-config={FLAG}']")),
        deployment("a", "command: [sh, -c], args: ['LMCACHE_MAX_LOCAL_CPU_SIZE=7 vllm serve m']"),
        FLAG.into(),
        multi,
        format!("model: m\nkv-transfer-config: '{FLAG}'"),
        format!(
            "# It's --kv-transfer-config {{}}\nvllm serve m --kv-transfer-config \\\n  '{FLAG}'"
        ),
        format!("CMD [\"vllm\", \"--kv-transfer-config\", {}]", json!(FLAG)),
        format!("LMCACHE_MAX_LOCAL_CPU_SIZE=1 vllm serve m --kv_transfer_config {}", json!(FLAG)),
    ] {
        for text in [text.replace('\n', "\r\n"), text] {
            assert_eq!(import(&text, "", &[])["tiers"], ram(7), "{text}");
        }
    }
}

#[test]
fn a_compose_file_brings_in_the_files_that_it_names() {
    let sandbox = Sandbox::new();
    let service = "env_file: kv.env, environment: [LMCACHE_MAX_LOCAL_DISK_SIZE=9], volumes:";
    sandbox
        .write("app/kv.env", "LMCACHE_CONFIG_FILE=/etc/kv/a.yaml\nLMCACHE_MAX_LOCAL_DISK_SIZE=1");
    sandbox.write("app/conf/a.yaml", "local_cpu: false\nlocal_disk: /kv\nmax_local_disk_size: 2");
    sandbox.write("more.yaml", "services: {a: {environment: {LMCACHE_LOCAL_DISK: /other}}}");
    let disk = |path| json!([{"type": "disk", "capacity": "9GiB", "options": {"path": path}}]);
    for volume in ["'./conf:/etc/kv:ro'", "{source: conf/a.yaml, target: /etc/kv/a.yaml}"] {
        sandbox.write("app/compose.yaml", format!("services: {{a: {{{service} [{volume}]}}}}"));
        assert_eq!(tiers(sandbox.run("import-lmcache app/compose.yaml --json")), disk("/kv"));
    }
    let both = sandbox.run("import-lmcache app/compose.yaml more.yaml --json");
    assert_eq!(tiers(both), disk("/other"));
}

#[test]
fn containers_that_differ_are_never_mixed() {
    let text = format!("{}---\n{}", sized("prefill", 3), sized("decode", 4));
    refused(&text, &["decode/vllm, prefill/vllm have different settings", "--container NAME"]);
    assert_eq!(import(&text, "--container prefill", &[])["tiers"], ram(3));
    assert_eq!(import(&text, "--container decode/vllm", &[])["tiers"], ram(4));
    let sandbox = Sandbox::new();
    sandbox.write("all.yaml", text);
    sandbox.run("import-lmcache all.yaml --container proxy").ends(2, &["give decode/vllm"]);
}

#[test]
fn a_value_that_is_not_in_the_files_is_never_guessed() {
    let secret =
        |name| format!("{{name: {name}, valueFrom: {{secretKeyRef: {{name: s, key: k}}}}}}");
    let sandbox = Sandbox::new();
    let env =
        format!("env: [{}, {}]", secret("LMCACHE_REMOTE_URL"), secret("LMCACHE_RESP_PASSWORD"));
    sandbox.write("a.yaml", deployment("a", &env));
    sandbox.run("import-lmcache a.yaml").ends(2, &["a/vllm: LMCACHE_REMOTE_URL", "in a Secret"]);
    let mut command = sandbox.command("import-lmcache a.yaml --json");
    let given = tiers(Run::of(command.env("LMCACHE_REMOTE_URL", "resp://db.invalid:1")));
    assert_eq!(given[1]["options"]["password_file"], "valkey-password");

    let elsewhere = "env: [{name: LMCACHE_CONFIG_FILE, value: /absent/cache.yaml}], \
                     volumeMounts: [{name: whole, mountPath: /absent}]";
    sandbox.write("a.yaml", deployment("a", elsewhere));
    sandbox.write("map.yaml", CONFIG_MAP);
    sandbox.run("import-lmcache a.yaml").ends(2, &["/absent/cache.yaml"]);
    assert_eq!(tiers(sandbox.run("import-lmcache a.yaml map.yaml --json")), ram(7));
}

#[test]
fn a_config_map_overrides_the_files_before_it_and_no_later_one() {
    let sandbox = Sandbox::new();
    sandbox.write("map.yaml", CONFIG_MAP);
    sandbox.write("own.yaml", "max_local_cpu_size: 2");
    assert_eq!(tiers(sandbox.run("import-lmcache own.yaml map.yaml --json")), ram(7));
    assert_eq!(tiers(sandbox.run("import-lmcache map.yaml own.yaml --json")), ram(2));
}

#[test]
fn a_bad_deployment_is_status_2_with_the_cause() {
    let joins = r#"{"kv_connector": "LMCacheMPConnector"}"#;
    for (text, part) in [
        (&*deployment("a", "image: b"), "none of LMCache's settings"),
        (r#"{"kv_connector": "NixlConnector"}"#, "none of LMCache's settings"),
        ("apiVersion: v1\n---\na: 1\na: s3cr3t", "line 4: the key \"a\" is given twice"),
        ("services: {a: {environment: [LMCACHE_MAX_LOCAL_CPU_SIZE=$GB]}}", "docker compose config"),
        ("vllm serve --kv-transfer-config \"$KV\"", "is not a JSON object"),
        ("vllm serve --kv-transfer-config.kv_role kv_both", "key by key"),
        (joins, "that of `lmcache server`"),
        ("vllm serve --kv-offloading-backend lmcache", "that of `lmcache server`"),
        (r#"--l2-adapter '{"type": "fs"}'"#, "has no base_path"),
        (r#"--l2-adapter '{"type": "fs", "serde": {"type": "aesgcm"}}'"#, "master_key_path"),
    ] {
        refused(text, &[part]);
    }
}

#[test]
fn the_servers_adapters_become_tiers_and_keep_their_encryption() {
    let serde = r#""serde": {"type": "aesgcm", "master_key_path": "/absent/kv.key"}"#;
    let text = format!(
        r#"services:
  engine:
    command: [--kv-transfer-config, '{{"kv_connector": "LMCacheMPConnector"}}']
  cache:
    command: >
      lmcache server --l1-size-gb 7 --eviction-policy LRU --chunk-size=256
      --l2-adapter '{{"type": "fs_native", "base_path": "/kv", "max_capacity_gb": 50, "num_workers": 2, {serde}}}'
      --l2-adapter '{{"type": "s3", "s3_endpoint": "b.objects.invalid", "aws_secret_access_key": "s3cr3t", {serde}}}'
      --l2-adapter '{{"type": "valkey", "startup_nodes": "a.invalid:1", "password": "s3cr3t", "cluster_mode": true, "ttl_seconds": 60}}'
      --l2-adapter '{{"type": "resp", "host": "b.invalid", "port": 2, "serde": {{"type": "fp8"}}}}'
      --l2-adapter '{{"type": "dax"}}'
"#
    );
    let notes =
        ["becomes encryption", "#1: num_workers", "#4: serde: not", "#5: type", "chunk_tokens"];
    let cluster = json!({"url": "redis://a.invalid:1", "cluster": true,
                         "password_file": "valkey-password", "expiry": "60s"});
    let expected = json!({
        "tiers": [
            {"type": "cpu", "capacity": "7GiB", "eviction": "lru"},
            {"type": "fs", "options": {"path": "/kv", "max_size": "50GiB"}},
            {"type": "s3", "options": {"bucket": "b", "endpoint": "https://objects.invalid"}},
            {"type": "valkey", "options": cluster},
            {"type": "valkey", "options": {"url": "redis://b.invalid:2"}},
        ],
        "encryption": {"key_files": ["/absent/kv.key"]},
    });
    assert_eq!(import(text, "--ranks 8", &notes), expected);
}

#[test]
fn unfull_chunks_and_pins_are_explained() {
    let text = "chunk_size: 256\nsave_unfull_chunk: true\npin_timeout_sec: 600";
    let notes =
        ["leave chunk_tokens unset", "chunk_size: not carried over: kvrack", "kvrack pin --for"];
    import(text, "", &notes);
    import(text.replace("true", "false"), "", &["only whole chunks", "put chunk_tokens"]);
}
