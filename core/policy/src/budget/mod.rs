//! `write_budget`: which chunks are worth a tier's limited writes.
//!
//! A chunk is *chosen* if its chance of a reuse is above a threshold, which rises as the credit
//! falls. It is *paid for* later, when the tier admits it. Only the payment enforces the cap.

mod credit;
mod recent;

use std::time::Duration;

use kvrack_backend::Key;

pub use self::credit::Credit;
use self::recent::Recent;
use crate::learned::Forecast;

/// For this long a choice holds for the chunk's other ranks and groups, which are stored apart.
const CHOICE_TIME: Duration = Duration::from_secs(60);

/// Why a chunk is offered to the tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offer {
    /// It is being stored.
    Store,
    /// It has been hit, so it is judged again even if it has just been declined.
    Hit,
    /// It needs only the credit, whatever its chance.
    Required,
}

/// A lookup or a store.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// The keys of its prompt, for any one group and rank.
    pub keys: &'a [Key],
    /// Otherwise it is a store.
    pub is_lookup: bool,
    /// With several layer groups, how many chunks it could add to the tier in all of them.
    pub grouped_chunks: Option<u64>,
    /// How many chunks the tier holds.
    pub held: usize,
}

/// A request with several layer groups. Its windows and states lie at its end, and the chunks before
/// them cannot hit alone, so it is chosen or declined as a whole.
#[derive(Clone, Copy)]
struct Grouped {
    chunks: u64,
    heard_at: Duration,
    is_chosen: Option<bool>,
}

/// One tier's budget.
pub struct WriteBudget {
    /// What it may write now.
    pub credit: Credit,
    forecast: Forecast,
    /// By place in a prompt, whether a chunk was chosen, and when.
    choices: Recent<(bool, Duration)>,
    /// By request.
    grouped: Recent<Grouped>,
    /// By chunk, what its first rank has paid for the others.
    prepaid: Recent<u64>,
}

impl WriteBudget {
    /// A budget that has seen no request.
    pub fn new(credit: Credit) -> Self {
        let (forecast, choices, grouped, prepaid) = Default::default();
        Self { credit, forecast, choices, grouped, prepaid }
    }

    /// Learns from a request. It has to hear of one before its chunks are offered.
    pub fn hear(&mut self, request: Request<'_>, now: Duration) {
        let Some(last) = request.keys.last() else { return };
        let before = self.forecast.request_of(last);
        self.forecast.hear(request.keys, request.is_lookup, request.held, now);
        if let Some((chunks, id)) = request.grouped_chunks.zip(self.forecast.request_of(last))
            && self.grouped.get(id).is_none()
        {
            // The same prompt may be looked up again while only some of its groups are stored.
            let same = before.and_then(|id| self.grouped.get(id));
            let same = same.filter(|it| it.is_chosen.is_some() && now < it.heard_at + CHOICE_TIME);
            self.grouped
                .set(id, same.unwrap_or(Grouped { chunks, heard_at: now, is_chosen: None }));
        }
    }

    /// Whether a chunk that takes `bytes` with all its ranks is worth a write.
    pub fn choose(&mut self, key: &Key, bytes: u64, offer: Offer, now: Duration) -> bool {
        let is_chosen = match (offer, self.choice(key, now)) {
            (_, Some(true)) => true,
            (Offer::Store, Some(false)) => return false,
            (Offer::Required, _) => true,
            _ => self.judge(key, bytes, now),
        };
        self.choices.set(place_of(key), (is_chosen, now));
        is_chosen
    }

    /// Whether a chunk has lately been chosen or declined, in any of its groups and ranks.
    pub fn choice(&self, key: &Key, now: Duration) -> Option<bool> {
        let (is_chosen, at) = self.choices.get(place_of(key))?;
        (now < at + CHOICE_TIME).then_some(is_chosen)
    }

    /// Takes a choice back, for a chunk that cannot be written after all.
    pub fn decline(&mut self, key: &Key, now: Duration) {
        self.choices.set(place_of(key), (false, now));
    }

    /// Pays for the first rank of a chunk, and for the `others` that are to come, so that the credit
    /// cannot run out between them. It says whether it could.
    pub fn pay_first(&mut self, key: &Key, bytes: u64, others: u64, now: Duration) -> bool {
        let is_paid = self.credit.take(bytes + others, now);
        if is_paid && others > 0 {
            self.prepaid.set(chunk_of(key), others);
        }
        is_paid
    }

    /// Pays for a further rank, as far as the first has not.
    pub fn pay_further(&mut self, key: &Key, bytes: u64, now: Duration) -> bool {
        let prepaid = self.prepaid.get(chunk_of(key)).unwrap_or(0);
        let is_paid = self.credit.take(bytes.saturating_sub(prepaid), now);
        if is_paid {
            self.prepaid.set(chunk_of(key), prepaid.saturating_sub(bytes));
        }
        is_paid
    }

    /// Undoes the payment for a rank of `bytes` and for those to come, if the tier has not taken it.
    pub fn cancel(&mut self, key: &Key, bytes: u64) {
        let prepaid = self.prepaid.get(chunk_of(key)).unwrap_or(0);
        self.prepaid.set(chunk_of(key), 0);
        self.credit.give_back(bytes + prepaid);
    }

    fn judge(&mut self, key: &Key, bytes: u64, now: Duration) -> bool {
        let Self { credit, forecast, grouped, .. } = self;
        let is_worth = |chunks: u64| {
            bytes.saturating_mul(chunks) <= credit.bytes(now)
                && forecast.chance_of(key) >= credit.threshold(now)
        };
        let Some((id, request)) =
            forecast.request_of(key).and_then(|id| Some((id, grouped.get(id)?)))
        else {
            return is_worth(1);
        };
        let is_chosen = request.is_chosen.unwrap_or_else(|| is_worth(request.chunks.max(1)));
        grouped.set(id, Grouped { is_chosen: Some(is_chosen), ..request });
        is_chosen
    }
}

/// What all groups and ranks of a chunk have in common. They differ in the last three bytes.
fn place_of(key: &Key) -> u64 {
    key.as_bytes().first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes))
}

/// What the ranks of one group have in common.
fn chunk_of(key: &Key) -> u64 {
    place_of(key) ^ u64::from(key.as_bytes()[29])
}
