//! Works out which chunks each request of a trace generates.
//!
//! A trace gives only the length of a reply. The next turn of the conversation repeats the reply,
//! so the first new ids of that turn are taken for it.

use std::collections::HashMap;

use fastrand::Rng;

use crate::cli::trace::{CHUNK_TOKENS, Request};

/// For each request, the ids of the chunks that its reply fills.
pub(super) fn replies<'a>(requests: impl Iterator<Item = &'a Request>) -> Vec<Vec<u64>> {
    // A number for each distinct chunk, by its parent's number and its id.
    let mut numbers: HashMap<(Option<usize>, u64), usize> = HashMap::new();
    // The latest request that ends in each chunk, until its next turn is found.
    let mut open_turns: HashMap<Option<usize>, usize> = HashMap::new();
    let mut replies: Vec<Vec<u64>> = Vec::new();
    let mut rng = Rng::with_seed(0);
    for request in requests {
        let (mut last, mut new_ids) = (None, &request.ids[..]);
        while let [id, rest @ ..] = new_ids
            && let Some(&number) = numbers.get(&(last, *id))
        {
            (last, new_ids) = (Some(number), rest);
        }
        if let Some(turn) = open_turns.remove(&last).filter(|_| last.is_some()) {
            replies[turn].iter_mut().zip(new_ids).for_each(|(reply, id)| *reply = *id);
        }
        for id in new_ids {
            let number = numbers.len();
            numbers.insert((last.replace(number), *id), number);
        }
        open_turns.insert(last, replies.len());
        // What no later turn repeats keeps these random ids, and never hits.
        let chunks = (request.partial_tokens + request.output_tokens) / CHUNK_TOKENS;
        replies.push((0..chunks).map(|_| rng.u64(..)).collect());
    }
    replies
}
