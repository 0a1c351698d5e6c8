//! A generated workload: people chatting with a few assistants, each turn resending the last.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;

use super::{CHUNK_TOKENS, Request};

const ASSISTANTS: u64 = 8;
const CONTEXT_CHUNKS: usize = 256;
const MEAN_MS_BETWEEN_CHATS: f64 = 2_000.0;
const MEAN_MS_BETWEEN_TURNS: f64 = 45_000.0;
const CHANCE_OF_ANOTHER_TURN: f64 = 0.8;
const CHANCE_OF_A_DOCUMENT: f64 = 0.15;

/// An endless series of requests, the same for the same seed.
pub(crate) struct Chat {
    seed: u64,
    rng: Rng,
    next_chat_ms: u64,
    /// The history of each open chat, by the time of its next turn and its last id.
    open: BTreeMap<(u64, u64), Vec<u64>>,
}

impl Chat {
    pub(crate) fn new(seed: u64) -> Self {
        Self { seed, rng: Rng::with_seed(seed), next_chat_ms: 0, open: BTreeMap::new() }
    }

    fn next_turn(&mut self) -> (u64, Vec<u64>) {
        if let Some(due) = self.open.first_entry().filter(|it| it.key().0 <= self.next_chat_ms) {
            return (due.key().0, due.remove());
        }
        let now_ms = self.next_chat_ms;
        self.next_chat_ms += self.pause_ms(MEAN_MS_BETWEEN_CHATS);
        (now_ms, self.system_prompt())
    }

    fn system_prompt(&mut self) -> Vec<u64> {
        // The lower of two draws makes some assistants more popular than others.
        let assistant = self.rng.u64(..ASSISTANTS).min(self.rng.u64(..ASSISTANTS));
        let id = self.seed.wrapping_mul(ASSISTANTS).wrapping_add(assistant);
        vec![id; 1 + assistant as usize % 4]
    }

    fn pause_ms(&mut self, mean: f64) -> u64 {
        (-mean * (1.0 - self.rng.f64()).ln()) as u64
    }
}

impl Iterator for Chat {
    type Item = Request;

    fn next(&mut self) -> Option<Request> {
        let (now_ms, mut ids) = self.next_turn();
        let added = if self.rng.f64() < CHANCE_OF_A_DOCUMENT { 8..40 } else { 1..4 };
        ids.extend((0..self.rng.u32(added)).map(|_| self.rng.u64(..)));
        ids.truncate(CONTEXT_CHUNKS);
        if ids.len() < CONTEXT_CHUNKS && self.rng.f64() < CHANCE_OF_ANOTHER_TURN {
            let due_ms = now_ms + self.pause_ms(MEAN_MS_BETWEEN_TURNS);
            self.open.insert((due_ms, *ids.last()?), ids.clone());
        }
        let at = Duration::from_millis(now_ms);
        Some(Request { at, ids, partial_tokens: 0, output_tokens: CHUNK_TOKENS, read: None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_fixes_the_workload_and_time_runs_forward() {
        let requests = |seed| Chat::new(seed).take(500).collect::<Vec<_>>();
        assert_eq!(requests(1), requests(1));
        assert_ne!(requests(1), requests(2));
        assert!(requests(1).is_sorted_by_key(|request| request.at));
    }
}
