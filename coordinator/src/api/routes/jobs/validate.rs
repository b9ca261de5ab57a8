//! Turns a submission into a job: whose it is, what it inherits, and which directories it may use.

use std::path::Path;

use remuda_common::{
    api::submission::Origin,
    base::{
        error::{ErrorCode, UserError, excerpt},
        units::Bytes,
    },
    job::{
        directories::{self, AllowList},
        environment::{self, Environment},
        files::{Checkpoint, Git, InnerPath, WORKSPACE},
        process::ProcessSettings,
        spec::{Accepted, Identity, JobSpec, RoleSpec},
    },
};

use crate::{auth::accounts::check_identity, config::Config, leader::stored_size};

/// The checks of a submission that need none of the leader's state.
pub(crate) struct Validator<'a> {
    pub config: &'a Config,
    /// Whether the submission's origin has the nodes' directories and software.
    pub from_cluster_machine: bool,
    /// The largest stored size that a job may have.
    pub max_size: Bytes,
}

/// A job that is ready for the scheduler's admission.
#[derive(Clone)]
pub(crate) struct ValidatedJob {
    pub accepted: Accepted,
    /// Notes on whatever the submitter may not expect.
    pub notes: Vec<String>,
    /// Whether the nodes can see the directory that the job was submitted from.
    pub shares_folder: bool,
}

impl Validator<'_> {
    pub fn validate(
        &self,
        user: Identity,
        mut spec: JobSpec,
        origin: Option<Origin>,
        mut process: ProcessSettings,
    ) -> Result<ValidatedJob, UserError> {
        process.check()?;
        check_identity(&user, self.config.allow_root)?;
        spec.check()?;
        let allowed = self.config.allow_list(&user);
        let mut notes = Vec::new();
        let mut inherited_env = Environment::new();
        let mut shares_folder = false;

        if let Some(origin) = origin {
            if let Some(batch) = &mut spec.slurm {
                batch.submit_host = Some(excerpt(&origin.hostname, 255));
            }
            let uses_node_software = spec.roles.iter().any(|role| role.image.is_none());
            if self.from_cluster_machine {
                shares_folder = origin.folder.as_ref().is_some_and(|path| allowed.allows(path));
                inherit_directory(&mut spec, &origin, &allowed, &mut notes);
                if uses_node_software {
                    inherited_env = inherit_environment(&spec, origin.env)?;
                }
            } else {
                // A laptop's limits suit only the laptop. Its umask is kept, since that says who
                // may read the user's files.
                process.soft_limits.clear();
                if uses_node_software && !spec.files.needs_workspace() {
                    notes.push(format!(
                        "{} is no cluster machine, so the job gets neither this directory nor this environment",
                        origin.hostname
                    ));
                }
            }
        }
        collect_script_output(&mut spec, &mut notes);
        for role in &spec.roles {
            environment::check_size([&role.env, &inherited_env])?;
            check_directories(&spec, role, &allowed)?;
        }

        let accepted = Accepted { user, spec, inherited_env, sealed_env: None, process };
        self.check_storable(&accepted)?;
        notes.dedup();
        Ok(ValidatedJob { accepted, notes, shares_folder })
    }

    fn check_storable(&self, accepted: &Accepted) -> Result<(), UserError> {
        check_stored_size(accepted, self.max_size)?;
        // A spec that could be written and not read would stop the journal's next reader.
        serde_json::to_vec(&accepted.spec)
            .and_then(|stored| serde_json::from_slice::<JobSpec>(&stored))
            .map_err(|error| UserError::new(format!("the job cannot be stored: {error}")))?;
        Ok(())
    }
}

pub(super) fn check_stored_size(accepted: &Accepted, max_size: Bytes) -> Result<(), UserError> {
    let size = stored_size(accepted);
    if size <= max_size {
        return Ok(());
    }
    let hint = "put long scripts and values in files, use `--clean-env`, or ask for fewer tasks";
    let message = format!("the job is {size}; the limit is {max_size}");
    Err(UserError::new(message).code(ErrorCode::TooLarge).hint(hint))
}

/// Lets the roles that state no working directory start where the job was submitted.
fn inherit_directory(
    spec: &mut JobSpec,
    origin: &Origin,
    allowed: &AllowList,
    notes: &mut Vec<String>,
) {
    if spec.files.needs_workspace() {
        return;
    }
    let has_command = spec.shell || spec.slurm.is_some();
    for role in &mut spec.roles {
        // An image's own command expects the image's own working directory.
        if role.workdir.is_none() && (has_command || !role.uses_image_command()) {
            role.workdir = starting_directory(origin, allowed, notes);
        }
    }
}

/// Adds a Slurm script's output files to the job's outputs, if the script has no shared directory.
/// It then runs in a workspace, where those files would be lost.
fn collect_script_output(spec: &mut JobSpec, notes: &mut Vec<String>) {
    let Some((batch, role)) = spec.slurm.as_mut().zip(spec.roles.first()) else { return };
    if spec.files.shared_base(role).is_some() {
        return;
    }
    let Ok(start) = role.workdir.as_deref().unwrap_or(WORKSPACE.as_ref()).strip_prefix(WORKSPACE)
    else {
        return;
    };
    batch.submit_dir = Some(WORKSPACE.into());
    if !spec.files.needs_workspace() {
        notes.push(format!(
            "it starts in an empty {WORKSPACE}; `--upload .` would send this directory"
        ));
    }
    let names_outputs = !spec.files.outputs.is_empty();
    for output in
        batch.output_patterns().filter_map(|pattern| start.join(pattern).to_str()?.parse().ok())
    {
        if spec.files.outputs.contains(&output) {
            continue;
        }
        notes.push(format!("it runs in {WORKSPACE}, so `remuda fetch` brings {output} back"));
        // Naming these files must not stop the collection of everything else that the script writes.
        if spec.files.outputs.iter().any(InnerPath::is_top) {
            continue;
        }
        if names_outputs {
            spec.files.outputs.push(output);
        } else if spec.files.is_empty() {
            // A job with no files at all would have no workspace.
            spec.files.outputs.push(InnerPath::default());
        }
    }
}

/// Checks that a role uses only directories on the allow-list, or its own workspace and mounts.
fn check_directories(
    spec: &JobSpec,
    role: &RoleSpec,
    allowed: &AllowList,
) -> Result<(), UserError> {
    let files = &spec.files;
    let require = |directory: &Path| {
        let is_own = directory.starts_with(WORKSPACE) && files.has_workspace(role);
        if is_own || role.mounts.iter().any(|mount| directory.starts_with(&mount.target)) {
            Ok(())
        } else {
            allowed.require(directory)
        }
    };
    for mount in &role.mounts {
        allowed.require(&mount.source)?;
    }
    if let Some(repository) = files.git().and_then(Git::directory) {
        allowed.require(repository)?;
    }
    let script_outputs =
        spec.slurm.iter().flat_map(|batch| batch.stdout.iter().chain(&batch.stderr));
    for output in spec.output.as_deref().into_iter().chain(script_outputs.map(Path::new)) {
        let is_mounted = role.mounts.iter().any(|mount| mount.target == output);
        if output.is_absolute() && output != Path::new("/dev/null") && !is_mounted {
            require(output.parent().unwrap_or(output)).map_err(|error| {
                error.at("--output writes the log on the node, and `--outputs` collects files")
            })?;
        }
    }
    if let Some(Checkpoint::Shared(directory)) = &files.checkpoint {
        require(directory)?;
    }
    if !files.is_empty()
        && let Some(base) = files.shared_base(role)
    {
        require(base).map_err(|error| {
            error.at(
                "the working directory must outlast the task, to hold its outputs or checkpoint",
            )
        })?;
    }
    Ok(())
}

fn starting_directory(
    origin: &Origin,
    allowed: &AllowList,
    notes: &mut Vec<String>,
) -> Option<std::path::PathBuf> {
    let directory =
        origin.folder.clone().filter(|directory| directories::check_path(directory).is_ok())?;
    if !allowed.allows(&directory) {
        notes.push(format!(
            "{} is not on the allow-list, so the job starts elsewhere",
            directory.display()
        ));
        return None;
    }
    Some(directory)
}

fn inherit_environment(spec: &JobSpec, mut env: Environment) -> Result<Environment, UserError> {
    env.retain(|name, _| environment::is_inherited(name));
    for (name, value) in &env {
        environment::check_variable(name, value)?;
    }
    // A shell often has a secret's value too, which would then outlive the secret in history.
    for name in spec.secret_names() {
        env.remove(name.as_str());
    }
    Ok(env)
}
