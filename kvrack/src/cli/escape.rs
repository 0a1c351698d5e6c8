//! Makes names, paths and messages safe to show, since they come from files and plugins.

use std::fmt::Display;

/// Text with everything escaped that a terminal would obey instead of showing.
pub(super) fn plain(text: impl Display) -> String {
    escape(&text.to_string(), |c| c.escape_default().to_string())
}

/// The same for a line of JSON, which keeps its meaning.
pub(super) fn plain_json(line: &str) -> String {
    escape(line, |c| format!("\\u{:04x}", u32::from(c)))
}

fn escape(text: &str, spell: impl Fn(char) -> String) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders {
            shown += &spell(c);
        } else {
            shown.push(c);
        }
    }
    shown
}
