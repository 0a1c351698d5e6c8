//! Which host stores which shards of a chunk, and which rank moves each of them.
//!
//! A manager counts a chunk as present only when it has every part. So each host has a namespace
//! of its own, whose parts are the shards that its ranks hold. Hosts with the same shards, as with
//! MLA on tensor ranks, have the same namespace, and so share records in a shared tier.

use std::collections::BTreeSet;

use kvrack_manager::NamespaceBuilder;

use super::{group::Chunked, plan::Part};

/// A host that stores something.
#[derive(Clone, Debug)]
pub(super) struct Host {
    /// The rank that looks up for the scheduler. It is `None` on the scheduler's own host.
    pub(super) delegate: Option<usize>,
    /// Whether it has a group with full attention.
    pub(super) has_full_attention: bool,
    /// The groups of its namespace: each one's number in the engine, and its shards here.
    shards: Vec<(usize, Vec<usize>)>,
    /// Whether other hosts have shards that this one lacks.
    is_partial: bool,
}

impl Host {
    pub(super) fn describe(
        &self,
        namespace: NamespaceBuilder,
        groups: &[Chunked],
    ) -> NamespaceBuilder {
        let describe = |(group, shards): &(usize, Vec<usize>)| {
            let shards: Vec<_> = shards.iter().map(usize::to_string).collect();
            format!("{group}: {}", shards.join(" "))
        };
        let shards: Vec<_> = self.shards.iter().filter(|_| self.is_partial).map(describe).collect();
        let add = |namespace: NamespaceBuilder, (group, shards): &(usize, Vec<usize>)| match groups
            [*group]
            .period()
        {
            Some(period) => namespace.local_group(period, shards.len()),
            None => namespace.group(groups[*group].window(), shards.len()),
        };
        self.shards.iter().fold(namespace.field("shards", shards.join(", ")), add)
    }
}

/// The hosts of an engine, and what each rank moves.
#[derive(Clone, Debug)]
pub(super) struct Hosts {
    pub(super) all: Vec<Host>,
    /// By group and rank, the part that the rank loads.
    parts: Vec<Vec<Option<Part>>>,
}

impl Hosts {
    /// `numbers` has the host of each rank. The scheduler's is 0.
    pub(super) fn new(groups: &[Chunked], numbers: &[usize]) -> Self {
        let shard_of = |group: &Chunked, rank| {
            (!group.absent_ranks.contains(&rank)).then(|| group.sharding.shard_of(rank))
        };
        let shards_of = |ranks: &[usize]| -> Vec<(usize, Vec<usize>)> {
            let of_group = |group| {
                let shards = ranks.iter().filter_map(|&rank| shard_of(group, rank));
                Vec::from_iter(shards.collect::<BTreeSet<_>>())
            };
            groups.iter().map(of_group).enumerate().filter(|(_, it)| !it.is_empty()).collect()
        };
        let everything = shards_of(&Vec::from_iter(0..numbers.len()));
        let (mut all, mut parts) = (Vec::new(), vec![vec![None; numbers.len()]; groups.len()]);
        for &number in BTreeSet::from_iter(numbers) {
            let ranks: Vec<_> = (0..numbers.len()).filter(|&it| numbers[it] == number).collect();
            let shards = shards_of(&ranks);
            for &rank in &ranks {
                let held = shards.iter().enumerate().filter_map(|(position, (group, shards))| {
                    let shard = shards.binary_search(&shard_of(&groups[*group], rank)?).ok()?;
                    Some((*group, position, shard))
                });
                for (memory, (group, position, shard)) in held.enumerate() {
                    let part = Part { host: all.len(), group: position, shard, memory };
                    parts[group][rank] = Some(part);
                }
            }
            if !shards.is_empty() {
                let delegate = (number > 0).then(|| ranks[0]);
                let has_full_attention = shards.iter().any(|it| groups[it.0].window().is_none());
                let is_partial = shards != everything;
                all.push(Host { delegate, has_full_attention, shards, is_partial });
            }
        }
        Self { all, parts }
    }

    /// Whether any rank has layers of the group.
    pub(super) fn stores(&self, group: usize) -> bool {
        self.parts[group].iter().any(Option::is_some)
    }

    /// For each rank, the part of a group that it loads.
    pub(super) fn to_load(&self, group: usize) -> Vec<Option<Part>> {
        self.parts[group].clone()
    }

    /// Of the ranks of a host that hold the same bytes, only the first stores them.
    pub(super) fn to_save(&self, group: usize) -> Vec<Option<Part>> {
        let mut seen = BTreeSet::new();
        let parts = self.parts[group].iter();
        parts.map(|part| part.filter(|it| seen.insert((it.host, it.shard)))).collect()
    }
}
