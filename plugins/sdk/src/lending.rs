//! Lends a backend's records to the host. A loan's handle is the address of its boxed buffer.
#![allow(unsafe_code)]

use std::ptr;

use kvrack_abi::{self as abi, Bytes, Status};
use kvrack_backend::{Buffer, Error, ErrorKind, Hint, Key, Record, Result};

use crate::{
    answer::{self, Outcome},
    instance::Instance,
    request::null,
    setup::{report, retain},
    task::catch,
};

pub(crate) static LENDING: abi::Lending =
    abi::Lending { borrow: Some(borrow), give_back: Some(give_back), hint: Some(hint) };

unsafe extern "C" fn borrow(
    instance: *mut abi::Instance,
    keys: *const [u8; 32],
    count: usize,
    out: *mut abi::Loan,
) -> Status {
    // SAFETY: the instance is open, and the keys are valid until this returns.
    let (instance, keys) = unsafe { (&*instance.cast::<Instance>(), read_keys(keys, count)) };
    report(|| {
        let keys = keys?;
        let answers = instance.wait_for(|backend| backend.borrow(keys));
        if answers.len() != count {
            let message = format!("the plugin gave {} results for {count} items", answers.len());
            return Err(Error::new(ErrorKind::Internal, message));
        }
        let (outcomes, payloads): (Vec<_>, Vec<_>) = answers.into_iter().map(split).unzip();
        for (at, (outcome, payload)) in outcomes.iter().zip(payloads).enumerate() {
            let abi::Outcome { status, header, .. } = answer::raw(outcome);
            let bytes = payload.as_ref().and_then(|it| it.bytes().ok());
            let loan = abi::Loan {
                status,
                header,
                payload: bytes.map_or(Bytes::EMPTY, Bytes::new),
                handle: payload
                    .map_or(0, |it| Box::into_raw(Box::new(it)).expose_provenance() as u64),
            };
            // SAFETY: the host has room for one loan for each key.
            unsafe { out.add(at).write(loan) };
        }
        retain(outcomes);
        Ok(())
    })
}

/// Only a record that the host can read becomes a loan.
fn split(answer: Result<Option<Record>>) -> (Outcome, Option<Buffer>) {
    let readable = |record: Record| record.payload.bytes().map(drop).map(|()| record);
    match answer.and_then(|found| found.map(readable).transpose()) {
        Ok(Some(it)) => (answer::found(it.header, it.payload.len()), Some(it.payload)),
        Ok(None) => (Ok(None), None),
        Err(error) => (Err(error), None),
    }
}

unsafe extern "C" fn give_back(instance: *mut abi::Instance, handle: u64) {
    let payload = ptr::with_exposed_provenance_mut::<Buffer>(handle as usize);
    // SAFETY: the instance is open, and the host gives back each handle of `borrow` once.
    let (instance, payload) = unsafe { (&*instance.cast::<Instance>(), Box::from_raw(payload)) };
    drop(catch(|| instance.ask(|_| drop(payload))));
}

unsafe extern "C" fn hint(
    instance: *mut abi::Instance,
    keys: *const [u8; 32],
    count: usize,
    hint: u32,
) -> Status {
    // SAFETY: the instance is open, and the keys are valid until this returns.
    let (instance, keys) = unsafe { (&*instance.cast::<Instance>(), read_keys(keys, count)) };
    let hint = match hint {
        abi::HINT_PREFETCH => Hint::Prefetch,
        abi::HINT_PURGE => Hint::Purge,
        _ => return Status::OK,
    };
    report(|| keys.and_then(|keys| instance.wait_for(|backend| backend.hint(keys, hint))))
}

/// # Safety
///
/// As for [`abi::view`].
unsafe fn read_keys(keys: *const [u8; 32], count: usize) -> Result<Vec<Key>> {
    // SAFETY: the caller's promise.
    let keys = unsafe { abi::view(keys, count, usize::MAX) }.ok_or_else(null)?;
    Ok(keys.iter().copied().map(Key::new).collect())
}
