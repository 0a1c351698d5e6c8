//! One request of a trace in the Mooncake format.

use std::{fmt, time::Duration};

use kvrack_backend::{Error, Result};
use serde::{
    Deserialize, Deserializer,
    de::{self, IgnoredAny, Unexpected, Visitor},
};

use super::{CHUNK_TOKENS, Request, blocks::Blocks};

const MAX_TOKENS: u64 = 16 << 20;
const FORM: &str =
    r#"write one request a line, like {"timestamp": 0, "input_length": 1024, "hash_ids": [7, 8]}"#;

/// Other keys say nothing about what is cached.
#[derive(Deserialize)]
struct Written {
    timestamp: Number,
    input_length: Number,
    /// Anything but a count of tokens is taken as 0, since few commands use it.
    #[serde(default)]
    output_length: serde_json::Value,
    hash_ids: Vec<Number>,
    /// Alibaba's traces have this key, and count their time in seconds.
    parent_chat_id: Option<IgnoredAny>,
}

pub(super) fn parse(text: &[u8], blocks: Blocks) -> Result<Request> {
    if text.iter().take(2).any(|byte| *byte == 0) {
        return Err(Error::input("has NUL bytes, as UTF-16 does; save the trace as UTF-8"));
    }
    if !text.starts_with(b"{") {
        return Err(Error::input(format!("not a JSON object; {FORM}")));
    }
    let written: Written = serde_json::from_slice(text).map_err(|error| syntax(&error, text))?;
    let per_second = if written.parent_chat_id.is_some() { 1.0 } else { 1e3 };
    let at = Duration::try_from_secs_f64(written.timestamp.as_f64() / per_second)
        .map_err(|_| Error::input("timestamp: out of range; write milliseconds from 0"))?;
    let tokens = written.input_length.whole().and_then(|tokens| u64::try_from(tokens).ok());
    let tokens = tokens.filter(|tokens| *tokens <= MAX_TOKENS).ok_or_else(|| {
        Error::input("input_length: write a whole number of tokens, within the limit of 16 Mi")
    })?;

    // A signed hash is the same 64 bits as an unsigned one.
    let ids =
        written.hash_ids.iter().map(|id| Some(id.whole()? as u64)).collect::<Option<Vec<_>>>();
    let ids =
        ids.ok_or_else(|| Error::input("hash_ids: write whole numbers of at most 64 bits"))?;
    let output = Number::deserialize(written.output_length).map_or(0, |it| it.as_f64() as u64);
    let output_tokens = output.min(MAX_TOKENS - tokens) as usize;
    let partial_tokens = tokens as usize % CHUNK_TOKENS;
    let ids = blocks.chunk_ids(&ids, tokens as usize, output_tokens)?;
    Ok(Request { at, ids, partial_tokens, output_tokens, read: None })
}

fn syntax(error: &serde_json::Error, text: &[u8]) -> Error {
    if text.windows(3).any(|bytes| bytes == b"}\r{") {
        return Error::input("its lines end in CR alone; save the trace with LF or CRLF");
    }
    if error.is_eof() {
        return Error::input(format!("the request is cut short; {FORM}"));
    }
    // The parser counts lines within this one, and may quote megabytes of it.
    let message = error.to_string();
    let problem = message.rsplit_once(" at line ").map_or(&*message, |(problem, _)| problem);
    let place =
        if error.line() == 1 { format!("column {}: ", error.column()) } else { String::new() };
    Error::input(format!("{place}{problem:.120}; {FORM}"))
}

/// A number as data tools write it: `7`, `7.0` or `"7"`.
#[derive(Clone, Copy)]
enum Number {
    Signed(i64),
    Unsigned(u64),
    Float(f64),
}

impl Number {
    fn as_f64(self) -> f64 {
        match self {
            Self::Signed(number) => number as f64,
            Self::Unsigned(number) => number as f64,
            Self::Float(number) => number,
        }
    }

    fn whole(self) -> Option<i128> {
        /// From here on, floats have lost digits, and two ids could read as one.
        const INEXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
        match self {
            Self::Signed(number) => Some(number.into()),
            Self::Unsigned(number) => Some(number.into()),
            Self::Float(it) => (it.fract() == 0.0 && it.abs() < INEXACT).then_some(it as i128),
        }
    }
}

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NumberVisitor)
    }
}

struct NumberVisitor;

impl Visitor<'_> for NumberVisitor {
    type Value = Number;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number")
    }

    fn visit_i64<E>(self, number: i64) -> Result<Number, E> {
        Ok(Number::Signed(number))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Number, E> {
        Ok(Number::Unsigned(number))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Number, E> {
        Ok(Number::Float(number))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Number, E> {
        let text = text.trim();
        text.parse()
            .map(Number::Unsigned)
            .or_else(|_| text.parse().map(Number::Signed))
            .or_else(|_| text.parse().map(Number::Float))
            .map_err(|_| E::invalid_value(Unexpected::Other("text"), &self))
    }
}
