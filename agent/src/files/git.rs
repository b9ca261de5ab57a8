//! Clones a workspace. Git runs on the node as the job's user, and reads none of their settings,
//! which could have it run anything outside a container.

use std::{ffi::CString, io, os::unix::ffi::OsStrExt, process::Stdio, sync::Arc, time::Duration};

use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    unistd::{Gid, Uid, chdir, setgid, setgroups, setuid},
};
use remuda_bundles::Error;
use remuda_common::{
    base::{error::UserError, secrets::Secret},
    job::files::Git,
    protocol::agent::Launch,
};
use tokio::{io::AsyncReadExt, process::Command, time::timeout};

use super::{Transfers, Workspace};
use crate::{
    base::off_thread,
    user::{Account, AllowedPaths},
};

const TIMEOUT: Duration = Duration::from_secs(3600);
/// Git needs a path to the workspace that its user can follow. The workspace is mounted here, in a
/// mount namespace that only git sees.
const WORKSPACE_MOUNT_POINT: &std::ffi::CStr = c"/dev/shm";
const INHERITED_VARIABLES: [&str; 7] =
    ["PATH", "http_proxy", "https_proxy", "HTTPS_PROXY", "no_proxy", "NO_PROXY", "SSL_CERT_FILE"];
const SSH_COMMAND: &str =
    "ssh -F /dev/null -o BatchMode=yes -o ConnectTimeout=30 -o StrictHostKeyChecking=accept-new";
const CREDENTIAL_HELPER: &str =
    r#"!f() { printf 'username=%s\npassword=%s\n' "$LOGIN_USER" "$LOGIN_PASSWORD"; }; f"#;

/// Runs git in one workspace.
struct Cloner<'a> {
    workspace: &'a Workspace,
    /// The user's groups, or `None` if the user runs the agent and git need not change its ids.
    groups: Option<Vec<Gid>>,
    env: Vec<(&'static str, String)>,
}

impl Cloner<'_> {
    fn command(&self) -> io::Result<Command> {
        let mut command = Command::new("git");
        command.env_clear().envs(
            INHERITED_VARIABLES
                .into_iter()
                .filter_map(|name| Some((name, std::env::var_os(name)?))),
        );
        command.envs(self.env.clone()).current_dir(&self.workspace.directory).kill_on_drop(true);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        if let Some(groups) = self.groups.clone() {
            const NONE: Option<&std::ffi::CStr> = None;
            let directory = CString::new(self.workspace.directory.as_os_str().as_bytes())?;
            let uid = self.workspace.user.uid;
            let gid = self.workspace.user.gid;
            let become_user = move || {
                unshare(CloneFlags::CLONE_NEWNS)?;
                mount(NONE, c"/", NONE, MsFlags::MS_SLAVE | MsFlags::MS_REC, NONE)?;
                mount(
                    Some(directory.as_c_str()),
                    WORKSPACE_MOUNT_POINT,
                    NONE,
                    MsFlags::MS_BIND,
                    NONE,
                )?;
                chdir(WORKSPACE_MOUNT_POINT)?;
                setgroups(&groups)?;
                setgid(Gid::from_raw(gid))?;
                Ok(setuid(Uid::from_raw(uid))?)
            };
            // SAFETY: these are plain system calls, and nothing is allocated between fork and exec.
            #[allow(unsafe_code)]
            unsafe {
                command.pre_exec(become_user)
            };
        }
        Ok(command)
    }

    async fn git(&self, arguments: &[&str]) -> Result<(), Error> {
        let spawned = self.command()?.args(arguments).spawn();
        let mut child = spawned
            .map_err(|error| Error::Unreachable(format!("the node cannot run git: {error}")))?;
        let mut stderr = Vec::new();
        if let Some(mut errors) = child.stderr.take() {
            (&mut errors).take(16 << 10).read_to_end(&mut stderr).await?;
            tokio::io::copy(&mut errors, &mut tokio::io::sink()).await?;
        }
        if child.wait().await?.success() {
            return Ok(());
        }
        let stderr = String::from_utf8_lossy(&stderr);
        let first_lines: Vec<_> = stderr.lines().filter(|line| !line.is_empty()).take(2).collect();
        Err(UserError::new(first_lines.join("; ").replace("fatal: ", "")).into())
    }

    async fn check_out(&self, git: &Git) -> Result<(), Error> {
        let wanted = git.commit.as_ref().or(git.reference.as_ref()).map_or("HEAD", String::as_str);
        // A repository in a shared directory is often somebody else's.
        let server = if git.directory().is_some() {
            "git -c 'safe.directory=*' upload-pack"
        } else {
            "git-upload-pack"
        };
        let fetch = async |arguments: &[&str]| {
            self.git(&[&["fetch", "--quiet", "--upload-pack", server], arguments].concat()).await
        };
        self.git(&["init", "--quiet"]).await?;
        self.git(&["remote", "add", "--", "origin", &git.url]).await?;
        let fetched = match fetch(&["--depth=1", "--", "origin", wanted]).await {
            Ok(()) => "FETCH_HEAD",
            // Not every server gives a commit by its id, and none by an abbreviated id.
            Err(_) if wanted.chars().all(|c| c.is_ascii_hexdigit()) => {
                fetch(&["--tags", "--", "origin"]).await.map(|()| wanted)?
            }
            // A plain web server cannot give a shallow history.
            Err(_) => fetch(&["--", "origin", wanted]).await.map(|()| "FETCH_HEAD")?,
        };
        self.git(&["checkout", "--quiet", "--detach", fetched, "--"]).await?;
        self.git(&["submodule", "--quiet", "update", "--init", "--recursive"]).await
    }
}

/// The login is given to the repository's own server alone, and not to those of its submodules.
fn login_variables(git: &Git, Secret(login): &Secret) -> Vec<(&'static str, String)> {
    let (user, password) = login.split_once(':').unwrap_or(("x-access-token", login));
    let server = git.url.split('/').take(3).collect::<Vec<_>>().join("/");
    vec![
        ("GIT_CONFIG_COUNT", "1".to_owned()),
        ("GIT_CONFIG_KEY_0", format!("credential.{server}.helper")),
        ("GIT_CONFIG_VALUE_0", CREDENTIAL_HELPER.to_owned()),
        ("LOGIN_USER", user.to_owned()),
        ("LOGIN_PASSWORD", password.to_owned()),
    ]
}

pub(super) async fn clone(
    transfers: &Transfers,
    workspace: &Workspace,
    launch: &Arc<Launch>,
    git: &Git,
    login: Option<&Secret>,
) -> Result<(), Error> {
    let launch = launch.clone();
    let hidden = transfers.hidden.clone();
    let local_repository = git.directory().map(ToOwned::to_owned);
    let groups = off_thread(move || {
        let account = Account::look_up(&launch.user)?;
        // A repository on the node must be on the allow-list.
        if let Some(path) = local_repository {
            AllowedPaths::new(&launch.allowed, &hidden, &account).open(&account, &path)??;
        }
        io::Result::Ok((!account.runs_the_agent()).then_some(account.groups))
    });
    let mut env = vec![
        ("GIT_CONFIG_GLOBAL", "/dev/null".to_owned()),
        ("GIT_TERMINAL_PROMPT", "0".to_owned()),
        ("GIT_SSH_COMMAND", SSH_COMMAND.to_owned()),
        ("GIT_HTTP_LOW_SPEED_LIMIT", "1".to_owned()),
        ("GIT_HTTP_LOW_SPEED_TIME", transfers.stall_timeout.0.to_string()),
    ];
    if let Some(login) = login {
        env.extend(login_variables(git, login));
    }
    let cloner = Cloner { workspace, groups: groups.await?, env };
    match timeout(TIMEOUT, cloner.check_out(git)).await {
        // Git quotes the URL in its errors, which every user may read.
        Ok(Err(Error::Refused(error))) => Err(UserError::new(git.redact(&error.message)).into()),
        Ok(outcome) => outcome,
        Err(_elapsed) => Err(UserError::new("it took over an hour").into()),
    }
}
