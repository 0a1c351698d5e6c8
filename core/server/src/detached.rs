//! A child process that shares nothing with its parent but the environment, and outlives it.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io,
    os::unix::process::CommandExt,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
};

/// The child goes on when this drops, and leaves no zombie.
pub(crate) struct Detached(Option<Child>);

impl Detached {
    pub(crate) fn spawn(mut command: Command, log: File) -> io::Result<Self> {
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        let detach = || {
            // A Ctrl-C for one engine must not take the cache from the others.
            rustix::process::setsid()?;
            // An engine's supervisor waits for the pipes that the engine has inherited to close.
            // Before Linux 5.11 this fails, and they stay open.
            // SAFETY: it takes no pointer, and only marks descriptors.
            unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
            Ok(())
        };
        // SAFETY: between fork and exec, the closure makes two system calls and allocates nothing.
        Ok(Self(Some(unsafe { command.pre_exec(detach) }.spawn()?)))
    }

    pub(crate) fn id(&self) -> Option<u32> {
        self.0.as_ref().map(Child::id)
    }

    pub(crate) fn ended(&mut self) -> io::Result<Option<ExitStatus>> {
        self.0.as_mut().map_or(Ok(None), Child::try_wait)
    }
}

impl Drop for Detached {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take() {
            let _ = thread::Builder::new().name("kvrack-reaper".into()).spawn(move || child.wait());
        }
    }
}
