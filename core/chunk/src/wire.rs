//! A chain as bytes, for the socket and for an engine's plans.

use std::sync::Arc;

use kvrack_backend::{Error, Key, Result};

use crate::{
    chain::Chain,
    hash::Owner,
    header::take,
    namespace::{Group, MAX_GROUPS, MAX_RANKS, MAX_TOKENS, Namespace, is_transient},
};

/// Is added to the window of a local group. No window is that long.
const LOCAL: u32 = 1 << 31;
/// Is added to the number of groups of a transient namespace. A server that would write such chunks
/// to a disk therefore refuses the chain.
const TRANSIENT: u16 = 1 << 15;

/// The chain as bytes, for another process. The namespace's fields and the node are left out.
pub fn encode(chain: &Chain) -> Vec<u8> {
    let Namespace { root, owner, chunk_tokens, groups, .. } = &chain.namespace;
    let (group, rank) = chain.part.unwrap_or_default();
    let flags = u8::from(chain.linked)
        | u8::from(chain.part.is_some()) << 1
        | u8::from(chain.is_handover) << 2;
    let count = groups.len() as u16 | if is_transient(root) { TRANSIENT } else { 0 };
    let mut bytes = Vec::with_capacity(128 + 32 * chain.len());
    bytes.extend(root.as_bytes());
    bytes.extend([owner.model, owner.tenant].map(u64::to_le_bytes).as_flattened());
    bytes.extend((*chunk_tokens as u32).to_le_bytes());
    bytes.extend([flags, group]);
    bytes.extend([rank, count].map(u16::to_le_bytes).as_flattened());
    for group in groups.iter() {
        let local = if group.is_local { LOCAL } else { 0 };
        bytes.extend((group.window.unwrap_or(0) as u32 | local).to_le_bytes());
        bytes.extend(group.ranks.to_le_bytes());
    }
    chain.keys.iter().for_each(|key| bytes.extend(key.as_bytes()));
    bytes
}

/// The chain that [`encode`] gave these bytes for.
pub fn decode(bytes: &[u8]) -> Result<Chain> {
    read(bytes).ok_or_else(|| Error::input(format!("these {} bytes are no chain", bytes.len())))
}

fn read(mut rest: &[u8]) -> Option<Chain> {
    let rest = &mut rest;
    let root = Key::new(take(rest)?);
    let owner =
        Owner { model: u64::from_le_bytes(take(rest)?), tenant: u64::from_le_bytes(take(rest)?) };
    let chunk_tokens = u32::from_le_bytes(take(rest)?) as usize;
    let ([flags, group], rank) = (take(rest)?, u16::from_le_bytes(take(rest)?));
    let count = u16::from_le_bytes(take(rest)?) & !TRANSIENT;
    let read_group = |_| {
        let word = u32::from_le_bytes(take(rest)?);
        let window = Some((word & !LOCAL) as usize).filter(|window| *window > 0);
        let is_local = word > LOCAL;
        let ranks = u16::from_le_bytes(take(rest)?);
        (1..=MAX_RANKS).contains(&ranks.into()).then_some(Group { window, is_local, ranks })
    };
    let groups: Arc<[Group]> = (0..count).map(read_group).collect::<Option<_>>()?;
    let (keys, []) = rest.as_chunks() else { return None };
    let is_valid = chunk_tokens > 0
        && keys.len().max(1).saturating_mul(chunk_tokens) <= MAX_TOKENS
        && groups.len() <= MAX_GROUPS
        && rank < groups.get(usize::from(group))?.ranks;
    let namespace = Namespace { root, owner, chunk_tokens, groups, fields: Arc::default() };
    let keys = keys.iter().copied().map(Key::new).collect();
    let part = (flags & 2 != 0).then_some((group, rank));
    let (linked, is_handover) = (flags & 1 != 0, flags & 4 != 0);
    is_valid.then_some(Chain { namespace, keys, linked, part, is_handover, node: None })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_comes_back_from_its_bytes_and_no_change_to_them_panics() {
        let namespace = Namespace::builder("m").chunk_tokens(1).group(None, 2).group(Some(1), 3);
        let whole = namespace.local_group(4, 1).build().unwrap().chain(&[1, 2]).unwrap();
        let handover = whole.namespace().transient(b"1").chain(&[3]).unwrap().for_handover();
        assert!(decode(&encode(&handover)).unwrap().is_handover());
        for chain in [whole.part(1, 2).unwrap(), whole, handover] {
            let (bytes, back) = (encode(&chain), decode(&encode(&chain)).unwrap());
            assert_eq!(
                (encode(&back), back.keys(), back.groups()),
                (bytes.clone(), chain.keys(), chain.groups())
            );
            for at in 0..bytes.len() {
                let mut changed = bytes.clone();
                changed[at] ^= 0xff;
                let chains = [decode(&changed), decode(&bytes[..at])].into_iter().flatten();
                chains.for_each(|chain| {
                    assert!(chain.shard().ranks > 0 && !chain.groups().is_empty())
                });
            }
        }
    }
}
