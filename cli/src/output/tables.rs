//! Lays text out in columns.

use comfy_table::{Table, presets::NOTHING};
use remuda_common::base::error::excerpt;

const MAX_CELL_CHARS: usize = 2000;

/// Aligns rows of cells. The cells may hold other people's text, so control characters are removed.
pub fn columns(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING);
    for row in rows {
        table.add_row(row.iter().map(|cell| excerpt(cell, MAX_CELL_CHARS)));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

/// A header, and rows that have as many cells as the header.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let header = header.map(str::to_owned);
    columns([header].into_iter().chain(rows).map(Vec::from))
}

/// Labels on the left and values on the right.
pub fn fields<'a>(rows: impl IntoIterator<Item = (&'a str, String)>) -> String {
    columns(rows.into_iter().map(|(label, value)| vec![label.to_owned(), value]))
}
