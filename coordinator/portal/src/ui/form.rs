//! What a visitor has typed, in a query or in a form, and the errors in it.

use std::{collections::BTreeMap, fmt::Display, str::FromStr};

use anyhow::Context;
use axum::http::StatusCode;
use maud::{Markup, html};
use remuda_common::base::{error::UserError, time::TimeZone};
use remuda_coordinator::portal_backend::ApiError;

use super::{field::Field, format};
use crate::rest::ApiResult;

const MAX_FIELDS: usize = 2000;
/// Takes the place of a field's name, for an error that is about no single field.
pub const WHOLE_FORM: &str = "";

/// The values of a query or a posted form, by field name. Parsing a value records its error, so a
/// page can parse every field and then show all the errors at once.
#[derive(Clone)]
pub struct Form {
    values: BTreeMap<String, String>,
    errors: BTreeMap<String, UserError>,
    /// The status of the page that shows this form's errors.
    pub status: StatusCode,
    /// The browser's time zone, which `portal.js` puts in the `zone` field.
    pub zone: TimeZone,
}

impl Default for Form {
    fn default() -> Self {
        Self {
            values: BTreeMap::new(),
            errors: BTreeMap::new(),
            status: StatusCode::OK,
            zone: TimeZone::UTC,
        }
    }
}

impl Form {
    /// Reads a URL-encoded query or body.
    pub async fn decode(encoded: &[u8]) -> ApiResult<Self> {
        if encoded.iter().filter(|byte| **byte == b'&').count() > MAX_FIELDS {
            return Err(UserError::new(format!("a form has at most {MAX_FIELDS} fields")).into());
        }
        let mut values: BTreeMap<String, String> = serde_urlencoded::from_bytes(encoded)
            .map_err(|error| UserError::new(error.to_string()))?;
        for value in values.values_mut() {
            *value = value.replace("\r\n", "\n");
        }

        let mut form = Self { values, ..Self::default() };
        let zone_name = form.raw("zone").to_owned();
        if !zone_name.is_empty() {
            let lookup = tokio::task::spawn_blocking(move || TimeZone::get(&zone_name));
            match lookup.await.context("cannot read the time zones")? {
                Ok(zone) => form.zone = zone,
                Err(error) => tracing::debug!("times from a browser are read as UTC: {error}"),
            }
        }
        Ok(form)
    }

    pub fn has(&self, name: &str) -> bool {
        self.values.contains_key(name)
    }

    /// A field's value as it was sent. Empty if the field is missing.
    pub fn raw(&self, name: &str) -> &str {
        self.values.get(name).map_or("", String::as_str)
    }

    /// A field's value without the space around it. Empty if the field is missing.
    pub fn text(&self, name: &str) -> &str {
        self.raw(name).trim()
    }

    pub fn is_filled(&self, name: &str) -> bool {
        !self.text(name).is_empty()
    }

    /// A field's [`text`](Self::text), or `None` if that is empty.
    pub fn value(&self, name: &str) -> Option<String> {
        self.is_filled(name).then(|| self.text(name).to_owned())
    }

    pub fn set(&mut self, name: &str, value: impl Display) {
        self.values.insert(name.to_owned(), value.to_string());
    }

    /// Parses a field. Returns `None` if it is empty, or if it has an error, which is recorded.
    pub fn parse_with<T>(
        &mut self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, UserError>,
    ) -> Option<T> {
        let parsed = parse(&self.value(name)?);
        self.check(name, parsed.map_err(ApiError::from))
    }

    /// Like [`parse_with`](Self::parse_with), with the type's own parser.
    pub fn parse<T: FromStr<Err = UserError>>(&mut self, name: &str) -> Option<T> {
        self.parse_with(name, str::parse)
    }

    /// Like [`parse_with`](Self::parse_with), for a whole number.
    pub fn number<T: FromStr>(&mut self, name: &str) -> Option<T> {
        self.parse_with(name, |text| {
            text.parse().map_err(|_| UserError::new("write a whole number"))
        })
    }

    /// Returns the result's value, or records its error. An error in the input goes to the field
    /// `name`. Any other error, such as a missing permission or an outage, goes to the whole form.
    pub fn check<T>(&mut self, name: &str, result: ApiResult<T>) -> Option<T> {
        match result {
            Ok(value) => return Some(value),
            Err(error)
                if matches!(error.status(), StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND) =>
            {
                self.add_error(name, error.into_body());
            }
            Err(error) => {
                self.status = error.status();
                self.errors.insert(WHOLE_FORM.to_owned(), error.into_body());
            }
        }
        None
    }

    pub fn add_error(&mut self, name: &str, error: UserError) {
        self.errors.insert(name.to_owned(), error);
        self.status = StatusCode::BAD_REQUEST;
    }

    pub fn has_errors(&self) -> bool {
        !self.errors.is_empty()
    }

    pub fn errors(&self) -> impl Iterator<Item = &UserError> {
        self.errors.values()
    }

    /// A form with only these fields. Links are built from it when the rest must stay out of URLs.
    pub fn only(&self, names: &[&str]) -> Self {
        let mut form = Self::default();
        for name in names {
            form.set(name, self.raw(name));
        }
        form
    }

    /// A URL whose query is this form's values, with some changed. Empty values are left out.
    pub fn url(&self, path: &str, changes: &[(&str, &str)]) -> String {
        let mut values: BTreeMap<&str, &str> =
            self.values.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
        values.extend(changes.iter().copied());
        let query: Vec<_> = values.into_iter().filter(|(_, value)| !value.is_empty()).collect();
        format::url(path, &query)
    }

    /// Tabs that each set the field `name` to one value, and go back to a list's first page.
    /// `choices` are values with their labels, and the first is the default.
    pub fn tabs(&self, path: &str, name: &str, choices: &[(&str, &str)]) -> Markup {
        let chosen = choices.iter().position(|(value, _)| *value == self.text(name)).unwrap_or(0);
        html! {
            div.tabs {
                @for (position, (value, label)) in choices.iter().enumerate() {
                    a href=(self.url(path, &[(name, value), ("from", ""), ("before", "")]))
                        aria-current=[(position == chosen).then_some("true")] { (label) }
                }
            }
        }
    }

    /// An alert that lists every error, each with a link to its field.
    pub fn error_summary(&self) -> Markup {
        html! {
            div.alert.bad #errors role="alert" {
                @for (name, error) in &self.errors {
                    p {
                        (format::error(error))
                        @if name != WHOLE_FORM { " " a href={ "#field-" (name) } { "Go to the field" } }
                    }
                }
            }
        }
    }

    pub fn hidden(&self, name: &str) -> Markup {
        html! { input type="hidden" name=(name) value=(self.raw(name)); }
    }

    /// An input that shows the field's value and its error.
    pub fn field<'a>(&'a self, name: &'a str, label: &'a str) -> Field<'a> {
        Field::new(name, label, self.raw(name), self.errors.get(name))
    }
}
