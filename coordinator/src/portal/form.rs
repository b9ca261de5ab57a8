//! What a visitor has typed, in a query or a form, and what is wrong with it.

use std::{collections::BTreeMap, fmt::Display, str::FromStr};

use anyhow::Context;
use axum::http::StatusCode;
use maud::{Markup, Render, html};
use remuda_common::base::{error::UserError, time::TimeZone};

use super::{Answer, parts};
use crate::api::ApiError;

const MAX_FIELDS: usize = 2000;
/// In place of a field's name, for a fault of the whole form.
pub(super) const WHOLE: &str = "";

#[derive(Clone)]
pub(super) struct Form {
    values: BTreeMap<String, String>,
    faults: BTreeMap<String, UserError>,
    pub status: StatusCode,
    /// The browser's, which the script sends along.
    pub zone: TimeZone,
}

impl Default for Form {
    fn default() -> Self {
        let (values, faults) = Default::default();
        Self { values, faults, status: StatusCode::OK, zone: TimeZone::UTC }
    }
}

impl Form {
    pub async fn decode(encoded: &[u8]) -> Answer<Self> {
        if encoded.iter().filter(|byte| **byte == b'&').count() > MAX_FIELDS {
            return Err(UserError::new(format!("a form has at most {MAX_FIELDS} fields")).into());
        }
        let mut values: BTreeMap<String, String> =
            serde_urlencoded::from_bytes(encoded).map_err(|it| UserError::new(it.to_string()))?;
        for value in values.values_mut() {
            *value = value.replace("\r\n", "\n");
        }
        let mut form = Self { values, ..Self::default() };
        if let Some(name) = form.values.get("zone").filter(|name| !name.is_empty()).cloned() {
            let found = tokio::task::spawn_blocking(move || TimeZone::get(&name));
            match found.await.context("cannot read the time zones")? {
                Ok(zone) => form.zone = zone,
                Err(error) => tracing::debug!("times from a browser are read as UTC: {error}"),
            }
        }
        Ok(form)
    }

    pub fn raw(&self, name: &str) -> &str {
        self.values.get(name).map_or("", String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.values.contains_key(name)
    }

    pub fn text(&self, name: &str) -> &str {
        self.raw(name).trim()
    }

    pub fn stated(&self, name: &str) -> Option<String> {
        Some(self.text(name).to_owned()).filter(|text| !text.is_empty())
    }

    pub fn set(&mut self, name: &str, value: impl Display) {
        self.values.insert(name.to_owned(), value.to_string());
    }

    /// None if it is empty, or is refused.
    pub fn read_with<T>(
        &mut self,
        name: &str,
        read: impl FnOnce(&str) -> Result<T, UserError>,
    ) -> Option<T> {
        let read = read(&self.stated(name)?);
        self.check(name, read.map_err(ApiError::from))
    }

    pub fn read<T: FromStr<Err = UserError>>(&mut self, name: &str) -> Option<T> {
        self.read_with(name, str::parse)
    }

    pub fn number<T: FromStr>(&mut self, name: &str) -> Option<T> {
        self.read_with(name, |text| {
            text.parse().map_err(|_| UserError::new("write a whole number"))
        })
    }

    /// A failure is the field's if it is about what was asked for, and else the whole form's.
    pub fn check<T>(&mut self, name: &str, outcome: Answer<T>) -> Option<T> {
        let keep = |ApiError(status, error)| {
            let is_its = [StatusCode::BAD_REQUEST, StatusCode::NOT_FOUND].contains(&status);
            self.faults.insert(if is_its { name } else { WHOLE }.to_owned(), error);
            self.status = if is_its { StatusCode::BAD_REQUEST } else { status };
        };
        outcome.map_err(keep).ok()
    }

    pub fn refuse(&mut self, name: &str, error: UserError) {
        self.check::<()>(name, Err(error.into()));
    }

    /// For `?`.
    pub fn if_sound(&self) -> Option<()> {
        self.faults.is_empty().then_some(())
    }

    pub fn faults(&self) -> impl Iterator<Item = &UserError> {
        self.faults.values()
    }

    /// For links on a page whose form has more in it than its query.
    pub fn only(&self, names: &[&str]) -> Self {
        let values = names.iter().map(|name| ((*name).to_owned(), self.raw(name).to_owned()));
        Self { values: values.collect(), ..Self::default() }
    }

    /// The same query, with some values changed. An empty one is left out.
    pub fn link(&self, path: &str, changes: &[(&str, &str)]) -> String {
        let own = self.values.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let mut values: BTreeMap<_, _> = own.chain(changes.iter().copied()).collect();
        values.retain(|_, value| !value.is_empty());
        parts::link(path, &Vec::from_iter(values))
    }

    /// Links that each set one value. The first is the default.
    pub fn tabs(&self, path: &str, name: &str, choices: &[(&str, &str)]) -> Markup {
        let chosen = choices.iter().position(|(value, _)| *value == self.text(name)).unwrap_or(0);
        html! {
            div.tabs {
                @for (position, (value, label)) in choices.iter().enumerate() {
                    a href=(self.link(path, &[(name, value), ("from", ""), ("before", "")]))
                        aria-current=[(position == chosen).then_some("true")] { (label) }
                }
            }
        }
    }

    pub fn summary(&self) -> Markup {
        html! {
            @if !self.faults.is_empty() {
                div.alert.bad #faults role="alert" {
                    @for (name, mistake) in &self.faults {
                        p {
                            (parts::mistake(mistake))
                            @if name != WHOLE { " " a href={ "#field-" (name) } { "Go to the field" } }
                        }
                    }
                }
            }
        }
    }

    pub fn hidden(&self, name: &str) -> Markup {
        html! { input type="hidden" name=(name) value=(self.raw(name)); }
    }

    pub fn field<'a>(&'a self, name: &'a str, label: &'a str) -> Field<'a> {
        Field { form: self, name, label, example: "", help: "", kind: Kind::Line("text") }
    }
}

enum Kind {
    Line(&'static str),
    Lines(u8),
    Choice(Vec<(String, String)>),
    Switch,
}

pub(super) struct Field<'a> {
    form: &'a Form,
    name: &'a str,
    label: &'a str,
    example: &'a str,
    help: &'a str,
    kind: Kind,
}

impl<'a> Field<'a> {
    pub fn example(self, example: &'a str) -> Self {
        Self { example, ..self }
    }

    pub fn help(self, help: &'a str) -> Self {
        Self { help, ..self }
    }

    pub fn of_type(self, kind: &'static str) -> Self {
        Self { kind: Kind::Line(kind), ..self }
    }

    pub fn lines(self, rows: u8) -> Self {
        Self { kind: Kind::Lines(rows), ..self }
    }

    pub fn switch(self) -> Self {
        Self { kind: Kind::Switch, ..self }
    }

    /// Values, each with its label.
    pub fn labelled(self, choices: impl IntoIterator<Item = (impl Display, impl Display)>) -> Self {
        let choices =
            choices.into_iter().map(|(value, label)| (value.to_string(), label.to_string()));
        Self { kind: Kind::Choice(choices.collect()), ..self }
    }

    /// `none` is the label of the empty choice, if there is one.
    pub fn choices(self, none: Option<&str>, all: impl IntoIterator<Item = impl Display>) -> Self {
        let none = none.map(|label| (String::new(), label.to_owned()));
        self.labelled(
            none.into_iter().chain(all.into_iter().map(|it| (it.to_string(), it.to_string()))),
        )
    }
}

impl Render for Field<'_> {
    fn render(&self) -> Markup {
        let Self { form, name, label, example, help, kind } = self;
        let value = form.raw(name);
        let fault = form.faults.get(*name);
        let id = format!("field-{name}");
        let note = format!("note-{name}");
        let invalid = fault.map(|_| "true");
        let example = Some(example).filter(|it| !it.is_empty());
        html! {
            div.field.broad[matches!(kind, Kind::Lines(_))].switch[matches!(kind, Kind::Switch)] {
                label for=(id) { (label) }
                @match kind {
                    Kind::Line(kind) => {
                        input id=(id) type=(kind) name=(name) value=(value) placeholder=[example]
                            aria-invalid=[invalid] aria-describedby=(note)
                            autocapitalize="off" spellcheck="false";
                    }
                    // A parser drops the first line break in it.
                    Kind::Lines(rows) => {
                        textarea id=(id) name=(name) rows=(rows) placeholder=[example]
                            aria-invalid=[invalid] aria-describedby=(note)
                            autocapitalize="off" spellcheck="false" { "\n" (value) }
                    }
                    Kind::Choice(choices) => {
                        select id=(id) name=(name) aria-invalid=[invalid] aria-describedby=(note) {
                            @for (own, label) in choices {
                                option value=(own) selected[own == value] { (label) }
                            }
                            @if !value.is_empty() && choices.iter().all(|(own, _)| own != value) {
                                option value=(value) selected { (value) }
                            }
                        }
                    }
                    Kind::Switch => {
                        input id=(id) type="checkbox" name=(name) value="yes" checked[!value.is_empty()]
                            aria-invalid=[invalid] aria-describedby=(note);
                    }
                }
                p.note.fault[fault.is_some()] id=(note) {
                    @match fault {
                        Some(fault) => (parts::mistake(fault)),
                        None => (parts::prose(help)),
                    }
                }
            }
        }
    }
}
