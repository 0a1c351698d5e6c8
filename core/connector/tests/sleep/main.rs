//! Models that sleep with their prompts saved, on the host and on a device, and the device's mapper.
#![cfg(test)]
#![allow(unsafe_code)]

#[path = "../common/mod.rs"]
#[allow(dead_code, reason = "a model has its own memory")]
mod common;
mod mapper;
mod prefixes;

use std::{
    io::{self, Write},
    thread,
};

/// Says, past the capture of output, that a test cannot run on a real driver.
fn left_out() {
    let test = thread::current().name().unwrap().to_owned();
    writeln!(io::stderr(), "{test} is left out: it needs the stand-in's controls").unwrap();
}
