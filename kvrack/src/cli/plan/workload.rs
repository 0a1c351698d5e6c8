//! A whole trace in memory, with each distinct chunk numbered and hashed once.

use std::{collections::HashMap, ops::Range, time::Duration};

use kvrack_backend::{Error, Key, Result};
use kvrack_manager::{
    Namespace,
    service::{Simulation, chain_after},
};

use crate::cli::{output::count, progress::Progress, trace::Request};

/// Numbers and places are of 32 bits, and the last value is left to mean none.
const MAX_CHUNKS: usize = u32::MAX as usize - 1;

#[derive(Default)]
pub(crate) struct Workload {
    /// The key of each distinct chunk, by its number.
    pub(crate) keys: Vec<Key>,
    /// The numbers of all requests' chunks, end to end.
    pub(crate) chunks: Vec<u32>,
    /// When each request came, and its places in `chunks`.
    pub(crate) requests: Vec<(Duration, Range<usize>)>,
    /// The tokens of each request's prompt and reply.
    lengths: Vec<(u32, u32)>,
}

impl Workload {
    pub(crate) fn read(requests: impl Iterator<Item = Result<Request>>) -> Result<Self> {
        let namespace = Namespace::builder("kvrack-plan").build()?;
        let (mut workload, mut progress) = (Self::default(), Progress::new("reading"));
        let mut numbers = HashMap::new();
        for request in requests {
            let (request, Self { keys, chunks, requests, lengths }) = (request?, &mut workload);
            lengths.push(request.lengths());
            let Request { at, ids, read, .. } = request;
            let (start, mut parent) = (chunks.len(), None);
            if start + ids.len() > MAX_CHUNKS {
                let fix = format!("give --requests {}", requests.len());
                return Err(Error::input(format!("the trace asks for over 4 Gi chunks; {fix}")));
            }
            for id in &ids {
                let Some(&number) = numbers.get(&(parent, *id)) else { break };
                chunks.push(number);
                parent = Some(number);
            }
            let new = &ids[chunks.len() - start..];
            let chain = chain_after(&namespace, parent.map(|it: u32| keys[it as usize]), new)?;
            for (id, key) in new.iter().zip(chain.keys()) {
                let number = keys.len() as u32;
                numbers.insert((parent.replace(number), *id), number);
                keys.push(*key);
                chunks.push(number);
            }
            requests.push((at, start..chunks.len()));
            progress.update(read, || format!("{} requests", count(requests.len() as u64)));
        }
        Ok(workload)
    }

    /// Has `tier` serve the request with this number, and gives its hits.
    pub(crate) fn serve(&self, request: usize, tier: &mut Simulation<'_>) -> usize {
        let ((at, places), (prompt, output)) = (&self.requests[request], self.lengths[request]);
        let chunks = &self.chunks[places.clone()];
        let hits = tier.serve(chunks, *at);
        chunks.last().into_iter().for_each(|last| tier.answer(*last, prompt, output));
        hits
    }
}
