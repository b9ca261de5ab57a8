//! Helpers that write a setting's value as a person would type it. A default is written as nothing.

use std::fmt::Display;

use remuda_common::base::units::Bytes;

pub(super) fn optional(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub(super) fn unless_default<T: Display + PartialEq>(value: T, default: T) -> String {
    if value == default { String::new() } else { value.to_string() }
}

pub(super) fn switch(is_on: bool) -> String {
    optional(is_on.then_some("yes"))
}

pub(super) fn list(values: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    let values: Vec<String> = values.into_iter().map(|value| value.to_string()).collect();
    values.join(separator)
}

pub(super) fn size(size: Option<Bytes>, is_auto: bool) -> String {
    if is_auto { "auto".to_owned() } else { optional(size.map(Bytes::exactly)) }
}
