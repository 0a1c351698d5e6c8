//! What is sent as one: a command, or a transaction.

use std::io::Write;

use kvrack_backend::{Error, ErrorKind, Key, Result};
use redis::{
    Cmd, FromRedisValue, Pipeline, RedisError, RedisWrite, Value, cluster_routing::Slot, cmd,
};

use crate::format::Head;

/// Commands on the keys of one slot. Each is safe to send twice.
pub(crate) struct Request {
    pub(crate) slot: Slot,
    pub(crate) commands: Pipeline,
}

impl Request {
    /// `name` is any key of the command's.
    pub(crate) fn one(name: &str, command: Cmd) -> Self {
        Self::of(name, [command])
    }

    /// `verb` on one or more `names`.
    pub(crate) fn on(verb: &str, names: &[String]) -> Self {
        let mut command = cmd(verb);
        command.arg(names);
        Self::one(names.first().map_or("", String::as_str), command)
    }

    /// The reply is an array with that of each command.
    pub(crate) fn transaction(name: &str, commands: impl IntoIterator<Item = Cmd>) -> Self {
        Self::of(name, [cmd("MULTI")].into_iter().chain(commands).chain([cmd("EXEC")]))
    }

    /// The outcome, from the next of a pipeline's `replies`: the first error, or else the last reply.
    pub(crate) fn outcome(
        &self,
        replies: &mut impl Iterator<Item = Value>,
    ) -> Result<Value, RedisError> {
        // All are taken, also after an error, since the next request's replies follow them.
        let own: Vec<Value> = replies.take(self.commands.len()).collect();
        own.into_iter().try_fold(Value::Nil, |_, reply| match reply {
            Value::ServerError(error) => Err(error.into()),
            reply => Ok(reply),
        })
    }

    fn of(name: &str, commands: impl IntoIterator<Item = Cmd>) -> Self {
        let mut pipeline = Pipeline::new();
        for command in commands {
            pipeline.add_command(command);
        }
        Self { slot: Slot::for_key(name), commands: pipeline }
    }
}

/// `verb` with a name and a number.
pub(crate) fn with_number(verb: &str, name: &str, number: u64) -> Cmd {
    let mut command = cmd(verb);
    command.arg(name).arg(number);
    command
}

/// `SET` of `parts` joined, for `lifetime` milliseconds. They are copied once, into room enough.
pub(crate) fn set(name: &str, parts: &[&[u8]], lifetime: Option<u64>) -> Result<Cmd> {
    let len: usize = parts.iter().map(|part| part.len()).sum();
    let mut command = Cmd::with_capacity(5, name.len() + len + 32);
    let mut value = command.arg("SET").arg(name).writer_for_next_arg();
    parts.iter().try_for_each(|part| value.write_all(part))?;
    drop(value);
    command.arg(lifetime.map(|lifetime| ("PX", lifetime)));
    Ok(command)
}

/// A reply as the type that its command promises.
pub(crate) fn parse<T: FromRedisValue>(reply: Value) -> Result<T> {
    T::from_redis_value(reply)
        .map_err(|_| Error::new(ErrorKind::Io, "the server's reply has an unknown form"))
}

/// Reads a head without its piece. An absent one is empty.
pub(crate) fn start_of(name: &str) -> Cmd {
    let mut command = with_number("GETRANGE", name, 0);
    command.arg(Head::MAX_LEN - 1);
    command
}

/// The head that a transaction found, if it began with [`start_of`] and found a sound one.
pub(crate) fn found_head(key: &Key, replies: Value) -> Option<Head> {
    match replies.as_sequence()?.first()? {
        Value::BulkString(start) => Some(Head::decode(key, start).ok()?.0),
        _ => None,
    }
}
