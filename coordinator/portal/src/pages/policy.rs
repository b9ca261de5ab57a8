//! The policy and its editor. A change is always previewed before it is applied.

use axum::{
    Extension,
    response::{IntoResponse, Response},
};
use maud::{Markup, html};
use remuda_client::routes;
use remuda_common::{
    base::{ids::JobId, text::counted},
    policy::{PolicyEffect, PolicyFile},
};

use super::log_level;
use crate::{
    layout::Page,
    rest::ApiResult,
    session::Visitor,
    ui::{
        components::{card, facts, heading, job_link},
        form::Form,
        format,
    },
};

const MAX_JOBS_SHOWN: usize = 40;

fn job_links(jobs: &[JobId]) -> Markup {
    html! {
        (counted(jobs.len(), "job"))
        @for (position, job) in jobs.iter().take(MAX_JOBS_SHOWN).enumerate() {
            @if position == 0 { ": " } @else { ", " }
            (job_link(*job))
        }
        @if jobs.len() > MAX_JOBS_SHOWN { " and more" }
    }
}

/// What a change would do, and the button that applies it. The button sends `checksum` back.
fn preview(effect: &PolicyEffect, checksum: &str) -> Markup {
    if effect.changes.is_empty() {
        return html! { p { "This changes nothing." } };
    }
    html! {
        ul.plain { @for change in &effect.changes { li { code { (change) } } } }
        (facts([("would start", job_links(&effect.start)), ("would be preempted", job_links(&effect.preempt))]))
        ul.problems { @for note in &effect.notes { li.warn { (format::prose(note)) } } }
        input type="hidden" name="previewed" value=(checksum);
        button.primary #apply name="do" value="apply" { "Apply these changes" }
    }
}

fn editor(form: &Form, preview: Option<Markup>) -> Markup {
    let instructions = html! {
        p.muted {
            "Edit the policy, and preview it. You see each change, and which jobs would start or be "
            "preempted, before anything happens."
        }
    };
    html! {
        form.columns.answer-first[preview.is_some()] #policy method="post" action="/policy" {
            section.card {
                (form.field("text", "The policy as TOML, with every default").lines(28).help("Comments are not kept."))
                div.buttons {
                    button #preview name="do" value="preview" { "Preview" }
                    a href="/policy" { "Start again" }
                }
            }
            (card("effect", "What it would do", html! {}, preview.unwrap_or(instructions)))
        }
    }
}

fn show(visitor: &Visitor, current: &str, preview: Option<Markup>) -> Page {
    let form = &visitor.form;
    let body = html! {
        (heading("Policy", html! {}))
        @if visitor.may("POST", "/policy") {
            (editor(form, preview))
        } @else {
            @let note = html! { span.muted { "Only an admin may change it." } };
            (card("policy", "With every default", note, html! { pre { (current) } }))
        }
        @if visitor.may("POST", "/log-level") {
            (card("logging", "Logging", html! {}, log_level::form(form, "The coordinator's level")))
        }
    };
    Page::new("Policy", body).with_errors_of(form)
}

async fn current_text(visitor: &Visitor) -> ApiResult<String> {
    let policy = visitor.rest.call(routes::show_policy()).await?;
    Ok(policy.text)
}

pub async fn page(Extension(mut visitor): Extension<Visitor>) -> ApiResult<Page> {
    let current = current_text(&visitor).await?;
    visitor.form.set("text", &current);
    Ok(show(&visitor, &current, None))
}

async fn set_log_level(mut visitor: Visitor, current: &str) -> Response {
    visitor.form.set("text", current);
    match log_level::set(&visitor.rest, &mut visitor.form, None).await {
        Some(notice) => visitor.redirect("/policy", &notice),
        None => show(&visitor, current, None).into_response(),
    }
}

async fn preview_or_apply(mut visitor: Visitor, current: &str) -> Response {
    let text = visitor.form.raw("text").to_owned();
    // If the text or the policy has changed since the preview, the visitor gets another preview.
    let checksum = crc32fast::hash([current, &text].concat().as_bytes()).to_string();
    let wants_to_apply = visitor.form.text("do") == "apply";
    let dry_run = !wants_to_apply || visitor.form.text("previewed") != checksum;

    let result = visitor.rest.call(routes::apply_policy(&PolicyFile { text, dry_run })).await;
    let Some(effect) = visitor.form.check("text", result) else {
        return show(&visitor, current, None).into_response();
    };
    if !dry_run {
        visitor.portal.caches.classes.clear();
        let notice = format!("The policy is changed\n{}", effect.changes.join("\n"));
        return visitor.redirect("/policy", &notice);
    }
    let preview = html! {
        @if wants_to_apply {
            p.alert.warn {
                "Nothing is applied yet: the text or the policy has changed since the preview. "
                "This is what it would do now."
            }
        }
        (preview(&effect, &checksum))
    };
    show(&visitor, current, Some(preview)).into_response()
}

pub async fn act(Extension(visitor): Extension<Visitor>) -> ApiResult<Response> {
    let current = current_text(&visitor).await?;
    if visitor.form.text("do") == log_level::ACTION {
        return Ok(set_log_level(visitor, &current).await);
    }
    Ok(preview_or_apply(visitor, &current).await)
}
