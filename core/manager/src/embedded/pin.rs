//! Pins and unpins prompts, keeps the pins in `state_dir`, and ends those that are due or cleared.

use std::{
    io,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use kvrack_backend::{Error, ErrorKind, Result, show_size};
use kvrack_chunk::{Chain, Meta, is_transient, offset};
use tokio::{sync::Mutex, time::timeout};

use super::{prefetch::prefetch, usage::pin_status};
use crate::{
    catalog::Catalog,
    hub::Hub,
    io::SharedLookup,
    pins::Pin,
    state::{BATCH, State, closed},
    state_files::StateFiles,
    status::PinStatus,
    tier::blocking,
};

const INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Pinner {
    hub: Arc<Hub>,
    catalog: Arc<Catalog>,
    files: StateFiles,
    /// Held while a pin and its file change together.
    turn: Mutex<()>,
}

impl Pinner {
    /// Takes up the saved pins. Call it before any tier is scanned, so that the scan keeps their
    /// chunks.
    pub(crate) async fn open(
        hub: Arc<Hub>,
        catalog: Arc<Catalog>,
        state_dir: &Path,
    ) -> Result<Arc<Self>> {
        let files = StateFiles { folder: state_dir.join("pins") };
        let pinner = Arc::new(Self { hub, catalog, files, turn: Mutex::new(()) });
        // The oldest have the first claim to the limits.
        for pin in pinner.saved().await?.into_iter().rev() {
            let state = &mut *pinner.hub.state.lock();
            state.stamps.saw(pin.origin.stamp);
            if state.pins.check_count(&pin).is_ok() {
                state.pins.add(&mut state.index, pin.into(), wall_clock());
            }
        }
        pinner.end_stale().await;
        tokio::spawn(pinner.clone().follow());
        Ok(pinner)
    }

    /// It goes on if the caller leaves, so that a pin and its file never disagree.
    pub(super) async fn pin(
        self: &Arc<Self>,
        chain: &Chain,
        time: Option<Duration>,
    ) -> Result<PinStatus> {
        check(chain, time)?;
        let (pinner, own) = (self.clone(), chain.clone());
        let added = self.hub.runtime.spawn(async move {
            let pin = pinner.add(own, time).await?;
            prefetch(&pinner.hub, &pin.chain).await;
            Ok(pin_status(&pinner.hub, &pin, &pinner.catalog.model_names()))
        });
        added.await.map_err(|_| closed())?
    }

    async fn add(&self, chain: Chain, time: Option<Duration>) -> Result<Arc<Pin>> {
        // The sizes of chunks that only a shared tier has count against the limits too.
        if let Some(shared) = SharedLookup::begin(&self.hub, &chain) {
            shared.of_prefix().await;
        }
        let _turn = self.turn.lock().await;
        let pin = {
            let mut state = self.hub.state.lock();
            state.check_open()?;
            let expires = time.map(|time| wall_clock().saturating_add(time));
            let pin = Arc::new(Pin::new(chain, state.next_origin(), expires));
            state.pins.check_count(&pin)?;
            check_room(&state, &pin.chain)?;
            pin
        };
        let (saved, catalog) = (pin.clone(), self.catalog.clone());
        self.change_files(move |files| {
            catalog.keep_name(saved.chain.namespace().owner.model)?;
            files.write(&saved.id, &saved.to_file()?)
        })
        .await?;
        let state = &mut *self.hub.state.lock();
        state.pins.add(&mut state.index, pin.clone(), wall_clock());
        Ok(pin)
    }

    /// Says whether there was such a pin.
    pub(super) async fn unpin(self: &Arc<Self>, id: &str) -> Result<bool> {
        let (pinner, id) = (self.clone(), id.to_owned());
        let removed = self.hub.runtime.spawn(async move {
            let _turn = pinner.turn.lock().await;
            let exists = {
                let state = pinner.hub.state.lock();
                state.check_open()?;
                state.pins.contains(&id)
            };
            if exists {
                let name = id.clone();
                pinner.change_files(move |files| files.remove(&name)).await?;
                pinner.forget(&id);
                pinner.use_new_room();
            }
            Ok(exists)
        });
        removed.await.map_err(|_| closed())?
    }

    /// Ends the pins that a clear has taken, and removes the files of all such pins, also those
    /// that another manager of this host has made.
    pub(super) async fn end_cleared(&self) -> Result<()> {
        self.end_stale().await;
        let _turn = self.turn.lock().await;
        let (mut pins, marks) = (self.saved().await?, self.hub.marks());
        pins.retain(|pin| marks.voids(pin.chain.namespace().owner, pin.origin));
        self.change_files(move |files| pins.iter().try_for_each(|pin| files.remove(&pin.id))).await
    }

    async fn follow(self: Arc<Self>) {
        while timeout(INTERVAL, self.hub.closing.wait()).await.is_err() {
            self.end_stale().await;
        }
    }

    /// Ends the pins whose time has run out, and those that a clear has taken.
    async fn end_stale(&self) {
        let _turn = self.turn.lock().await;
        let stale: Vec<_> = {
            let state = self.hub.state.lock();
            let is_stale = |(pin, end): &&(Arc<Pin>, Duration)| {
                *end <= state.index.now().real
                    || state.marks.voids(pin.chain.namespace().owner, pin.origin)
            };
            state.pins.iter().filter(is_stale).map(|(pin, _)| pin.clone()).collect()
        };
        stale.iter().for_each(|pin| self.forget(&pin.id));
        self.use_new_room();
        if stale.is_empty() {
            return;
        }
        let removed = self.change_files(move |files| {
            // Another manager of this host may have renewed a pin under the same id.
            let is_stale =
                |it: &&Pin| stale.iter().any(|pin| pin.id == it.id && pin.origin == it.origin);
            let saved = files.read_all(Pin::from_file);
            saved.iter().filter(is_stale).try_for_each(|pin| files.remove(&pin.id))
        });
        removed.await.unwrap_or_else(|error| tracing::warn!("{error}"));
    }

    /// Gives the room that pins have left to the chunks that a limit kept out, oldest pin first.
    fn use_new_room(&self) {
        let mut pins: Vec<_> = {
            let mut state = self.hub.state.lock();
            if !state.index.has_new_room_for_pins() {
                return;
            }
            state.pins.iter().map(|(pin, _)| pin.clone()).collect()
        };
        pins.sort_by_key(|pin| pin.origin.stamp);
        let keys: Vec<_> = pins.iter().flat_map(|pin| pin.keys()).collect();
        for batch in keys.chunks(BATCH) {
            let mut state = self.hub.state.lock();
            batch.iter().for_each(|key| state.index.retry_pin(key));
        }
    }

    fn forget(&self, id: &str) {
        let state = &mut *self.hub.state.lock();
        state.pins.remove(&mut state.index, id);
    }

    async fn saved(&self) -> Result<Vec<Pin>> {
        let files = self.files.clone();
        blocking(move || files.read_all(Pin::from_file)).await
    }

    async fn change_files(
        &self,
        change: impl FnOnce(&StateFiles) -> io::Result<()> + Send + 'static,
    ) -> Result<()> {
        let files = self.files.clone();
        blocking(move || change(&files)).await?.map_err(|error| {
            let message =
                format!("{error}; pins are kept there, so set state_dir to a writable folder");
            Error::config(message).context(self.files.folder.display())
        })
    }
}

fn wall_clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn check(chain: &Chain, time: Option<Duration>) -> Result<()> {
    let problem = if chain.is_empty() {
        let tokens = chain.namespace().chunk_tokens();
        format!(
            "the prompt is shorter than one chunk of {tokens} tokens, so nothing of it is cached"
        )
    } else if time.is_some_and(|time| time.is_zero()) {
        "the pin's time is zero; give a longer one, or none".into()
    } else if is_transient(&chain.namespace().root) {
        "this prompt is not to be stored, so it cannot be pinned".into()
    } else {
        return Ok(());
    };
    Err(Error::input(problem))
}

/// Refuses a prompt that would take the pins of any tier over its limit.
fn check_room(state: &State, chain: &Chain) -> Result<()> {
    if state.pinning().is_empty() {
        return Err(Error::input(
            "no tier takes pins; add a tier that only this host uses, or raise a tier's pin_limit",
        ));
    }
    for tier in state.pinning().iter() {
        let (pinned, needed) = (state.index.space(tier).pinned(), bytes_to_pin(state, tier, chain));
        if needed > 0 && pinned.bytes() + needed > pinned.limit() {
            let [needed, held, limit] = [needed, pinned.bytes(), pinned.limit()].map(show_size);
            let message = format!(
                "this prompt needs {needed}, and pins hold {held} of the {limit} that they may; \
                 unpin others or raise its pin_limit, or set that to 0% to pin in other tiers only"
            );
            return Err(state.tiers[tier].blame(Error::new(ErrorKind::Full, message)));
        }
    }
    Ok(())
}

/// A chunk of full attention that is not stored yet will be as long as the one before it.
fn bytes_to_pin(state: &State, tier: usize, chain: &Chain) -> u64 {
    let (space, mut bytes) = (state.index.space(tier), 0);
    for (number, group) in chain.groups().iter().enumerate() {
        let mut before: Option<Meta> = None;
        for key in chain.keys().iter().map(|key| offset(*key, number as u8, 0)) {
            before = state.index.describe_held(&key).or(before.filter(|_| group.window.is_none()));
            let id = state.index.entries().find(&key);
            if !id.is_some_and(|id| space.pinned().contains(id.chunk))
                && let Some(meta) = before.as_ref().filter(|it| state.tiers[tier].fits(it.len))
            {
                bytes += space.bytes_of_chunk(meta);
            }
        }
    }
    bytes
}
