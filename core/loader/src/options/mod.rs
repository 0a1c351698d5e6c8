//! The host's table with which a plugin in C reads its options: C's types around a [`Reader`].
//!
//! Every unsafe function here asks the same: a text that is not null ends in a zero byte, and a
//! list that is not null in a null pointer. `settings` is only compared, and never followed.
#![allow(unsafe_code)]

mod reader;

use std::{
    cell::{Cell, RefCell},
    ffi::{CStr, c_char},
    path::PathBuf,
    ptr,
    time::Duration,
};

use kvrack_abi::{self as abi, Bytes, Status};
use kvrack_backend::Result;
pub(crate) use reader::{Purpose, Reader};

use crate::answer::wrong;

const MAX_CHOICES: usize = 1024;

pub(crate) static TABLE: abi::Options = abi::Options {
    boolean,
    integer,
    number,
    size,
    duration_ns,
    choice,
    text,
    path,
    paths,
    urls,
    secret,
    json,
    finish,
    error,
};

/// The answer where there is no reader to keep a message.
const NO_READER: Status = Status {
    code: abi::STATUS_INTERNAL,
    flags: 0,
    message: Bytes::new(
        b"the plugin read its options outside describe and open, on another thread, or from a \
          copy of its settings; report this to its author",
    ),
};

/// A list for a plugin that is owed one, and has nothing in it.
const EMPTY_LIST: &[*const c_char; 1] = &[ptr::null()];

/// The settings that a plugin has been given, and the `RefCell<Reader>` over them.
type Offered = (*const abi::Settings, *const ());

thread_local! {
    static OFFERED: Cell<Option<Offered>> = const { Cell::new(None) };
}

/// Lets the plugin use `reader` on this thread, by way of `settings`, for as long as `call` runs.
pub(crate) fn offer<T>(
    settings: &abi::Settings,
    reader: &RefCell<Reader<'_>>,
    call: impl FnOnce() -> T,
) -> T {
    struct Restore(Option<Offered>);
    impl Drop for Restore {
        fn drop(&mut self) {
            OFFERED.set(self.0);
        }
    }
    let _restore = Restore(OFFERED.replace(Some((settings, ptr::from_ref(reader).cast()))));
    call()
}

fn with_reader<T>(
    settings: *const abi::Settings,
    call: impl FnOnce(&mut Reader<'_>) -> T,
) -> Option<T> {
    let (_, reader) = OFFERED.get().filter(|(offered, _)| ptr::eq(*offered, settings))?;
    // SAFETY: `offer` is running further up this thread's stack, and borrows the reader. `call`
    // takes a reader of any lifetime, so it can keep nothing that the reader borrows.
    let reader = unsafe { &*reader.cast::<RefCell<Reader<'_>>>() };
    Some(call(&mut *reader.try_borrow_mut().ok()?))
}

/// Reads one key. After a failure, which the reader keeps for `finish`, it gives `fallback`.
unsafe fn read<T>(
    settings: *const abi::Settings,
    key: *const c_char,
    fallback: T,
    get: impl FnOnce(&mut Reader<'_>, &str) -> Result<T>,
) -> T {
    let value = with_reader(settings, |reader| {
        // SAFETY: the module's condition.
        let value = unsafe { c_text(key, "key") }.and_then(|key| get(reader, key));
        value.map_err(|error| reader.fail(error)).ok()
    });
    value.flatten().unwrap_or(fallback)
}

unsafe fn c_text<'a>(raw: *const c_char, what: &str) -> Result<&'a str> {
    // SAFETY: the module's condition.
    let text = (!raw.is_null()).then(|| unsafe { CStr::from_ptr(raw) }.to_str().ok());
    text.flatten().ok_or_else(|| wrong(format_args!("gave a {what} that is null or not UTF-8")))
}

/// Each word with its index.
unsafe fn choices<'a>(words: *const *const c_char) -> Result<Vec<(&'a str, usize)>> {
    let mut choices = Vec::new();
    while !words.is_null() && choices.len() <= MAX_CHOICES {
        // SAFETY: the module's condition, and the list has not ended yet.
        let word = unsafe { words.add(choices.len()).read() };
        if word.is_null() {
            break;
        }
        // SAFETY: the module's condition.
        choices.push((unsafe { c_text(word, "choice") }?, choices.len()));
    }
    match choices.len() {
        1..=MAX_CHOICES => Ok(choices),
        _ => Err(wrong(format_args!("gave no choices for an option, or over {MAX_CHOICES}"))),
    }
}

fn path_bytes(path: PathBuf) -> Vec<u8> {
    path.into_os_string().into_encoded_bytes()
}

unsafe extern "C" fn boolean(
    settings: *const abi::Settings,
    key: *const c_char,
    fallback: u32,
) -> u32 {
    let get = |reader: &mut Reader<'_>, key: &str| {
        reader.ask("boolean", key, |options| options.bool(key, fallback != 0))
    };
    // SAFETY: the module's condition.
    unsafe { read(settings, key, fallback != 0, get) }.into()
}

unsafe extern "C" fn integer(
    settings: *const abi::Settings,
    key: *const c_char,
    fallback: u64,
    min: u64,
    max: u64,
) -> u64 {
    let get = |reader: &mut Reader<'_>, key: &str| {
        reader.ask("integer", key, |options| options.integer(key, fallback, min..=max))
    };
    // SAFETY: the module's condition.
    unsafe { read(settings, key, fallback, get) }
}

unsafe extern "C" fn number(
    settings: *const abi::Settings,
    key: *const c_char,
    fallback: f64,
    min: f64,
    max: f64,
) -> f64 {
    let get = |reader: &mut Reader<'_>, key: &str| {
        reader.ask("number", key, |options| options.number(key, fallback, min..=max))
    };
    // SAFETY: the module's condition.
    unsafe { read(settings, key, fallback, get) }
}

unsafe extern "C" fn size(
    settings: *const abi::Settings,
    key: *const c_char,
    fallback: u64,
) -> u64 {
    // SAFETY: the module's condition.
    unsafe { read(settings, key, fallback, |reader, key| reader.size(key, fallback)) }
}

unsafe extern "C" fn duration_ns(
    settings: *const abi::Settings,
    key: *const c_char,
    fallback: u64,
) -> u64 {
    let get = |reader: &mut Reader<'_>, key: &str| {
        let default = Duration::from_nanos(fallback);
        let duration = reader.ask("duration", key, |options| options.duration(key, default))?;
        Ok(duration.as_nanos().try_into().unwrap_or(u64::MAX))
    };
    // SAFETY: the module's condition.
    unsafe { read(settings, key, fallback, get) }
}

unsafe extern "C" fn choice(
    settings: *const abi::Settings,
    key: *const c_char,
    words: *const *const c_char,
) -> usize {
    // SAFETY: the module's condition.
    let choices = unsafe { choices(words) };
    let get = |reader: &mut Reader<'_>, key: &str| {
        let choices = choices?;
        reader.ask("choice", key, |options| options.choice(key, &choices))
    };
    // SAFETY: the module's condition.
    unsafe { read(settings, key, 0, get) }
}

unsafe extern "C" fn text(settings: *const abi::Settings, key: *const c_char) -> *const c_char {
    let get = |reader: &mut Reader<'_>, key: &str| {
        let text = reader.ask("text", key, |options| options.text(key))?;
        reader.keep_text(key, text)
    };
    // SAFETY: the module's condition.
    unsafe { read(settings, key, ptr::null(), get) }
}

unsafe extern "C" fn path(settings: *const abi::Settings, key: *const c_char) -> *const c_char {
    let get = |reader: &mut Reader<'_>, key: &str| {
        let path = reader.ask("path", key, |options| options.path(key))?;
        reader.keep_text(key, path.map(path_bytes))
    };
    // SAFETY: the module's condition.
    unsafe { read(settings, key, ptr::null(), get) }
}

unsafe extern "C" fn paths(
    settings: *const abi::Settings,
    key: *const c_char,
) -> *const *const c_char {
    let get = |reader: &mut Reader<'_>, key: &str| {
        let paths = reader.ask("paths", key, |options| options.paths(key))?;
        reader.keep_list(key, paths.into_iter().map(path_bytes))
    };
    // SAFETY: the module's condition.
    unsafe { read(settings, key, EMPTY_LIST.as_ptr(), get) }
}

unsafe extern "C" fn urls(
    settings: *const abi::Settings,
    key: *const c_char,
) -> *const *const c_char {
    let get = |reader: &mut Reader<'_>, key: &str| {
        let urls = reader.ask("urls", key, |options| options.urls(key))?;
        reader.keep_list(key, urls.into_iter().map(String::into_bytes))
    };
    // SAFETY: the module's condition.
    unsafe { read(settings, key, EMPTY_LIST.as_ptr(), get) }
}

unsafe extern "C" fn secret(settings: *const abi::Settings, key: *const c_char) -> *const c_char {
    let get = |reader: &mut Reader<'_>, key: &str| {
        let secret = reader.secret(key)?;
        reader.keep_text(key, secret)
    };
    // SAFETY: the module's condition.
    unsafe { read(settings, key, ptr::null(), get) }
}

unsafe extern "C" fn json(settings: *const abi::Settings, key: *const c_char) -> *const c_char {
    let get = |reader: &mut Reader<'_>, key: &str| {
        let json =
            reader.ask("json", key, |options| Ok(options.raw(key)?.map(ToString::to_string)))?;
        reader.keep_text(key, json)
    };
    // SAFETY: the module's condition.
    unsafe { read(settings, key, ptr::null(), get) }
}

extern "C" fn finish(settings: *const abi::Settings) -> Status {
    let status = with_reader(settings, |reader| match reader.finish() {
        Ok(_) => Status::OK,
        Err(error) => reader.keep_status(&error),
    });
    status.unwrap_or(NO_READER)
}

unsafe extern "C" fn error(
    settings: *const abi::Settings,
    key: *const c_char,
    problem: *const c_char,
) -> Status {
    // SAFETY: the module's condition.
    let texts =
        unsafe { c_text(key, "key").and_then(|key| Ok((key, c_text(problem, "problem")?))) };
    let status = with_reader(settings, |reader| {
        let error = match texts {
            Ok((key, problem)) => reader.error(key, problem),
            Err(error) => error,
        };
        reader.keep_status(&error)
    });
    status.unwrap_or(NO_READER)
}
