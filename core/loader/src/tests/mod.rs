//! The host against tables written by hand, which can be wrong in ways that the SDK cannot.
#![allow(unsafe_code)]

mod puppet;

use std::{
    ffi::c_void,
    ptr::{self, NonNull},
    sync::Arc,
    thread,
};

use abi_stable::StableAbi;
use futures_util::FutureExt;
use kvrack_abi::{self as abi, Bytes, Status};
use kvrack_backend::{
    Buffer, BufferMut, Cursor, Error, ErrorKind, Factory, Found, Header, Info, Key, Location,
    Memory, Read, Record, Result, Segment, Settings, Storage,
};
use puppet::{ANSWER, OUTCOME, Puppet};

use crate::{library::Symbols, span};

const KEY: Key = Key::new([1; 32]);
const NULL: Bytes = Bytes { data: ptr::null(), len: 1 };

fn assert_wrong(error: &Error, words: &str) {
    assert_eq!(error.kind(), ErrorKind::Internal, "{error}");
    assert!(error.to_string().contains(words), "no {words:?} in: {error}");
}

/// A get of one key into 10 bytes, which the plugin completes with `answer`.
async fn get(answer: *const abi::Answer) -> Result<Option<Found>> {
    let mut puppet = Puppet::open().await;
    let call = puppet.backend.get(vec![Read { key: KEY, into: BufferMut::zeroed(10) }]);
    let mut results = puppet.remote.answer(call, answer).await;
    assert_eq!(results.len(), 1);
    results.remove(0)
}

fn answer(outcome: &abi::Outcome) -> abi::Answer {
    abi::Answer { outcomes: outcome, outcome_count: 1, ..ANSWER }
}

#[tokio::test]
async fn a_wrong_answer_is_an_error() {
    let right = answer(&OUTCOME);
    for (wrong, words) in [
        (ANSWER, "0 results for 1 items"),
        (abi::Answer { outcome_count: usize::MAX, ..right }, "results for 1 items"),
        (abi::Answer { outcomes: ptr::null(), ..right }, "a bad pointer"),
        (abi::Answer { outcomes: right.outcomes.wrapping_byte_add(1), ..right }, "a bad pointer"),
        (abi::Answer { status: Status::of(99), ..right }, "unknown status 99"),
        (abi::Answer { status: Status::of(abi::STATUS_ABSENT), ..right }, "absent"),
    ] {
        assert_wrong(&get(&raw const wrong).await.unwrap_err(), words);
    }
    assert_wrong(&get(ptr::null()).await.unwrap_err(), "null answer");
    assert_eq!(get(&raw const right).await.unwrap().unwrap().len, 10);
}

#[tokio::test]
async fn a_wrong_outcome_is_an_error() {
    let null_message = Status { message: NULL, ..Status::of(abi::STATUS_IO) };
    for (wrong, words) in [
        (abi::Outcome { len: 11, ..OUTCOME }, "11 bytes in a buffer of 10"),
        (abi::Outcome { len: usize::MAX, ..OUTCOME }, "a payload of"),
        (abi::Outcome { header: NULL, ..OUTCOME }, "null pointer for a header"),
        (abi::Outcome { header: Bytes::new(&[0; 193]), ..OUTCOME }, "header of 193 bytes"),
        (abi::Outcome { status: Status::of(u32::MAX), ..OUTCOME }, "unknown status"),
        (abi::Outcome { status: null_message, ..OUTCOME }, "null pointer for a message"),
    ] {
        assert_wrong(&get(&answer(&wrong)).await.unwrap_err(), words);
    }
}

#[tokio::test]
async fn a_wrong_page_is_an_error() {
    let mut puppet = Puppet::open().await;
    let absent = abi::Outcome { status: Status::of(abi::STATUS_ABSENT), ..OUTCOME };
    for (wrong, words) in [
        (abi::Answer { outcome_count: usize::MAX, ..answer(&OUTCOME) }, "too many"),
        (abi::Answer { more: 1, cursor: NULL, ..ANSWER }, "null pointer for a cursor"),
        (answer(&absent), "absent"),
    ] {
        let page = puppet.remote.answer(puppet.backend.scan(Cursor::default()), &raw const wrong);
        assert_wrong(&page.await.unwrap_err(), words);
    }
}

#[tokio::test]
async fn a_failure_with_no_message_is_given_one() {
    let status = Status { flags: u32::MAX, ..Status::of(abi::STATUS_DAMAGED) };
    let error = get(&abi::Answer { status, ..ANSWER }).await.unwrap_err();
    assert_eq!((error.kind(), error.is_retryable()), (ErrorKind::Damaged, true));
    assert!(error.to_string().contains("gave no reason"), "{error}");
}

#[tokio::test]
async fn a_second_completion_or_a_late_wake_reaches_no_call() {
    let mut puppet = Puppet::open().await;
    let mut first = puppet.backend.flush();
    let first_call = puppet.remote.start(&mut first).await;
    puppet::complete(first_call, &ANSWER);

    let mut second = puppet.backend.flush();
    let second_call = puppet.remote.start(&mut second).await;
    assert!(first_call.abs_diff(second_call) > u32::MAX.into());
    for stray in [first_call, 0, u64::MAX] {
        crate::calls::wake(stray);
        puppet::complete(stray, &abi::Answer { status: Status::of(abi::STATUS_IO), ..ANSWER });
    }
    puppet::complete(second_call, &ANSWER);
    assert_eq!((first.await, second.await), (Ok(()), Ok(())));
    assert!(puppet.remote.cancelled.is_empty());
}

#[tokio::test]
async fn an_idle_instance_is_released_on_another_thread() {
    let Puppet { backend, mut remote } = Puppet::open().await;
    drop(backend);
    assert_ne!(remote.released.recv().await.unwrap(), thread::current().id());
}

#[tokio::test]
async fn a_busy_instance_is_released_after_its_last_call_and_on_another_thread() {
    let Puppet { backend, mut remote } = Puppet::open().await;
    let call = remote.start(&mut backend.contains(vec![KEY])).await;
    drop(backend);
    assert_eq!(remote.cancelled.recv().await, Some(call));
    assert!(remote.released.is_empty());

    puppet::complete(call, &ANSWER);
    assert_ne!(remote.released.recv().await.unwrap(), thread::current().id());
}

#[tokio::test]
async fn a_submit_that_blocks_stalls_only_its_instance_and_queued_calls_can_be_dropped() {
    let Puppet { backend, mut remote } = Puppet::open().await;
    let gate = remote.gate.clone();
    let shut = gate.lock().await;
    let mut stuck = backend.flush();
    let stuck_call = remote.start(&mut stuck).await;
    assert!(backend.flush().now_or_never().is_none());
    assert!(get(&answer(&OUTCOME)).await.is_ok());

    drop(shut);
    puppet::complete(stuck_call, &ANSWER);
    assert_eq!(stuck.await, Ok(()));
    // The dropped call never reaches the plugin, so the next that does is this one.
    assert_eq!(remote.answer(backend.flush(), &ANSWER).await, Ok(()));
    assert!(remote.cancelled.is_empty());
}

#[tokio::test]
async fn a_plugin_that_never_blocks_is_called_on_the_thread_that_waits() {
    let Puppet { backend, mut remote } = Puppet::open_with(|it| it.never_blocks = 1).await.unwrap();
    assert!(backend.flush().now_or_never().is_none());
    puppet::complete(remote.cancelled.try_recv().unwrap(), &ANSWER);
}

#[tokio::test]
async fn a_queued_request_keeps_its_header() {
    let Puppet { backend, mut remote } = Puppet::open().await;
    let record =
        Record { key: KEY, header: Header::new(b"kept").unwrap(), payload: vec![1].into() };
    assert_eq!(remote.answer(backend.put(vec![record]), &answer(&OUTCOME)).await, [Ok(())]);
    assert_eq!(*remote.header.lock(), b"kept");
}

#[tokio::test]
async fn what_a_plugin_leaves_unsaid_has_a_default() {
    assert_eq!(Puppet::open().await.backend.info(), Info::new(Storage::Memory));
}

#[tokio::test]
async fn impossible_limits_stop_the_open() {
    let cases: [(fn(&mut abi::Info), _); 4] = [
        (|info| info.alignment = 0, "alignment of 0"),
        (|info| info.alignment = 8192, "alignment of 8192"),
        (|info| info.max_batch = 0, "max_batch"),
        (|info| info.notice_count = 1, "notices"),
    ];
    for (spoil, words) in cases {
        assert_wrong(&Puppet::open_with(spoil).await.err().unwrap(), words);
    }
}

#[test]
fn a_description_that_is_no_json_object_is_an_error() {
    let settings = Settings::new("tier", None, serde_json::Value::Null);
    assert_wrong(&puppet::plugin().describe(&settings).unwrap_err(), "JSON object");
}

#[test]
fn a_changed_layout_is_refused_in_one_line() {
    /// The table, as someone might have edited them.
    #[repr(C)]
    #[derive(StableAbi)]
    struct Plugin {
        interface: abi::Version,
        added: u64,
        name: Bytes,
    }

    extern "C" fn changed(_name: Bytes) -> *const c_void {
        ptr::from_ref(Plugin::LAYOUT).cast()
    }

    let symbols = Symbols { entry: puppet::entry, layout: Some(changed) };
    let error = crate::Plugin::new(&symbols).unwrap_err();
    let message = error.to_string();
    assert_eq!((error.kind(), message.lines().count()), (ErrorKind::Incompatible, 1));
    assert!(message.contains("layout") && message.contains("rebuild it"), "{message}");
}

#[tokio::test]
async fn a_status_of_a_later_version_keeps_its_message_and_its_flags() {
    let status = Status { code: 99, flags: abi::FLAG_RETRYABLE, message: Bytes::new(b"throttled") };
    let error = get(&answer(&abi::Outcome { status, ..OUTCOME })).await.unwrap_err();
    assert_wrong(&error, "unknown status 99: throttled");
    assert!(error.is_retryable());
}

#[tokio::test]
async fn a_kind_of_storage_or_of_plugin_from_a_later_version_asks_for_an_upgrade() {
    extern "C" fn neither() -> *const abi::Plugin {
        // SAFETY: the puppet's table is static.
        Box::into_raw(Box::new(abi::Plugin { open: None, ..unsafe { *puppet::entry() } }))
    }

    for error in [
        Puppet::open_with(|info| info.storage = 9).await.err().unwrap(),
        crate::Plugin::new(&Symbols { entry: neither, layout: None }).unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::Incompatible);
        assert!(error.to_string().contains("upgrade kvrack"), "{error}");
    }
}

#[test]
fn a_buffer_on_a_device_names_the_segment_that_was_registered() {
    /// The last 10 bytes of a segment that is no part of the pool.
    struct Staged(Segment);
    // SAFETY: nothing reads memory that is on a device.
    unsafe impl Memory for Staged {
        fn span(&self) -> NonNull<[u8]> {
            // SAFETY: the segment has 4096 bytes.
            NonNull::slice_from_raw_parts(unsafe { self.0.span().cast().add(4086) }, 10)
        }

        fn payload_len(&self) -> usize {
            10
        }

        fn location(&self) -> Location {
            self.0.location()
        }

        fn segment(&self) -> Option<Segment> {
            Some(self.0.clone())
        }
    }

    let memory = Arc::new(BufferMut::zeroed(4096));
    let (whole, in_use) = (memory.span(), Arc::downgrade(&memory));
    // SAFETY: the span is that of the memory.
    let segment = unsafe { Segment::new(7, whole, Location::Cuda(3), memory, in_use) };
    let spans = [span::of_segment(&segment), span::of_source(&Buffer::new(Staged(segment)))];
    assert_eq!(spans.map(|it| (it.device, it.segment, it.offset)), [(3, 7, 0), (3, 7, 4086)]);
    assert_eq!(span::of_target(&BufferMut::zeroed(1)).segment, abi::NO_SEGMENT);
}
