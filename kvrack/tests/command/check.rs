//! `kvrack check`, and the config as every command reads it.

use std::fs;

use crate::sandbox::{Run, Sandbox};

#[test]
fn it_shows_the_config_resolved_and_creates_nothing() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.command("check kv.yaml --json");
    let report = Run::of(command.env("KVRACK_TIERS_CPU_CAPACITY", "2 MB")).ok().json();
    let [cpu, disk] = [&report["tiers"][0], &report["tiers"][1]];
    assert_eq!(cpu["capacity_bytes"], 2_000_000);
    assert_eq!([&disk["name"], &disk["type"]], ["disk", "disk"]);
    let chunks = fs::canonicalize(sandbox.path("")).unwrap().join("chunks");
    assert_eq!(disk["options"]["path"], chunks.to_str().unwrap());
    assert_eq!(report["variables"][0], "KVRACK_TIERS_CPU_CAPACITY");

    assert!(sandbox.run("check kv.yaml").ok().stdout.contains("64 MiB"));
    assert_eq!(sandbox.list(".").len(), 1);
}

#[test]
fn the_file_comes_from_the_argument_then_the_variable_then_the_default() {
    let sandbox = Sandbox::new();
    sandbox.write("other.toml", "tiers = [{type = 'mock'}]");
    let first_tier = |args, variable| {
        let run = Run::of(sandbox.command(args).env("KVRACK_CONFIG", variable));
        run.ok().json()["tiers"][0].clone()
    };
    assert_eq!(first_tier("check --json", "other.toml")["type"], "mock");
    assert_eq!(first_tier("check --json --config kv.yaml", "other.toml")["type"], "cpu");
    assert_ne!(first_tier("check --json", "")["capacity_bytes"], 1 << 20);
}

#[test]
fn the_default_config_follows_the_xdg_variables() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.command("check --json");
    command.env("XDG_CACHE_HOME", sandbox.path("$c")).env("XDG_STATE_HOME", sandbox.path("s"));
    let report = Run::of(&mut command).ok().json();
    assert_eq!(report["tiers"][1]["options"]["path"], sandbox.path("$c/kvrack").to_str().unwrap());
    assert_eq!(report["state_dir"], sandbox.path("s/kvrack").to_str().unwrap());
}

#[test]
fn a_mistake_is_status_2_with_the_file_the_key_and_the_fix_in_every_command() {
    let sandbox = Sandbox::new();
    for (tier, parts) in [
        ("type: cpu, capacity: 4", ["capacity", "4GiB"]),
        ("type: dsik, capacity: 1GiB", ["type", "did you mean \"disk\""]),
        ("type: cpu, capacity: 1GiB, eviction: lur", ["eviction", "did you mean \"lru\""]),
        ("type: disk, capacity: 1GiB, options: {paht: x}", ["options.paht", "\"path\""]),
    ] {
        sandbox.write("kv.yaml", format!("tiers: [{{{tier}}}]"));
        for command in ["check", "replay", "verify"] {
            let run = sandbox.run(&format!("{command} --config kv.yaml --json"));
            assert_eq!(run.ends(2, &parts).ends(2, &["kv.yaml"]).stdout, "");
        }
    }
}

#[test]
fn a_toml_file_of_too_many_tables_is_refused_before_they_are_built() {
    let sandbox = Sandbox::new();
    let tables = |lines| (0..lines).map(|at| format!("k{at}{}=1\n", ".a".repeat(29))).collect();
    // A line has 30 keys, 29 tables and a number.
    for (lines, cause) in [(4166, "unknown key"), (4167, "250,000 values"), (15_000, "250,000")] {
        let text: String = tables(lines);
        sandbox.write("kv.toml", text);
        sandbox.run_capped("check kv.toml").ends(2, &[cause]);
    }
}

#[test]
fn what_this_machine_lacks_is_a_warning_until_it_is_probed() {
    let sandbox = Sandbox::new();
    for (tier, lack) in [
        ("library: libacme.so, capacity: 1GiB", "libacme.so"),
        ("type: cpu, capacity: 1PiB", "of RAM"),
    ] {
        sandbox.write("kv.yaml", format!("tiers: [{{{tier}}}]"));
        sandbox.run("check kv.yaml").ends(0, &["warning", lack]);
        sandbox.run("check kv.yaml --probe").ends(2, &["kv.yaml", lack]);
    }
}

#[test]
fn two_tiers_on_one_folder_are_refused_however_it_is_named() {
    let sandbox = Sandbox::new();
    std::os::unix::fs::symlink(".", sandbox.path("link")).unwrap();
    let check = |backend: &str, path: &str| {
        let first = "{type: disk, name: first, capacity: 1GiB, options: {path: [a, b]}}";
        let second = format!("{{type: {backend}, capacity: 1GiB, options: {{path: {path}}}}}");
        sandbox.write("kv.yaml", format!("tiers: [{first}, {second}]"));
        sandbox.run("check kv.yaml")
    };
    for (backend, path) in [("disk", "a"), ("mmap", "./b/"), ("disk", "[c, link/a]")] {
        let place = format!("kv.yaml: tier \"{backend}\": options.path");
        check(backend, path).ends(2, &[&place, "of tier \"first\"", "give each its own"]);
    }
    check("disk", "a/inner").ok();
}

#[test]
fn a_probe_finds_a_folder_that_cannot_be_used() {
    let sandbox = Sandbox::new();
    sandbox.write("chunks", "a file of the user's");
    sandbox.run("check kv.yaml").ok();
    sandbox.run("check kv.yaml --probe").ends(2, &["kv.yaml", "options.path", "writable folder"]);

    fs::remove_file(sandbox.path("chunks")).unwrap();
    assert_eq!(sandbox.run("check kv.yaml --probe --json").ok().json()["probed"], true);
}

#[test]
fn text_from_a_user_never_steers_the_terminal() {
    let sandbox = Sandbox::new();
    let tier = r#"{type: disk, name: "a\u202eb", capacity: 1GiB, options: {path: "\e[2J\x9b"}}"#;
    sandbox.write("kv.yaml", format!("tiers: [{tier}]"));
    for args in
        ["check kv.yaml", "replay -c kv.yaml --requests 1", "check \x1b[2J", "\x1b[2J\u{9b}"]
    {
        let Run { stdout, stderr, .. } = sandbox.run(args);
        let printed = stdout + &stderr;
        assert!(
            !printed.is_empty() && !printed.contains(['\x1b', '\u{9b}', '\u{202e}']),
            "{printed:?}"
        );
    }
}
