//! The standard streams and the signals. No stream can keep a signal from being heard.

use std::{
    io::{self, BufRead, Read, Write},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::mpsc,
    task, time,
};

/// How long a write may still block once the process is to end.
pub(crate) const GRACE: Duration = Duration::from_secs(2);
const LINE_MIB: usize = 16;

/// SIGINT and SIGTERM.
pub(crate) struct Signals {
    interrupts: Signal,
    terminations: Signal,
    pending: bool,
    terminated: bool,
}

impl Signals {
    pub(crate) fn new() -> Result<Self> {
        let interrupts = signal(SignalKind::interrupt())?;
        let terminations = signal(SignalKind::terminate())?;
        Ok(Self { interrupts, terminations, pending: false, terminated: false })
    }

    /// Once a signal has come, it returns at once.
    pub(crate) async fn wait(&mut self) {
        if !self.pending {
            tokio::select! {
                _ = self.interrupts.recv() => {}
                _ = self.terminations.recv() => self.terminated = true,
            }
            self.pending = true;
        }
    }

    pub(crate) fn forget_interrupt(&mut self) {
        self.pending = self.terminated;
    }

    /// Waits for the stream's reader, but after a signal only for [`GRACE`].
    pub(crate) async fn write(
        &mut self,
        mut stream: impl Write + Send + 'static,
        text: impl Into<String>,
    ) -> Result<()> {
        let text = text.into();
        let write = move || stream.write_all(text.as_bytes()).and_then(|()| stream.flush());
        let given_up = async {
            self.wait().await;
            time::sleep(GRACE).await;
        };
        tokio::select! {
            biased;
            written = task::spawn_blocking(write) => written?.context("cannot write the output"),
            () = given_up => bail!("stopped by a signal while the output was not being read"),
        }
    }
}

/// The lines of standard input. A thread reads them, since such a read cannot be cancelled.
pub(crate) fn input_lines() -> mpsc::Receiver<Result<Vec<u8>>> {
    let (sender, lines) = mpsc::channel(1);
    thread::spawn(move || {
        let (mut input, limit) = (io::stdin().lock(), LINE_MIB << 20);
        loop {
            let mut line = Vec::new();
            let line = match input.by_ref().take(limit as u64 + 1).read_until(b'\n', &mut line) {
                Ok(0) => return,
                Ok(length) if length > limit && !line.ends_with(b"\n") => {
                    drop(input.skip_until(b'\n'));
                    Err(anyhow!("a line may have at most {LINE_MIB} MiB"))
                }
                Ok(_) if line.trim_ascii().is_empty() => continue,
                Ok(_) => Ok(line),
                Err(error) => {
                    drop(sender.blocking_send(Err(anyhow!("cannot read the input: {error}"))));
                    return;
                }
            };
            if sender.blocking_send(line).is_err() {
                return;
            }
        }
    });
    lines
}
