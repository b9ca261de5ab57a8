//! The checks and records of a new job. No I/O.

use remuda_common::{
    api::audit::AuditEntry,
    auth::users::AccessRole,
    base::{
        error::{ErrorCode, UserError},
        ids::{IdempotencyKey, JobId},
        time::Timestamp,
        url::WebUrl,
    },
    job::spec::Accepted,
};
use remuda_scheduler::{AdmittedJob, SubmitOptions};

use super::Cluster;
use crate::journal::record::{Change, IdempotencyRecord};

/// A submission that has passed the checks that need no state.
pub(crate) struct SubmitRequest {
    pub accepted: Accepted,
    pub options: SubmitOptions,
    /// The idempotency key, with the checksum of the request.
    pub key: Option<(IdempotencyKey, u32)>,
    /// The audit log's entry, which goes into the same journal record as the job.
    pub audit: Option<AuditEntry>,
}

impl Cluster {
    /// Admits a job. Returns its id, and notes for its submitter.
    pub(in crate::leader) fn submit(
        &mut self,
        now: Timestamp,
        request: SubmitRequest,
    ) -> Result<(JobId, Vec<String>), UserError> {
        let user = request.accepted.user.name.clone();
        // The user may have been removed while this request waited.
        if self.registry.accounts.was_removed(&user) {
            return Err(UserError::new(format!("{user} has been removed from the cluster")));
        }
        if self.registry.accounts.lacks_role(&user, AccessRole::User) {
            return Err(
                UserError::new(format!("{user} may not run jobs")).code(ErrorCode::Forbidden)
            );
        }
        if let Some((key, checksum)) = &request.key
            && let Some(receipt) = self.registry.receipts.find(&user, key)
            && self.registry.accounts.is_current_owner(&user, receipt.job)
        {
            if receipt.checksum != *checksum {
                let message =
                    format!("the key {key} was used for job {}, which differs", receipt.job);
                return Err(UserError::new(message)
                    .code(ErrorCode::Conflict)
                    .hint("give each job a key of its own"));
            }
            return Ok((receipt.job, Vec::new()));
        }
        let admitted = self.plan_submission(request.accepted, request.options)?;
        let notes = self.scheduler.submission_notes(now, &admitted);
        let job = self.scheduler.commit_submission(now, admitted);
        if let Some(job) = self.scheduler.state().job(job) {
            self.queue.count(job);
        }
        let detail = Some(format!("job {job}, as {user}"));
        let receipt =
            request.key.map(|(key, checksum)| IdempotencyRecord { user, key, checksum, job });
        self.collect(now, receipt);
        if let Some(entry) = request.audit {
            self.record(Change::Audited { job, entry: AuditEntry { detail, ..entry } });
        }
        Ok((job, notes))
    }

    /// Makes every check that a new job must pass, and changes nothing. A dry run stops here.
    pub fn plan_submission(
        &self,
        accepted: Accepted,
        options: SubmitOptions,
    ) -> Result<AdmittedJob, UserError> {
        self.queue.require_room(&accepted.user.name)?;
        self.check_references(&accepted)?;
        Ok(self.scheduler.plan_submission(accepted, options)?)
    }

    /// Checks that a job's secrets exist, and that its webhook is allowed.
    fn check_references(&self, Accepted { user, spec, .. }: &Accepted) -> Result<(), UserError> {
        let mut names = spec.secret_names();
        if let Some(name) = names.find(|name| self.registry.secret(&user.name, name).is_none()) {
            return Err(UserError::new(format!("{} has no secret {name}", user.name))
                .code(ErrorCode::NotFound)
                .hint(format!("store it with `remuda secret set {name}`")));
        }
        match &spec.webhook {
            Some(url) => self.check_webhook(url),
            None => Ok(()),
        }
    }

    /// Checks that the policy allows a webhook to this URL.
    pub fn check_webhook(&self, url: &WebUrl) -> Result<(), UserError> {
        let hosts = &self.scheduler.state().policy().webhook_hosts;
        if url.is_among(hosts) {
            return Ok(());
        }
        let hint = if hosts.is_empty() {
            "an admin allows hosts with the policy's `webhook_hosts`".to_owned()
        } else {
            format!("it allows {}", hosts.join(", "))
        };
        Err(UserError::new(format!("the policy allows no webhook to {url}"))
            .code(ErrorCode::Forbidden)
            .hint(hint))
    }
}

#[cfg(test)]
mod tests {
    use remuda_common::{
        base::units::Gpus,
        job::spec::{Identity, JobSpec, RoleSpec},
        protocol::agent::Generation,
    };
    use remuda_scheduler::State;

    use super::*;
    use crate::journal::registry::Registry;

    /// Submits the job again and again, each time after a dry run, until both refuse it alike.
    fn submit_until_refused(spec: &JobSpec) -> UserError {
        let now = Timestamp::from_millis(0);
        let config = toml::from_str("state_dir = '/'\nnats = ''").unwrap();
        let id = "test".parse().unwrap();
        let generation = Generation { incarnation: 0, sequence: 0, term: 0 };
        let mut cluster =
            Cluster::new(now, &config, Registry::default(), State::default(), id, generation);
        let user = Identity { name: "ada".parse().unwrap(), uid: 1000, gid: 1000, home: None };
        let accepted = Accepted::new(user, spec.clone());
        let options = || SubmitOptions { wait_for_nodes: true, ..SubmitOptions::default() };
        for _ in 0..2000 {
            let dry_run = cluster.plan_submission(accepted.clone(), options());
            let request = SubmitRequest {
                accepted: accepted.clone(),
                options: options(),
                key: None,
                audit: None,
            };
            let submission = cluster.submit(now, request);
            assert_eq!(dry_run.as_ref().err(), submission.as_ref().err());
            if let Err(error) = submission {
                return error;
            }
        }
        panic!("no limit was reached");
    }

    fn job(replicas: u32) -> JobSpec {
        let command = vec!["true".into()];
        let role = RoleSpec { replicas, gpus: Gpus::whole(8), command, ..RoleSpec::default() };
        JobSpec { name: "test".into(), roles: vec![role], ..JobSpec::default() }
    }

    #[test]
    fn a_dry_run_and_a_submission_agree_when_the_queue_is_full() {
        let error = submit_until_refused(&job(1024));
        assert!(error.message.starts_with("ada's share of the queue is full"), "{error}");
    }

    #[test]
    fn a_dry_run_and_a_submission_agree_at_the_limit_on_traced_jobs() {
        let error = submit_until_refused(&JobSpec { trace: true, ..job(1) });
        assert!(error.message.ends_with("unfinished jobs with `--trace`"), "{error}");
    }
}
