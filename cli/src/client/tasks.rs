//! The tasks of a job that a person means by `--task`.

use remuda_common::{
    api::jobs::JobView,
    base::{
        error::{UserError, quoted},
        ids::{JobId, RoleName},
    },
};

use crate::{client::Client, output};

pub struct Task<'a> {
    /// Among all of the job's.
    pub position: u32,
    pub id: u32,
    pub role: &'a RoleName,
    pub index: u32,
}

/// For one that the caller may not look into, `route` is asked anyway, so that the refusal is audited.
pub async fn job_to_look_into(client: &Client, id: JobId, route: &str) -> anyhow::Result<JobView> {
    let job: JobView = client.call(client.get(&format!("jobs/{id}"))).await?;
    if job.spec.is_none() {
        client.send(client.get(&format!("jobs/{id}/{route}"))).await?;
    }
    Ok(job)
}

/// `wanted` is `ROLE.INDEX`, a role, or an index. There is at least one.
pub fn named<'a>(
    job: &'a JobView,
    wanted: Option<&'a str>,
) -> Result<impl Iterator<Item = Task<'a>>, UserError> {
    let id = job.summary.id;
    let user = &job.summary.user;
    let spec = job.spec.as_ref().ok_or_else(|| {
        UserError::new(format!("only {user} or an operator may look into job {id}"))
    })?;
    let (role, index) = match wanted.map(|text| (text, text.split_once('.'))) {
        Some((_, Some((role, index)))) => (Some(role), Some(index.parse().ok())),
        Some((text, None)) => {
            text.parse().map_or((Some(text), None), |index: u32| (None, Some(Some(index))))
        }
        None => (None, None),
    };
    let all = (0..).zip(spec.tasks()).map(|(position, (id, role, index))| Task {
        position,
        id,
        role: &role.name,
        index,
    });
    let is_meant = move |task: &Task<'_>| {
        role.is_none_or(|role| role == task.role.as_str())
            && index.is_none_or(|index| index == Some(task.index))
    };
    let mut tasks = all.filter(is_meant).peekable();
    if tasks.peek().is_none() {
        let names = job.tasks.iter().take(8).map(|task| format!("{}.{}", task.role, task.index));
        let known =
            spec.array.as_ref().map_or_else(|| output::joined(names, ", "), ToString::to_string);
        return Err(UserError::new(format!(
            "job {id} has no task {}",
            quoted(wanted.unwrap_or_default())
        ))
        .hint(format!("it has {known}")));
    }
    Ok(tasks)
}
