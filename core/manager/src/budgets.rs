//! Applies each tier's `write_budget` to the chunks that placement would give it.
//!
//! [`WriteBudget`] judges single chunks and keeps the credit. This adds what the index knows: a chunk
//! is of no use without its parent and its other ranks, and RAM keeps what no slower tier gets.

use std::path::PathBuf;

use kvrack_backend::{EvictionPolicy, Key, show_size};
use kvrack_chunk::{Chain, Meta, is_transient, offset};
use kvrack_config::WriteMode;
use kvrack_index::{Index, TierSet};
use kvrack_policy::{Credit, Offer, Request, WriteBudget};

use crate::{status::BudgetStatus, tier::Tier};

/// Where a budget starts.
pub(crate) struct Opening {
    pub(crate) tier: usize,
    pub(crate) credit: Credit,
    /// The file that is to get the credit which is left at a clean close.
    pub(crate) file: PathBuf,
}

#[derive(Default)]
pub(crate) struct Budgets {
    all: Vec<Budget>,
    /// The RAM tiers, if every slower tier that stores are written to has a budget.
    with_probation: TierSet,
}

struct Budget {
    tier: usize,
    plan: WriteBudget,
    file: Option<PathBuf>,
    /// The largest chunk that has been offered, with all its ranks.
    largest: u64,
}

impl Budgets {
    pub(crate) fn new(
        index: &mut Index,
        tiers: &[Tier],
        openings: Vec<Opening>,
        new_policy_of: impl Fn(usize) -> Box<dyn EvictionPolicy>,
    ) -> Self {
        let takes_all = |tier: &Tier| {
            !(tier.is_ram() || tier.read_only || tier.write == WriteMode::OnReuse)
                && tier.write_budget.is_none()
        };
        let has_probation = !openings.is_empty() && !tiers.iter().any(takes_all);
        let with_probation =
            TierSet::above(tiers.len()).filter(|tier| has_probation && tiers[tier].is_ram());
        with_probation.iter().for_each(|tier| index.allow_probation(tier, new_policy_of(tier)));
        let open = |Opening { tier, credit, file }| Budget {
            tier,
            plan: WriteBudget::new(credit),
            file: Some(file),
            largest: 0,
        };
        Self { all: openings.into_iter().map(open).collect(), with_probation }
    }

    /// Tells the budgets of a lookup or a store of the first `end` chunks of `chain`.
    pub(crate) fn hear(&mut self, index: &Index, chain: &Chain, end: usize, is_lookup: bool) {
        let (keys, groups) = (&chain.keys()[..end], chain.namespace().group_count() as u64);
        for Budget { tier, plan, .. } in &mut self.all {
            let grouped_chunks = (groups > 1).then(|| {
                let asked = chain.groups().len();
                let is_held = |key: Key| index.entries().get(&key).holders().contains(*tier);
                let is_new = |key: &&Key| !(0..asked).any(|at| is_held(offset(**key, at as u8, 0)));
                keys.iter().rev().take_while(is_new).count() as u64 * groups
            });
            let held = index.space(*tier).records() as usize;
            plan.hear(Request { keys, is_lookup, grouped_chunks, held }, index.now().policy);
        }
    }

    /// Whether any of these tiers has a budget.
    pub(crate) fn limit(&self, tiers: TierSet) -> bool {
        self.all.iter().any(|budget| tiers.contains(budget.tier))
    }

    /// Those of the `wanted` tiers whose budgets decline a rank.
    pub(crate) fn decline(
        &mut self,
        index: &Index,
        wanted: TierSet,
        meta: &Meta,
        offer: Offer,
    ) -> TierSet {
        let mut declined = TierSet::NONE;
        for budget in self.all.iter_mut().filter(|budget| wanted.contains(budget.tier)) {
            let bytes = index.space(budget.tier).bytes_of_chunk(meta);
            budget.largest = budget.largest.max(bytes);
            let is_required =
                budget.has_begun(index, &meta.key) || index.is_wanted_by_pin(&meta.key);
            let offer = if is_required { Offer::Required } else { offer };
            let is_chosen = budget.has_parent(index, meta)
                && budget.plan.choose(&meta.key, bytes, offer, index.now().policy);
            if !is_chosen {
                declined.insert(budget.tier);
            }
        }
        declined
    }

    /// The tiers whose budgets have not lately chosen a chunk.
    pub(crate) fn unchosen(&self, index: &Index, key: &Key) -> TierSet {
        let others = self.all.iter().filter(|it| it.choice(index, key) != Some(true));
        others.fold(TierSet::NONE, |all, budget| all | TierSet::only(budget.tier))
    }

    /// Whether a rank that enters this tier goes on probation there, since no slower one gets it.
    pub(crate) fn is_left_to(&self, index: &Index, tier: usize, meta: &Meta) -> bool {
        self.with_probation.contains(tier) && !is_transient(&meta.namespace) && {
            let rank = index.entries().get(&meta.key);
            ((rank.holders() | rank.owed) - self.with_probation).is_empty()
                && self.all.iter().all(|budget| budget.choice(index, &meta.key) != Some(true))
        }
    }

    /// Pays for a rank that a tier is about to admit, and says whether it may.
    pub(crate) fn pay(&mut self, index: &Index, tier: usize, meta: &Meta) -> bool {
        let Some(budget) = self.of(tier) else { return true };
        let (all, now) = (index.space(tier).bytes_of_chunk(meta), index.now().policy);
        let bytes = all / u64::from(meta.shard.ranks);
        let is_paid = match budget.has_begun(index, &meta.key) {
            true => budget.plan.pay_further(&meta.key, bytes, now),
            false => {
                (budget.choice(index, &meta.key) != Some(false)
                    || index.is_wanted_by_pin(&meta.key))
                    && budget.has_parent(index, meta)
                    && budget.plan.pay_first(&meta.key, bytes, all - bytes, now)
            }
        };
        if !is_paid {
            budget.plan.decline(&meta.key, now);
        }
        is_paid
    }

    /// Ends the probation of a rank that was paid for if the tier `has_taken` it, and otherwise
    /// gives the payment back.
    pub(crate) fn settle(&mut self, index: &mut Index, tier: usize, meta: &Meta, has_taken: bool) {
        let Some(budget) = self.of(tier) else { return };
        if has_taken {
            self.with_probation.iter().for_each(|ram| index.end_probation(ram, meta));
        } else {
            let bytes = index.space(tier).bytes_of_chunk(meta) / u64::from(meta.shard.ranks);
            budget.plan.cancel(&meta.key, bytes);
        }
    }

    /// Gives back `bytes` that were paid for, and that a tier has not had to write.
    pub(crate) fn refund(&mut self, tier: usize, bytes: u64) {
        self.of(tier).into_iter().for_each(|budget| budget.plan.credit.give_back(bytes));
    }

    /// Takes out the credit that each budget has left, for its file. It does so only once.
    pub(crate) fn close(&mut self, index: &Index) -> Vec<(PathBuf, u64)> {
        let close = |budget: &mut Budget| {
            let (credit, now) = (&mut budget.plan.credit, index.now().policy);
            let (file, left) = (budget.file.take()?, credit.bytes(now));
            credit.take(left, now).then_some((file, left))
        };
        self.all.iter_mut().filter_map(close).collect()
    }

    /// How a tier's budget stands, and a notice if it is too small for its chunks.
    pub(crate) fn status(
        &self,
        index: &Index,
        tier: usize,
        bytes_a_day: u64,
    ) -> Option<(BudgetStatus, Option<String>)> {
        let Budget { plan, largest, .. } = self.all.iter().find(|budget| budget.tier == tier)?;
        let notice = (*largest > plan.credit.burst()).then(|| {
            let [chunk, least] = [*largest, largest.saturating_mul(24)].map(show_size);
            format!(
                "a chunk of {chunk} is more than its write_budget allows in an hour, and is never \
                 written; raise that to well over {least}"
            )
        });
        let credit_bytes = plan.credit.bytes(index.now().policy);
        Some((BudgetStatus { bytes_a_day, credit_bytes }, notice))
    }

    fn of(&mut self, tier: usize) -> Option<&mut Budget> {
        self.all.iter_mut().find(|budget| budget.tier == tier)
    }
}

impl Budget {
    fn choice(&self, index: &Index, key: &Key) -> Option<bool> {
        self.plan.choice(key, index.now().policy)
    }

    /// Whether the tier holds another rank of this chunk.
    fn has_begun(&self, index: &Index, key: &Key) -> bool {
        let entries = index.entries();
        entries.find(key).is_some_and(|id| {
            !entries.rank(id).holders().contains(self.tier)
                && entries.holders(id.chunk).contains(self.tier)
        })
    }

    /// Whether the parent is in this tier or a slower one, or on its way here. A faster tier does not
    /// count, since the chunk is written for the time after that has lost both.
    fn has_parent(&self, index: &Index, meta: &Meta) -> bool {
        let (entries, Some(parent)) = (index.entries(), meta.parent) else { return true };
        let is_kept = entries.find(&parent).is_some_and(|id| {
            !(entries.holders(id.chunk) - TierSet::above(self.tier)).is_empty()
                || entries.rank(id).owed.contains(self.tier)
        });
        is_kept || self.choice(index, &parent) == Some(true)
    }
}
