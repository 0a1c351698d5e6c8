//! The `kvrack` command, run as a user runs it.
#![cfg(test)]

mod bench;
mod check;
mod completions;
mod examples;
mod examples_rust;
mod gds;
mod import;
mod import_deployments;
mod import_files;
mod plan;
mod plan_model;
mod plugin;
mod plugin_c;
mod replay;
mod sandbox;
mod trace;
mod verify;
