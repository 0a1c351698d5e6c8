//! The mock's options.

use std::time::Duration;

use kvrack_backend::{Description, Options, Result, Settings, Storage};

use crate::{Fault, link::Link};

const DEFAULT_CAPACITY: u64 = 1 << 30;

/// Longer than a tier's default timeout, so that late means too late.
const DEFAULT_LATE_BY: Duration = Duration::from_secs(30);

const FAULT_KEYS: [(&str, Fault); 5] = [
    ("error", Fault::Error),
    ("hang", Fault::Hang),
    ("short_read", Fault::ShortRead),
    ("damage", Fault::Damage),
    ("late", Fault::Late),
];

pub(crate) struct Config {
    pub(crate) latency: Duration,
    pub(crate) reads: Option<Link>,
    pub(crate) writes: Option<Link>,
    /// The size of the device, where the options give one.
    pub(crate) device: Option<u64>,
    /// The tier's.
    pub(crate) capacity: u64,
    pub(crate) seed: u64,
    /// Each fault that can strike, with its probability.
    pub(crate) chances: Vec<(Fault, f64)>,
    pub(crate) late_by: Duration,
    pub(crate) lends: bool,
    pub(crate) description: Description,
}

impl Config {
    pub(crate) fn read(settings: &Settings, storage: Storage) -> Result<Self> {
        let mut options = settings.options()?;
        let latency = options.duration("latency", Duration::ZERO)?;
        let reads = link(&mut options, "read_throughput")?;
        let writes = link(&mut options, "write_throughput")?;
        let device = options.size("capacity")?;
        let seed = options.integer("seed", 0, 0..=u64::MAX)?;
        let late_by = options.duration("late_by", DEFAULT_LATE_BY)?;
        let lends = options.bool("lends", false)?;
        let section = options.raw("faults")?.cloned().unwrap_or_default();
        let mut shown = options.finish()?;

        let mut faults = Options::new("options.faults", &section, &settings.base_dir)?;
        let mut chances = Vec::new();
        for (key, fault) in FAULT_KEYS {
            chances.push((fault, faults.number(key, 0.0, 0.0..=1.0)?));
        }
        chances.retain(|&(_, chance)| chance > 0.0);
        shown.insert("faults".to_owned(), faults.finish()?.into());

        let mut description = Description::new(storage, shown);
        description.default_capacity = (storage != Storage::Shared).then_some(DEFAULT_CAPACITY);
        Ok(Self {
            latency,
            reads,
            writes,
            device,
            capacity: settings.capacity.unwrap_or(DEFAULT_CAPACITY),
            seed,
            chances,
            late_by,
            lends,
            description,
        })
    }
}

fn link(options: &mut Options<'_>, key: &str) -> Result<Option<Link>> {
    match options.size(key)? {
        Some(0) => Err(options.error(key, "is zero; leave it out for no limit")),
        bytes_a_second => Ok(bytes_a_second.map(Link::new)),
    }
}
