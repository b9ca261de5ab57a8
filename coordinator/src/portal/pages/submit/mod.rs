//! Submitting a job, from a form or from pasted text. Both are checked as they are typed.

mod fields;
mod reading;
mod view;

use anyhow::Context;
use axum::{
    Extension,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use remuda_common::{
    api::{
        explanation::Explanation,
        jobs::JobView,
        prediction::Prediction,
        submission::{DryRun, Submitted},
    },
    base::{error::UserError, ids::JobId, limits, text::joined},
    job::spec::JobSpec,
};
use remuda_submit::builder::SubmitContext;

use self::{
    fields::{job_fields, role_fields},
    reading::{Reading, is_pasted, key, roles},
};
use crate::{
    api::ApiError,
    portal::{
        Answer, Visit, Visitor,
        form::{Form, WHOLE},
    },
};

/// So many fields are tried, to find the one that the cluster refuses.
const MAX_SUSPECTS: usize = 24;

/// What the cluster says of a job that it would take.
struct Verdict {
    plan: DryRun,
    prediction: Prediction,
    why: Option<Explanation>,
    notes: Vec<String>,
}

/// The job that is cloned, or an empty one.
async fn base(visitor: &Visitor) -> Answer<JobSpec> {
    let Some(id) = visitor.form.stated("clone") else { return Ok(JobSpec::default()) };
    let id: JobId = id.parse()?;
    let JobView { spec, summary, .. } = visitor.api.get(&format!("jobs/{id}")).await?;
    let refusal =
        UserError::new(format!("only {} or an operator may clone job {id}", summary.user));
    Ok(reading::for_cloning(spec.ok_or(ApiError(StatusCode::FORBIDDEN, refusal))?, visitor.now))
}

async fn read(visitor: &Visitor, mut form: Form, base: JobSpec) -> Answer<(Form, Option<Reading>)> {
    let home = visitor.user.identity.home.clone();
    let folder = home.clone().unwrap_or("/".into());
    let here = SubmitContext { folder, home, now: visitor.now, zone: form.zone.clone() };
    let read = move || {
        let reading = reading::read(&mut form, base, here);
        (form, reading)
    };
    Ok(tokio::task::spawn_blocking(read).await.context("cannot read the form")?)
}

/// The field without which the cluster would take the job.
async fn culprit(visitor: &Visitor, base: &JobSpec) -> Answer<String> {
    if is_pasted(&visitor.form) {
        return Ok("text".to_owned());
    }
    let of_role = |role| role_fields().into_iter().map(move |field| key(Some(role), &field.name));
    let of_job = job_fields().into_iter().rev().map(|field| field.name);
    let all = roles(&visitor.form).into_iter().flat_map(of_role).chain(of_job);
    for name in
        all.filter(|it| visitor.form.stated(it).is_some()).take(MAX_SUSPECTS).collect::<Vec<_>>()
    {
        let mut without = visitor.form.clone();
        without.set(&name, "");
        if let (_, Some(Reading { submission, .. })) = read(visitor, without, base.clone()).await?
            && visitor.api.post::<DryRun>("jobs/plan", &submission).await.is_ok()
        {
            return Ok(name);
        }
    }
    Ok(WHOLE.to_owned())
}

/// Marks the field, if it is the job that is refused.
async fn accepted<T>(
    visitor: &mut Visitor,
    base: &JobSpec,
    outcome: Answer<T>,
) -> Answer<Option<T>> {
    let field = match &outcome {
        Err(ApiError(StatusCode::BAD_REQUEST, _)) => culprit(visitor, base).await?,
        _ => WHOLE.to_owned(),
    };
    Ok(visitor.form.check(&field, outcome))
}

async fn consider(visitor: &Visitor, Reading { submission, notes }: Reading) -> Answer<Verdict> {
    let plan = visitor.api.post("jobs/plan", &submission).await?;
    let prediction = visitor.api.post("jobs/predict", &submission).await?;
    let why = visitor.api.post("portal/forecast", &submission).await?;
    Ok(Verdict { plan, prediction, why, notes })
}

async fn check(mut visitor: Visitor, base: JobSpec) -> Answer {
    let (form, reading) = read(&visitor, visitor.form.clone(), base.clone()).await?;
    let mut verdict = None;
    visitor.form = form;
    if let Some(reading) = reading {
        let outcome = consider(&visitor, reading).await;
        verdict = accepted(&mut visitor, &base, outcome).await?;
    }
    Ok(view::page(&visitor, verdict.as_ref()))
}

pub async fn page(Extension(mut visitor): Visit) -> Answer {
    visitor.require("POST", "/jobs")?;
    // A link must not be able to fill in a command that a hasty click would run.
    visitor.form = visitor.form.only(&["as", "clone"]);
    visitor.form.set("key", uuid::Uuid::new_v4().simple());
    if visitor.form.stated("clone").is_none() {
        return Ok(view::page(&visitor, None));
    }
    let base = base(&visitor).await?;
    reading::fill(&mut visitor.form, &base);
    check(visitor, base).await
}

fn add_role(form: &mut Form, base: &JobSpec) {
    let mut numbers = roles(form);
    let new = numbers.iter().map(|it| it + 1).fold(base.roles.len(), usize::max);
    for (number, name) in [(numbers[0], "main".to_owned()), (new, format!("role{}", new + 1))] {
        if form.stated(&key(Some(number), "role")).is_none() {
            form.set(&key(Some(number), "role"), name);
        }
    }
    numbers.push(new);
    form.set("roles", joined(numbers.into_iter().take(limits::ROLES), ","));
}

async fn submit(mut visitor: Visitor, base: JobSpec) -> Answer<Response> {
    let (form, reading) = read(&visitor, visitor.form.clone(), base.clone()).await?;
    visitor.form = form;
    if let Some(Reading { submission, notes }) = reading {
        let key = visitor.form.stated("key").unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
        let outcome = visitor.api.post_once::<Submitted>("jobs", &key, &submission).await;
        if let Some(job) = accepted(&mut visitor, &base, outcome).await? {
            let notice =
                format!("Job {} is submitted\n{}", job.id, [notes, job.notes].concat().join("\n"));
            return Ok(visitor.done(&format!("/jobs/{}", job.id), &notice));
        }
    }
    Ok(view::page(&visitor, None).with(&visitor.form).into_response())
}

pub async fn act(Extension(mut visitor): Visit) -> Answer<Response> {
    let base = base(&visitor).await?;
    let form = &mut visitor.form;
    match (form.text("do"), form.text("remove").parse::<usize>()) {
        ("submit", _) => return submit(visitor, base).await,
        ("add-role", _) => add_role(form, &base),
        (_, Ok(gone)) => {
            form.set("roles", joined(roles(form).into_iter().filter(|it| *it != gone), ","))
        }
        _ => return Ok(check(visitor, base).await.into_response()),
    }
    Ok(view::page(&visitor, None).into_response())
}
