//! The policy. A change is always previewed before it is applied.

use axum::{
    Extension,
    response::{IntoResponse, Response},
};
use maud::{Markup, html};
use remuda_common::{
    base::{ids::JobId, text::counted},
    policy::{PolicyEffect, PolicyFile, PolicyView},
};

use super::log_level;
use crate::portal::{
    Answer, Page, Visit, Visitor,
    parts::{self, card},
};

const JOBS_SHOWN: usize = 40;

fn jobs(ids: &[JobId]) -> Markup {
    html! {
        (counted(ids.len(), "job"))
        @for (position, id) in ids.iter().take(JOBS_SHOWN).enumerate() {
            @if position == 0 { ": " } @else { ", " }
            (parts::job_link(*id))
        }
        @if ids.len() > JOBS_SHOWN { " and more" }
    }
}

fn preview(effect: &PolicyEffect, seal: &str) -> Markup {
    html! {
        @if effect.changes.is_empty() { p { "This changes nothing." } } @else {
            ul.plain { @for change in &effect.changes { li { code { (change) } } } }
            (parts::facts([("would start", jobs(&effect.start)), ("would be preempted", jobs(&effect.preempt))]))
            ul.problems { @for note in &effect.notes { li.warn { (parts::prose(note)) } } }
            input type="hidden" name="previewed" value=(seal);
            button.primary #apply name="do" value="apply" { "Apply these changes" }
        }
    }
}

fn show(visitor: &Visitor, current: &str, preview: Option<Markup>) -> Page {
    let form = &visitor.form;
    let before = html! {
        p.muted { "Edit the policy, and preview it. You see each change, and which jobs would start or be preempted, before anything happens." }
    };
    let body = html! {
        (parts::heading("Policy", html! {}))
        @if visitor.may("POST", "/policy") {
            form.columns.answer-first[preview.is_some()] #policy method="post" action="/policy" {
                section.card {
                    (form.field("text", "The policy as TOML, with every default").lines(28).help("Comments are not kept."))
                    div.buttons { button #preview name="do" value="preview" { "Preview" } a href="/policy" { "Start again" } }
                }
                (card("effect", "What it would do", html! {}, preview.unwrap_or(before)))
            }
        } @else {
            (card("policy", "With every default", html! { span.muted { "Only an admin may change it." } }, html! { pre { (current) } }))
        }
        @if visitor.may("POST", "/log-level") {
            (card("logging", "Logging", html! {}, log_level::form(form, "The coordinator's level")))
        }
    };
    Page::new("Policy", body).with(form)
}

pub async fn page(Extension(mut visitor): Visit) -> Answer {
    let current: PolicyView = visitor.api.get("policy").await?;
    visitor.form.set("text", &current.text);
    Ok(show(&visitor, &current.text, None))
}

pub async fn act(Extension(mut visitor): Visit) -> Answer<Response> {
    let current = visitor.api.get::<PolicyView>("policy").await?.text;
    let Visitor { api, form, .. } = &mut visitor;
    if form.text("do") == log_level::ACTION {
        form.set("text", &current);
        return Ok(match log_level::set(api, form, None).await {
            Some(notice) => visitor.done("/policy", &notice),
            None => show(&visitor, &current, None).into_response(),
        });
    }
    // If the text or the policy has changed since the preview, there is another.
    let text = form.raw("text").to_owned();
    let seal = crc32fast::hash([&*current, &text].concat().as_bytes()).to_string();
    let is_meant = form.text("do") == "apply";
    let dry_run = !is_meant || form.text("previewed") != seal;
    let effect =
        form.check::<PolicyEffect>("text", api.post("policy", &PolicyFile { text, dry_run }).await);
    if let Some(effect) = effect.as_ref().filter(|_| !dry_run) {
        visitor.portal.classes.clear();
        let notice = format!("The policy is changed\n{}", effect.changes.join("\n"));
        return Ok(visitor.done("/policy", &notice));
    }
    let preview = effect.map(|effect| html! {
        @if is_meant { p.alert.warn { "Nothing is applied yet: the text or the policy has changed since the preview. This is what it would do now." } }
        (preview(&effect, &seal))
    });
    Ok(show(&visitor, &current, preview).into_response())
}
