//! Tables.

use maud::{Markup, html};

/// A column's heading, and how its cells are laid out.
#[derive(Clone, Copy)]
pub struct Column<'a> {
    heading: &'a str,
    is_number: bool,
    is_hidden_on_phones: bool,
}

impl<'a> Column<'a> {
    pub const fn text(heading: &'a str) -> Self {
        Self { heading, is_number: false, is_hidden_on_phones: false }
    }

    /// A column that is aligned to the right.
    pub const fn number(heading: &'a str) -> Self {
        Self { is_number: true, ..Self::text(heading) }
    }

    pub const fn hide_on_phones(self) -> Self {
        Self { is_hidden_on_phones: true, ..self }
    }

    fn class(&self) -> Option<&'static str> {
        match (self.is_number, self.is_hidden_on_phones) {
            (true, true) => Some("number extra"),
            (true, false) => Some("number"),
            (false, true) => Some("extra"),
            (false, false) => None,
        }
    }
}

/// A table with one cell for each column in each row.
pub fn table(columns: &[Column], rows: impl IntoIterator<Item = Vec<Markup>>) -> Markup {
    html! {
        div.scroll {
            table {
                thead {
                    tr { @for column in columns { th scope="col" class=[column.class()] { (column.heading) } } }
                }
                tbody {
                    @for row in rows {
                        tr { @for (column, cell) in columns.iter().zip(&row) { td class=[column.class()] { (cell) } } }
                    }
                }
            }
        }
    }
}

/// Renders each of its arguments as a cell of a row of a [`table`].
macro_rules! row {
    ($($cell:expr),+ $(,)?) => { vec![$(maud::html! { ($cell) }),+] };
}
pub(crate) use row;
