//! Gets a job's files ready: decides what to upload, sends it, and pins a git ref.

use std::{
    env,
    fs::File,
    io::{self, BufRead, BufReader},
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::Context;
use remuda_bundles::{Error, IGNORE_FILE, Listing, Remote};
use remuda_common::{
    api::submission::{DryRun, Submission},
    base::{
        error::{UserError, quoted},
        limits,
        units::Bytes,
    },
    job::{
        bundle::Digest,
        files::{Git, Source, Upload, WORKSPACE, Workspace},
        spec::JobSpec,
    },
};
use reqwest::Method;
use ring::digest::SHA256;
use tokio::{process::Command, task::spawn_blocking, time::timeout};

use crate::{client::Client, output};

/// A directory that nobody has asked to upload is sent only if it is this small.
const MAX_UNASKED: Bytes = Bytes::mib(256);
const GIT_TIMEOUT: Duration = Duration::from_secs(15);

/// What is to be sent, in the order of the job's uploads.
pub struct Uploads(Vec<Listing>);

/// The first word of a command that is a file under `folder`, or a Python module there. A Slurm
/// script counts on being in that directory, so for one a directory will do too.
fn local_file(job: &JobSpec, directory: &Path) -> Option<String> {
    let script = job
        .slurm
        .iter()
        .flat_map(|batch| batch.script.lines().filter(|line| !line.trim_start().starts_with('#')));
    let texts = job.roles.iter().flat_map(|role| &role.command).map(String::as_str).chain(script);
    let words: Vec<_> = texts
        .flat_map(|text| text.split(|c: char| c.is_whitespace() || "=\"';<()".contains(c)))
        .filter(|word| !word.is_empty())
        .collect();
    let modules =
        words.windows(2).filter(|pair| pair[0] == "-m").map(|pair| pair[1].replace('.', "/"));
    let modules =
        modules.flat_map(|module| [format!("{module}.py"), format!("{module}/__main__.py")]);
    // A whole argument too, since a name may have spaces.
    let whole = job.roles.iter().flat_map(|role| role.command.iter().cloned());
    let is_given = |path: &Path| {
        job.files.inputs.iter().any(|input| !input.to.is_top() && path.starts_with(input.to.path()))
    };
    whole.chain(words.iter().map(ToString::to_string)).chain(modules).find(|word| {
        let path = Path::new(word).strip_prefix(".").unwrap_or(word.as_ref());
        path.is_relative()
            && !path.starts_with("..")
            && !is_given(path)
            && (directory.join(path).is_file()
                || (job.slurm.is_some()
                    && directory.join(path).is_dir()
                    && path.file_name().is_some()))
    })
}

/// The directory that the job would lack, with the file in it that its command names.
async fn needed_directory(
    client: &Client,
    submission: &Submission,
) -> anyhow::Result<Option<(PathBuf, String)>> {
    let job = &submission.job;
    let Some(directory) = submission.origin.as_ref().and_then(|origin| origin.folder.clone())
    else {
        return Ok(None);
    };
    let workdir = job.roles.iter().find_map(|role| role.workdir.as_deref());
    let of_script = |script: &str| match workdir {
        Some(workdir) => {
            Some(Path::new(".").join(workdir.strip_prefix(&directory).ok()?).display().to_string())
        }
        None => ["SLURM_SUBMIT_DIR", "$PWD", "$(pwd)"]
            .iter()
            .any(|name| script.contains(name))
            .then(|| ".".to_owned()),
    };
    let file = local_file(job, &directory)
        .filter(|_| workdir.is_none())
        .or_else(|| of_script(&job.slurm.as_ref()?.script));
    let Some(file) = file.filter(|_| job.files.workspace.is_none()) else { return Ok(None) };
    let mut trial = submission.clone();
    for role in &mut trial.job.roles {
        role.workdir = None;
    }
    if !job.files.fill_a_workspace()
        && client.call::<DryRun>(client.post("jobs/plan").json(&trial)).await?.shares_folder
    {
        return Ok(None);
    }
    // It would take keys and tokens along.
    if env::home_dir().is_some_and(|home| home.starts_with(&directory)) {
        output::note(format_args!(
            "{} is not uploaded, since it holds your whole home; `--input {file}` sends that file",
            directory.display()
        ));
        return Ok(None);
    }
    Ok(Some((directory, file)))
}

/// So that every task and every attempt runs the same code. It fails only on a ref that is surely wrong.
async fn pin(git: &mut Git) -> Result<(), UserError> {
    let name = git.reference.clone().unwrap_or_else(|| "HEAD".to_owned());
    let mut command = Command::new("git");
    command
        .args(["ls-remote", "--", &git.url, &name, &format!("{name}^{{}}")])
        .env("GIT_TERMINAL_PROMPT", "0");
    let listed =
        timeout(GIT_TIMEOUT, command.stdin(Stdio::null()).kill_on_drop(true).output()).await;
    let listed = listed.ok().and_then(Result::ok).filter(|listed| listed.status.success());
    let listed = listed.map(|listed| String::from_utf8_lossy(&listed.stdout).into_owned());
    let commit_of = |whole: String| {
        listed.as_ref()?.lines().find_map(|line| line.strip_suffix(&format!("\t{whole}")))
    };
    let candidates = [
        format!("{name}^{{}}"),
        name.clone(),
        format!("refs/tags/{name}^{{}}"),
        format!("refs/tags/{name}"),
        format!("refs/heads/{name}"),
    ];
    git.commit = candidates.into_iter().find_map(commit_of).map(str::to_owned);
    match (&git.commit, listed) {
        _ if name.len() >= 4 && name.chars().all(|c| c.is_ascii_hexdigit()) => {}
        (None, Some(_)) => {
            return Err(UserError::new(format!("{git} has no branch or tag {}", quoted(&name))));
        }
        (None, None) => output::note(format_args!(
            "{git} cannot be read from here, so each attempt takes {name} as it is then"
        )),
        (Some(_), _) => {}
    }
    Ok(())
}

fn checksum(path: &Path) -> io::Result<Digest> {
    let mut file = BufReader::with_capacity(256 << 10, File::open(path)?);
    let mut hash = ring::digest::Context::new(&SHA256);
    while let piece @ [_, ..] = file.fill_buf()? {
        hash.update(piece);
        let length = piece.len();
        file.consume(length);
    }
    hash.finish().as_ref().try_into().map(Digest).map_err(io::Error::other)
}

fn refusal(path: &Path, hint: Option<String>) -> impl FnOnce(Error) -> anyhow::Error {
    move |error| match error {
        Error::Refused(UserError { message, hint: own, code }) => {
            UserError { message, hint: own.or(hint), code }
                .at(format_args!("cannot upload {}", path.display()))
                .into()
        }
        other => anyhow::Error::from(other).context(format!("cannot upload {}", path.display())),
    }
}

impl Uploads {
    /// Sends nothing. `may_guess` lets it upload the current directory, where the job needs that.
    pub async fn plan(
        client: &Client,
        submission: &mut Submission,
        may_guess: bool,
    ) -> anyhow::Result<Self> {
        let guessed = if may_guess { needed_directory(client, submission).await? } else { None };
        let job = &mut submission.job;
        let mut listings = Vec::new();
        if let Some((path, file)) = guessed.clone() {
            output::note(format_args!(
                "uploading {}, since the job would not find `{file}` otherwise",
                path.display()
            ));
            job.files.workspace = Some(Workspace::Upload(Upload { path, bundle: None }));
        }
        let smaller =
            format!("leave out what the job does not need, in .gitignore or {IGNORE_FILE}");
        match &mut job.files.workspace {
            Some(Workspace::Git(git)) => pin(git).await?,
            Some(Workspace::Upload(Upload { path, .. })) => {
                for workdir in job.roles.iter_mut().filter_map(|role| role.workdir.as_mut()) {
                    if let Ok(inside) = workdir.strip_prefix(&path) {
                        *workdir = Path::new(WORKSPACE).iter().chain(inside).collect();
                    }
                }
                let (most, hint) = match &guessed {
                    Some(_) => (
                        MAX_UNASKED,
                        format!(
                            "`--upload .` sends it anyway, and `--no-upload` runs without it; or {smaller}"
                        ),
                    ),
                    None => (limits::BUNDLE, smaller),
                };
                let directory = path.clone();
                listings.push(
                    spawn_blocking(move || Listing::of_workspace(&directory, most))
                        .await?
                        .map_err(refusal(path, Some(hint)))?,
                );
            }
            None => {}
        }
        if let Some((_, file)) = guessed.filter(|(_, file)| {
            !listings.iter().any(|listing| {
                listing.has(Path::new(file).strip_prefix(".").unwrap_or(file.as_ref()))
            })
        }) {
            output::note(format_args!(
                "{file} is left out, by .gitignore or {IGNORE_FILE}; `--input {file}` sends it"
            ));
        }
        for input in &job.files.inputs {
            let Source::Upload(Upload { path, .. }) = &input.source else { continue };
            if path.is_dir() && (input.unpack || input.sha256.is_some()) {
                return Err(UserError::new(format!(
                    "{} is a folder, and only a file can be checked or unpacked",
                    path.display()
                ))
                .into());
            }
            if let Some(wanted) = input.sha256 {
                let file = path.clone();
                let found = spawn_blocking(move || checksum(&file))
                    .await?
                    .map_err(|error| UserError::new(error.to_string()).at(path.display()))?;
                if found != wanted {
                    return Err(UserError::new(format!("its SHA-256 is {found}, not {wanted}"))
                        .at(path.display())
                        .into());
                }
            }
            let source = path.clone();
            let hint = "keep so much data in a shared folder".to_owned();
            listings.push(
                spawn_blocking(move || Listing::of_input(&source))
                    .await?
                    .map_err(refusal(path, Some(hint)))?,
            );
        }
        Ok(Self(listings))
    }

    /// Fills in the job's bundles, and has `submit` queue it while the store still holds them for this upload.
    pub async fn send_for<T>(
        self,
        client: &Client,
        submission: &mut Submission,
        submit: impl AsyncFnOnce(&Submission) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        if self.0.is_empty() {
            return submit(submission).await;
        }
        // A mistake in the job should not have to wait for the upload.
        client.call::<DryRun>(client.post("jobs/plan").json(submission)).await?;
        let mut remote = client.store(submission.user.as_ref())?;
        let id = uuid::Uuid::new_v4().to_string();
        remote.query.push(("upload", id.clone()));
        let send_all = async {
            for (upload, listing) in submission.job.files.uploads_mut().zip(self.0) {
                send(&remote, upload, listing).await?;
            }
            submit(submission).await
        };
        let submitted = send_all.await;
        // After an outage it is left open, so that the next try finds what has been sent.
        if submitted.as_ref().err().is_none_or(crate::client::is_user_error) {
            let close =
                remote.request(Method::DELETE, &format!("store/uploads/{id}")).query(&remote.query);
            if let Err(error) = client.send(close).await {
                output::note(format_args!(
                    "the upload counts against your quota for another hour: {error}"
                ));
            }
        }
        submitted
    }
}

async fn send(remote: &Remote, upload: &mut Upload, mut listing: Listing) -> anyhow::Result<()> {
    let name = upload.path.display();
    let bar = output::transfer_bar(format!("uploading {name}"), listing.size)
        .context("cannot show progress")?;
    let (sent, ()) = remote
        .send(move |to| listing.pack(to), |size| bar.inc(size))
        .await
        .map_err(refusal(&upload.path, None))?;
    drop(bar);
    output::note(match sent.new {
        Bytes(0) => {
            format!("the store has {name} already ({}), so nothing was sent", sent.bundle.size)
        }
        new => format!("uploaded {name}: sent {new} of {}", sent.bundle.size),
    });
    upload.bundle = Some(sent.bundle);
    Ok(())
}
