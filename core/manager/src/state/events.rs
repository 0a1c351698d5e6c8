//! Carries events to listeners, each on a thread of its own.

use std::{
    mem,
    sync::{Arc, mpsc},
    thread,
};

use kvrack_backend::{Change, Event, Key, Listener, Result};
use tokio::sync::oneshot;

/// How many events a listener may fall behind before it loses some.
const BACKLOG: usize = 1 << 16;

struct Channel {
    /// Each event comes with the number that were lost just before it.
    events: mpsc::SyncSender<(u64, Event)>,
    lost: u64,
    /// Carries the number that were lost after the last event.
    farewell: mpsc::Sender<u64>,
    ended: oneshot::Receiver<()>,
}

#[derive(Default)]
pub(crate) struct Events {
    channels: Vec<Channel>,
    pub(crate) lost: u64,
}

impl Events {
    pub(crate) fn add(&mut self, mut listener: Box<dyn Listener>) -> Result<()> {
        let (events, inbox) = mpsc::sync_channel(BACKLOG);
        let ((end, ended), (farewell, last_lost)) = (oneshot::channel(), mpsc::channel());
        thread::Builder::new().name("kvrack-listener".into()).spawn(move || {
            for (lost, event) in inbox {
                if lost > 0 {
                    listener.on_lost(lost);
                }
                listener.on_event(&event);
            }
            last_lost.into_iter().filter(|lost| *lost > 0).for_each(|lost| listener.on_lost(lost));
            drop((listener, end));
        })?;
        self.channels.push(Channel { events, lost: 0, farewell, ended });
        Ok(())
    }

    /// Never waits, so it can be called under the lock that gives events their order.
    pub(crate) fn emit(&mut self, change: Change, tier: &Arc<str>, key: Key, len: usize) {
        for channel in &mut self.channels {
            let event = Event::new(change, tier.clone(), key, len);
            if channel.events.try_send((channel.lost, event)).is_ok() {
                channel.lost = 0;
            } else {
                channel.lost += 1;
                self.lost += 1;
            }
        }
    }

    /// Sends no more. The future resolves once every listener has heard all and has been dropped.
    pub(crate) fn close(&mut self) -> impl Future<Output = ()> + use<> {
        let channels = mem::take(&mut self.channels);
        let end = |channel: Channel| {
            let _ = channel.farewell.send(channel.lost);
            channel.ended
        };
        let ends: Vec<_> = channels.into_iter().map(end).collect();
        async {
            for ended in ends {
                let _ = ended.await;
            }
        }
    }
}
