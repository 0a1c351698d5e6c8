//! Records that a plugin lends. Each loan keeps its instance from being released.
#![allow(unsafe_code)]

use std::{ptr::NonNull, sync::Arc};

use kvrack_abi::{self as abi, Bytes, Status};
use kvrack_backend::{Buffer, Header, Hint, Key, MAX_PAYLOAD, Memory, Record, Result};

use crate::{
    answer::{self, wrong},
    extension::offered,
    instance::Instance,
};

impl Instance {
    /// Blocks.
    pub(crate) fn borrow(self: &Arc<Self>, keys: &[Key]) -> Result<Vec<Result<Option<Record>>>> {
        let functions = self.extensions.lending.and_then(|it| it.borrow.zip(it.give_back));
        let (borrow, give_back) = offered(functions, abi::EXTENSION_LENDING)?;
        let status = Status::of(abi::STATUS_ABSENT);
        let absent = abi::Loan { status, header: Bytes::EMPTY, payload: Bytes::EMPTY, handle: 0 };
        let (names, mut out) = (raw_keys(keys), vec![absent; keys.len()]);
        // SAFETY: the instance is open, and there is room for one loan for each key.
        unsafe { answer::status(borrow(self.raw, names.as_ptr(), names.len(), out.as_mut_ptr())) }?;

        // All are read before any is given back, since that call may free the headers and messages.
        // SAFETY: this thread has not called the plugin since.
        let contents: Vec<_> = out.iter().map(|loan| unsafe { read(loan) }).collect();
        let record = |((&key, raw), content): ((&Key, &abi::Loan), Result<Option<_>>)| {
            let handle = (raw.status.code == abi::STATUS_OK).then(|| Handle {
                instance: self.clone(),
                give_back,
                value: raw.handle,
            });
            Ok(content?.zip(handle).map(|((header, span), _handle)| Record {
                key,
                header,
                payload: Buffer::new(Loan { span, _handle }),
            }))
        };
        Ok(keys.iter().zip(&out).zip(contents).map(record).collect())
    }

    /// Blocks.
    pub(crate) fn hint(&self, keys: &[Key], hint: Hint) -> Result<()> {
        let Some(advise) = self.extensions.lending.and_then(|it| it.hint) else { return Ok(()) };
        let hint = match hint {
            Hint::Prefetch => abi::HINT_PREFETCH,
            Hint::Purge => abi::HINT_PURGE,
            _ => return Ok(()),
        };
        let keys = raw_keys(keys);
        // SAFETY: the instance is open, and the keys outlive the call.
        unsafe { answer::status(advise(self.raw, keys.as_ptr(), keys.len(), hint)) }
    }
}

fn raw_keys(keys: &[Key]) -> Vec<[u8; 32]> {
    keys.iter().map(|key| *key.as_bytes()).collect()
}

/// # Safety
///
/// As for the functions of [`answer`].
unsafe fn read(raw: &abi::Loan) -> Result<Option<(Header, NonNull<[u8]>)>> {
    if raw.status.code == abi::STATUS_ABSENT {
        return Ok(None);
    }
    // SAFETY: the caller's promise.
    let (header, payload) = unsafe {
        answer::status(raw.status)?;
        let header = answer::bytes(raw.header, Header::MAX_LEN, "header")?;
        (header, answer::bytes(raw.payload, MAX_PAYLOAD, "payload")?)
    };
    if payload.is_empty() {
        return Err(wrong("lent a payload of no bytes"));
    }
    Ok(Some((Header::new(header)?, payload.into())))
}

/// Ends a loan when dropped.
struct Handle {
    instance: Arc<Instance>,
    give_back: unsafe extern "C" fn(*mut abi::Instance, u64),
    value: u64,
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the instance is not yet released, and this is the loan's only handle.
        unsafe { (self.give_back)(self.instance.raw, self.value) }
    }
}

struct Loan {
    span: NonNull<[u8]>,
    _handle: Handle,
}

// SAFETY: the interface lets any thread read a loan and give it back.
unsafe impl Send for Loan {}
// SAFETY: its own methods never touch the bytes.
unsafe impl Sync for Loan {}

// SAFETY: the plugin leaves the bytes mapped and unchanged until the handle is dropped.
unsafe impl Memory for Loan {
    fn span(&self) -> NonNull<[u8]> {
        self.span
    }

    fn payload_len(&self) -> usize {
        self.span.len()
    }
}
