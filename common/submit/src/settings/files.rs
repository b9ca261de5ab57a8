//! The settings for a job's workspace, inputs, outputs, checkpoint and secrets.

use remuda_common::{
    base::{error::UserError, ids::SecretName},
    job::{
        files::{Git, Upload, Workspace},
        spec::JobSpec,
    },
};

use super::{Accessor, Field, Flag, Group, Key, Offer, Scope, Setting, show};
use crate::{
    builder::{InputParts, path_in_workspace},
    values,
};

pub const GROUP: Group = Group {
    heading: "Files and secrets",
    settings: &[UPLOAD, GIT, GIT_REF, GIT_SECRET, INPUTS, OUTPUTS, CHECKPOINT, SECRETS],
};

pub(crate) const UPLOAD: Setting = Setting {
    name: "upload",
    flag: Offer::As(Flag::value(
        "upload",
        "DIRECTORY",
        "Run in a copy of this directory, without what .gitignore names",
    )),
    key: Key::InWorkspace("upload"),
    field: Offer::Omitted { reason: "a browser cannot read the submitter's directories" },
    scope: Scope::Job(Accessor { show: show_upload, reset: |job| job.files.workspace = None }),
    read: |builder, text| {
        let path = builder.context.resolve(text.trim())?;
        builder.job.files.workspace = Some(Workspace::Upload(Upload { path, bundle: None }));
        Ok(())
    },
};

pub(crate) const GIT: Setting = Setting {
    name: "git",
    flag: Offer::As(
        Flag::value("git", "URL", "Run in a clone of this repository")
            .allow_hyphen()
            .conflicts_with("upload"),
    ),
    key: Key::InWorkspace("git"),
    field: Offer::As(Field::line("Git repository", "https://host/path")),
    scope: Scope::Job(Accessor {
        show: |job| show::optional(job.files.git().map(|git| &git.url)),
        reset: reset_git,
    }),
    read: |builder, text| builder.set_git(text.trim()),
};

const GIT_REF: Setting = Setting {
    name: "ref",
    flag: Offer::As(
        Flag::value("ref", "REF", "The repository's branch, tag or commit").allow_hyphen(),
    ),
    key: Key::InWorkspace("ref"),
    field: Offer::As(Field::line("Its branch, tag or commit", "main")),
    scope: Scope::Job(Accessor {
        show: |job| show::optional(job.files.git().and_then(|git| git.reference.as_ref())),
        reset: reset_git,
    }),
    read: |builder, text| {
        Git::check_reference(text.trim())?;
        builder.git()?.reference = Some(text.trim().to_owned());
        Ok(())
    },
};

const GIT_SECRET: Setting = Setting {
    name: "git_secret",
    flag: Offer::As(Flag::value(
        "git-secret",
        "NAME",
        "Your secret that holds a token for the repository, or `USER:PASSWORD`",
    )),
    key: Key::InWorkspace("secret"),
    field: Offer::As(Field::line("Your secret for it", "GIT_TOKEN")),
    scope: Scope::Job(Accessor {
        show: |job| show::optional(job.files.git().and_then(|git| git.secret.as_ref())),
        reset: reset_git,
    }),
    read: |builder, text| {
        let secret = text.trim().parse()?;
        builder.git()?.secret = Some(secret);
        Ok(())
    },
};

const INPUTS: Setting = Setting {
name: "inputs",
flag: Offer::As(Flag::value("input", "SOURCE", "A local path, a URL or `job:ID` to put in the workspace; add `,to=PATH`, `,sha256=HEX` or `,unpack`").repeatable()),
key: Key::Inputs,
field: Offer::Omitted { reason: "editing the list would lose a clone's uploaded inputs, which a browser cannot send again" },
scope: Scope::Job(Accessor { show: |job| show::list(job.files.inputs.iter().map(|input| &input.source), "\n"), reset: |job| job.files.inputs.clear() }),
read: |builder, text| builder.add_input(InputParts::parse(text.trim())),
};

const OUTPUTS: Setting = Setting {
name: "outputs",
flag: Offer::As(Flag::value("outputs", "PATH", "A file or directory to collect for `remuda fetch`, however the job ends. It may have `*` [default: whatever the job creates or changes in its workspace]").repeatable()),
key: Key::List,
field: Offer::As(Field::lines("Outputs to collect, one on each line", "model")),
scope: Scope::Job(Accessor { show: |job| show::list(&job.files.outputs, "\n"), reset: |job| job.files.outputs.clear() }),
read: |builder, text| {
builder.job.files.outputs.push(path_in_workspace(text.trim())?);
Ok(())
},
};

const CHECKPOINT: Setting = Setting {
    name: "checkpoint",
    flag: Offer::As(Flag::value(
        "checkpoint",
        "DIRECTORY",
        "A directory that survives from one attempt to the next",
    )),
    key: Key::Single,
    field: Offer::As(Field::line("Checkpoint directory", "ckpt")),
    scope: Scope::Job(Accessor {
        show: |job| show::optional(job.files.checkpoint.as_ref()),
        reset: |job| job.files.checkpoint = None,
    }),
    read: |builder, text| builder.set_checkpoint(text.trim()),
};

const SECRETS: Setting = Setting {
    name: "secrets",
    flag: Offer::As(
        Flag::value(
            "secret",
            "NAME",
            "Give the job one of your secrets, as the variable of that name",
        )
        .repeatable(),
    ),
    key: Key::List,
    field: Offer::As(Field::line("Secrets, by name", "HF_TOKEN")),
    scope: Scope::Job(Accessor {
        show: |job| show::list(&job.secrets, ", "),
        reset: |job| job.secrets.clear(),
    }),
    read: |builder, text| {
        // What follows `=` would be the secret itself, so the text stays out of the message.
        if text.contains('=') {
            return Err(UserError::new("this takes a secret's name, and no value")
                .hint("store the value with `remuda secret set NAME`"));
        }
        builder.job.secrets.extend(values::list::<SecretName>(text)?);
        Ok(())
    },
};

fn show_upload(job: &JobSpec) -> String {
    match &job.files.workspace {
        Some(Workspace::Upload(upload)) => upload.path.display().to_string(),
        _ => String::new(),
    }
}

/// A ref and a secret belong to their repository, so resetting any of the three resets all.
fn reset_git(job: &mut JobSpec) {
    if job.files.git().is_some() {
        job.files.workspace = None;
    }
}
