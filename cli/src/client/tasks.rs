//! Finds the job and the tasks whose logs, outputs or sessions a command wants.

use remuda_client::{Client, Error, request::Request, routes};
use remuda_common::{
    api::jobs::{JobView, TaskPage},
    base::{
        error::{UserError, quoted},
        ids::{JobId, RoleName},
    },
    job::spec::JobSpec,
};

use crate::output;

/// One task of a job's spec, whether or not it has started.
pub struct Task<'a> {
    /// The task's position among all the job's tasks, from 0. An array's ids may have gaps.
    pub position: u32,
    pub id: u32,
    pub role: &'a RoleName,
    pub index: u32,
}

/// The value of `--task`.
#[derive(Clone, Copy)]
enum Selector<'a> {
    All,
    Index(u32),
    Role(&'a str),
    RoleAndIndex(&'a str, u32),
    /// It has a dot, but no number after the dot.
    Invalid,
}

impl<'a> Selector<'a> {
    fn parse(text: Option<&'a str>) -> Self {
        let Some(text) = text else { return Self::All };
        match text.split_once('.') {
            Some((role, index)) => {
                index.parse().map_or(Self::Invalid, |index| Self::RoleAndIndex(role, index))
            }
            None => text.parse().map_or(Self::Role(text), Self::Index),
        }
    }

    fn matches(self, task: &Task<'_>) -> bool {
        match self {
            Self::All => true,
            Self::Index(index) => index == task.index,
            Self::Role(role) => role == task.role.as_str(),
            Self::RoleAndIndex(role, index) => role == task.role.as_str() && index == task.index,
            Self::Invalid => false,
        }
    }
}

/// Fetches a job in order to make a request that only the job's user and operators may make.
///
/// A view without a spec shows that the caller is neither. The `intended` request is then sent anyway,
/// so that the coordinator words the refusal and records it in the audit log.
pub async fn fetch_private_job<T>(
    client: &Client,
    id: JobId,
    intended: Request<T>,
) -> Result<JobView, Error> {
    let job = client.call(routes::show_job(id, &TaskPage::default())).await?;
    if job.spec.is_none() {
        client.send(intended).await?;
    }
    Ok(job)
}

/// The tasks that `--task` selects, of which there is at least one. `selector` is `ROLE.INDEX`, a role
/// or an index, and `None` selects every task.
pub fn select<'a>(
    job: &'a JobView,
    selector: Option<&'a str>,
) -> Result<impl Iterator<Item = Task<'a>>, UserError> {
    let Some(spec) = &job.spec else {
        let id = job.summary.id;
        let user = &job.summary.user;
        return Err(UserError::new(format!("only {user} or an operator may look into job {id}")));
    };
    let parsed = Selector::parse(selector);
    let mut tasks = (0..)
        .zip(spec.tasks())
        .map(|(position, (id, role, index))| Task { position, id, role: &role.name, index })
        .filter(move |task| parsed.matches(task))
        .peekable();
    if tasks.peek().is_none() {
        return Err(no_such_task(job, spec, selector.unwrap_or_default()));
    }
    Ok(tasks)
}

fn no_such_task(job: &JobView, spec: &JobSpec, selector: &str) -> UserError {
    let known = match &spec.array {
        Some(array) => array.to_string(),
        None => {
            let names =
                job.tasks.iter().take(8).map(|task| format!("{}.{}", task.role, task.index));
            output::joined(names, ", ")
        }
    };
    UserError::new(format!("job {} has no task {}", job.summary.id, quoted(selector)))
        .hint(format!("it has {known}"))
}
