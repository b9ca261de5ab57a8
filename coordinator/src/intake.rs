//! Turns a submission into a job: whose it is, what it inherits, and which folders it may use.

use remuda_common::{
    api::{Origin, Submission},
    environment::{self, Environment},
    folders::{self, AllowList},
    mistake::Mistake,
    spec::{Accepted, Identity},
    units::Bytes,
};

use crate::{accounts::check_identity, cluster::stored_size, config::Config};

pub(crate) fn allow_list(config: &Config, user: &Identity) -> AllowList {
    let home = user.home.iter().filter(|_| config.homes);
    AllowList::new(config.shared.iter().chain(home).cloned())
}

pub(crate) struct Intake<'a> {
    pub config: &'a Config,
    /// Whether the submission's origin has the nodes' folders and software.
    pub from_cluster_machine: bool,
    pub largest: Bytes,
}

impl Intake<'_> {
    /// Also gives notes on what the submitter may not expect.
    pub fn accept(
        &self,
        user: Identity,
        submission: Submission,
    ) -> Result<(Accepted, Vec<String>), Mistake> {
        check_identity(&user, self.config.allow_root)?;
        let mut spec = submission.job;
        spec.check()?;
        let allowed = allow_list(self.config, &user);
        let (mut notes, mut inherited_env) = (Vec::new(), Environment::new());

        if let Some(origin) = submission.origin {
            let own_software = spec.roles.iter().any(|role| role.image.is_none());
            if self.from_cluster_machine {
                // An image's own command expects the image's own working folder.
                let roles = spec.roles.iter_mut();
                for role in roles.filter(|role| role.workdir.is_none() && !role.command.is_empty())
                {
                    role.workdir = starting_folder(&origin, &allowed, &mut notes);
                }
                if own_software {
                    inherited_env = inherit(origin.env)?;
                }
            } else if own_software {
                notes.push(format!(
                    "{} is no cluster machine, so the job gets neither this folder nor this environment",
                    origin.hostname
                ));
            }
        }
        for role in &spec.roles {
            environment::check_size([&role.env, &inherited_env])?;
            role.mounts.iter().try_for_each(|mount| allowed.require(&mount.source))?;
            if let Some(output) = &spec.output
                && !role.mounts.iter().any(|mount| output.starts_with(&mount.target))
            {
                allowed.require(output.parent().unwrap_or(output))?;
            }
        }

        let accepted = Accepted { user, spec, inherited_env };
        let size = stored_size(&accepted);
        if size > self.largest {
            return Err(Mistake::new(format!("the job is {size}; the limit is {}", self.largest))
                .hint("put long scripts and values in files, use `--clean-env`, or ask for fewer tasks"));
        }
        Ok((accepted, notes))
    }
}

fn starting_folder(
    origin: &Origin,
    allowed: &AllowList,
    notes: &mut Vec<String>,
) -> Option<std::path::PathBuf> {
    let folder = origin.folder.clone().filter(|folder| folders::check_path(folder).is_ok())?;
    if !allowed.allows(&folder) {
        notes.push(format!(
            "{} is not on the allow-list, so the job starts elsewhere",
            folder.display()
        ));
        return None;
    }
    Some(folder)
}

fn inherit(mut env: Environment) -> Result<Environment, Mistake> {
    env.retain(|name, _| environment::is_inherited(name));
    env.iter().try_for_each(|(name, value)| environment::check_variable(name, value))?;
    Ok(env)
}
