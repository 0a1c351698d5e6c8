//! Walks the names on every primary, to list records or to remove them.

use std::collections::HashMap;

use kvrack_backend::{Cursor, Error, ErrorKind, Key, KeyFilter, Listing, Page, Purged, Result};
use redis::cmd;
use tokio::time::Instant;

use crate::{
    backend::Valkey,
    cursor::Place,
    node::Traffic,
    request::{Request, parse},
};

/// About how many names the server looks at in one step.
const STEP: usize = 512;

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
        let replies = self.router.run(Traffic::Quick, &requests, deadline).await;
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
