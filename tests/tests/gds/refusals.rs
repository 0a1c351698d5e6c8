//! What cannot work stops start-up, with the fix.

use std::path::Path;

use futures_util::FutureExt;
use kvrack_backend::{ErrorKind, Factory, Settings};
use kvrack_tests::nvidia;
use serde_json::json;

use crate::rig::{Disk, MIB, assert_says, folder, samples};

#[test]
fn a_missing_library_stops_the_start_but_not_a_check_of_the_config() {
    let folder = folder();
    let options = json!({"path": folder.path().join("new"), "cufile": folder.path()});
    kvrack_gds::GdsFactory.describe(&Settings::new("gds", None, options.clone())).unwrap();
    let error = Disk::refusal(options);
    assert_says(&error, &["options.cufile: ", "libcufile.so.0", "leave the option out"]);
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(!folder.path().join("new").exists());
}

#[test]
fn a_library_that_lacks_a_function_is_refused() {
    let (folder, other) = (folder(), nvidia::cufile().with_file_name("libcudart.so.13"));
    let error = Disk::refusal(json!({"path": folder.path(), "cufile": other}));
    assert_says(
        &error,
        &["has no function cuFileDriverOpen", "pip install --upgrade nvidia-cufile"],
    );
}

/// Which it is depends on the machine. In a container without udev's database it is error 5027.
#[test]
fn a_folder_on_a_disk_either_works_or_is_refused_with_the_fix() {
    let folder = tempfile::tempdir_in(Path::new(env!("CARGO_TARGET_TMPDIR"))).unwrap();
    match Disk::open_with(json!({"path": folder.path(), "cufile": nvidia::cufile()}), MIB) {
        Ok(disk) => {
            disk.put(&samples(0..3, 5000));
            disk.assert_holds(&samples(0..3, 5000));
        }
        Err(error) => assert_says(&error, &["options.path: ", "cuFile error", "`disk` tier"]),
    }
}

#[test]
#[allow(unsafe_code)]
fn a_child_forked_after_cufile_started_is_refused() {
    let folder = folder();
    Disk::open(&folder, MIB).close();
    let settings = Settings::new("gds", Some(MIB as u64), json!({"path": folder.path()}));
    let is_refused = || match kvrack_gds::GdsFactory.open(&settings).now_or_never() {
        Some(Err(error)) => error.to_string().contains("only after forking"),
        _ => false,
    };
    let mut status = 0;
    // SAFETY: the child takes no lock but the allocator's, which a fork leaves usable.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(7 * i32::from(is_refused())),
            child => libc::waitpid(child, &raw mut status, 0),
        };
    }
    assert_eq!(libc::WEXITSTATUS(status), 7);
}
