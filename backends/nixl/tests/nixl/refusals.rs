//! Mistakes in the options, and what a machine lacks: each is a message with the fix.

use std::{fs, path::Path};

use kvrack_backend::{ErrorKind, Factory, Settings};
use kvrack_nixl::NixlFactory;
use kvrack_tests::nvidia;
use serde_json::{Value, json};

use crate::{is_alone, options};

fn settings(mut options: Value, folder: &Path) -> Settings {
    options["path"] = json!(folder);
    Settings::new("nvme", Some(1 << 20), options)
}

async fn assert_refused(options: Value, parts: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    let error = NixlFactory.open(&settings(options, folder.path())).await.err().expect("it opened");
    assert_eq!(error.kind(), ErrorKind::Config, "{error}");
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
}

#[test]
fn mistakes_in_the_parameters_are_found_without_nixl() {
    for (plugin, params, says) in [
        ("POSIX", json!({"use_posix_aio": "yes"}), "use_posix_aio: this queue stays broken"),
        ("posix", json!({"use_aio": true, "use_uring": true}), "exactly one of"),
        ("POSIX", json!({"use_aio": false}), "exactly one of"),
        ("POSIX", json!({"use_urng": true}), "did you mean \"use_uring\""),
        ("GDS", json!({"batch_limit": 129}), "from 1 to 128"),
        ("GDS", json!({"batch_pool_size": 1}), "options.params.batch_pool_size"),
        ("GDS_MT", json!({"thread_count": "many"}), "not a whole number"),
        ("HF3FS", json!({"mount_point": ["a"]}), "expected a single value"),
        ("HF3FS", json!("fast"), "options.params: expected keys with values"),
        ("HF3FS", (0..300).map(|it| (format!("key{it}"), it)).collect(), "limit of 256 keys"),
        ("ucx", json!({}), "does not move data between RAM and files"),
    ] {
        let options = json!({"plugin": plugin, "params": params, "library": "/missing"});
        let error = NixlFactory.describe(&settings(options, Path::new("/data"))).err().unwrap();
        assert!(error.to_string().contains(says), "{error}");
    }
}

#[test]
fn another_plugin_passes_through_and_its_values_are_not_shown() {
    let options = json!({"plugin": "Acme", "params": {"Token": "t0p", "lanes": 4}});
    let shown = NixlFactory.describe(&settings(options, Path::new("/data"))).unwrap().options;
    assert_eq!(shown["plugin"], "Acme");
    assert_eq!(shown["params"], json!({"Token": "<hidden>", "lanes": "<hidden>"}));
}

#[tokio::test]
async fn a_plugin_that_is_unknown_or_cannot_load_or_has_no_files_is_named() {
    assert_refused(options("posx", json!({})), &["no plugin \"posx\"", "POSIX"]).await;
    // The wheel has this plugin, but not the library under it.
    let parts = ["lists INFINIA but cannot load it", "ldd libplugin_INFINIA.so"];
    assert_refused(options("infinia", json!({})), &parts).await;
    assert_refused(options("GUSLI", json!({})), &["GUSLI plugin does not move data"]).await;
}

#[tokio::test]
async fn a_missing_or_wrong_library_is_no_abort_and_does_not_spoil_the_next_try() {
    let name = "a_missing_or_wrong_library_is_no_abort_and_does_not_spoil_the_next_try";
    if !is_alone(module_path!(), name) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let text = folder.path().join("text.so");
    fs::write(&text, "no library").unwrap();
    for library in [folder.path(), &text] {
        assert_refused(json!({"library": library}), &["options.library", "libnixl_capi.so"]).await;
    }
    let parts = ["has no function nixl_capi_", "pip install"];
    assert_refused(json!({"library": nvidia::nvrtc()}), &parts).await;
    for option in ["cufile", "cudart"] {
        let mut options = options("GDS", json!({}));
        options[option] = json!(folder.path());
        assert_refused(options, &[&format!("options.{option}: ")]).await;
    }
    let settings = settings(options("POSIX", json!({})), &folder.path().join("store"));
    NixlFactory.open(&settings).await.unwrap().close().await.unwrap();
}

/// Only a machine with no udev database, such as a container, refuses a disk.
#[tokio::test]
async fn cufile_either_takes_a_disk_or_says_what_it_lacks() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    for plugin in ["GDS", "GDS_MT"] {
        match NixlFactory.open(&settings(options(plugin, json!({})), folder.path())).await {
            Ok(backend) => backend.close().await.unwrap(),
            Err(error) => {
                let parts = [folder.path().to_str().unwrap(), "/run/udev", "POSIX"];
                assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
            }
        }
    }
}
