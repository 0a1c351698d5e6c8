//! What a seed chooses: the tiers, the prompts, and what happens next.

use fastrand::Rng;
use kvrack_manager::{Chain, Namespace, Scope, Wait};
use kvrack_mock::{Fault, Op};
use serde_json::{Value, json};

use crate::rig::{MIB, PAGE, cpu, slow, with};

pub(super) const LONGEST_CHUNK: usize = 4 * PAGE;
const MODELS: [&str; 2] = ["m", "n"];
const SALTS: [&str; 2] = ["a", "b"];

fn one_of<T: Copy>(random: &mut Rng, all: &[T]) -> T {
    all[random.usize(..all.len())]
}

/// From one chunk to more than all prompts.
fn capacity(random: &mut Rng) -> usize {
    one_of(random, &[LONGEST_CHUNK, 100_000, MIB / 4, 4 * MIB, 4 * MIB])
}

/// The config of one life.
#[derive(Debug)]
pub(super) struct Setup {
    pub(super) ram: Option<usize>,
    pub(super) capacity: usize,
    pub(super) write: &'static str,
    pub(super) ttl: Option<&'static str>,
    eviction: &'static str,
    latency: &'static str,
    lends: bool,
}

impl Setup {
    pub(super) fn draw(random: &mut Rng) -> Self {
        let ram = (random.u8(..4) > 0).then(|| capacity(random));
        let writes = ["always", "always", "always", "on_evict", "on_reuse"];
        Self {
            ram,
            capacity: capacity(random).max(capacity(random)),
            write: ram.map_or("always", |_| one_of(random, &writes)),
            ttl: (random.u8(..8) == 0).then_some("15s"),
            eviction: one_of(random, &["learned", "lru", "fifo", "lfu", "mru"]),
            latency: one_of(random, &["0s", "5ms"]),
            lends: random.bool(),
        }
    }

    pub(super) fn tiers(&self) -> Vec<Value> {
        let options = json!({"latency": self.latency, "lends": self.lends});
        let slow = with(with(slow(self.capacity), "write", json!(self.write)), "options", options);
        let tune =
            |tier| with(with(tier, "eviction", json!(self.eviction)), "ttl", json!(self.ttl));
        self.ram.map(cpu).into_iter().chain([slow]).map(tune).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Ending {
    Close,
    Kill,
    PowerLoss,
}

impl Ending {
    pub(super) fn draw(random: &mut Rng) -> Self {
        one_of(random, &[Self::Close, Self::Kill, Self::PowerLoss])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Owner {
    model: &'static str,
    salt: &'static str,
}

impl Owner {
    pub(super) fn all_in(scope: &Scope) -> impl Iterator<Item = Self> {
        let all = MODELS.into_iter().flat_map(|model| SALTS.map(|salt| Self { model, salt }));
        all.filter(move |owner| match scope {
            Scope::Model(model) => model == owner.model,
            Scope::Tenant(salt) => salt == owner.salt.as_bytes(),
            _ => true,
        })
    }

    fn draw(random: &mut Rng) -> Self {
        Self { model: one_of(random, &MODELS), salt: one_of(random, &SALTS) }
    }

    /// Everything, this owner's model or its tenant.
    pub(super) fn scope(self, which: u8) -> Scope {
        match which {
            0 => Scope::All,
            1..3 => Scope::Model(self.model.into()),
            _ => Scope::Tenant(self.salt.into()),
        }
    }
}

/// Prompts with one owner and trunk share their first three chunks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Prompt {
    pub(super) owner: Owner,
    pub(super) trunk: u32,
    branch: u32,
    chunks: usize,
}

impl Prompt {
    /// Each prompt at its full length.
    pub(super) fn all() -> impl Iterator<Item = Self> {
        let of =
            |owner| (0..4).map(move |it| Self { owner, trunk: it / 2, branch: it % 2, chunks: 7 });
        Owner::all_in(&Scope::All).flat_map(of)
    }

    pub(super) fn draw(random: &mut Rng) -> Self {
        let (trunk, branch) = (random.u32(..2), random.u32(..2));
        Self { owner: Owner::draw(random), trunk, branch, chunks: random.usize(1..=7) }
    }

    pub(super) fn chain(&self) -> Chain {
        let namespace = Namespace::builder(self.owner.model).salt(self.owner.salt).chunk_tokens(1);
        let token = |at| if at < 3 { self.trunk } else { self.branch };
        namespace.build().unwrap().chain(&Vec::from_iter((0..self.chunks).map(token))).unwrap()
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Store(Prompt, Wait),
    Load {
        prompt: Prompt,
        borrows: bool,
    },
    /// These two leave their work unfinished while other steps are taken.
    BeginStore(Prompt),
    BeginLoad {
        prompt: Prompt,
        chunks: usize,
    },
    FinishStore,
    FinishLoad,
    /// Drops a load that waits for its first read.
    Cancel(Prompt),
    Flush,
    Clear(Owner, u8),
    Resize {
        ram: bool,
        capacity: usize,
    },
    /// Shrinks every tier to one chunk and grows it again, between a lookup and its load.
    Squeeze(Prompt),
    Pass {
        millis: u64,
    },
    Fail(Op, Fault),
    /// Damages or deletes the record of the prompt's last chunk.
    Spoil {
        prompt: Prompt,
        deletes: bool,
    },
    /// Ends the faults and the unfinished work, and checks that nothing has leaked.
    Heal,
}

impl Step {
    /// Half of all steps keep to the `latest` prompt, so that they meet.
    pub(super) fn draw(random: &mut Rng, latest: &mut Prompt) -> Self {
        if random.bool() {
            *latest = Prompt::draw(random);
        }
        let prompt = *latest;
        match random.u8(..100) {
            ..22 => Self::Store(prompt, one_of(random, &[Wait::ForRoom, Wait::Never])),
            22..48 => Self::Load { prompt, borrows: random.u8(..4) == 0 },
            48..52 => Self::BeginStore(prompt),
            52..58 => Self::BeginLoad { prompt, chunks: one_of(random, &[0, 0, 2]) },
            58..62 => Self::FinishStore,
            62..68 => Self::FinishLoad,
            68..70 => Self::Cancel(prompt),
            70..79 => Self::Flush,
            79..82 => Self::Clear(prompt.owner, random.u8(..5)),
            82..83 => Self::Squeeze(prompt),
            83..86 => Self::Resize { ram: random.bool(), capacity: capacity(random) },
            86..91 => Self::Pass { millis: one_of(random, &[1, 5, 1_000, 12_000, 40_000]) },
            91..95 => Self::fault(random),
            95..96 => Self::Spoil { prompt, deletes: random.bool() },
            96.. => Self::Heal,
        }
    }

    fn fault(random: &mut Rng) -> Self {
        use {Fault::*, Op::*};
        let op = one_of(random, &[Put, Put, Get, Get, Remove, Flush, Scan, Contains, Resize]);
        let faults: &[Fault] = match op {
            Get => &[Error, Hang, Late, Damage, ShortRead],
            Put => &[Error, Hang, Late, Damage],
            _ => &[Error, Hang, Late],
        };
        Self::Fail(op, one_of(random, faults))
    }
}
