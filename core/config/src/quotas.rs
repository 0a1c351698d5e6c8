//! A tier's `quotas` key.

use std::{collections::BTreeMap, path::Path};

use kvrack_backend::{Error, Options, Result, show_size};
use serde_json::Value;

use kvrack_chunk::Owner;

use super::share::Share;

const EXAMPLE: &str = "write a list, such as [{salt: tenant-a, share: 25%}]";

/// The shares of a tier that tenants keep, whatever others store.
#[derive(Clone, derive_more::Debug, PartialEq)]
pub struct Quotas {
    each: Option<Share>,
    /// By the low half of the tenant's id. A salt is not kept, and `Debug` leaves the ids out, since
    /// one could be guessed against them.
    #[debug("{:?}", tenants.values())]
    tenants: BTreeMap<u32, Share>,
}

impl Quotas {
    pub(super) fn read(section: &str, value: &Value) -> Result<Option<Self>> {
        let mut keys = Options::new(section, value, Path::new(""))?;
        let (each, list) = (Share::read(&mut keys, "each")?, keys.raw("tenants")?);
        keys.finish()?;
        let list = list.map(|list| list.as_array().ok_or_else(|| keys.error("tenants", EXAMPLE)));
        let mut tenants = BTreeMap::new();
        for (index, tenant) in list.transpose()?.into_iter().flatten().enumerate() {
            let mut keys =
                Options::new(&format!("{section}.tenants[{index}]"), tenant, Path::new(""))?;
            let (salt, share) = (keys.text("salt")?, Share::read(&mut keys, "share")?);
            keys.finish()?;
            let salt =
                salt.ok_or_else(|| keys.error("salt", "is missing; \"\" names those without one"))?;
            let share =
                share.ok_or_else(|| keys.error("share", "is missing; write 25% or 4GiB, say"))?;
            if tenants.insert(Owner::tenant_id(salt.as_bytes()) as u32, share).is_some() {
                return Err(keys.error("salt", "has a share already; keep one"));
            }
        }
        Ok((each.is_some() || !tenants.is_empty()).then_some(Self { each, tenants }))
    }

    /// The bytes of each tenant, and of those that are named, in a tier of this `capacity`.
    pub fn resolve(&self, capacity: u64) -> Result<(u64, BTreeMap<u32, u64>)> {
        let bytes = |share: Share| share.of(capacity);
        let named: BTreeMap<_, _> = self.tenants.iter().map(|(id, it)| (*id, bytes(*it))).collect();
        let each = self.each.map_or(0, bytes);
        match named.values().fold(each, |sum, share| sum.saturating_add(*share)) {
            sum if sum > capacity => Err(Error::config(format!(
                "quotas: the shares add up to {}, and the capacity is {}; lower some",
                show_size(sum),
                show_size(capacity)
            ))),
            _ => Ok((each, named)),
        }
    }
}
