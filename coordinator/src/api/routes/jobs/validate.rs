//! Turns a submission into a job: whose it is, what it inherits, and which directories it may use.

use std::path::Path;

use remuda_common::{
    api::submission::Origin,
    base::{
        error::{UserError, excerpt},
        units::Bytes,
    },
    job::{
        directories::{self, AllowList},
        environment::{self, Environment},
        files::{Checkpoint, Git, WORKSPACE},
        process::ProcessSettings,
        spec::{Accepted, Identity, JobSpec, RoleSpec},
    },
};

use crate::{auth::accounts::check_identity, config::Config, leader::queue_size::stored_size};

pub(crate) fn allow_list(config: &Config, user: &Identity) -> AllowList {
    let home = user.home.iter().filter(|_| config.homes);
    AllowList::new(config.shared.iter().chain(home).cloned())
}

pub(crate) struct Intake<'a> {
    pub config: &'a Config,
    /// Whether the submission's origin has the nodes' directories and software.
    pub from_cluster_machine: bool,
    pub largest: Bytes,
}

#[derive(Clone)]
pub(crate) struct Taken {
    pub accepted: Accepted,
    /// What the submitter may not expect.
    pub notes: Vec<String>,
    pub shares_folder: bool,
}

impl Intake<'_> {
    pub fn accept(
        &self,
        user: Identity,
        mut spec: JobSpec,
        origin: Option<Origin>,
        mut process: ProcessSettings,
    ) -> Result<Taken, UserError> {
        process.check()?;
        check_identity(&user, self.config.allow_root)?;
        spec.check()?;
        let allowed = allow_list(self.config, &user);
        let mut notes = Vec::new();
        let mut inherited_env = Environment::new();
        let directory = origin.as_ref().and_then(|origin| origin.folder.as_deref());
        let shares_folder = self.from_cluster_machine
            && directory.is_some_and(|directory| allowed.allows(directory));

        if let Some(origin) = origin {
            if let Some(batch) = &mut spec.slurm {
                batch.submit_host = Some(excerpt(&origin.hostname, 255));
            }
            // A laptop's limits suit the laptop. Its umask still says who may read its user's files.
            if !self.from_cluster_machine {
                process.soft_limits.clear();
            }
            let own_software = spec.roles.iter().any(|role| role.image.is_none());
            let wants_directory = !spec.files.fill_a_workspace();
            let has_command = spec.shell || spec.slurm.is_some();
            if self.from_cluster_machine {
                // An image's own command expects the image's own working directory.
                let roles =
                    spec.roles.iter_mut().filter(|role| wants_directory && role.workdir.is_none());
                for role in roles.filter(|role| has_command || !role.runs_images_command()) {
                    role.workdir = starting_directory(&origin, &allowed, &mut notes);
                }
                if own_software {
                    inherited_env = inherit(origin.env)?;
                    // A shell often has the same value, which would then be stored unencrypted.
                    for name in spec.secret_names() {
                        inherited_env.remove(name.as_str());
                    }
                }
            } else if own_software && wants_directory {
                notes.push(format!(
                    "{} is no cluster machine, so the job gets neither this folder nor this environment",
                    origin.hostname
                ));
            }
        }
        collect_script_output(&mut spec, &mut notes);
        for role in &spec.roles {
            environment::check_size([&role.env, &inherited_env])?;
            check_directories(&spec, role, &allowed)?;
        }

        let accepted = Accepted { user, spec, inherited_env, process };
        let size = stored_size(&accepted);
        if size > self.largest {
            return Err(UserError::new(format!(
                "the job is {size}; the limit is {}",
                self.largest
            ))
            .hint(
                "put long scripts and values in files, use `--clean-env`, or ask for fewer tasks",
            ));
        }
        // One that could be written and not read would stop the journal's next reader.
        serde_json::to_vec(&accepted.spec)
            .and_then(|stored| serde_json::from_slice::<JobSpec>(&stored))
            .map_err(|error| UserError::new(format!("the job cannot be stored: {error}")))?;
        notes.dedup();
        Ok(Taken { accepted, notes, shares_folder })
    }
}

/// A Slurm script with no shared directory runs in a workspace, where its output files would be lost.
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
    if !spec.files.fill_a_workspace() {
        notes.push(format!(
            "it starts in an empty {WORKSPACE}; `--upload .` would send this folder"
        ));
    }
    for output in
        batch.output_patterns().filter_map(|pattern| start.join(pattern).to_str()?.parse().ok())
    {
        if !spec.files.outputs.contains(&output) {
            notes.push(format!("it runs in {WORKSPACE}, so `remuda fetch` brings {output} back"));
            spec.files.outputs.push(output);
        }
    }
}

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
    role.mounts.iter().try_for_each(|mount| allowed.require(&mount.source))?;
    files.git().and_then(Git::folder).map(|directory| allowed.require(directory)).transpose()?;
    let of_script =
        spec.slurm.iter().flat_map(|batch| batch.stdout.iter().chain(&batch.stderr)).map(Path::new);
    for output in spec
        .output
        .as_deref()
        .into_iter()
        .chain(of_script)
        .filter(|path| path.is_absolute() && *path != Path::new("/dev/null"))
    {
        if role.mounts.iter().all(|mount| mount.target != output) {
            require(output.parent().unwrap_or(output)).map_err(|error| {
                error.at("--output writes the log on the node, and `--outputs` collects files")
            })?;
        }
    }
    if let Some(Checkpoint::Shared(directory)) = &files.checkpoint {
        require(directory)?;
    }
    let base = files.shared_base(role).filter(|_| !files.is_empty());
    base.map_or(Ok(()), require).map_err(|error| {
        error.at("the working folder must outlast the task, to hold its outputs or checkpoint")
    })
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

fn inherit(mut env: Environment) -> Result<Environment, UserError> {
    env.retain(|name, _| environment::is_inherited(name));
    env.iter().try_for_each(|(name, value)| environment::check_variable(name, value))?;
    Ok(env)
}
