//! A put to a shared tier, which sends only what the store lacks.

use std::sync::Arc;

use kvrack_backend::{Backend, Error, ErrorKind, Key, Record, Result};

use crate::{chunk::Chunk, identity::shared_key, state::State};

/// How a record came to be in a tier.
#[derive(Clone, Copy)]
pub(super) enum Put {
    Written,
    Present,
}

/// For each chunk, its record's key, and whether a record that is there can be believed.
pub(super) struct Upload(Vec<(Key, bool)>);

impl Upload {
    pub(super) fn of(state: &State, tier: usize, chunks: &[Arc<Chunk>]) -> Self {
        let known = &state.lanes[tier].known;
        let each = chunks.iter().map(|chunk| &chunk.meta);
        Self(
            each.map(|meta| (shared_key(meta.key, meta.owner), !known.was_damaged(&meta.key)))
                .collect(),
        )
    }

    pub(super) async fn send(
        self,
        backend: &dyn Backend,
        records: Vec<Record>,
    ) -> Vec<Result<Put>> {
        let found = backend.contains(self.0.iter().map(|(key, _)| *key).collect()).await;
        let (mut results, mut lacking, mut present) = (Vec::new(), Vec::new(), Vec::new());
        for ((record, (key, is_trusted)), found) in records.into_iter().zip(self.0).zip(found) {
            results.push(match found {
                Ok(len) if is_trusted && len == Some(record.payload.len()) => {
                    present.push(key);
                    Some(Ok(Put::Present))
                }
                Err(error) if error.kind() != ErrorKind::Damaged => Some(Err(error)),
                _ => {
                    lacking.push(Record { key, ..record });
                    None
                }
            });
        }
        if !present.is_empty() {
            backend.touch(present).await;
        }
        let written = if lacking.is_empty() { Vec::new() } else { backend.put(lacking).await };
        let mut written = written.into_iter().map(|result| result.map(|()| Put::Written));
        let unanswered =
            || Err(Error::new(ErrorKind::Internal, "the backend gave too few results"));
        results
            .into_iter()
            .map(|it| it.or_else(|| written.next()).unwrap_or_else(unanswered))
            .collect()
    }
}
