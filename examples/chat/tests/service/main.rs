//! The service's contracts, on a tiny random model.
#![allow(clippy::unwrap_used)]

mod tiny;

use kvrack_chat::{Failure, Finish, Message, Prompt, Request, Response};
use serde_json::json;
use tiny::{CONTEXT, END_THINK, Rig, THINK, request, write_model};

fn reused(responses: &[Response]) -> usize {
    match responses.last() {
        Some(Response::Done { reused_tokens, .. }) => *reused_tokens,
        other => panic!("{other:?}"),
    }
}

fn failure(responses: &[Response]) -> (Failure, &str) {
    match responses.last() {
        Some(Response::Error { kind, message }) => (*kind, message),
        other => panic!("{other:?}"),
    }
}

fn generated(responses: &[Response]) -> (Vec<u32>, String) {
    let pieces = responses.iter().filter_map(|response| match response {
        Response::Token { token, text, .. } => Some((*token, text.as_str())),
        _ => None,
    });
    pieces.unzip()
}

fn is_token(response: &Response) -> bool {
    matches!(response, Response::Token { .. })
}

#[test]
fn prompts_and_answers_are_reused_to_the_token_within_a_salt() {
    let rig = Rig::new(1);
    let (cold, warm) = (rig.ask(request(0..100)), rig.ask(request(0..100)));
    assert_eq!((reused(&cold), reused(&warm)), (0, 99));
    assert_eq!(generated(&cold), generated(&warm));
    assert_eq!(reused(&rig.ask(request((0..100).chain(generated(&cold).0).chain([7])))), 103);
    assert_eq!(reused(&rig.ask(request((0..41).chain(0..9)))), 41);
    assert_eq!(reused(&rig.ask(Request { salt: "other".into(), ..request(0..100) })), 0);
}

#[test]
fn nothing_is_kept_from_the_first_think_span_on_even_if_it_is_open() {
    let rig = Rig::new(1);
    for (first, span) in [(0, [THINK, 5, END_THINK, THINK]), (1, [THINK, 5, 6, 7])] {
        let prompt = request((first..first + 40).chain(span).chain(0..40));
        assert_eq!([(); 2].map(|()| reused(&rig.ask(prompt.clone()))), [0, 40]);
    }
}

#[test]
fn done_counts_the_tokens_that_were_cached() {
    let rig = Rig::new(1);
    let cached = |request| match rig.ask(request).pop() {
        Some(Response::Done { cached_tokens, cache_error: None, .. }) => cached_tokens,
        other => panic!("{other:?}"),
    };
    assert_eq!(cached(request(0..100)), 103, "the last token of an answer has no KV");
    assert_eq!(cached(request((0..40).chain([THINK, 5]))), 40);
}

#[test]
fn a_request_that_waits_for_a_full_pool_can_be_cancelled() {
    let rig = Rig::new(2);
    let (_first, _gate) = rig.hold(request(0..9), is_token);
    let waiting = rig.send(Request { model: Some(rig.model("b")), ..request(0..9) });
    // The queue holds two, so it takes a second request only once a worker has `waiting`.
    let _queued = rig.send(request(0..9));
    while rig.send(request(0..9)).has_ended() {}
    waiting.ticket.cancel();
    assert_eq!(failure(&waiting.responses()).0, Failure::Cancelled);
}

#[test]
fn changed_weights_in_the_same_folder_miss_once_the_pool_loads_them() {
    let rig = Rig::new(1);
    let ask = |name| reused(&rig.ask(Request { model: Some(rig.model(name)), ..request(0..50) }));
    assert_eq!(["a", "b", "a"].map(ask), [0, 0, 49]);
    write_model(rig.model("a").as_ref(), 3, json!({}));
    assert_eq!(["a", "b", "a"].map(ask), [49, 49, 0]);
}

#[test]
fn workers_take_turns_in_a_full_pool() {
    let rig = Rig::new(2);
    let (first, gate) = rig.hold(request(0..9), is_token);
    assert_eq!(reused(&rig.ask(request(1..9))), 0, "the other worker shares the model");
    let second = rig.send(Request { model: Some(rig.model("b")), ..request(0..9) });
    drop(gate);
    assert_eq!([first, second].map(|it| reused(&it.responses())), [0, 0]);
}

#[test]
fn streamed_text_never_splits_a_character() {
    let rig = Rig::new(1);
    let noise = Request { temperature: 99.0, seed: Some(1), max_tokens: 900, ..request(0..9) };
    let (tokens, text) = generated(&rig.ask(noise));
    let tokenizer = tokenizers::Tokenizer::from_file(rig.model("a") + "/tokenizer.json").unwrap();
    let whole = tokenizer.decode(&tokens, true).unwrap();
    assert!(text.chars().any(|it| !it.is_ascii() && it != '\u{fffd}'));
    assert_eq!(text, whole.trim_end_matches('\u{fffd}'));
}

#[test]
fn a_bad_request_gets_one_error_and_an_answer_ends_with_the_context() {
    let rig = Rig::new(1);
    let chat = Prompt::Messages(vec![Message { role: "user".into(), content: "hi".into() }]);
    for (bad, kind) in [
        (Request { model: Some("other".into()), ..request(0..9) }, Failure::UnknownModel),
        (Request { temperature: f32::NAN, ..request(0..9) }, Failure::BadRequest),
        (Request { prompt: chat, ..Request::default() }, Failure::BadRequest),
        (request([]), Failure::BadRequest),
        (request([258]), Failure::BadRequest),
        (request([1; CONTEXT]), Failure::TooLong),
    ] {
        assert_eq!(failure(&rig.ask(bad)).0, kind);
    }
    let longest = rig.ask(request([1; CONTEXT - 1]));
    assert_eq!(generated(&longest).0.len(), 1);
    assert!(matches!(longest.last(), Some(Response::Done { finish: Finish::Length, .. })));
}

#[test]
fn an_unsupported_config_is_refused_by_name() {
    let rig = Rig::new(1);
    for (change, name) in [
        (json!({"model_type": "gpt2"}), "gpt2"),
        (json!({"rope_scaling": {"rope_type": "yarn"}}), "yarn"),
        (json!({"use_sliding_window": true}), "use_sliding_window"),
        (json!({"num_key_value_heads": 0}), "num_key_value_heads"),
        (json!({"intermediate_size": 8}), "gate_proj"),
    ] {
        write_model(rig.model("a").as_ref(), 1, change);
        let responses = rig.ask(request(0..9));
        let (kind, message) = failure(&responses);
        assert!(kind == Failure::BadModel && message.contains(name), "{message}");
    }
}

#[test]
fn a_full_queue_refuses_and_cancelling_a_queued_request_frees_its_place() {
    let rig = Rig::new(1);
    let (running, gate) = rig.hold(request(0..9), is_token);
    let [cancelled, waiting] = [(); 2].map(|()| rig.send(request(0..9)));
    assert_eq!(failure(&rig.ask(request(0..9))).0, Failure::QueueFull);
    cancelled.ticket.cancel();
    cancelled.ticket.cancel();
    assert_eq!(failure(&cancelled.responses()).0, Failure::Cancelled);
    let late = rig.send(request(0..9));
    drop(gate);
    assert_eq!([running, waiting, late].map(|it| reused(&it.responses())), [0, 8, 8]);
}

#[test]
fn cancelling_stops_prefill_and_decode_and_keeps_their_work() {
    let in_prefill = |it: &Response| matches!(it, Response::Prefill { ready_tokens: 256, .. });
    for (at, tokens, kept) in [(in_prefill as fn(&Response) -> bool, 0, 256), (is_token, 1, 599)] {
        let rig = Rig::new(1);
        let (call, gate) = rig.hold(request([1; 600]), at);
        call.ticket.cancel();
        drop(gate);
        let responses = call.responses();
        assert_eq!(failure(&responses).0, Failure::Cancelled);
        assert_eq!(generated(&responses).0.len(), tokens);
        assert_eq!(reused(&rig.ask(request([1; 600]))), kept);
    }
}

#[test]
fn a_panic_ends_only_its_own_request() {
    let rig = Rig::new(1);
    let call = rig.send_with(request(0..9), |it| assert!(!is_token(it), "on purpose"));
    assert_eq!(failure(&call.responses()).0, Failure::Internal);
    assert_eq!(reused(&rig.ask(Request { model: Some(rig.model("b")), ..request(0..9) })), 0);
}

#[test]
fn stopping_ends_running_queued_and_later_requests() {
    let rig = Rig::new(1);
    let (running, gate) = rig.hold(request(0..9), is_token);
    let queued = rig.send(request(0..9));
    rig.service.stop();
    drop(gate);
    for call in [running, queued, rig.send(request(0..9))] {
        assert_eq!(failure(&call.responses()).0, Failure::Shutdown);
    }
}
