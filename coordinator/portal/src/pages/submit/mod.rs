//! Submitting a job, from a form or from pasted text. Both are checked as they are typed.
//!
//! `fields` lists the form's fields, `reading` turns the form into a job, and `view` renders the
//! page. This module asks the cluster about the job, and submits it.

mod fields;
mod reading;
mod view;

use anyhow::Context;
use axum::{
    Extension,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use remuda_client::routes;
use remuda_common::{
    api::jobs::TaskPage,
    base::{error::UserError, ids::JobId, limits, text::joined},
    job::spec::JobSpec,
};
use remuda_coordinator::portal_backend::ApiError;
use remuda_submit::builder::SubmitContext;
use uuid::Uuid;

use self::{
    fields::{job_fields, role_fields},
    reading::{FormSubmission, is_pasted, key, roles},
    view::Preview,
};
use crate::{
    layout::Page,
    rest::ApiResult,
    session::Visitor,
    ui::form::{Form, WHOLE_FORM},
};

/// The search for the field that the cluster refuses makes one dry run for each field, up to this many.
const MAX_FIELDS_TRIED: usize = 24;

/// The job that the form starts from: the one that is being cloned, or an empty one.
async fn base_job(visitor: &Visitor) -> ApiResult<JobSpec> {
    let Some(id) = visitor.form.value("clone") else { return Ok(JobSpec::default()) };
    let id: JobId = id.parse()?;
    let job = visitor.rest.call(routes::show_job(id, &TaskPage::default())).await?;
    let Some(spec) = job.spec else {
        let message = format!("only {} or an operator may clone job {id}", job.summary.user);
        return Err(ApiError::new(StatusCode::FORBIDDEN, UserError::new(message)));
    };
    Ok(reading::for_cloning(spec, visitor.now))
}

/// Turns the visitor's form into a job. Returns `None` after it has added errors to the form.
async fn read_job(visitor: &mut Visitor, base: &JobSpec) -> ApiResult<Option<FormSubmission>> {
    let home = visitor.user.identity.home.clone();
    let context = SubmitContext {
        folder: home.clone().unwrap_or("/".into()),
        home,
        now: visitor.now,
        zone: visitor.form.zone.clone(),
    };
    let mut form = visitor.form.clone();
    let base = base.clone();
    // Pasted text may be large, so it is parsed off the runtime.
    let parsed = tokio::task::spawn_blocking(move || {
        let reading = reading::read(&mut form, base, context);
        (form, reading)
    });
    let (form, reading) = parsed.await.context("cannot read the form")?;
    visitor.form = form;
    Ok(reading)
}

/// The names of the form's settings that have a value, with the roles' first.
fn filled_fields(form: &Form) -> Vec<String> {
    let mut names = Vec::new();
    for role in roles(form) {
        names.extend(role_fields().into_iter().map(|field| key(Some(role), &field.name)));
    }
    names.extend(job_fields().into_iter().rev().map(|field| field.name));
    names.retain(|name| form.is_filled(name));
    names
}

/// Finds the field that makes the cluster refuse the job, by a dry run without each in turn.
async fn find_refused_field(visitor: &Visitor, base: &JobSpec) -> ApiResult<String> {
    if is_pasted(&visitor.form) {
        return Ok("text".to_owned());
    }
    for name in filled_fields(&visitor.form).into_iter().take(MAX_FIELDS_TRIED) {
        let mut trial = visitor.clone();
        trial.form.set(&name, "");
        let Some(reading) = read_job(&mut trial, base).await? else { continue };
        if visitor.rest.execute(routes::plan_job(&reading.submission)).await.is_ok() {
            return Ok(name);
        }
    }
    Ok(WHOLE_FORM.to_owned())
}

/// Returns the result's value, or adds its error to the form, at the field that caused it.
async fn check_result<T>(
    visitor: &mut Visitor,
    base: &JobSpec,
    result: ApiResult<T>,
) -> ApiResult<Option<T>> {
    let is_refused = result.as_ref().is_err_and(|error| error.status() == StatusCode::BAD_REQUEST);
    let field =
        if is_refused { find_refused_field(visitor, base).await? } else { WHOLE_FORM.to_owned() };
    Ok(visitor.form.check(&field, result))
}

async fn preview(
    visitor: &Visitor,
    FormSubmission { submission, notes }: FormSubmission,
) -> ApiResult<Preview> {
    let plan = visitor.rest.call(routes::plan_job(&submission)).await?;
    let prediction = visitor.rest.call(routes::predict_job(&submission)).await?;
    let forecast = visitor.rest.call(routes::portal::forecast(&submission)).await?;
    Ok(Preview { plan, prediction, forecast, notes })
}

/// The page, with what the cluster says about the job in the form.
async fn check(mut visitor: Visitor, base: &JobSpec) -> ApiResult<Page> {
    let Some(reading) = read_job(&mut visitor, base).await? else {
        return Ok(view::page(&visitor, None));
    };
    let result = preview(&visitor, reading).await;
    let preview = check_result(&mut visitor, base, result).await?;
    Ok(view::page(&visitor, preview.as_ref()))
}

pub async fn page(Extension(mut visitor): Extension<Visitor>) -> ApiResult<Page> {
    visitor.require("POST", "/jobs")?;
    // A link must not be able to fill in a command that a hasty click would run.
    visitor.form = visitor.form.only(&["as", "clone"]);
    // The idempotency key: sending this copy of the form twice makes one job.
    visitor.form.set("key", Uuid::new_v4().simple());
    if !visitor.form.is_filled("clone") {
        return Ok(view::page(&visitor, None));
    }
    let base = base_job(&visitor).await?;
    reading::fill(&mut visitor.form, &base);
    check(visitor, &base).await
}

fn name_role_if_unnamed(form: &mut Form, number: usize, name: &str) {
    let field = key(Some(number), "role");
    if !form.is_filled(&field) {
        form.set(&field, name);
    }
}

fn add_role(form: &mut Form, base: &JobSpec) {
    let mut numbers = roles(form);
    // A number below the count of a clone's roles would stand for one of those roles.
    let new_number = numbers.iter().map(|number| number + 1).fold(base.roles.len(), usize::max);
    name_role_if_unnamed(form, numbers[0], "main");
    name_role_if_unnamed(form, new_number, &format!("role{}", new_number + 1));
    numbers.push(new_number);
    numbers.truncate(limits::ROLES);
    form.set("roles", joined(numbers, ","));
}

fn remove_role(form: &mut Form, removed: usize) {
    let mut numbers = roles(form);
    numbers.retain(|number| *number != removed);
    form.set("roles", joined(numbers, ","));
}

async fn submit(mut visitor: Visitor, base: &JobSpec) -> ApiResult<Response> {
    if let Some(FormSubmission { submission, mut notes }) = read_job(&mut visitor, base).await? {
        let key = visitor.form.value("key").unwrap_or_else(|| Uuid::new_v4().to_string());
        let result = visitor.rest.call_once(routes::submit_job(&submission), &key).await;
        if let Some(job) = check_result(&mut visitor, base, result).await? {
            notes.extend(job.notes);
            let notice = format!("Job {} is submitted\n{}", job.id, notes.join("\n"));
            return Ok(visitor.redirect(&format!("/jobs/{}", job.id), &notice));
        }
    }
    Ok(view::page(&visitor, None).with_errors_of(&visitor.form).into_response())
}

pub async fn act(Extension(mut visitor): Extension<Visitor>) -> ApiResult<Response> {
    let base = base_job(&visitor).await?;
    if visitor.form.text("do") == "submit" {
        return submit(visitor, &base).await;
    }
    if visitor.form.text("do") == "add-role" {
        add_role(&mut visitor.form, &base);
    } else if let Ok(number) = visitor.form.text("remove").parse() {
        remove_role(&mut visitor.form, number);
    } else {
        return Ok(check(visitor, &base).await.into_response());
    }
    Ok(view::page(&visitor, None).into_response())
}
