//! From YAML to a tree of values. Whoever reads a key knows its type, so no spelling is lost here.

use std::fmt;

use kvrack_backend::{Error, Result};
use serde::de::{
    Deserialize, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor,
};
use serde_json::Value;
use serde_saphyr::{Error as YamlError, NonFiniteFloatPolicy, budget::BudgetBreach};

use super::limits::{MAX_BYTES, MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MANY};

/// Any YAML value.
pub fn parse(text: &str) -> Result<Value> {
    let read = || {
        let mut value = serde_saphyr::from_str_with_options(text, options())?;
        serde_saphyr::with_deserializer_from_str_with_options(text, options(), |again| {
            Spelling(&mut value).deserialize(again)
        })?;
        Ok(value)
    };
    read().map_err(|error: YamlError| {
        let problem = Error::config(problem(&error));
        match error.location() {
            Some(at) => problem.context(format_args!("line {}", at.line())),
            None => problem,
        }
    })
}

fn options() -> serde_saphyr::Options {
    serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_nodes: MAX_VALUES,
            max_total_scalar_bytes: MAX_BYTES,
            enforce_alias_anchor_ratio: false,
        },
        // `no`, `007` and `.inf` are text.
        strict_booleans: true,
        leading_zero_numbers_as_strings: true,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        reject_unsupported_tags: true,
        with_snippet: false,
    }
}

fn problem(error: &YamlError) -> String {
    match error {
        YamlError::AliasError { error, .. } => problem(error),
        YamlError::Budget { breach: BudgetBreach::Depth { .. }, .. }
        | YamlError::AliasReplayStackDepthExceeded { .. } => TOO_DEEP.into(),
        YamlError::Budget { .. } | YamlError::AliasReplayLimitExceeded { .. } => TOO_MANY.into(),
        YamlError::DuplicateMappingKey { key, .. } => {
            format!("the key {:?} is given twice; keep one", key.as_deref().unwrap_or_default())
        }
        YamlError::MultipleDocuments { .. } => "a second document starts; keep one".into(),
        YamlError::UnknownAnchor { .. } => {
            "an alias has no anchor; quote a value that starts with *".into()
        }
        YamlError::UnsupportedTag { .. } => {
            "a tag is unknown; quote a value that starts with !".into()
        }
        YamlError::ExternalMessage { msg, .. } if msg.contains("recursion") => TOO_DEEP.into(),
        YamlError::ExternalMessage { msg, .. } => {
            format!("{msg}; check the indentation (spaces only), brackets and quotes")
        }
        _ => {
            "this is not plain YAML; write keys with text and lists, and quote a long number".into()
        }
    }
}

/// A second reading, which turns a number back into its text where the two differ: `1.10` or `0xbeef`
/// may be a salt or a password. The parser gives a scalar's text only when it is asked for text.
struct Spelling<'a>(&'a mut Value);

impl<'de> DeserializeSeed<'de> for Spelling<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, again: D) -> Result<(), D::Error> {
        let read = match self.0 {
            Value::Array(_) | Value::Object(_) => return again.deserialize_any(self),
            Value::Number(number) => number.to_string(),
            // What the parser makes of `12e345`.
            Value::String(text) if text.ends_with(".inf") => text.clone(),
            _ => return IgnoredAny::deserialize(again).map(drop),
        };
        let written = String::deserialize(again)?;
        if written != read {
            *self.0 = written.into();
        }
        Ok(())
    }
}

impl<'de> Visitor<'de> for Spelling<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("what the first reading found")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut again: A) -> Result<(), A::Error> {
        for item in self.0.as_array_mut().into_iter().flatten() {
            again.next_element_seed(Spelling(item))?;
        }
        again.next_element::<IgnoredAny>().map(drop)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut again: A) -> Result<(), A::Error> {
        while let Some(key) = again.next_key::<String>()? {
            again.next_value_seed(Spelling(self.0.get_mut(key).unwrap_or(&mut Value::Null)))?;
        }
        Ok(())
    }
}
