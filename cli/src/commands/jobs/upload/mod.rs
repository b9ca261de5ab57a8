//! Gets a job's files ready: decides what to upload, sends it to the store, and pins a git ref.

mod git_ref;
mod implicit;

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
    path::Path,
};

use anyhow::Context;
use indicatif::ProgressBar;
use remuda_bundles::{Error as BundleError, IGNORE_FILE, Listing, StoreClient};
use remuda_client::{Client, Error, routes};
use remuda_common::{
    api::{
        store::OwnerQuery,
        submission::{Submission, Submitted},
    },
    base::{error::UserError, ids::IdempotencyKey, limits, units::Bytes},
    job::{
        bundle::Digest,
        files::{Input, Source, Upload, WORKSPACE, Workspace},
        spec::RoleSpec,
    },
};
use ring::digest::SHA256;
use tokio::task::spawn_blocking;

use self::implicit::NeededDirectory;
use crate::{client, output};

/// A directory that nobody has asked to upload is sent only if it is at most this large.
const MAX_IMPLICIT_UPLOAD: Bytes = Bytes::mib(256);

/// The files to send for a job, in the order of the job's uploads.
pub struct Uploads(Vec<Listing>);

/// Keeps a job's files in the store from their upload until the job is submitted.
#[must_use = "an upload counts against its user's quota until it is closed"]
pub struct OpenUpload {
    /// `None` if the job had nothing to upload.
    id: Option<IdempotencyKey>,
    owner: OwnerQuery,
}

/// Says which upload failed. `hint` is added to a refusal that has no hint of its own.
fn cannot_upload(path: &Path, error: BundleError, hint: Option<String>) -> anyhow::Error {
    let context = format!("cannot upload {}", path.display());
    match error {
        BundleError::Refused(mut error) => {
            error.hint = error.hint.or(hint);
            error.at(context).into()
        }
        error => anyhow::Error::from(error).context(context),
    }
}

/// Makes each working directory under an uploaded directory point to the same place in the workspace.
fn move_workdirs_into_workspace(roles: &mut [RoleSpec], uploaded: &Path) {
    for role in roles {
        if let Some(workdir) = &mut role.workdir
            && let Ok(inside) = workdir.strip_prefix(uploaded)
        {
            *workdir = Path::new(WORKSPACE).iter().chain(inside).collect();
        }
    }
}

async fn list_workspace(
    path: &Path,
    implicit: Option<&NeededDirectory>,
) -> anyhow::Result<Listing> {
    let mut max_size = limits::BUNDLE;
    let mut hint = format!("leave out what the job does not need, in .gitignore or {IGNORE_FILE}");
    if implicit.is_some() {
        max_size = MAX_IMPLICIT_UPLOAD;
        hint =
            format!("`--upload .` sends it anyway, and `--no-upload` runs without it; or {hint}");
    }
    let directory = path.to_owned();
    let listing = spawn_blocking(move || Listing::of_workspace(&directory, max_size))
        .await?
        .map_err(|error| cannot_upload(path, error, Some(hint)))?;
    if let Some(NeededDirectory { file, .. }) = implicit
        && !listing.has(implicit::without_dot(file))
    {
        output::note(format_args!(
            "{file} is left out, by .gitignore or {IGNORE_FILE}; `--input {file}` sends it"
        ));
    }
    Ok(listing)
}

/// This blocks.
fn sha256(path: &Path) -> io::Result<Digest> {
    let mut file = BufReader::with_capacity(256 << 10, File::open(path)?);
    let mut hash = ring::digest::Context::new(&SHA256);
    while let piece @ [_, ..] = file.fill_buf()? {
        hash.update(piece);
        let length = piece.len();
        file.consume(length);
    }
    hash.finish().as_ref().try_into().map(Digest).map_err(io::Error::other)
}

async fn list_input(input: &Input, path: &Path) -> anyhow::Result<Listing> {
    if path.is_dir() && (input.unpack || input.sha256.is_some()) {
        let message = format!(
            "{} is a directory, and only a file can be checked or unpacked",
            path.display()
        );
        return Err(UserError::new(message).into());
    }
    if let Some(expected) = input.sha256 {
        let file = path.to_owned();
        let found = spawn_blocking(move || sha256(&file))
            .await?
            .map_err(|error| UserError::new(error.to_string()).at(path.display()))?;
        if found != expected {
            let error = UserError::new(format!("its SHA-256 is {found}, not {expected}"));
            return Err(error.at(path.display()).into());
        }
    }
    let source = path.to_owned();
    let hint = "keep so much data in a shared directory".to_owned();
    let is_streamed = input.unpack || input.sha256.is_some();
    let list = if is_streamed { Listing::of_streamed_input } else { Listing::of_input };
    spawn_blocking(move || list(&source))
        .await?
        .map_err(|error| cannot_upload(path, error, Some(hint)))
}

impl Uploads {
    /// Lists the files that a job uploads, and sends none of them. With `allow_implicit`, this adds the
    /// current directory to the job if the job needs it.
    pub async fn plan(
        client: &Client,
        submission: &mut Submission,
        allow_implicit: bool,
    ) -> anyhow::Result<Self> {
        let implicit = if allow_implicit {
            implicit::needed_directory(client, submission).await?
        } else {
            None
        };
        let job = &mut submission.job;
        if let Some(NeededDirectory { path, file }) = &implicit {
            output::note(format_args!(
                "uploading {}, since the job would not find `{file}` otherwise",
                path.display()
            ));
            job.files.workspace =
                Some(Workspace::Upload(Upload { path: path.clone(), bundle: None }));
        }

        let mut listings = Vec::new();
        match &mut job.files.workspace {
            Some(Workspace::Git(git)) => git_ref::pin(git).await?,
            Some(Workspace::Upload(upload)) => {
                move_workdirs_into_workspace(&mut job.roles, &upload.path);
                listings.push(list_workspace(&upload.path, implicit.as_ref()).await?);
            }
            None => {}
        }
        for input in &job.files.inputs {
            if let Source::Upload(upload) = &input.source {
                listings.push(list_input(input, &upload.path).await?);
            }
        }
        Ok(Self(listings))
    }

    /// Sends the files, and fills in the job's bundles. Submit the job next, and then close the upload.
    pub async fn send(
        self,
        client: &Client,
        submission: &mut Submission,
    ) -> anyhow::Result<OpenUpload> {
        let owner = OwnerQuery { user: submission.user.clone() };
        if self.0.is_empty() {
            return Ok(OpenUpload { id: None, owner });
        }
        // An error in the job should be reported before a long upload, not after it.
        client.send(routes::plan_job(submission)).await?;

        let id: IdempotencyKey = uuid::Uuid::new_v4().to_string().parse()?;
        let store = client::store(client, owner.user.as_ref())?.for_upload(id.clone());
        let open_upload = OpenUpload { id: Some(id), owner };
        for (upload, listing) in submission.job.files.uploads_mut().zip(self.0) {
            let label = format!("uploading {}", upload.path.display());
            let bar = output::transfer_bar(label, listing.size).context("cannot show progress")?;
            if let Err(error) = send_listing(&store, upload, listing, bar).await {
                // After an outage the upload stays open, so that the next try finds what has been sent.
                if matches!(error, BundleError::Refused(_)) {
                    open_upload.close(client).await;
                }
                return Err(cannot_upload(&upload.path, error, None));
            }
        }
        Ok(open_upload)
    }
}

async fn send_listing(
    store: &StoreClient,
    upload: &mut Upload,
    mut listing: Listing,
    bar: ProgressBar,
) -> Result<(), BundleError> {
    let (sent, ()) = store.send(move |writer| listing.pack(writer), |size| bar.inc(size)).await?;
    drop(bar);
    let name = upload.path.display();
    let size = sent.bundle.size;
    output::note(match sent.new {
        Bytes(0) => format!("the store has {name} already ({size}), so nothing was sent"),
        new => format!("uploaded {name}: sent {new} of {size}"),
    });
    upload.bundle = Some(sent.bundle);
    Ok(())
}

impl OpenUpload {
    /// Closes the upload if the job was accepted or refused. After an outage the upload stays open, so
    /// that the next try finds what has been sent.
    pub async fn close_after(self, client: &Client, submission: &Result<Submitted, Error>) {
        if submission.as_ref().err().is_none_or(Error::is_user_error) {
            self.close(client).await;
        }
    }

    async fn close(self, client: &Client) {
        let Some(id) = &self.id else { return };
        if let Err(error) = client.send(routes::close_upload(id, &self.owner)).await {
            output::note(format_args!(
                "the upload counts against your quota for another hour: {error}"
            ));
        }
    }
}
