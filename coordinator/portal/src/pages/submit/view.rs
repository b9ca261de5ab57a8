//! Renders the form, and what the cluster says about the job in it.

use maud::{Markup, Render, html};
use remuda_common::{
    api::{
        explanation::Explanation,
        prediction::{Prediction, PredictionBasis},
        submission::DryRun,
    },
    base::{error::ErrorCode, time::Timestamp, units::Seconds},
    job::spec::spec_fields,
};
use remuda_submit::settings::Widget;

use super::{
    fields::{FormField, job_fields, role_fields},
    reading::{SCRIPT, WAIT_FOR_NODES, is_pasted, key, roles},
};
use crate::{
    layout::Page,
    pages::job::wait,
    session::Visitor,
    ui::{
        components::{Tone, badge, card, facts, heading},
        form::Form,
        format,
        table::{Column, row, table},
    },
};

const EXAMPLE_JOB_FILE: &str = "name: train\ngpus: 1\ntime: 2h\ncommand: python train.py";
const MAX_REASONS_SHOWN: usize = 2;

/// What the cluster says about a job that it would accept.
pub struct Preview {
    pub plan: DryRun,
    pub prediction: Prediction,
    /// `None` on a cluster so large that a forecast at each pause in typing would cost too much.
    pub forecast: Option<Explanation>,
    /// The notes from reading the form.
    pub notes: Vec<String>,
}

fn input<T>(visitor: &Visitor, role: Option<usize>, field: &FormField<T>) -> Markup {
    let form = &visitor.form;
    if field.name == "command" && form.has(SCRIPT) {
        return form.field(SCRIPT, "Script").lines(14).render();
    }
    let name = key(role, &field.name);
    let input = form.field(&name, field.appearance.label).example(field.appearance.placeholder);
    let input = match field.appearance.widget {
        Widget::Line => input,
        Widget::TextArea | Widget::Lines => input.lines(2),
        Widget::Switch => input.switch(),
        Widget::Classes => {
            let policy = visitor.portal.backend.policy();
            input.choices(Some("your usual one"), policy.classes.keys())
        }
    };
    input.render()
}

/// `first` and the common fields, and then the rare ones, which are folded away unless one is in use.
fn inputs<T>(
    visitor: &Visitor,
    role: Option<usize>,
    fields: &[FormField<T>],
    first: Markup,
) -> Markup {
    let (common, rare): (Vec<_>, Vec<_>) =
        fields.iter().partition(|field| field.appearance.is_common);
    let uses_rare_field = rare.iter().any(|field| visitor.form.is_filled(&key(role, &field.name)));
    html! {
        div.fields { (first) @for field in common { (input(visitor, role, field)) } }
        details open[uses_rare_field] {
            summary { "More" }
            div.fields { @for field in rare { (input(visitor, role, field)) } }
        }
    }
}

fn role_card(visitor: &Visitor, number: usize, is_only_role: bool) -> Markup {
    let form = &visitor.form;
    let name_field = key(Some(number), "role");
    let fields = |name_input| inputs(visitor, Some(number), &role_fields(), name_input);
    if is_only_role {
        return card(&name_field, "What to run", html! {}, fields(form.hidden(&name_field)));
    }
    let remove = html! { button.small name="remove" value=(number) { "Remove this role" } };
    card(&name_field, "Role", remove, fields(form.field(&name_field, "Role's name").render()))
}

fn setting_cards(visitor: &Visitor) -> Markup {
    let numbers = roles(&visitor.form);
    html! {
        @for number in &numbers { (role_card(visitor, *number, numbers.len() == 1)) }
        p.buttons #another hidden[visitor.form.has(SCRIPT)] {
            button #add-role formaction="/submit#add-role" name="do" value="add-role" { "Add a role" }
            span.muted { "Such as a parameter server. All roles start together." }
        }
        (card("job", "The job", html! {}, inputs(visitor, None, &job_fields(), html! {})))
    }
}

fn paste_card(form: &Form) -> Markup {
    let text = form
        .field("text", "YAML, JSON, or a script with #SBATCH lines")
        .lines(22)
        .example(EXAMPLE_JOB_FILE)
        .help("Relative paths start from your home.");
    html! { section.card { (text) } }
}

fn expected_start(forecast: Option<&Explanation>, now: Timestamp) -> Markup {
    let Some(forecast) = forecast else {
        return html! { "On a cluster this large, that is forecast once it is submitted." };
    };
    if forecast.expected_start.is_some_and(|at| at <= now + Seconds(1)) {
        return html! { "at once" };
    }
    html! {
        (wait::expected_start(forecast.expected_start, forecast.is_guess, now))
        @for reason in forecast.reasons.iter().take(MAX_REASONS_SHOWN) { small { (reason.message) } }
    }
}

fn expected_run(preview: &Preview) -> String {
    if let Some(forecast) = &preview.forecast
        && preview.prediction.total_s.is_some()
    {
        return format!("about {}", format::roughly(forecast.expected_run));
    }
    match preview.plan.job.time_limit {
        Some(limit) => format!("at most {limit}"),
        None => "unknown".to_owned(),
    }
}

fn prediction_table(prediction: &Prediction) -> Markup {
    let mut rows = Vec::new();
    for [what, likely, range, ..] in prediction.rows() {
        if likely != "unknown" {
            rows.push(row![what, html! { (likely) small { (range) } }]);
        }
    }
    table(&[Column::text("What"), Column::number("Likely")], rows)
}

fn show_preview(preview: &Preview, now: Timestamp) -> Markup {
    let Preview { plan, prediction, forecast, notes } = preview;
    let spec_rows =
        spec_fields(&plan.job).into_iter().map(|(label, value)| (label, value.render()));
    html! {
        p { (badge(Tone::Good, "The cluster can take it")) }
        ul.problems { @for note in notes.iter().chain(&plan.notes) { li.warn { (format::prose(note)) } } }
        (facts([
            ("name", plan.job.name.render()),
            ("class", format::or_dash(plan.job.class.as_ref()).render()),
            ("starts", expected_start(forecast.as_ref(), now)),
            ("runs for", expected_run(preview).render()),
        ]))
        h3 { "Predicted needs" }
        p.muted { (format::prose(&prediction.describe_basis(&plan.job.name))) }
        @if prediction.basis != PredictionBasis::Nothing { (prediction_table(prediction)) }
        details { summary { "The job as understood" } (facts(spec_rows)) }
    }
}

/// The card beside the form: the preview or the errors, and the buttons.
fn preview_card(visitor: &Visitor, preview: Option<&Preview>) -> Markup {
    let form = &visitor.form;
    let never_fits = form.errors().any(|error| error.code == Some(ErrorCode::NeverFits));
    let body = html! {
        div #answer role="status" {
            @if let Some(preview) = preview {
                (show_preview(preview, visitor.now))
            } @else if form.has_errors() {
                p { (badge(Tone::Bad, "Not yet")) }
                ul.plain { @for error in form.errors() { li { (format::error(error)) } } }
            } @else {
                p.muted {
                    "As you type, this says whether the cluster can take the job, what it is likely to "
                    "need, and when it would start."
                }
            }
        }
        @if never_fits || form.is_filled(WAIT_FOR_NODES) {
            (form.field(WAIT_FOR_NODES, "Wait for nodes that could hold it").switch())
        }
        div.buttons #send {
            button.primary #submit name="do" value="submit" { "Submit" }
            button #check name="do" value="check" { "Check" }
        }
    };
    card("verdict", "Before you submit", html! {}, body)
}

pub fn page(visitor: &Visitor, preview: Option<&Preview>) -> Page {
    let form = &visitor.form;
    let modes = [("", "Form"), ("text", "Job file or Slurm script")];
    let body = html! {
        (heading("Submit a job", form.only(&["as"]).tabs("/submit", "as", &modes)))
        form.columns #job-form method="post" action="/submit" data-checked {
            // Enter presses a form's first button, which must not be one that removes a role.
            button hidden name="do" value="check" {}
            @for name in ["as", "clone", "key", "roles"] { (form.hidden(name)) }
            input type="hidden" name="zone";
            div.stack #typed {
                @if let Some(id) = form.value("clone") {
                    p.muted {
                        "A clone of job " (id) ". What has no field here stays as it was, except for its "
                        "dependencies, its booking and variables from a shell."
                    }
                }
                @if is_pasted(form) { (paste_card(form)) } @else { (setting_cards(visitor)) }
            }
            (preview_card(visitor, preview))
        }
    };
    Page::new("Submit a job", body)
}
