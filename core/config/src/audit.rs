//! A tier's `audit` key.

use std::path::Path;

use kvrack_backend::{Error, Options, Result, did_you_mean};
use serde_json::{Value, json};

use kvrack_audit::{AuditConfig, Operation};

/// Reads a section, a path alone, or `false`.
pub(super) fn read(section: &str, value: &Value, base_dir: &Path) -> Result<Option<AuditConfig>> {
    const FIX: &str = "name a file, as in `audit: {path: audit.jsonl}`";
    let short = json!({"path": value});
    match Options::new(section, &short, base_dir)?.bool("path", false) {
        Ok(false) => return Ok(None),
        Ok(true) => return Err(Error::config(format!("{section}: {FIX}"))),
        Err(_) => {}
    }
    let mut keys = Options::new(section, if value.is_string() { &short } else { value }, base_dir)?;
    let (path, exclude) = (keys.path("path")?, keys.raw("exclude")?);
    let read_back = keys.bool("read_back", false)?;
    keys.finish()?;
    Ok(Some(AuditConfig {
        path: path.ok_or_else(|| keys.error("path", format!("is missing; {FIX}")))?,
        exclude: operations(exclude).map_err(|problem| keys.error("exclude", problem))?,
        read_back,
    }))
}

/// A list of names, or one text with commas, which suits a variable.
fn operations(value: Option<&Value>) -> Result<Vec<String>, String> {
    let words: Option<Vec<_>> = match value {
        None => Some(Vec::new()),
        Some(Value::Array(items)) => items.iter().map(Value::as_str).collect(),
        Some(other) => other.as_str().map(|text| text.split(',').collect()),
    };
    let known: Vec<_> = Operation::calls().map(Operation::name).collect();
    let check = |word: &str| match word.trim().to_lowercase() {
        name if known.contains(&name.as_str()) => Ok(name),
        name => Err(format!("{word:?} is no operation; {}", did_you_mean(&name, &known))),
    };
    words.ok_or("write a list of operations, such as [contains]")?.into_iter().map(check).collect()
}
