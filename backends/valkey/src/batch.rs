//! Many requests as one pipeline.

use std::sync::Arc;

use kvrack_backend::Result;
use redis::{Pipeline, RedisResult, Value};
use tokio::time::Instant;

use crate::{
    node::{Node, Traffic},
    request::Request,
};

/// The requests that go to one node: the index of each, and whether an `ASK` sent it there.
pub(crate) struct Batch {
    pub(crate) node: Arc<Node>,
    pub(crate) members: Vec<(usize, bool)>,
}

impl Batch {
    pub(crate) fn add(batches: &mut Vec<Self>, node: Arc<Node>, at: usize, is_asked: bool) {
        match batches.iter_mut().find(|batch| Arc::ptr_eq(&batch.node, &node)) {
            Some(batch) => batch.members.push((at, is_asked)),
            None => batches.push(Self { node, members: vec![(at, is_asked)] }),
        }
    }

    pub(crate) async fn send(
        &self,
        traffic: Traffic,
        requests: &[Request],
        deadline: Instant,
    ) -> Result<Vec<RedisResult<Value>>> {
        let joined;
        let commands = match self.members[..] {
            // A payload travels alone, and so is not copied here.
            [(at, false)] => &requests[at].commands,
            _ => {
                joined = self.join(requests);
                &joined
            }
        };
        let mut replies = self.node.send(traffic, commands, deadline).await?.into_iter();
        let outcome = |&(at, is_asked): &(usize, bool)| {
            if is_asked {
                replies.next();
            }
            requests[at].outcome(&mut replies)
        };
        Ok(self.members.iter().map(outcome).collect())
    }

    fn join(&self, requests: &[Request]) -> Pipeline {
        let mut joined = Pipeline::new();
        for &(at, is_asked) in &self.members {
            if is_asked {
                joined.cmd("ASKING");
            }
            for command in requests[at].commands.cmd_iter() {
                joined.add_command(command.clone());
            }
        }
        joined
    }
}
