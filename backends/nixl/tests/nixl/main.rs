//! The nixl backend on the real NIXL. `GDS` and `GDS_MT` run on the real cuFile, which without a
//! GPU is in its compatibility mode.
#![cfg(test)]
#![allow(clippy::duplicate_mod)]

mod refusals;

use std::{env, process::Command};

use kvrack_tests::nvidia;
use serde_json::{Value, json};

kvrack_tests::present_module_list!();

/// `disk`'s damage tests and `suite`, for a plugin and each of the given parameters.
macro_rules! tests_of {
    ($module:ident, $plugin:literal, $scratch:expr, $($params:tt),+) => {
        #[path = "."]
        mod $module {
            #[path = "../../../disk/tests/disk/damage.rs"]
            mod damage;
            #[allow(dead_code)]
            #[path = "../../../disk/tests/disk/rig.rs"]
            mod rig;
            mod suite;

            mod subject {
                pub(crate) const SCRATCH: &str = $scratch;

                pub(crate) fn factory() -> impl kvrack_backend::Factory {
                    kvrack_nixl::NixlFactory
                }

                pub(crate) fn engines() -> Vec<serde_json::Value> {
                    vec![$(crate::options($plugin, serde_json::json!($params))),+]
                }
            }
        }
    };
}

tests_of!(posix, "POSIX", env!("CARGO_TARGET_TMPDIR"), {}, {"use_uring": true});
// Where there is no udev database, cuFile takes files only on tmpfs.
tests_of!(gds, "GDS", "/dev/shm", {}, {"batch_pool_size": 2, "max_request_size": 70_000});
tests_of!(gds_mt, "GDS_MT", "/dev/shm", {});

fn options(plugin: &str, params: Value) -> Value {
    let cuda = nvidia::cufile().with_file_name("");
    json!({
        "plugin": plugin, "params": params, "library": nvidia::nixl(), "cufile": cuda, "cudart": cuda,
    })
}

/// Whether this process runs only the given test. If not, this has had one run it.
fn is_alone(module: &str, test: &str) -> bool {
    if env::var_os("KVRACK_TEST_ALONE").is_some() {
        return true;
    }
    let name = format!("{}::{test}", module.split_once("::").unwrap().1);
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", &name]).env("KVRACK_TEST_ALONE", "1");
    let output = child.env("AWS_EC2_METADATA_DISABLED", "true").output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{stdout}\n{stderr}");
    false
}
