//! The plugin's table. Each function takes raw arguments to safe code, and lets no panic out.
#![allow(unsafe_code)]

use std::ptr;

use kvrack_abi::{self as abi, Status};
use kvrack_backend::Factory;

use crate::{
    extension,
    instance::{EXPORT, Export, Instance, exported},
    request::Request,
    setup::{self, report},
    task::{Threads, catch},
    ticket::Ticket,
};

/// The table of the factory that `make` gives, or null if that panics.
pub fn entry(
    make: fn() -> Box<dyn Factory>,
    version: &'static str,
    threads: Threads,
) -> *const abi::Plugin {
    let export = || {
        let factory: &dyn Factory = Box::leak(make());
        let table = abi::Plugin {
            describe: Some(describe),
            open: Some(open),
            info: Some(info),
            submit: Some(submit),
            cancel: Some(cancel),
            release: Some(release),
            extension: Some(extension::find),
            ..setup::bare_table(factory.name(), version)
        };
        Export { factory, threads, table }
    };
    catch(|| &raw const EXPORT.get_or_init(export).table).unwrap_or(ptr::null())
}

unsafe extern "C" fn describe(
    settings: *const abi::Settings,
    out: *mut abi::Description,
) -> Status {
    report(|| {
        // SAFETY: the host passes valid settings, and a description that nothing else touches.
        let ((_, settings), out) = unsafe { (setup::settings(&*settings)?, &mut *out) };
        *out = setup::description(exported()?.factory.describe(&settings)?)?;
        Ok(())
    })
}

unsafe extern "C" fn open(settings: *const abi::Settings, out: *mut *mut abi::Instance) -> Status {
    report(|| {
        // SAFETY: the host passes valid settings, and a pointer that nothing else touches.
        let ((host, settings), out) = unsafe { (setup::settings(&*settings)?, &mut *out) };
        *out =
            Box::into_raw(Box::new(Instance::open(exported()?.factory, &settings, host)?)).cast();
        Ok(())
    })
}

unsafe extern "C" fn info(instance: *mut abi::Instance, out: *mut abi::Info) -> Status {
    report(|| {
        // SAFETY: the instance came from `open` and is not released, and `out` is ours to write.
        let (instance, out) = unsafe { (&*instance.cast::<Instance>(), &mut *out) };
        *out = setup::info(instance.info())?;
        Ok(())
    })
}

unsafe extern "C" fn submit(instance: *mut abi::Instance, request: *const abi::Request) {
    // SAFETY: the instance came from `open` and is not released, and the request is valid.
    let (instance, request) = unsafe { (&*instance.cast::<Instance>(), &*request) };
    let ticket = Ticket::new(instance.host, request.call);
    let submitted = catch(|| {
        // SAFETY: the host lends the spans until the call is completed, which the ticket does.
        let request = unsafe { Request::read(request, &ticket) }?;
        instance.submit(request, ticket.clone());
        Ok(())
    });
    if let Err(error) = submitted.flatten() {
        ticket.answer(Err(error));
    }
}

unsafe extern "C" fn cancel(instance: *mut abi::Instance, call: u64) {
    // SAFETY: the instance came from `open` and is not released.
    let instance = unsafe { &*instance.cast::<Instance>() };
    drop(catch(|| instance.tasks.cancel(call)));
}

unsafe extern "C" fn release(instance: *mut abi::Instance) {
    // SAFETY: it came from `Box::into_raw` in `open`, and the host never uses it again.
    let instance = unsafe { Box::from_raw(instance.cast::<Instance>()) };
    drop(catch(|| instance.release()));
}
