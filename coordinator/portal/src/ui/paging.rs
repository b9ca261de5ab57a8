//! Splits a long list into pages, and links each page to its neighbours.

use maud::{Markup, html};

use super::{form::Form, format};

pub struct PageLink {
    pub url: String,
    pub label: &'static str,
}

/// The links to the previous and the next page. `position` says where in the list this page is.
pub fn pager(previous: Option<PageLink>, position: &str, next: Option<PageLink>) -> Markup {
    html! {
        nav.pager aria-label="More" {
            span { (position) }
            @if let Some(link) = previous { a.button rel="prev" href=(link.url) { (link.label) } }
            @if let Some(link) = next { a.button rel="next" href=(link.url) { (link.label) } }
        }
    }
}

/// Returns the page of `items` that starts at the query's `from`, and its [`pager`].
pub fn paginate<'a, T>(
    items: &'a [T],
    per_page: usize,
    path: &str,
    query: &Form,
) -> (&'a [T], Markup) {
    let last_start = items.len().saturating_sub(1) / per_page * per_page;
    let start = query.text("from").parse().unwrap_or(0).min(last_start);
    let end = items.len().min(start + per_page);
    let shown = &items[start..end];
    if items.len() <= per_page {
        return (shown, html! {});
    }

    let link = |start: usize, label| PageLink {
        url: query.url(path, &[("from", &start.to_string())]),
        label,
    };
    let previous = (start > 0).then(|| link(start.saturating_sub(per_page), "Previous"));
    let next = (end < items.len()).then(|| link(end, "Next"));
    let position = format!("{} to {end} of {}", start + 1, format::count(items.len() as u64));
    (shown, pager(previous, &position, next))
}
