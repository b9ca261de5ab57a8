//! One input of a form, with its label, and its help text or error.

use std::fmt::Display;

use maud::{Markup, Render, html};
use remuda_common::base::error::UserError;

use super::format;

enum Widget {
    Input { input_type: &'static str },
    TextArea { rows: u8 },
    Select(Vec<Choice>),
    Checkbox,
}

struct Choice {
    value: String,
    label: String,
}

/// Builds an input. It is one line of text, unless a method says otherwise.
pub struct Field<'a> {
    name: &'a str,
    label: &'a str,
    value: &'a str,
    error: Option<&'a UserError>,
    example: &'a str,
    help: &'a str,
    widget: Widget,
}

impl<'a> Field<'a> {
    pub fn new(
        name: &'a str,
        label: &'a str,
        value: &'a str,
        error: Option<&'a UserError>,
    ) -> Self {
        let widget = Widget::Input { input_type: "text" };
        Self { name, label, value, error, example: "", help: "", widget }
    }

    /// Sets the placeholder.
    pub fn example(self, example: &'a str) -> Self {
        Self { example, ..self }
    }

    /// Sets the note under the input. An error takes its place.
    pub fn help(self, help: &'a str) -> Self {
        Self { help, ..self }
    }

    /// Sets the `type` of the `input` element, such as `search`.
    pub fn of_type(self, input_type: &'static str) -> Self {
        Self { widget: Widget::Input { input_type }, ..self }
    }

    /// Makes the field a text area.
    pub fn lines(self, rows: u8) -> Self {
        Self { widget: Widget::TextArea { rows }, ..self }
    }

    /// Makes the field a checkbox, whose value is `yes` or empty.
    pub fn switch(self) -> Self {
        Self { widget: Widget::Checkbox, ..self }
    }

    /// Makes the field a drop-down list of values, each with its label.
    pub fn labelled_choices(self, choices: &[(&str, &str)]) -> Self {
        let choices = choices
            .iter()
            .map(|&(value, label)| Choice { value: value.to_owned(), label: label.to_owned() });
        Self { widget: Widget::Select(choices.collect()), ..self }
    }

    /// Makes the field a drop-down list of values. With `empty_label`, it starts with an empty one.
    pub fn choices(
        self,
        empty_label: Option<&str>,
        values: impl IntoIterator<Item = impl Display>,
    ) -> Self {
        let mut choices = Vec::new();
        if let Some(label) = empty_label {
            choices.push(Choice { value: String::new(), label: label.to_owned() });
        }
        for value in values {
            choices.push(Choice { value: value.to_string(), label: value.to_string() });
        }
        Self { widget: Widget::Select(choices), ..self }
    }
}

impl Render for Field<'_> {
    fn render(&self) -> Markup {
        let Self { name, label, value, error, example, help, widget } = self;
        let id = format!("field-{name}");
        let note_id = format!("note-{name}");
        let invalid = error.is_some().then_some("true");
        let placeholder = (!example.is_empty()).then_some(example);
        let is_text_area = matches!(widget, Widget::TextArea { .. });
        let is_checkbox = matches!(widget, Widget::Checkbox);
        html! {
            div.field.broad[is_text_area].switch[is_checkbox] {
                label for=(id) { (label) }
                @match widget {
                    Widget::Input { input_type } => {
                        input id=(id) type=(input_type) name=(name) value=(value) placeholder=[placeholder]
                            aria-invalid=[invalid] aria-describedby=(note_id)
                            autocapitalize="off" spellcheck="false";
                    }
                    // A browser drops the first line break of a text area, so one is added.
                    Widget::TextArea { rows } => {
                        textarea id=(id) name=(name) rows=(rows) placeholder=[placeholder]
                            aria-invalid=[invalid] aria-describedby=(note_id)
                            autocapitalize="off" spellcheck="false" { "\n" (value) }
                    }
                    Widget::Select(choices) => {
                        select id=(id) name=(name) aria-invalid=[invalid] aria-describedby=(note_id) {
                            @for choice in choices {
                                option value=(choice.value) selected[choice.value == *value] { (choice.label) }
                            }
                            // A value that is not on offer is kept, so that its error makes sense.
                            @if !value.is_empty() && choices.iter().all(|choice| choice.value != *value) {
                                option value=(value) selected { (value) }
                            }
                        }
                    }
                    Widget::Checkbox => {
                        input id=(id) type="checkbox" name=(name) value="yes" checked[!value.is_empty()]
                            aria-invalid=[invalid] aria-describedby=(note_id);
                    }
                }
                p.note.error[error.is_some()] id=(note_id) {
                    @match error {
                        Some(error) => (format::error(error)),
                        None => (format::prose(help)),
                    }
                }
            }
        }
    }
}
