//! What the SDK and the loader together promise, whatever a backend in Rust does.
#![cfg(test)]
#![allow(unsafe_code, reason = "a buffer that tells when it is freed implements `Memory`")]

mod completions;
mod extensions;
mod listeners;

use std::{io, iter, process::Command, ptr::NonNull, sync::Arc};

use futures_util::FutureExt;
use kvrack_backend::{
    Backend, Buffer, BufferMut, Error, ErrorKind, Factory, Header, Key, Memory, Read, Record,
    Result, Settings,
};
use kvrack_loader::Plugin;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

fn plugin() -> Plugin {
    Plugin::load(&kvrack_tests::plugin("kvrack-plugin-unruly")).unwrap()
}

fn settings(options: Value) -> Settings {
    Settings::new("wild", None, options)
}

async fn open() -> Arc<dyn Backend> {
    plugin().open(&settings(json!({}))).await.unwrap()
}

/// The key that gives the plugin this order.
fn key(order: &str) -> Key {
    let mut bytes = [0; 32];
    bytes[..order.len()].copy_from_slice(order.as_bytes());
    Key::new(bytes)
}

async fn order(backend: &Arc<dyn Backend>, order: &str) -> Result<bool> {
    Ok(backend.contains(vec![key(order)]).await.remove(0)?.is_some())
}

fn assert_internal(error: &Error, words: &str) {
    assert_eq!(error.kind(), ErrorKind::Internal, "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

/// Memory that sends its last contents when it is freed.
struct Watched(BufferMut, Option<oneshot::Sender<Vec<u8>>>);

fn watched() -> (Watched, oneshot::Receiver<Vec<u8>>) {
    let (sender, freed) = oneshot::channel();
    (Watched(BufferMut::zeroed(8), Some(sender)), freed)
}

// SAFETY: it owns the only handle to the inner buffer, and reads that only on drop.
unsafe impl Memory for Watched {
    fn span(&self) -> NonNull<[u8]> {
        self.0.span()
    }

    fn payload_len(&self) -> usize {
        self.0.len()
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        drop(self.1.take().unwrap().send(self.0.bytes().unwrap().to_vec()));
    }
}

fn read(order: &str, memory: Watched) -> Vec<Read> {
    vec![Read { key: key(order), into: BufferMut::new(memory) }]
}

/// Starts `call`, and drops it once the plugin says that it has hung.
async fn abandon(backend: &Arc<dyn Backend>, call: impl Future) {
    tokio::select! {
        _ = call => panic!("the call ended"),
        held = order(backend, "await held") => assert!(held.unwrap()),
    }
}

#[tokio::test]
async fn payloads_cross_without_a_copy() {
    let backend = open().await;
    let (payload, into) = (Buffer::from(vec![1; 100]), BufferMut::zeroed(100));
    let ours = [payload.span(), into.span()].map(|span| span.addr().get().to_le_bytes());
    let record = Record { key: key(""), header: Header::default(), payload };
    backend.put(vec![record]).await.remove(0).unwrap();
    let found = backend.get(vec![Read { key: key("addresses"), into }]).await.remove(0);
    assert_eq!(found.unwrap().unwrap().header.as_bytes(), ours.as_flattened());
}

#[tokio::test]
async fn buffers_outlive_dropped_calls_and_a_close_until_the_plugin_lets_go() {
    let backend = open().await;
    let ((target, mut target_freed), (source, mut source_freed)) = (watched(), watched());
    let payload = Buffer::new(source);
    let record = Record { key: key("hold, hang"), header: Header::default(), payload };
    abandon(&backend, backend.get(read("hold, hang", target))).await;
    abandon(&backend, backend.put(vec![record])).await;
    backend.close().await.unwrap();
    assert!(target_freed.try_recv().is_err() && source_freed.try_recv().is_err());

    order(&backend, "let go").await.unwrap();
    assert_eq!(target_freed.await.unwrap(), [0xAB; 8]);
    assert_eq!(source_freed.await.unwrap(), [0; 8]);
}

#[tokio::test]
async fn dropping_a_hung_call_frees_its_buffer_even_with_the_backend_gone() {
    let backend = open().await;
    let (target, freed) = watched();
    abandon(&backend, backend.get(read("hang", target))).await;
    drop(backend);
    assert_eq!(freed.await.unwrap(), [0; 8]);
}

#[tokio::test]
async fn dropping_a_hung_call_that_ran_on_the_host_frees_its_buffer() {
    let mock = Plugin::load(&kvrack_tests::plugin("kvrack-plugin-mock")).unwrap();
    let backend = mock.open(&settings(json!({"faults": {"hang": 1}}))).await.unwrap();
    let (target, freed) = watched();
    assert!(backend.get(read("", target)).now_or_never().is_none());
    assert_eq!(freed.await.unwrap(), [0; 8]);
}

#[tokio::test]
async fn a_call_that_panicked_ends_only_when_its_buffer_is_back() {
    let backend = open().await;
    let (target, freed) = watched();
    let mut call = backend.get(read("hold, panic", target));
    assert!((&mut call).now_or_never().is_none());
    order(&backend, "await held").await.unwrap();
    assert!((&mut call).now_or_never().is_none());

    order(&backend, "let go").await.unwrap();
    assert_internal(&call.await.remove(0).unwrap_err(), "panicked");
    assert_eq!(freed.await.unwrap(), [0xAB; 8]);
}

#[tokio::test]
async fn a_panic_fails_its_call_and_no_other() {
    let backend = open().await;
    assert_internal(&order(&backend, "panic").await.unwrap_err(), "panicked: as ordered");
    assert_internal(&order(&backend, "wait, panic").await.unwrap_err(), "panicked");
    assert_eq!(order(&backend, "").await, Ok(false));
}

#[tokio::test]
async fn a_panic_outside_a_call_spares_the_host() {
    let panic_in = |function| settings(json!({ "panic_in": function }));
    assert_internal(&plugin().describe(&panic_in("describe")).unwrap_err(), "as ordered");
    for function in ["open", "info"] {
        assert_internal(&plugin().open(&panic_in(function)).await.err().unwrap(), "as ordered");
    }
    drop(plugin().open(&panic_in("drop")).await.unwrap());
    assert_eq!(order(&open().await, "").await, Ok(false));
}

#[tokio::test]
async fn too_few_results_fail_every_item() {
    let results = open().await.remove(vec![key("a"), key("b")]).await;
    assert_eq!(results.len(), 2);
    for result in results {
        assert_internal(&result.unwrap_err(), "1 results for 2 items");
    }
}

#[tokio::test]
async fn a_get_answered_with_another_buffer_is_no_hit() {
    let found = open().await.get(read("another buffer", watched().0)).await.remove(0);
    assert_internal(&found.unwrap_err(), "another buffer");
}

#[tokio::test]
async fn an_error_crosses_unchanged() {
    let sent = Error::new(ErrorKind::Full, "no room").with_retryable(false);
    assert_eq!(order(&open().await, "fail").await, Err(sent));
}

/// Each call blocks until the other has begun, and the host has only one thread.
#[tokio::test]
async fn a_call_that_blocks_stalls_neither_the_host_nor_another_tier() {
    let (one, other) = (open().await, open().await);
    assert_eq!(tokio::join!(order(&one, "block"), order(&other, "block")), (Ok(true), Ok(true)));
}

#[derive(Clone)]
struct Lines(mpsc::UnboundedSender<String>);

impl io::Write for Lines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        drop(self.0.send(String::from_utf8_lossy(line).into_owned()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn logs_reach_the_host_at_its_level() {
    let (sender, mut lines) = mpsc::unbounded_channel();
    let logs = tracing_subscriber::fmt().with_ansi(false).without_time();
    logs.with_writer(move || Lines(sender.clone())).init();
    order(&open().await, "log").await.unwrap();
    // Other tests log too.
    let lines = iter::from_fn(|| lines.try_recv().ok()).filter(|it| it.contains("plugin: unruly:"));
    let warning = " WARN kvrack::plugin: unruly: a warning from wild answer=42\n";
    assert_eq!(Vec::from_iter(lines), [warning]);
}

#[test]
fn the_sdk_does_not_pull_in_the_manager() {
    let tree = "tree --offline --package kvrack-sdk --edges no-dev --prefix none".split(' ');
    let output = Command::new(env!("CARGO")).args(tree).output().unwrap();
    let tree = String::from_utf8(output.stdout).unwrap();
    assert!(tree.contains("kvrack-backend "), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(!tree.contains("kvrack-manager "), "{tree}");
}
