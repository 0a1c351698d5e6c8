//! A call across the plugin interface, under loom, in every order that two preemptions can give.
//!
//! It compiles the sources of both sides beside a `sync` that is loom's, so it needs no special
//! build. No deadline passes here, so a lost wake-up is a deadlock.
#![allow(dead_code, unreachable_pub, reason = "the two sides have more than this uses")]

mod host;
mod link;
mod plugin;

use std::{ptr::NonNull, sync::Arc};

use futures_util::FutureExt;
use kvrack_abi as abi;
use kvrack_backend::{BufferMut, Memory};

use self::{
    host::calls::{self, Lent, Request, Waiting},
    link::{BYTE, Caller, Link},
    plugin::{sync::Mutex, task::Threads},
};

/// A byte of the host's memory, which must not be freed while the device has it.
struct Watched {
    byte: BufferMut,
    is_reading: Arc<Mutex<bool>>,
    is_freed: Arc<Mutex<bool>>,
}

// SAFETY: it is the memory of a buffer that it owns.
unsafe impl Memory for Watched {
    fn span(&self) -> NonNull<[u8]> {
        self.byte.span()
    }

    fn payload_len(&self) -> usize {
        self.byte.len()
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        assert!(!*self.is_reading.lock(), "a buffer was freed during its read");
        *self.is_freed.lock() = true;
    }
}

/// Lets `wait` do as it likes with a get, which must then end once and leave nothing behind.
fn explore(link: impl Fn() -> Arc<Link> + Send + Sync + 'static, wait: fn(Waiting<'_>)) {
    let mut explorer = loom::model::Builder::new();
    explorer.preemption_bound.get_or_insert(2);
    explorer.check(move || {
        let (link, is_freed) = (link(), Arc::<Mutex<bool>>::default());
        let (byte, is_reading) = (BufferMut::zeroed(1), link.is_reading.clone());
        let into = BufferMut::new(Watched { byte, is_reading, is_freed: is_freed.clone() });
        let data = into.span().as_ptr().cast();
        let payload = abi::Span { data, len: 1, padded_len: 1, ..abi::Span::NONE };
        let item = abi::Item { key: [0; 32], header: abi::Bytes::EMPTY, payload };
        let lent = Lent { targets: vec![into], ..Lent::default() };
        let request = Request { op: abi::OP_GET, items: vec![item], ..Request::default() };
        // SAFETY: the span points into `lent`.
        wait(unsafe { calls::submit(&link, request, lent) });
        link.join();
        assert!(*is_freed.lock(), "the call never ended");
        assert_eq!((Arc::strong_count(&link), calls::stray_completions()), (1, 0));
    });
}

#[test]
fn no_wake_is_lost_and_the_answer_comes_after_the_last_write() {
    for threads in [Threads::Plugin, Threads::Host] {
        explore(
            move || Link::new(threads, None, 2),
            |waiting| {
                let (answer, buffers) = loom::future::block_on(waiting).unwrap();
                assert!(matches!(answer.outcomes[..], [Ok(Some(_))]));
                assert_eq!(buffers[0].bytes().unwrap(), [BYTE]);
            },
        );
    }
}

#[test]
fn a_cancelled_call_ends_once_and_keeps_its_buffer_until_the_device_lets_go() {
    for threads in [Threads::Plugin, Threads::Host] {
        explore(move || Link::new(threads, None, 1), |waiting| drop(waiting.now_or_never()));
    }
}

#[test]
fn a_queued_call_is_either_taken_back_or_cancelled() {
    explore(|| Link::new(Threads::Host, Some(Caller::default()), 1), |waiting| drop(waiting));
}
