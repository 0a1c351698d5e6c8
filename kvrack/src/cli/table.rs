//! Text in aligned columns.

use std::fmt::{self, Display};

use unicode_width::UnicodeWidthStr;

use super::output::plain;

/// Rows under a heading. Columns of text come first and align left; figures align right.
pub(super) struct Table {
    text_columns: usize,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub(super) fn new(text_columns: &[&str], figure_columns: &[&str]) -> Self {
        let heading = text_columns.iter().chain(figure_columns).map(plain).collect();
        Self { text_columns: text_columns.len(), rows: vec![heading] }
    }

    pub(super) fn row(&mut self, cells: impl IntoIterator<Item = impl Display>) {
        self.rows.push(cells.into_iter().map(plain).collect());
    }

    fn width(&self, column: usize) -> usize {
        let cells = self.rows.iter().filter_map(|row| row.get(column));
        cells.map(|cell| cell.width()).max().unwrap_or(0)
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns = self.rows.iter().map(Vec::len).max().unwrap_or(0);
        let widths: Vec<_> = (0..columns).map(|column| self.width(column)).collect();
        for row in &self.rows {
            let pad = |(column, cell): (usize, &String)| {
                let gap = " ".repeat(widths[column] - cell.width());
                if column < self.text_columns { format!("{cell}{gap}") } else { gap + cell }
            };
            let cells: Vec<String> = row.iter().enumerate().map(pad).collect();
            writeln!(f, "{}", cells.join("  ").trim_end())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_align_by_what_a_terminal_shows() {
        let mut table = Table::new(&["tier"], &["hits"]);
        table.row(["内存层", "1"]);
        table.row(["a\x1b", "12,345"]);
        assert_eq!(table.to_string(), "tier       hits\n内存层        1\na\\u{1b}  12,345\n");
    }
}
