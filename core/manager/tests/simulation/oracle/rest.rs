//! With no faults and no clients, every tier becomes ready and nothing has leaked.

use kvrack_manager::{Status, TierState};

use super::Owned;
use crate::{catalog::CATALOG, tally::Count, world::World};

pub(crate) fn check_at_rest(world: &mut World, status: &Status) {
    let tier = |owned: Owned| status.tiers.iter().find(|tier| tier.name == owned.name());
    for tier in &status.tiers {
        let name = &tier.name;
        assert_eq!(tier.state, TierState::Ready, "{name} has not healed");
        assert_eq!((tier.queued_chunks, tier.queued_bytes), (0, 0), "{name} has queued writes");
    }
    assert_eq!(status.leases, 0, "a lease has leaked");
    let cached = tier(Owned::Ram).map_or(0, |ram| ram.used_bytes);
    assert_eq!(status.pool.used_bytes, cached, "the pool holds other buffers than RAM's");
    let records = world.disk.live.keys().filter(|key| CATALOG.find(key).is_some()).count() as u64;
    assert_eq!(
        records,
        tier(Owned::Disk).unwrap().chunks,
        "the disk's records are not the index's"
    );

    world.life.capacities.settle(status);
    super::check_status(world, status);
    world.tally.note(Count::Rest);
}
