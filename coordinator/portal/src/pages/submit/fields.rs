//! The fields of the form, which come from the table of job settings.

use remuda_common::job::spec::{JobSpec, RoleSpec};
use remuda_submit::settings::{self, Accessor, Field, Setting};

/// A setting that the form offers. `T` is the job or the role that it belongs to.
pub struct FormField<T: 'static> {
    /// The name of the HTML input, before any role's number is added.
    pub name: String,
    pub appearance: &'static Field,
    pub setting: &'static Setting,
    pub value: &'static Accessor<T>,
}

pub fn job_fields() -> Vec<FormField<JobSpec>> {
    fields(Setting::job_accessor)
}

pub fn role_fields() -> Vec<FormField<RoleSpec>> {
    fields(Setting::role_accessor)
}

fn fields<T>(accessor: fn(&Setting) -> Option<&Accessor<T>>) -> Vec<FormField<T>> {
    let mut fields = Vec::new();
    for setting in settings::all() {
        if let Some(appearance) = setting.field.get()
            && let Some(value) = accessor(setting)
        {
            fields.push(FormField {
                name: setting.name.replace('_', "-"),
                appearance,
                setting,
                value,
            });
        }
    }
    fields
}
