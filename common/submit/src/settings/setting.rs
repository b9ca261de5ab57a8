//! What the table says about one setting.

use remuda_common::{
    base::error::UserError,
    job::spec::{JobSpec, RoleSpec},
};

use crate::builder::JobBuilder;

/// One thing that a submitter can say about a job, and how each interface offers it.
pub struct Setting {
    /// The key in a job file. The portal's field has the same name, with `-` for `_`.
    pub name: &'static str,
    pub flag: Offer<Flag>,
    /// Every setting has a key, so that a job file can describe any job.
    pub key: Key,
    pub field: Offer<Field>,
    pub scope: Scope,
    /// Reads one value into the job or its current role.
    pub(super) read: fn(&mut JobBuilder, &str) -> Result<(), UserError>,
}

/// Whether an interface has a setting. Leaving one out takes a reason, so it cannot be an oversight.
pub enum Offer<T> {
    As(T),
    Omitted { reason: &'static str },
}

impl<T> Offer<T> {
    pub fn get(&self) -> Option<&T> {
        match self {
            Self::As(offer) => Some(offer),
            Self::Omitted { .. } => None,
        }
    }
}

/// A setting on the command line.
pub struct Flag {
    pub long: &'static str,
    pub short: Option<char>,
    /// A second long name, which the help does not show.
    pub alias: Option<&'static str>,
    /// What the help calls the value. A flag with no value is a switch.
    pub value_name: Option<&'static str>,
    pub help: &'static str,
    pub is_repeatable: bool,
    /// Whether a value may start with `-`, so that the setting's own error explains it.
    pub allows_hyphen: bool,
    /// The long name of a flag that cannot be given with this one.
    pub conflicts_with: Option<&'static str>,
}

impl Flag {
    pub(super) const fn switch(long: &'static str, help: &'static str) -> Self {
        Self {
            long,
            short: None,
            alias: None,
            value_name: None,
            help,
            is_repeatable: false,
            allows_hyphen: false,
            conflicts_with: None,
        }
    }

    pub(super) const fn value(long: &'static str, name: &'static str, help: &'static str) -> Self {
        Self { value_name: Some(name), ..Self::switch(long, help) }
    }

    pub(super) const fn short(self, letter: char) -> Self {
        Self { short: Some(letter), ..self }
    }

    pub(super) const fn alias(self, long: &'static str) -> Self {
        Self { alias: Some(long), ..self }
    }

    pub(super) const fn repeatable(self) -> Self {
        Self { is_repeatable: true, ..self }
    }

    pub(super) const fn allow_hyphen(self) -> Self {
        Self { allows_hyphen: true, ..self }
    }

    pub(super) const fn conflicts_with(self, long: &'static str) -> Self {
        Self { conflicts_with: Some(long), ..self }
    }
}

/// How a job file writes a setting's value.
#[derive(Clone, Copy, PartialEq)]
pub enum Key {
    /// One value.
    Single,
    /// One value, or a list whose items are read one by one.
    List,
    /// One value, or a list whose items are joined with commas.
    JoinedList,
    /// A shell line, or a list of words.
    Command,
    /// A map of variables, or a list of `NAME=VALUE`.
    Variables,
    /// A map of labels, or one or more `KEY=VALUE`.
    Labels,
    /// A list whose items are each one line or a map.
    Inputs,
    /// One value, under this key of the `workspace` map.
    InWorkspace(&'static str),
}

/// A setting in the portal's form.
pub struct Field {
    pub label: &'static str,
    /// Shown while the field is empty.
    pub placeholder: &'static str,
    pub widget: Widget,
    /// Whether most jobs need the field. The others are folded away.
    pub is_common: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Widget {
    Line,
    /// One value, on several lines.
    TextArea,
    /// One value on each line.
    Lines,
    Switch,
    /// A choice among the policy's classes.
    Classes,
}

impl Field {
    pub(super) const fn line(label: &'static str, placeholder: &'static str) -> Self {
        Self { label, placeholder, widget: Widget::Line, is_common: false }
    }

    pub(super) const fn lines(label: &'static str, placeholder: &'static str) -> Self {
        Self::line(label, placeholder).widget(Widget::Lines)
    }

    pub(super) const fn switch(label: &'static str) -> Self {
        Self::line(label, "").widget(Widget::Switch)
    }

    pub(super) const fn widget(self, widget: Widget) -> Self {
        Self { widget, ..self }
    }

    pub(super) const fn common(self) -> Self {
        Self { is_common: true, ..self }
    }
}

/// Which part of a job a setting belongs to.
pub enum Scope {
    Job(Accessor<JobSpec>),
    /// A flag for such a setting applies to every role.
    Role(Accessor<RoleSpec>),
    /// The number or size of a role's tasks. Roles differ in these, so a flag needs a job of one role.
    RoleSize(Accessor<RoleSpec>),
}

/// Reaches a setting in a finished job, so that a form can edit a clone of the job.
pub struct Accessor<T> {
    /// The value as a person would type it, or nothing for the default.
    pub show: fn(&T) -> String,
    pub reset: fn(&mut T),
}

impl Setting {
    /// Applies one value to the job, or to its current role.
    pub fn set(&self, builder: &mut JobBuilder, text: &str) -> Result<(), UserError> {
        (self.read)(builder, text)
    }

    /// Applies one value as a flag does: over whatever a job file or a batch script has said.
    pub fn override_with(&self, builder: &mut JobBuilder, text: &str) -> Result<(), UserError> {
        match self.scope {
            Scope::Job(_) => self.set(builder, text),
            Scope::Role(_) => builder.for_each_role(|builder| self.set(builder, text)),
            Scope::RoleSize(_) => {
                builder.require_one_role()?;
                // The flag says what each node has, so a script's totals are no longer divided.
                if let Some(batch) = &mut builder.job.slurm {
                    batch.divide = None;
                }
                self.set(builder, text)
            }
        }
    }

    pub fn job_accessor(&self) -> Option<&Accessor<JobSpec>> {
        match &self.scope {
            Scope::Job(accessor) => Some(accessor),
            Scope::Role(_) | Scope::RoleSize(_) => None,
        }
    }

    pub fn role_accessor(&self) -> Option<&Accessor<RoleSpec>> {
        match &self.scope {
            Scope::Job(_) => None,
            Scope::Role(accessor) | Scope::RoleSize(accessor) => Some(accessor),
        }
    }
}
