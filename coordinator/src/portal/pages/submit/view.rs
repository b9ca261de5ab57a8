//! The form, and what the cluster says of it.

use maud::{Markup, html};
use remuda_common::{api::prediction::Basis, base::units::Seconds, job::spec::spec_fields};
use remuda_submit::settings::Widget;

use super::{
    Verdict,
    fields::{FormField, job_fields, role_fields},
    reading::{SCRIPT, WAIT_FOR_NODES, is_pasted, key, roles},
};
use crate::portal::{
    Page, Visitor,
    pages::job_wait,
    parts::{self, row},
};

const EXAMPLE: &str = "name: train\ngpus: 1\ntime: 2h\ncommand: python train.py";

fn inputs<T>(
    visitor: &Visitor,
    role: Option<usize>,
    fields: &[FormField<T>],
    first: Markup,
) -> Markup {
    let form = &visitor.form;
    let policy = visitor.portal.services.leader.policy();
    let input = |FormField { name, appearance, .. }: &FormField<T>| {
        if name == "command" && form.has(SCRIPT) {
            return html! { (form.field(SCRIPT, "Script").lines(14)) };
        }
        let name = key(role, name);
        let input = form.field(&name, appearance.label).example(appearance.placeholder);
        html! {
            (match appearance.widget {
                Widget::Line => input,
                Widget::TextArea | Widget::Lines => input.lines(2),
                Widget::Switch => input.switch(),
                Widget::Classes => input.choices(Some("your usual one"), policy.classes.keys()),
            })
        }
    };
    let rare = fields.iter().filter(|field| !field.appearance.is_common);
    let is_used = rare.clone().any(|field| form.stated(&key(role, &field.name)).is_some());
    html! {
        div.fields { (first) @for field in fields.iter().filter(|field| field.appearance.is_common) { (input(field)) } }
        details open[is_used] { summary { "More" } div.fields { @for field in rare { (input(field)) } } }
    }
}

fn of_fields(visitor: &Visitor) -> Markup {
    let form = &visitor.form;
    let numbers = roles(&visitor.form);
    let is_alone = numbers.len() == 1;
    html! {
        @for number in &numbers {
            @let name = key(Some(*number), "role");
            (parts::card(
                &name,
                if is_alone { "What to run" } else { "Role" },
                html! { @if !is_alone { button.small name="remove" value=(number) { "Remove this role" } } },
                inputs(visitor, Some(*number), &role_fields(), html! {
                    @if is_alone { (form.hidden(&name)) } @else { (form.field(&name, "Role's name")) }
                }),
            ))
        }
        p.buttons #another hidden[form.has(SCRIPT)] {
            button #add-role formaction="/submit#add-role" name="do" value="add-role" { "Add a role" }
            span.muted { "Such as a parameter server. All roles start together." }
        }
        (parts::card("job", "The job", html! {}, inputs(visitor, None, &job_fields(), html! {})))
    }
}

fn explain(visitor: &Visitor, Verdict { plan, prediction, why, notes }: &Verdict) -> Markup {
    let starts = html! {
        @match why {
            None => "On a cluster this large, that is forecast once it is submitted.",
            Some(why) if why.expected_start.is_some_and(|at| at <= visitor.now + Seconds(1)) => "at once",
            Some(why) => {
                (job_wait::start(why, visitor.now))
                @for reason in why.reasons.iter().take(2) { small { (reason.message) } }
            }
        }
    };
    let known = prediction.rows().into_iter().filter(|[_, likely, ..]| likely != "unknown");
    let rows =
        known.map(|[what, likely, range, ..]| row![what, html! { (likely) small { (range) } }]);
    let understood =
        spec_fields(&plan.job).into_iter().map(|(label, value)| (label, html! { (value) }));
    html! {
        p { (parts::badge("good", "The cluster can take it")) }
        ul.problems { @for note in notes.iter().chain(&plan.notes) { li.warn { (parts::prose(note)) } } }
        (parts::facts([
            ("name", html! { (plan.job.name) }),
            ("class", html! { (parts::or_dash(plan.job.class.as_ref())) }),
            ("starts", starts),
            ("runs for", html! {
                @if let Some(why) = why.as_ref().filter(|_| prediction.total_s.is_some()) { "about " (parts::roughly(why.expected_run)) }
                @else if let Some(limit) = plan.job.time_limit { "at most " (limit) }
                @else { "unknown" }
            }),
        ]))
        h3 { "Predicted needs" }
        p.muted { (parts::prose(&prediction.describe_basis(&plan.job.name))) }
        @if prediction.basis != Basis::Nothing { (parts::table(&["What", "#Likely"], rows)) }
        details { summary { "The job as understood" } (parts::facts(understood)) }
    }
}

pub fn page(visitor: &Visitor, verdict: Option<&Verdict>) -> Page {
    let form = &visitor.form;
    let tabs = form.only(&["as"]).tabs(
        "/submit",
        "as",
        &[("", "Form"), ("text", "Job file or Slurm script")],
    );
    let answer = html! {
        div #answer role="status" {
            @match verdict {
                Some(verdict) => (explain(visitor, verdict)),
                None if form.if_sound().is_none() => {
                    p { (parts::badge("bad", "Not yet")) }
                    ul.plain { @for fault in form.faults() { li { (parts::mistake(fault)) } } }
                }
                None => p.muted { "As you type, this says whether the cluster can take the job, what it is likely to need, and when it would start." },
            }
        }
        @if form.stated(WAIT_FOR_NODES).is_some() || form.faults().filter_map(|it| it.hint.as_ref()).any(|hint| hint.contains(WAIT_FOR_NODES)) {
            (form.field(WAIT_FOR_NODES, "Wait for nodes that could hold it").switch())
        }
        div.buttons #send {
            button.primary #submit name="do" value="submit" { "Submit" }
            button #check name="do" value="check" { "Check" }
        }
    };
    let body = html! {
        (parts::heading("Submit a job", tabs))
        form.columns #job-form method="post" action="/submit" data-checked {
            // Enter presses a form's first button, which must not be one that removes a role.
            button hidden name="do" value="check" {}
            @for name in ["as", "clone", "key", "roles"] { (form.hidden(name)) }
            input type="hidden" name="zone";
            div.stack #typed {
                @if let Some(id) = form.stated("clone") {
                    p.muted { "A clone of job " (id) ". What has no field here stays as it was, except for its dependencies, its booking and variables from a shell." }
                }
                @if is_pasted(form) {
                    section.card {
                        (form.field("text", "YAML, JSON, or a script with #SBATCH lines").lines(22).example(EXAMPLE)
                            .help("Relative paths start from your home."))
                    }
                } @else { (of_fields(visitor)) }
            }
            (parts::card("verdict", "Before you submit", html! {}, answer))
        }
    };
    Page::new("Submit a job", body)
}
