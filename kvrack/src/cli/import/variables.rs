//! Finds `LMCACHE_NAME=value` in a `.env` file or a script, and runs and expands nothing.
//!
//! The readers of `.env` files disagree with each other, so this takes only what they agree on.

use kvrack_backend::{Error, Result};

use super::setting::{PREFIX, Setting};

/// What may follow an assignment in a script, without being taken for more of its value.
const COMMANDS: [&str; 7] = ["export ", "&&", "exec ", "vllm ", "python ", "python3 ", "lmcache "];

/// Every assignment outside a comment, whatever leads up to it: `export`, `-e`, `ENV`.
pub(super) fn find(text: &str, file: &str) -> Result<Vec<Setting>> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let (mut found, mut rest, mut line) = (Vec::new(), text.as_str(), 1);
    let mut before = '\n';
    while let Some(next) = rest.chars().next() {
        let assigned = if is_in_name(before) { None } else { assignment(rest) };
        let after = match assigned {
            Some((name, written)) if name.starts_with(PREFIX) => {
                let origin = format!("{file}: line {line}");
                let (value, after) = value(written, before)
                    .map_err(|problem| Error::config(format!("{origin}: {name}: {problem}")))?;
                found.push(Setting { name: name.to_owned(), origin, value: value.into() });
                after
            }
            _ if next == '#' && before.is_whitespace() => &rest[first_line(rest).len()..],
            _ => &rest[next.len_utf8()..],
        };
        line += rest[..rest.len() - after.len()].matches('\n').count();
        (rest, before) = (after, next);
    }
    Ok(found)
}

/// The name that `text` starts with, and what follows its `=`.
fn assignment(text: &str) -> Option<(&str, &str)> {
    let (name, rest) = text.split_at(text.find(|c| !is_in_name(c)).filter(|end| *end > 0)?);
    Some((name, skip_blanks(rest).strip_prefix('=')?))
}

/// The value that `text` starts with, and what follows it. `before` is the character before the
/// name, since a quote may enclose the whole assignment.
fn value(text: &str, before: char) -> Result<(String, &str), &'static str> {
    if matches!(before, '"' | '\'') {
        return quoted(text, before);
    }
    let start = skip_blanks(text);
    let (value, rest) = match start.chars().next() {
        Some(quote @ ('"' | '\'')) => quoted(&start[1..], quote)?,
        Some('{') => {
            let end = first_line(start).rfind('}').ok_or("has no } on its line; quote it")?;
            (start[..=end].to_owned(), &start[end + 1..])
        }
        _ if start.len() < text.len() && ends_value(start) => (String::new(), text),
        _ => {
            let (word, rest) = start.split_at(start.find([' ', '\t', '\n']).unwrap_or(start.len()));
            (word.trim_end_matches([';', '\\']).to_owned(), rest)
        }
    };
    match ends_value(skip_blanks(rest)) {
        true => Ok((value, rest)),
        false => Err("more text follows its value; put the whole value in quotes, alone on a line"),
    }
}

/// Whether `text` starts with what may follow a value: a comment, a flag, a command or an assignment.
fn ends_value(text: &str) -> bool {
    text.is_empty()
        || text.starts_with(['\n', '#', '\\', ';'])
        || text.strip_prefix('-').is_some_and(|flag| !flag.starts_with(char::is_numeric))
        || COMMANDS.iter().any(|command| text.starts_with(command))
        || assignment(text).is_some()
}

/// The text up to the closing `quote`, and what follows that.
fn quoted(text: &str, quote: char) -> Result<(String, &str), &'static str> {
    let (mut value, mut chars) = (String::new(), text.chars());
    loop {
        match chars.next().ok_or("its quote is never closed; close it")? {
            c if c == quote => return Ok((value, chars.as_str())),
            '\\' if quote == '"' && chars.as_str().starts_with(['"', '\\', '$', '`', '\n']) => {
                value.extend(chars.next().filter(|escaped| *escaped != '\n'));
            }
            c => value.push(c),
        }
    }
}

fn first_line(text: &str) -> &str {
    text.lines().next().unwrap_or_default()
}

fn skip_blanks(text: &str) -> &str {
    text.trim_start_matches([' ', '\t'])
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}
