//! The host's table of options, through `tests/c/options.c`.

use std::{fs, sync::Arc};

use kvrack_backend::{Error, ErrorKind, ListenerFactory, Result, Settings};
use kvrack_loader::Plugin;
use kvrack_tests::c;
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

struct Reader {
    plugin: Arc<dyn ListenerFactory>,
    folder: TempDir,
}

impl Reader {
    fn new() -> Self {
        let folder = tempdir().unwrap();
        let plugin = Plugin::load(&c::options(folder.path())).unwrap().listeners().unwrap();
        Self { plugin, folder }
    }

    fn settings(&self, options: &Value) -> Settings {
        let mut settings = Settings::new("reader", None, options.clone());
        settings.base_dir = self.folder.path().into();
        settings
    }

    fn describe(&self, options: &Value) -> Result<Value> {
        self.plugin.describe(&self.settings(options)).map(Value::Object)
    }

    /// It has the values that the plugin read, unless they were wrong.
    fn open(&self, options: &Value) -> Error {
        self.plugin.open(&self.settings(options)).err().unwrap()
    }
}

#[test]
fn absent_keys_give_the_defaults_and_those_are_shown() {
    let reader = Reader::new();
    for options in [Value::Null, json!({}), json!({"lanes": null})] {
        let shown = json!({
            "fast": true, "lanes": 4, "share": 0.5, "block": "4 KiB", "wait": "2s", "mode": "slow"
        });
        assert_eq!(reader.describe(&options).unwrap(), shown);
        let read = "options.read: 1 4 0.5 4096 -1 2000000000 0 null null [] [] null null";
        assert_eq!(reader.open(&options).to_string(), read);
    }
}

#[test]
fn each_type_is_read_and_is_shown_without_its_secrets() {
    let reader = Reader::new();
    let base = reader.folder.path().display();
    let options = json!({
        "Fast": "no", "lanes": "0x10", "share": "0.25", "block": "1MiB", "limit": "2 kB",
        "wait": "500us", "mode": "QUICK", "label": "caf\u{e9} \"1\"", "path": "./data",
        "spares": ["a", "/b"], "url": "redis://me:pw@db", "token": "t0p", "nested": {"a": [1]},
    });
    let shown = json!({
        "fast": false, "lanes": 16, "share": 0.25, "block": "1 MiB", "limit": "2 KiB",
        "wait": "500us", "mode": "quick", "label": "caf\u{e9} \"1\"", "path": format!("{base}/data"),
        "spares": [format!("{base}/a"), "/b"], "url": "redis://<hidden>@db", "token": "<hidden>",
    });
    assert_eq!(reader.describe(&options).unwrap(), shown);
    let read = format!(
        "options.read: 0 16 0.25 1048576 2000 500000 1 caf\u{e9} \"1\" {base}/data [{base}/a;/b;] \
         [redis://me:pw@db;] t0p {{\"a\":[1]}}"
    );
    assert_eq!(reader.open(&options).to_string(), read);
}

#[test]
fn only_open_reads_the_file_of_a_secret() {
    let (reader, options) = (Reader::new(), json!({"token_file": "token"}));
    let file = reader.folder.path().join("token");
    assert_eq!(reader.describe(&options).unwrap()["token_file"], json!(file));
    let missing = reader.open(&options).to_string();
    assert!(
        missing.starts_with("options.token_file: ") && missing.contains("No such"),
        "{missing}"
    );
    fs::write(file, "t0p\n").unwrap();
    assert!(reader.open(&options).to_string().ends_with(" t0p null"));
}

#[test]
fn a_mistake_names_its_key_and_the_first_one_wins() {
    let reader = Reader::new();
    for (options, says) in [
        (json!({"lnes": 2}), "options.lnes: unknown key; did you mean \"lanes\"?"),
        (json!({"wait": 5, "lanes": 65, "x": 1}), "options.lanes: \"65\" is not a whole number"),
        (json!({"fast": "very"}), "options.fast: \"very\" is not a boolean"),
        (json!({"share": 2}), "options.share: \"2\" is not a number from 0 to 1"),
        (json!({"block": 4}), "options.block: 4 has no unit"),
        (json!({"wait": 5}), "options.wait: 5 has no unit"),
        (json!({"mode": "quik"}), "options.mode: unknown value \"quik\"; did you mean \"quick\"?"),
        (json!({"label": []}), "options.label: expected a single value"),
        (json!({"spares": ["a", "$HOME"]}), "options.spares: \"$HOME\" has a variable"),
        (json!({"url": ["a", "b\0c"]}), "options.url: has a zero byte; remove it"),
        (json!({"token": "a", "token_file": "b"}), "options.token: is given with token_file"),
        (json!([1]), "options: expected keys with values"),
    ] {
        for error in [reader.describe(&options).unwrap_err(), reader.open(&options)] {
            assert_eq!(error.kind(), ErrorKind::Config, "{error}");
            assert!(error.to_string().starts_with(says), "{error}");
        }
    }
    let cut_short = reader.open(&json!({"token": "t0p\0more"})).to_string();
    assert_eq!(cut_short, "options.token: has a zero byte; remove it");
}

#[test]
fn a_plugin_that_does_not_finish_still_refuses_unknown_keys_and_may_show_more() {
    let reader = Reader::new();
    let error = reader.describe(&json!({"slip": "no finish", "speed": 11})).unwrap_err();
    assert!(error.to_string().starts_with("options.speed: unknown key"), "{error}");
    let shown = reader.describe(&json!({"slip": "own JSON"})).unwrap();
    assert_eq!(shown, json!({"slip": "own JSON", "own": 1}));
}

#[test]
fn a_misuse_of_the_table_is_blamed_on_the_plugin() {
    let reader = Reader::new();
    for (slip, says) in [
        ("null key", "a key that is null"),
        ("no choices", "gave no choices"),
        ("copy", "from a copy of its settings"),
        ("thread", "on another thread"),
    ] {
        let error = reader.describe(&json!({"slip": slip})).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Internal, "{error}");
        assert!(error.to_string().contains(says), "{error}");
    }
}
