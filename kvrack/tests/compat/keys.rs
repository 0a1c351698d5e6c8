//! The vectors were worked out apart from this code, from the description in the manual.

use kvrack_manager::service::{decode, encode};
use serde_json::Value;

use crate::{
    prompt::{chain, unhex},
    release::{Release, list},
};

#[test]
fn keys_are_the_same_in_every_process_and_release() {
    for release in Release::all() {
        for vector in list(&release.json("keys.json")) {
            let (chain, bytes) = (chain(vector), unhex(&vector["chain"]));
            let keys: Value = chain.keys().iter().map(ToString::to_string).collect();
            assert_eq!(keys, vector["keys"], "{}", vector["about"]);
            assert_eq!(encode(&chain), bytes, "{}", vector["about"]);
            assert_eq!(encode(&decode(&bytes).unwrap()), bytes, "{}", vector["about"]);
        }
    }
}
