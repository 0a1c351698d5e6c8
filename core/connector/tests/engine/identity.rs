//! Which prompts and which engines count as the same.

use kvrack_connector::engine::{Geometry, Input, Prompt, Ranks};
use kvrack_manager::Namespace;

use crate::rig::{Host, full, tables, text, with};

fn pictured(start: usize, content: Option<&str>) -> Prompt {
    let input = Input { tokens: start..start + 6, content: content.map(Vec::from) };
    with(text(33), |prompt| prompt.inputs = vec![input])
}

#[test]
fn a_salt_or_an_adapter_keeps_prompts_apart() {
    let host = Host::new();
    let mut engine = host.engine();
    engine.store(text(30));
    assert_eq!(engine.hit(with(text(30), |prompt| prompt.salt = "a".into())), 0);
    assert_eq!(engine.hit(with(text(30), |prompt| prompt.adapter = "a".into())), 0);
    assert_eq!(engine.hit(with(text(30), |prompt| prompt.tokens[20] = 0)), 16);
}

#[test]
fn prompts_share_the_chunks_before_inputs_that_differ() {
    let host = Host::new();
    let mut engine = host.engine();
    engine.store(pictured(12, Some("cat")));
    assert_eq!(engine.hit(pictured(12, Some("cat"))), 32);
    assert_eq!(engine.hit(pictured(12, Some("dog"))), 8);
    assert_eq!(engine.hit(pictured(13, Some("cat"))), 8);
    assert_eq!(engine.hit(text(33)), 8);
}

#[test]
fn every_byte_of_an_inputs_id_counts() {
    let (host, id) = (Host::new(), "0".repeat(64));
    let mut engine = host.engine();
    engine.store(pictured(12, Some(&id)));
    for at in 0..id.len() {
        let other = [&id[..at], "1", &id[at + 1..]].concat();
        assert_eq!(engine.hit(pictured(12, Some(&other))), 8, "{other}");
    }
    assert_eq!(engine.hit(pictured(12, Some(&id))), 32);
}

#[test]
fn nothing_is_cached_from_an_unknown_input_on() {
    let host = Host::new();
    let mut engine = host.engine();
    engine.store(pictured(20, None));
    assert_eq!(engine.admit(pictured(20, None), 0), 16);
    assert!(!engine.scheduler.is_due("r", 33));
}

#[test]
fn a_draft_models_lookahead_is_in_the_key_and_delays_the_save() {
    let host = Host::new();
    let mut engine = host.engine_with(2);
    engine.store(text(25));
    assert_eq!(engine.hit(text(40)), 16);
    assert_eq!(engine.hit(with(text(40), |prompt| prompt.tokens[17] = 0)), 8);
    assert_eq!(host.engine().hit(text(40)), 0);
}

#[test]
fn a_rename_moves_one_engine_and_silences_its_running_requests() {
    let host = Host::new();
    let (mut engine, mut other) = (host.engine(), host.engine());
    engine.store(text(17));
    engine.scheduler.arrive("r", Some(text(30))).unwrap();
    engine.scheduler.rename(Namespace::builder("retrained")).unwrap();
    assert_eq!(engine.scheduler.matched("r", 0), Some(0));
    engine.scheduler.save("r", 30, &tables(50)).unwrap();
    assert!(engine.scheduler.take_plan().is_empty());
    assert_eq!((engine.hit(text(30)), other.hit(text(30))), (0, 16));

    engine.store(text(30));
    assert_eq!((engine.hit(text(30)), other.hit(text(30))), (24, 16));
    engine.scheduler.rename(Namespace::builder("model")).unwrap();
    assert_eq!(engine.hit(text(30)), 16);
}

#[test]
fn a_chunk_is_whole_blocks_of_every_group() {
    let chunk = |spans: &[usize], tokens| {
        let geometry = Geometry::new(&full(spans), Ranks::new(1, 1), tokens);
        geometry.map(|geometry| geometry.chunk_tokens()).map_err(|error| error.to_string())
    };
    assert_eq!(chunk(&[16], None), Ok(16));
    assert_eq!(chunk(&[96, 64], None), Ok(192));
    assert!(chunk(&[128], Some(300)).unwrap_err().contains("a multiple of 128, such as 256"));
    assert!(chunk(&[0], None).is_err() && chunk(&[], None).is_err());
}
