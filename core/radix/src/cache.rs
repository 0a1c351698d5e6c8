//! From a prompt to the cached pages of its longest prefix.

use std::{ops::Range, sync::Arc};

use kvrack_backend::{Buffer, Key, Result};
use kvrack_lock::Mutex;
use kvrack_manager::{
    Chain, Lease, Manager, Namespace, NamespaceBuilder, Wait,
    service::{self, RecordHead, key_after, with_tail},
};

use crate::{Geometry, forest::Forest, hold::Hold, listed::Listed, tree::shared};

/// How many records that cannot be had, as in a bypassed tier, one match tries.
const MAX_PASSED: usize = 8;
/// How many records it tries in all. Each may cost a call to a server or a shared tier.
const MAX_TRIED: usize = 32;

/// One model's cached prefixes, for every salt. A clone is another handle to the same cache.
///
/// ```
/// # use kvrack_manager::{Config, Manager, Namespace};
/// # use kvrack_radix::{Dtype, Geometry, PrefixCache};
/// # async fn example(manager: &Manager) -> kvrack_backend::Result<()> {
/// let geometry = Geometry::new(1, 1, 2, Dtype::Bf16, 64);
/// let cache = PrefixCache::open(manager, Namespace::builder("tiny"), geometry).await?;
///
/// let mut sequence = cache.sequence("tenant-a", &[]).await?;
/// sequence.extend(&[1, 2, 3])?;
/// sequence.write(0, &[0.5; 6], &[0.25; 6])?;
/// sequence.publish(3).await?;
/// assert_eq!(cache.sequence("tenant-a", &[1, 2, 4]).await?.len(), 2);
/// # Ok(())
/// # }
/// ```
#[derive(Clone, derive_more::Debug)]
#[debug("PrefixCache({} records, {:?})", self.records(), self.geometry())]
pub struct PrefixCache(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) manager: Manager,
    pub(crate) geometry: Geometry,
    model: NamespaceBuilder,
    /// It is taken before the manager's lock.
    forest: Mutex<Forest>,
    /// It is taken before the forest's lock.
    listed: Mutex<Listed>,
}

/// What a sequence starts from.
pub(crate) struct Prefix {
    pub(crate) namespace: Namespace,
    /// Its namespace's when it began, if that could be learnt.
    pub(crate) generation: Option<service::Generation>,
    _hold: Option<Hold>,
    /// The cached pages, from the first on. Of the last, only some leading rows may be reused.
    pub(crate) pages: Vec<Buffer>,
    /// How many of the prompt's tokens the pages hold.
    pub(crate) reused: usize,
}

impl PrefixCache {
    /// `model` names all but the geometry that decides the KV, such as the weights' revision. Its
    /// salt and its tokens in a chunk are replaced. It fails if a page does not fit the cache.
    pub async fn open(
        manager: &Manager,
        model: NamespaceBuilder,
        geometry: Geometry,
    ) -> Result<Self> {
        geometry.check()?;
        let model = model.chunk_tokens(geometry.page_tokens).field("pages", geometry.describe());
        // A store of nothing refuses all that a later one would.
        let nothing = model.clone().build()?.chain(&[])?;
        let page_bytes = geometry.page_bytes(geometry.page_tokens);
        manager.store(&nothing, 0..0, page_bytes, Wait::Never)?.finish().await?;
        let (forest, listed) = (Mutex::new(Forest::default()), Mutex::new(Listed::default()));
        Ok(Self(Arc::new(Shared { manager: manager.clone(), geometry, model, forest, listed })))
    }

    /// What it was opened with.
    pub fn geometry(&self) -> Geometry {
        self.0.geometry
    }

    /// How many records the tree has. The manager may have evicted some of them since.
    #[doc(hidden)]
    pub fn records(&self) -> usize {
        self.0.forest.lock().records()
    }

    /// Finds and holds the longest prefix of `tokens` that is cached under `salt`.
    pub(crate) async fn longest_prefix(&self, salt: &[u8], tokens: &[u32]) -> Result<Prefix> {
        let Shared { manager, geometry, model, .. } = &*self.0;
        let (namespace, size) = (model.clone().salt(salt).build()?, geometry.page_tokens);
        let chain = self.chain(&namespace, tokens)?;
        // Taken first, so that no page is older than it.
        let generation = service::of(manager).generation(&chain).await;
        self.list(&namespace).await;

        // Records that match from end to end are found by their keys, in any tier.
        let lease = manager.lookup(&chain).await;
        let mut pages = self.borrow(&lease, 0..chain.len(), tokens).await;
        let mut reused = tokens.len().min(pages.len() * size);
        self.enter(&chain, &tokens[..reused]);

        let (mut leases, mut held) = (vec![lease], chain.prefix(pages.len()));
        if let Some((lease, page, carried)) =
            self.closest(&chain, pages.len(), &tokens[reused..]).await
        {
            held = with_tail(&chain, pages.len(), &carried);
            reused += shared(&carried, &tokens[reused..]);
            leases.push(lease);
            pages.push(page);
        }
        let hold = (!held.is_empty()).then(|| Hold::new(manager.clone(), held, leases));
        Ok(Prefix { namespace, generation, _hold: hold, pages, reused })
    }

    /// The keys of the pages of `tokens`, a short last one included.
    pub(crate) fn chain(&self, namespace: &Namespace, tokens: &[u32]) -> Result<Chain> {
        let full = namespace.chain(tokens)?;
        Ok(with_tail(&full, full.len(), &tokens[full.len() * self.0.geometry.page_tokens..]))
    }

    /// Enters the leading pages of `chain`, which have these `tokens`, in the tree.
    pub(crate) fn enter(&self, chain: &Chain, tokens: &[u32]) {
        let mut forest = self.0.forest.lock();
        let pages = tokens.chunks(self.0.geometry.page_tokens).zip(chain.keys()).enumerate();
        pages.for_each(|(at, (tokens, key))| forest.insert(parent(chain, at), tokens, *key));
        forest.sweep_if_due(|key| service::of(&self.0.manager).holds(key));
    }

    /// The leading pages of `range` that can be had, and that carry these `tokens`.
    async fn borrow(&self, lease: &Lease, range: Range<usize>, tokens: &[u32]) -> Vec<Buffer> {
        let (geometry, mut load, mut pages) = (self.0.geometry, lease.borrow(range), Vec::new());
        for expected in tokens.chunks(geometry.page_tokens) {
            let carried = |page: &Buffer| geometry.read_tokens(page.bytes().ok()?, page.len());
            match load.next().await {
                Some(page) if carried(&page).as_deref() == Some(expected) => pages.push(page),
                _ => break,
            }
        }
        pages
    }

    /// The record at position `at` of `chain`'s prompt that shares the most rows with `tokens`,
    /// and the tokens that it carries.
    async fn closest(
        &self,
        chain: &Chain,
        at: usize,
        tokens: &[u32],
    ) -> Option<(Lease, Buffer, Vec<u32>)> {
        let Shared { manager, forest, .. } = &*self.0;
        let (parent, mut passed) = (parent(chain, at), Vec::new());
        for _ in 0..MAX_TRIED {
            let (key, carried) = forest.lock().best(parent, tokens, &passed)?;
            let theirs = with_tail(chain, at, &carried);
            let lease = service::claim_as_use(manager, &theirs, at..at + 1).await;
            if let Some(page) = self.borrow(&lease, at..at + 1, &carried).await.pop() {
                return Some((lease, page, carried));
            }
            // Under the lock, so that a record that is stored again just now is not lost.
            let mut forest = forest.lock();
            match service::of(manager).holds(&key) {
                true => passed.push(key),
                false => forest.remove(parent, &carried),
            }
            if passed.len() == MAX_PASSED {
                break;
            }
        }
        None
    }

    /// Enters what a namespace had stored before its first use. The next use tries what failed.
    async fn list(&self, namespace: &Namespace) {
        let Shared { manager, geometry, forest, listed, .. } = &*self.0;
        let has_pages = |root: &Key| forest.lock().has_records_after(root);
        let progress = listed.lock().progress(service::root(namespace), has_pages);
        let mut progress = progress.lock().await;
        let Some(seen) = &mut *progress else { return };
        let mut enter = |RecordHead { key, parent, len, start }| {
            // The key vouches for the tokens, so the rest of the record is left unread.
            let tokens = geometry.read_tokens(&start, len);
            if let Some(tokens) = tokens.filter(|tokens| key_after(parent, tokens) == key) {
                forest.lock().insert(parent, &tokens, key);
            }
        };
        if service::of(manager).list(namespace, geometry.tokens_bytes(), seen, &mut enter).await {
            *progress = None;
        }
    }
}

/// The key before position `at`.
fn parent(chain: &Chain, at: usize) -> Key {
    chain.keys()[..at].last().copied().unwrap_or(service::root(chain.namespace()))
}
