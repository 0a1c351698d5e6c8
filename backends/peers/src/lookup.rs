//! Finds the members that hold some keys, and tells them when a lookup has hit those.

use std::sync::Arc;

use futures_util::future::join_all;
use kvrack_backend::{Key, Result, peers::Holding};

use crate::{
    connection::invalid,
    directory::{Directory, stem_of},
    fleet::Fleet,
    member::Member,
    protocol::{Request, decode_holdings},
};

/// Of chunks that several members hold, each in turn is read for this many bytes.
const STRIPE: usize = 4 << 20;

/// Members, each with some positions in a list of keys.
pub(crate) type Shares = Vec<(Arc<Member>, Vec<usize>)>;

/// Sorts the positions of a list by their members.
pub(crate) fn by_member(members: impl IntoIterator<Item = Option<Arc<Member>>>) -> Shares {
    let mut shares = Shares::new();
    for (at, member) in members.into_iter().enumerate().filter_map(|(at, it)| Some((at, it?))) {
        match shares.iter_mut().rfind(|(known, _)| Arc::ptr_eq(known, &member)) {
            Some((_, positions)) => positions.push(at),
            None => shares.push((member, vec![at])),
        }
    }
    shares
}

/// Asks who has each key, and remembers whom to read it from. A member that fails has nothing. An
/// error is the directory's.
///
/// A member may answer this and still break off reads, so those to `avoid` are chosen only where no
/// other has the copy.
pub(crate) async fn locate(
    fleet: &Fleet,
    keys: &[Key],
    avoid: &[Arc<Member>],
) -> Result<Vec<Option<Holding>>> {
    let mut asked = match &fleet.directory {
        Some(directory) => hinted(fleet, directory, keys).await?,
        None => {
            fleet.members.others().into_iter().map(|it| (it, (0..keys.len()).collect())).collect()
        }
    };
    asked.retain(|(member, _)| member.is_worth_asking());
    let answers =
        join_all(asked.iter().map(|(member, positions)| {
            ask(member, positions.iter().map(|at| keys[*at]).collect())
        }))
        .await;

    let mut copies = vec![Vec::new(); keys.len()];
    for ((member, positions), answer) in asked.iter().zip(answers) {
        for (at, holding) in positions.iter().zip(answer) {
            copies[*at].extend(holding.map(|holding| (member, holding)));
        }
    }
    let mut bytes = 0;
    let is_avoided = |member: &Arc<Member>| avoid.iter().any(|it| Arc::ptr_eq(it, member));
    let choose = |mut copies: Vec<(&Arc<Member>, Holding)>| {
        // The greatest header is that of the copy which has outlasted the most clears.
        let latest = copies.iter().map(|(_, it)| it.header.as_bytes()).max()?.to_vec();
        copies.retain(|(_, it)| it.header.as_bytes() == latest);
        if copies.iter().any(|(member, _)| !is_avoided(member)) {
            copies.retain(|(member, _)| !is_avoided(member));
        }
        let (member, holding) = copies.swap_remove(bytes / STRIPE % copies.len());
        bytes += holding.len;
        Some((member.clone(), holding))
    };
    let (members, holdings): (Vec<_>, _) =
        copies.into_iter().map(choose).map(Option::unzip).unzip();
    fleet.remember(keys.iter().copied().zip(members));
    Ok(holdings)
}

async fn hinted(fleet: &Fleet, directory: &Directory, keys: &[Key]) -> Result<Shares> {
    let chunks: Vec<_> = keys.chunk_by(|a, b| stem_of(a) == stem_of(b)).collect();
    let stems: Vec<_> = chunks.iter().map(|ranks| stem_of(&ranks[0])).collect();
    let members =
        directory.holders(&stems).await?.into_iter().map(|it| Some(fleet.members.at(&it?)));
    Ok(by_member(chunks.iter().zip(members).flat_map(|(ranks, member)| vec![member; ranks.len()])))
}

async fn ask(member: &Arc<Member>, keys: Vec<Key>) -> Vec<Option<Holding>> {
    let count = keys.len();
    let Ok(answer) = member.ask(&Request::Holdings(keys), member.local.deadlines.answer).await
    else {
        return Vec::new();
    };
    // A host learns only from the first answer that a member is itself.
    let holdings = decode_holdings(&answer, count).filter(|_| !member.is_this_host());
    holdings.unwrap_or_else(|| {
        member.fail(&invalid("its list of holdings is malformed"));
        Vec::new()
    })
}

/// Without this a holder would evict the chunks that only other hosts use.
pub(crate) async fn report_use(fleet: &Fleet, chain: Vec<Key>, used: Vec<Key>) {
    let holders = by_member(fleet.holders(&used));
    let request = Request::Use { chain, used };
    join_all(
        holders.iter().map(|(member, _)| member.ask(&request, fleet.local.deadlines.progress)),
    )
    .await;
}
