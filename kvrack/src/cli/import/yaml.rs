//! Reads LMCache's YAML, and shows a config as the YAML that a person would write.

use std::fmt;

use kvrack_backend::{Error, Result};
use kvrack_manager::config::parse_yaml;
use serde::Serialize;
use serde_json::{Value, json};

const SEPARATORS: [char; 3] = [':', '=', ' '];

/// Refuses the slips that YAML takes for odd keys. These are never shown: `{token:abc}` holds a
/// secret, and so does what follows the comma of `{token: a,b c}`.
pub(super) fn parse(text: &str) -> Result<Value> {
    let value = parse_yaml(text)?;
    let Some(key) = odd_key(&value) else { return Ok(value) };
    let line_with = |fits: &dyn Fn(&str) -> bool| 1 + text.lines().position(fits).unwrap_or(0);
    Err(Error::config(if key.starts_with('\\') {
        let line = line_with(&|line| line.trim_end().ends_with('\\'));
        format!("line {line}: YAML needs no backslash to go on in line {}; remove it", line + 1)
    } else {
        let start = key.split(SEPARATORS).next().unwrap_or(key);
        let line = line_with(&|line| line.contains(start));
        format!("line {line}: write `key: value`, with colon and space; quote a value with a comma")
    }))
}

fn odd_key(value: &Value) -> Option<&str> {
    value.as_object()?.iter().find_map(|(key, item)| match key.trim() {
        key if key.contains(SEPARATORS) || key.starts_with('\\') => Some(key),
        "extra_config" => odd_key(item),
        _ => None,
    })
}

#[derive(Serialize)]
pub(super) struct Document(pub(super) Value);

impl fmt::Display for Document {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        lines(&self.0).iter().try_for_each(|line| writeln!(f, "{line}"))
    }
}

/// For an option that takes either.
pub(super) fn one_or_list(items: &[impl Serialize]) -> Value {
    if let [one] = items { json!(one) } else { json!(items) }
}

fn lines(value: &Value) -> Vec<String> {
    let mut all = Vec::new();
    match value {
        Value::Object(map) => {
            for (key, value) in map {
                if value.is_object() || value.is_array() {
                    all.push(format!("{key}:"));
                    all.extend(lines(value).iter().map(|line| format!("  {line}")));
                } else {
                    all.push(format!("{key}: {}", scalar(value)));
                }
            }
        }
        Value::Array(items) => {
            for (index, line) in items.iter().flat_map(|item| lines(item).into_iter().enumerate()) {
                all.push(format!("{} {line}", if index == 0 { '-' } else { ' ' }));
            }
        }
        other => all.push(scalar(other)),
    }
    all
}

/// Text stays bare where it reads back as itself. JSON's quoting is YAML's too.
fn scalar(value: &Value) -> String {
    let is_simple = |c: char| c.is_ascii_alphanumeric() || "/._-".contains(c);
    let reads_back = |text| parse_yaml(text).is_ok_and(|it| it == *value);
    match value.as_str() {
        Some(text) if text.chars().all(is_simple) && reads_back(text) => text.to_owned(),
        _ => value.to_string(),
    }
}
