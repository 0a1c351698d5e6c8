//! The prompts that are pinned.
//!
//! A pin names keys, and not what the tiers hold now. So it also keeps chunks that are stored
//! later, as they are after a restart of a host that has only RAM.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kvrack_backend::{Error, ErrorKind, Key, Result};
use kvrack_chunk::{Chain, Origin, decode, encode, offset};
use kvrack_index::Index;
use serde::{Deserialize, Serialize};

use crate::marks::hash_of;

const MAX_PINS: usize = 1024;
/// Of all pins together. Each layer group of a chunk counts.
const MAX_KEYS: usize = 1 << 18;
const VERSION: u32 = 1;

pub(crate) struct Pin {
    pub(crate) id: String,
    pub(crate) chain: Chain,
    /// A clear after this ends it.
    pub(crate) origin: Origin,
    /// The time since 1970 at which it ends.
    pub(crate) expires: Option<Duration>,
}

/// The first line of a pin's file. The chain's bytes follow it.
#[derive(Serialize, Deserialize)]
struct FileHeader {
    version: u32,
    stamp: u64,
    generation: u32,
    expires_ms: Option<u64>,
}

impl Pin {
    pub(crate) fn new(chain: Chain, origin: Origin, expires: Option<Duration>) -> Self {
        Self { id: pin_id(&chain), chain, origin, expires }
    }

    /// A key for each chunk of each layer group, from the head on.
    pub(crate) fn keys(&self) -> impl Iterator<Item = Key> {
        let groups = self.chain.groups().len();
        let of_chunk = move |key: &Key| {
            let key = *key;
            (0..groups).map(move |group| offset(key, group as u8, 0))
        };
        self.chain.keys().iter().flat_map(of_chunk)
    }

    fn key_count(&self) -> usize {
        self.chain.len() * self.chain.groups().len()
    }

    pub(crate) fn to_file(&self) -> serde_json::Result<Vec<u8>> {
        let Origin { stamp, generation } = self.origin;
        let expires_ms = self.expires.map(|it| it.as_millis().try_into().unwrap_or(u64::MAX));
        let header = FileHeader { version: VERSION, stamp, generation, expires_ms };
        Ok([serde_json::to_vec(&header)?, encode(&self.chain)].join(&b'\n'))
    }

    pub(crate) fn from_file(bytes: &[u8]) -> Option<Self> {
        let mut parts = bytes.splitn(2, |byte| *byte == b'\n');
        let FileHeader { version, stamp, generation, expires_ms } =
            serde_json::from_slice(parts.next()?).ok()?;
        let chain = decode(parts.next()?).ok().filter(|it| version == VERSION && !it.is_empty())?;
        Some(Self::new(chain, Origin { stamp, generation }, expires_ms.map(Duration::from_millis)))
    }
}

/// What a prompt's pin is called. No key can be made from it.
pub fn pin_id(chain: &Chain) -> String {
    let last = chain.keys().last().unwrap_or(&chain.namespace().root);
    format!("{:.16}", hash_of(&last.to_string()))
}

#[derive(Default)]
pub(crate) struct Pins {
    /// By id, each with its end on the index's clock.
    all: BTreeMap<String, (Arc<Pin>, Duration)>,
    keys: usize,
}

impl Pins {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &(Arc<Pin>, Duration)> {
        self.all.values()
    }

    pub(crate) fn contains(&self, id: &str) -> bool {
        self.all.contains_key(id)
    }

    pub(crate) fn check_count(&self, pin: &Pin) -> Result<()> {
        let is_within = self.all.len() < MAX_PINS && self.keys + pin.key_count() <= MAX_KEYS;
        if is_within || self.contains(&pin.id) {
            return Ok(());
        }
        let message = format!(
            "there may be {MAX_PINS} pins of {MAX_KEYS} chunks together, and there are {} of {}; \
             unpin some prompts, or pin a shorter one",
            self.all.len(),
            self.keys
        );
        Err(Error::new(ErrorKind::Full, message))
    }

    /// It takes the place of an earlier pin of the same prompt.
    pub(crate) fn add(&mut self, index: &mut Index, pin: Arc<Pin>, wall_clock: Duration) {
        pin.keys().for_each(|key| index.pin(&key));
        self.remove(index, &pin.id);
        self.keys += pin.key_count();
        let left = pin.expires.map_or(Duration::MAX, |end| end.saturating_sub(wall_clock));
        self.all.insert(pin.id.clone(), (pin, index.now().real.saturating_add(left)));
    }

    pub(crate) fn remove(&mut self, index: &mut Index, id: &str) {
        if let Some((pin, _)) = self.all.remove(id) {
            self.keys -= pin.key_count();
            pin.keys().for_each(|key| index.unpin(&key));
        }
    }
}
