//! Who owns the socket's path, and who may connect.

use std::{
    fs::{self, Permissions},
    os::unix::{
        fs::{MetadataExt, PermissionsExt, chown},
        process::CommandExt,
    },
};

use serde_json::json;

use crate::{
    puppet,
    rig::{CHUNK, Rig, get, is_root, prompt, put},
};

const USER: u32 = 54_321;
const GROUP: u32 = 54_322;

#[test]
fn a_live_socket_is_refused_a_stale_one_replaced_and_a_file_left_alone() {
    let rig = Rig::new();
    let server = rig.serve();
    let mode = |name| fs::metadata(rig.path(name)).unwrap().mode() & 0o777;
    assert_eq!((mode("run"), mode("run/kv.sock")), (0o700, 0o600));
    assert!(rig.run("kvrack serve --config kv.yaml", 2).contains("already running"));
    rig.run("kvrack status --config kv.yaml", 0);

    drop(server);
    assert!(rig.run("kvrack status --config kv.yaml", 1).contains("no server is running"));
    assert!(rig.serve().terminate().success() && !rig.socket().exists());

    fs::write(rig.socket(), "notes").unwrap();
    assert!(rig.run("kvrack serve --config kv.yaml", 2).contains("is not a socket"));
    assert_eq!(fs::read(rig.socket()).unwrap(), b"notes");
}

#[test]
fn a_path_that_is_too_long_and_a_group_that_is_unknown_are_named() {
    let rig = Rig::with(json!({"server": {"socket": "s", "socket_group": "no-such-group"}}));
    assert!(rig.run("kvrack serve --config kv.yaml", 2).contains("no group \"no-such-group\""));
    for command in ["serve --config kv.yaml", "status"] {
        let said = rig.run(&format!("kvrack {command} --socket {}", "s".repeat(108)), 2);
        assert!(said.contains("at most 107"), "{said}");
    }
}

#[test]
fn a_variable_overrides_the_files_socket_and_a_flag_overrides_both() {
    let rig = Rig::new();
    let with_variable = "env KVRACK_SERVER_SOCKET=variable.sock kvrack";
    assert!(rig.run(&format!("{with_variable} check kv.yaml"), 0).contains("variable.sock"));
    let _server = rig.start(&format!("{with_variable} serve --config kv.yaml --socket flag.sock"));
    assert!(rig.path("flag.sock").exists() && !rig.path("variable.sock").exists());
    assert!(rig.run("env KVRACK_SERVER_SOKET=x kvrack check kv.yaml", 2).contains("socket"));
}

#[test]
fn the_default_socket_is_used_unless_its_folder_is_another_users() {
    let rig = Rig::with(json!({"server": null}));
    let server = rig.serve();
    assert!(rig.run("kvrack status", 0).contains("kvrack/kvrack.sock"));
    drop(server);
    if is_root() {
        chown(rig.path("kvrack"), Some(USER), None).unwrap();
        for line in ["kvrack serve --config kv.yaml", "kvrack status"] {
            assert!(rig.run(line, 2).contains("belongs to another user"));
        }
    }
}

#[tokio::test]
async fn another_user_gets_in_only_through_socket_group() {
    let chain = prompt("m", 4);
    if let Some(socket) = puppet::socket() {
        return match kvrack::connect(socket).await {
            Ok(client) => println!("stored {}", put(&client, &chain, CHUNK).await),
            Err(error) => println!("{error}"),
        };
    }
    if !is_root() {
        return;
    }
    let rig = Rig::new();
    fs::set_permissions(rig.path(""), Permissions::from_mode(0o755)).unwrap();
    let visit = |group| {
        let output = puppet::command(&rig).uid(USER).gid(group).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    let server = rig.serve();
    assert!(visit(GROUP).contains("permission denied to user 54321"));
    drop(server);

    rig.write_config(
        "kv.yaml",
        json!({"server": {"socket": "run/kv.sock", "socket_group": GROUP}}),
    );
    let _server = rig.serve();
    assert!(visit(GROUP + 1).contains("server.socket_group"));
    assert!(visit(GROUP).contains("stored 4"));
    assert_eq!(get(&rig.connect().await, &chain).await, 4);
}
