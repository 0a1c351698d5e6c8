//! The store's I/O engine: hands each call to the thread that drives NIXL.

use std::{
    fs::File,
    path::Path,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
};

use kvrack_backend::{Error, ErrorKind, Info, Result, Segment, async_trait};
use kvrack_store::{Batch, IoEngine};
use tokio::sync::oneshot;

use crate::{
    library::{self, Places},
    piece,
    plugin::Plugin,
    pump::{Pump, Task},
};

pub(crate) struct Engine {
    tasks: mpsc::Sender<Task>,
    thread: Option<JoinHandle<()>>,
    piece_len: usize,
}

impl Engine {
    /// Loads NIXL and starts its plugin, on the new thread since both block.
    pub(crate) async fn start(places: Places, plugin: Plugin) -> Result<Self> {
        let ((tasks, inbox), (reply, started)) = (mpsc::channel(), oneshot::channel());
        let piece_len = plugin.piece_len;
        let run = move || match library::load(&places, &plugin).and_then(|()| Pump::start(plugin)) {
            Ok(pump) => {
                let _ = reply.send(Ok(()));
                pump.run(&inbox);
            }
            Err(error) => drop(reply.send(Err(error))),
        };
        let thread = thread::Builder::new().name("kvrack-nixl".to_owned()).spawn(run);
        let thread = thread.map_err(|it| Error::from(it).context("starting NIXL's thread"))?;
        started.await.map_err(ended)??;
        Ok(Self { tasks, thread: Some(thread), piece_len })
    }

    async fn ask(&self, ask: impl FnOnce(&mut Pump) -> Result<()> + Send + 'static) -> Result<()> {
        let (reply, answer) = oneshot::channel();
        let _ = self.tasks.send(Task::Change(Box::new(|pump| drop(reply.send(ask(pump))))));
        answer.await.map_err(ended)?
    }
}

#[async_trait]
impl IoEngine for Engine {
    async fn submit(&self, batch: Arc<Batch>) {
        let pieces = piece::cut(batch, self.piece_len);
        if !pieces.is_empty() {
            // Pieces that are dropped unsent answer that they moved nothing.
            let _ = self.tasks.send(Task::Move(pieces));
        }
    }

    fn describe(&self, info: &mut Info) {
        info.registers_segments = true;
    }

    async fn attach(&self, path: &Path, file: &Arc<File>) -> Result<()> {
        let file = file.clone();
        self.ask(|pump| pump.attach(file)).await.map_err(|error| error.context(path.display()))
    }

    async fn register(&self, segment: Segment) -> Result<()> {
        self.ask(|pump| pump.register(segment)).await
    }

    async fn unregister(&self, id: u64) -> Result<()> {
        self.ask(move |pump| {
            pump.unregister(id);
            Ok(())
        })
        .await
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let _ = self.tasks.send(Task::Stop);
        // An answer to a runtime that is gone drops the task, and so the engine, on that thread.
        if let Some(pump) = self.thread.take_if(|it| it.thread().id() != thread::current().id()) {
            let _ = pump.join();
        }
    }
}

fn ended(_: oneshot::error::RecvError) -> Error {
    Error::new(ErrorKind::Internal, "the thread that drives NIXL has ended")
}
