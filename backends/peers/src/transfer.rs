//! Reads records from their holders, from all of those at once.

use std::{io, sync::Arc};

use futures_util::future::join_all;
use kvrack_backend::{
    ErrorKind, Found, Header, Key, Read, Result,
    peers::{Holding, Mover},
};
use tokio::time::timeout;

use crate::{
    connection::{Answer, Connection, invalid},
    fleet::Fleet,
    lookup::{by_member, locate},
    member::Member,
    protocol::{Exports, Prefix, Request},
};

/// One record of a call.
struct Wanted {
    read: Read,
    /// What the buffer holds, once the record has come.
    outcome: Option<Result<Holding>>,
}

/// A member that fails costs only misses, so the manager never bypasses the others for it.
pub(crate) async fn get(fleet: &Fleet, reads: Vec<Read>) -> Vec<Result<Option<Found>>> {
    let mut all: Vec<_> = reads.into_iter().map(|read| Wanted { read, outcome: None }).collect();
    let attempts = async {
        let failed = read_missing(fleet, &mut all).await;
        // Another member may have what the remembered one has lost.
        let missing: Vec<_> =
            all.iter().filter(|it| it.outcome.is_none()).map(|it| it.read.key).collect();
        if !missing.is_empty() && locate(fleet, &missing, &failed).await.is_ok() {
            read_missing(fleet, &mut all).await;
        }
    };
    let _ = timeout(fleet.local.deadlines.call, attempts).await;
    let result = |Wanted { read, outcome }| {
        Ok(outcome.transpose()?.map(|Holding { header, len }| Found {
            header,
            buffer: read.into,
            len,
        }))
    };
    all.into_iter().map(result).collect()
}

/// Gives the members whose reads have failed.
async fn read_missing(fleet: &Fleet, all: &mut [Wanted]) -> Vec<Arc<Member>> {
    let mut missing: Vec<_> = all.iter_mut().filter(|it| it.outcome.is_none()).map(Some).collect();
    let keys: Vec<_> = missing.iter().flatten().map(|it| it.read.key).collect();
    let share = |(member, positions): (Arc<Member>, Vec<usize>)| {
        let wanted = positions.into_iter().filter_map(|at| missing[at].take()).collect();
        async move { member.judge(read_from(&member, wanted)).await.is_err().then_some(member) }
    };
    let failed = join_all(by_member(fleet.holders(&keys)).into_iter().map(share)).await;
    failed.into_iter().flatten().collect()
}

async fn read_from(member: &Member, mut wanted: Vec<&mut Wanted>) -> io::Result<()> {
    let _turn = member.transfers.acquire().await;
    if let Some(mover) = &member.local.mover {
        by_mover(member, &**mover, &mut wanted).await?;
        wanted.retain(|it| it.outcome.is_none());
    }
    if wanted.is_empty() { Ok(()) } else { by_http(member, wanted).await }
}

fn keys_of(wanted: &[&mut Wanted]) -> Vec<Key> {
    wanted.iter().map(|it| it.read.key).collect()
}

async fn by_http(member: &Member, wanted: Vec<&mut Wanted>) -> io::Result<()> {
    let (patience, request) = (member.local.deadlines.progress, Request::Records(keys_of(&wanted)));
    let (mut connection, mut answer) = timeout(patience, member.send(&request)).await??;
    connection.read_tag(&mut answer, patience).await?;
    for it in wanted {
        it.outcome = read_record(member, &mut connection, &mut answer, &mut it.read).await?;
    }
    connection.read_end(answer, patience).await?;
    member.keep(connection);
    Ok(())
}

async fn read_record(
    member: &Member,
    connection: &mut Connection,
    answer: &mut Answer,
    read: &mut Read,
) -> io::Result<Option<Result<Holding>>> {
    let (patience, mut prefix, mut header) =
        (member.local.deadlines.progress, [0; Prefix::LEN], [0; Header::MAX_LEN]);
    connection.read_exact(answer, &mut prefix, patience).await?;
    let Prefix { len, header_len } =
        Prefix::decode(prefix).ok_or_else(|| invalid("its record is malformed"))?;
    connection.read_exact(answer, &mut header[..header_len], patience).await?;
    let (fits, room) = (read.check_fits(len), read.into.bytes_mut().map_err(io::Error::other)?);
    // A payload that is too long passes through the buffer in pieces, to reach the next record.
    let step = room.len().max(1);
    for start in (0..len).step_by(step) {
        let piece =
            room.get_mut(..step.min(len - start)).ok_or_else(|| invalid("the buffer is empty"))?;
        connection.read_exact(answer, piece, patience).await?;
    }
    let holding =
        fits.and_then(|()| Ok(Holding { header: Header::new(&header[..header_len])?, len }));
    Ok((len > 0).then_some(holding))
}

/// It leaves to HTTP the records for which either side's mover has no room, or that it fails to read.
async fn by_mover(
    member: &Member,
    mover: &dyn Mover,
    wanted: &mut [&mut Wanted],
) -> io::Result<()> {
    let (patience, request) = (member.local.deadlines.progress, Request::Exports(keys_of(wanted)));
    let (mut connection, answer) = timeout(patience, member.send(&request)).await??;
    let answer = timeout(patience, connection.read_whole(answer)).await??;
    let Exports { metadata, places } = Exports::decode(&answer, wanted.len())
        .ok_or_else(|| invalid("its list of exports is malformed"))?;
    let fetch = async |it: &mut Wanted, holding: Holding, address| {
        let fetched = async {
            it.read.check_fits(holding.len)?;
            mover.fetch(&metadata, address, &mut it.read.into.bytes_mut()?[..holding.len]).await
        };
        match timeout(patience, fetched).await? {
            Ok(()) => {
                member.local.counters.moved_chunks.add(1);
                it.outcome = Some(Ok(holding));
            }
            Err(error) if error.kind() == ErrorKind::Full => {}
            Err(error) => member.note_mover_failure(&error),
        }
        io::Result::Ok(())
    };
    let mut fetches = Vec::new();
    for (it, place) in wanted.iter_mut().zip(places) {
        fetches.extend(place.map(|(holding, address)| fetch(it, holding, address)));
    }
    join_all(fetches).await.into_iter().collect::<io::Result<()>>()?;
    // Any request ends the leases of the one before it.
    let release = async {
        let answer = connection.send(&Request::Exports(Vec::new())).await?;
        connection.read_whole(answer).await
    };
    timeout(patience, release).await??;
    member.keep(connection);
    Ok(())
}
