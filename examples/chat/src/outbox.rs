//! Responses on their way from the workers to the output. While it is full, the workers pause.

use std::sync::Arc;

use kvrack_chat::Response;
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
};

/// How many responses that are not final it holds.
const WINDOW: usize = 16;

type Entry<Tag> = (Tag, Response, Option<OwnedSemaphorePermit>);

/// Dropping it lets the workers go on.
pub(crate) struct Outbox<Tag> {
    sender: mpsc::UnboundedSender<Entry<Tag>>,
    entries: mpsc::UnboundedReceiver<Entry<Tag>>,
    room: Arc<Semaphore>,
}

impl<Tag: Clone + Send + 'static> Outbox<Tag> {
    pub(crate) fn new() -> Self {
        let (sender, entries) = mpsc::unbounded_channel();
        Self { sender, entries, room: Arc::new(Semaphore::new(WINDOW)) }
    }

    /// A final response never waits: `submit`, `cancel` and `stop` give theirs on the very thread
    /// that empties the outbox. To bound those, submit only while it [has room](Self::has_room).
    pub(crate) fn responder(&self, tag: Tag) -> impl FnMut(Response) + Send + use<Tag> {
        let (sender, room, tokio) = (self.sender.clone(), self.room.clone(), Handle::current());
        move |response: Response| {
            let place = match response.is_final() {
                true => None,
                false => tokio.block_on(room.clone().acquire_owned()).ok(),
            };
            drop(sender.send((tag.clone(), response, place)));
        }
    }

    /// Tokens alone never fill it, so they cannot keep a cancellation from being read.
    pub(crate) fn has_room(&self) -> bool {
        self.entries.len() < 2 * WINDOW
    }

    pub(crate) async fn next(&mut self) -> Option<(Tag, Response)> {
        self.entries.recv().await.map(|(tag, response, _)| (tag, response))
    }
}

impl<Tag> Drop for Outbox<Tag> {
    fn drop(&mut self) {
        self.room.close();
    }
}
