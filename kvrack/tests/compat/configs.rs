//! Configs with every key and every option, and what each has to mean.

use std::{fs, time::Duration};

use kvrack::Config;
use kvrack_manager::config::Source;
use serde_json::{Value, json};

use crate::{
    release::{Release, assert_covers, copy, text},
    rig::Rig,
};

/// What `kvrack check` does not show.
fn unshown(config: &Config) -> Value {
    let millis = |time: Duration| time.as_millis() as u64;
    let tiers = config.tiers.iter().map(|tier| {
        let (timeout, lookup) = (millis(tier.timeout), tier.lookup_timeout.map(millis));
        json!({"timeout_ms": timeout, "lookup_timeout_ms": lookup})
    });
    let listeners = config.listeners.iter().map(|listener| match &listener.source {
        Source::Type(name) => json!({"type": name, "options": listener.options}),
        Source::Library(file) => json!({"library": file, "options": listener.options}),
    });
    let pool = &config.pool;
    json!({
        "record": config.server.record,
        "staging_bytes": pool.staging,
        "preallocate": pool.preallocate,
        "hugepages": pool.hugepages,
        "numa": format!("{:?}", pool.numa).to_lowercase(),
        "tiers": Value::from_iter(tiers),
        "listeners": Value::from_iter(listeners),
    })
}

/// A folder with a release's configs, and their meaning when they lie there.
fn unpack(release: &Release) -> (Rig, Value) {
    let rig = Rig::new();
    copy(&release.path("config"), &rig.path("config"));
    let meaning = fs::read_to_string(rig.path("config/meaning.json")).unwrap();
    let meaning = meaning.replace("$HERE", rig.path("config").to_str().unwrap());
    (rig, serde_json::from_str(&meaning).unwrap())
}

fn check(rig: &Rig, file: &str, variables: &Value) -> std::process::Output {
    let variables = variables.as_object().unwrap().iter().map(|(name, value)| (name, text(value)));
    rig.command(&format!("kvrack check config/{file} --json")).envs(variables).output().unwrap()
}

#[test]
fn the_configs_of_every_release_keep_their_meaning() {
    for release in Release::all() {
        let (rig, meaning) = unpack(&release);
        for file in ["kvrack.yaml", "kvrack.toml"] {
            let shown = |variables| {
                let output = check(&rig, file, variables);
                assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
                serde_json::from_slice::<Value>(&output.stdout).unwrap()
            };
            let none = json!({});
            let mut report = shown(&none);
            // The folder of the command comes last.
            report["plugin_dirs"].as_array_mut().unwrap().pop();
            assert_covers(&report, &meaning["check"], &[]);
            assert_covers(&shown(&meaning["variables"]), &meaning["check_with_variables"], &[]);

            let config = Config::load_with(Some(&rig.path("config").join(file)), [("", ""); 0]);
            assert_covers(&unshown(&config.unwrap()), &meaning["unshown"], &[]);

            // Only a refusal tells the shares.
            let quotas = &meaning["quotas"];
            let said = String::from_utf8(check(&rig, file, &quotas["variables"]).stderr).unwrap();
            assert!(said.contains(text(&quotas["sum"])), "{said}");
        }
    }
}
