//! The scripts of `kvrack completions`.

use std::process::Command;

use crate::sandbox::{Run, Sandbox};

#[test]
fn bash_completes_commands_flags_and_values() {
    let sandbox = Sandbox::new();
    sandbox.write("kvrack.bash", sandbox.run("completions bash").ok().stdout);
    let press_tab = r#"
        source "$0"
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        _kvrack kvrack "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[@]}"
    "#;
    for (typed, offered) in [
        ("kvrack ev", "events"),
        ("kvrack serve --exit", "--exit-when-idle"),
        ("kvrack plugin t", "test"),
        ("kvrack bench pa", "paged"),
    ] {
        let mut bash = Command::new("bash");
        bash.args(["-c", press_tab]).arg(sandbox.path("kvrack.bash")).args(typed.split(' '));
        assert_eq!(Run::of(&mut bash).ok().stdout.trim(), offered);
    }
}

#[test]
fn the_other_shells_get_a_script_and_an_unknown_one_gets_their_names() {
    let sandbox = Sandbox::new();
    for shell in ["zsh", "Fish", "elvish", "powershell"] {
        assert!(
            sandbox.run(&format!("completions {shell}")).ok().stdout.contains("exit-when-idle")
        );
    }
    sandbox.run("completions csh").ends(2, &["csh", "bash", "zsh"]);
}
