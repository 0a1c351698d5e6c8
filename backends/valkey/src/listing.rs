//! Walks the names on every primary, to list records or to remove them.

use std::collections::{HashMap, VecDeque};

use kvrack_backend::{Cursor, Error, ErrorKind, Key, KeyFilter, Listing, Page, Purged, Result};
use kvrack_lock::Mutex;
use redis::cmd;
use tokio::time::Instant;

use crate::{
    backend::Valkey,
    node::Lane,
    request::{Request, parse},
};

/// About how many names the server looks at in one step.
const STEP: usize = 512;
/// Nobody says when a scan is abandoned, so only the latest are remembered.
const MAX_SCANS: usize = 16;

/// What a cursor holds.
#[derive(Clone, Copy)]
struct Place {
    scan: u64,
    step: u64,
    /// The fingerprint of the primaries, among which `node` is an index.
    primaries: u64,
    node: u64,
    /// The node's own cursor.
    position: u64,
}

impl Place {
    fn of(cursor: &Cursor) -> Result<Self> {
        let numbers = match cursor.0.as_chunks() {
            ([], []) => [fastrand::u64(..), 0, 0, 0, 0],
            (&[a, b, c, d, e], []) => [a, b, c, d, e].map(u64::from_le_bytes),
            _ => return Err(Error::input("the cursor is not one of this backend's")),
        };
        let [scan, step, primaries, node, position] = numbers;
        Ok(Self { scan, step, primaries, node, position })
    }

    fn cursor(self) -> Cursor {
        let Self { scan, step, primaries, node, position } = self;
        Cursor([scan, step, primaries, node, position].map(u64::to_le_bytes).concat())
    }
}

/// For each scan under way, the step that first met each key, since `SCAN` may repeat a name.
#[derive(Default)]
pub(crate) struct Scans(Mutex<VecDeque<(u64, HashMap<Key, u64>)>>);

impl Scans {
    /// Leaves in `keys` those that no other step has met.
    fn retain_new(&self, place: Place, is_last: bool, keys: &mut Vec<Key>) -> Result<()> {
        let mut scans = self.0.lock();
        let known = scans.iter().position(|(scan, _)| *scan == place.scan);
        let mut met = match known.and_then(|at| scans.remove(at)) {
            Some((_, met)) => met,
            None if place.step == 0 => HashMap::new(),
            None => {
                return Err(Error::input("the scan has ended or was displaced; start it again"));
            }
        };
        keys.retain(|key| *met.entry(*key).or_insert(place.step) == place.step);
        if !is_last {
            scans.push_front((place.scan, met));
            scans.truncate(MAX_SCANS);
        }
        Ok(())
    }
}

impl Valkey {
    pub(crate) async fn list(&self, cursor: &Cursor, deadline: Instant) -> Result<Page> {
        let place = Place::of(cursor)?;
        let (names, next) = self.walk(place, deadline).await?;
        let heads = names.iter().filter_map(|name| self.names.parse(name).filter(|name| name.1));
        let keys: Vec<Key> = heads.map(|(key, _)| key).collect();
        let mut found = HashMap::new();
        for (key, head) in keys.iter().zip(self.whole(&keys, deadline).await) {
            match head {
                Err(error) if error.kind() != ErrorKind::Damaged => return Err(error),
                head => found.extend(head.ok().flatten().map(|head| (*key, head))),
            }
        }
        let mut keys = found.keys().copied().collect();
        self.scans.retain_new(place, next.is_none(), &mut keys)?;
        let heads = keys.iter().filter_map(|key| found.remove_entry(key));
        let listings = heads.map(|(key, head)| Listing { key, header: head.header, len: head.len });
        Ok(Page { listings: listings.collect(), next })
    }

    /// It goes by names alone, so it also removes pieces that have lost their head.
    pub(crate) async fn unlink_matches(
        &self,
        filter: KeyFilter,
        cursor: &Cursor,
        deadline: Instant,
    ) -> Result<Purged> {
        let (names, next) = self.walk(Place::of(cursor)?, deadline).await?;
        let unlink = |name: String| {
            let (key, is_head) = self.names.parse(&name)?;
            filter.matches(&key).then(|| (Request::on("UNLINK", &[name]), is_head))
        };
        let (requests, are_heads): (Vec<_>, Vec<_>) = names.into_iter().filter_map(unlink).unzip();
        let replies = self.router.run(Lane::Quick, &requests, deadline).await;
        let count =
            |(reply, is_head): (Result<_>, bool)| Ok(parse::<u64>(reply?)? * u64::from(is_head));
        Ok(Purged {
            count: replies.into_iter().zip(are_heads).map(count).sum::<Result<_>>()?,
            next,
        })
    }

    /// One step's names, and where the next step starts.
    async fn walk(&self, place: Place, deadline: Instant) -> Result<(Vec<String>, Option<Cursor>)> {
        let topology = self.router.topology(place.step == 0, deadline).await?;
        let primaries = topology.fingerprint();
        let is_same = place.step == 0 || place.primaries == primaries;
        let Some(node) = topology.primaries.get(place.node as usize).filter(|_| is_same) else {
            return Err(Error::new(
                ErrorKind::Io,
                "the cluster changed during a scan; start it again",
            ));
        };
        let mut scan = cmd("SCAN");
        scan.arg(place.position).arg("MATCH").arg(self.names.pattern()).arg("COUNT").arg(STEP);
        let (position, names): (u64, Vec<Vec<u8>>) = parse(node.ask(&scan, deadline).await?)?;
        let node = place.node + u64::from(position == 0);
        let next = Place { step: place.step + 1, primaries, node, position, ..place };
        let names = names.into_iter().filter_map(|name| String::from_utf8(name).ok());
        Ok((names.collect(), (node < topology.primaries.len() as u64).then(|| next.cursor())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_the_server_repeats_is_listed_once_also_if_a_step_is_retried() {
        let (scans, start) = (Scans::default(), Place::of(&Cursor::default()).unwrap());
        let step = |step, is_last, keys: &[u8]| {
            let mut keys = keys.iter().map(|byte| Key::new([*byte; 32])).collect();
            scans.retain_new(Place { step, ..start }, is_last, &mut keys).unwrap();
            keys.iter().map(|key| key.as_bytes()[0]).collect::<Vec<_>>()
        };
        assert_eq!(step(0, false, &[1, 2]), [1, 2]);
        assert_eq!(step(1, false, &[2, 3]), [3]);
        assert_eq!(step(1, false, &[2, 3]), [3]);
        assert_eq!(step(2, true, &[1, 3, 4]), [4]);
        assert!(scans.0.lock().is_empty());
    }
}
