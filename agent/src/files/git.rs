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

use super::Desk;
use crate::{Node, attempt::mounts::Reachable, off_thread, user::account::Account};

const TIMEOUT: Duration = Duration::from_secs(3600);
/// Git needs a path to the workspace that its user can follow. Only git sees it mounted here.
const SEEN_AT: &std::ffi::CStr = c"/dev/shm";
const PASSED_ON: [&str; 7] =
    ["PATH", "http_proxy", "https_proxy", "HTTPS_PROXY", "no_proxy", "NO_PROXY", "SSL_CERT_FILE"];
const SSH: &str =
    "ssh -F /dev/null -o BatchMode=yes -o ConnectTimeout=30 -o StrictHostKeyChecking=accept-new";
const GIVE_LOGIN: &str =
    r#"!f() { printf 'username=%s\npassword=%s\n' "$LOGIN_USER" "$LOGIN_PASSWORD"; }; f"#;

struct Cloner<'a> {
    desk: &'a Desk,
    /// None if the user runs the agent.
    groups: Option<Vec<Gid>>,
    env: Vec<(&'static str, String)>,
}

impl Cloner<'_> {
    fn command(&self) -> io::Result<Command> {
        let mut command = Command::new("git");
        command
            .env_clear()
            .envs(PASSED_ON.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        command.envs(self.env.clone()).current_dir(&self.desk.folder).kill_on_drop(true);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        if let Some(groups) = self.groups.clone() {
            const NONE: Option<&std::ffi::CStr> = None;
            let directory = CString::new(self.desk.folder.as_os_str().as_bytes())?;
            let uid = self.desk.user.uid;
            let gid = self.desk.user.gid;
            let become_user = move || {
                unshare(CloneFlags::CLONE_NEWNS)?;
                mount(NONE, c"/", NONE, MsFlags::MS_SLAVE | MsFlags::MS_REC, NONE)?;
                mount(Some(directory.as_c_str()), SEEN_AT, NONE, MsFlags::MS_BIND, NONE)?;
                chdir(SEEN_AT)?;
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
        let mut said = Vec::new();
        if let Some(mut errors) = child.stderr.take() {
            (&mut errors).take(16 << 10).read_to_end(&mut said).await?;
            tokio::io::copy(&mut errors, &mut tokio::io::sink()).await?;
        }
        if child.wait().await?.success() {
            return Ok(());
        }
        let said = String::from_utf8_lossy(&said);
        Err(UserError::new(
            said.lines()
                .filter(|line| !line.is_empty())
                .take(2)
                .collect::<Vec<_>>()
                .join("; ")
                .replace("fatal: ", ""),
        )
        .into())
    }

    async fn check_out(&self, git: &Git) -> Result<(), Error> {
        let wanted = git.commit.as_ref().or(git.reference.as_ref()).map_or("HEAD", String::as_str);
        // A repository in a shared directory is often somebody else's.
        let server = if git.folder().is_some() {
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
            // Not every server gives a commit by its id, and none by a part of that.
            Err(_) if wanted.chars().all(|c| c.is_ascii_hexdigit()) => {
                fetch(&["--tags", "--", "origin"]).await.map(|()| wanted)?
            }
            // Nor does a plain web server give a part of the history.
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
    let texts = [
        ("GIT_CONFIG_COUNT", "1"),
        ("GIT_CONFIG_VALUE_0", GIVE_LOGIN),
        ("LOGIN_USER", user),
        ("LOGIN_PASSWORD", password),
    ];
    texts
        .into_iter()
        .map(|(name, value)| (name, value.to_owned()))
        .chain([("GIT_CONFIG_KEY_0", format!("credential.{server}.helper"))])
        .collect()
}

pub(super) async fn clone(
    node: &Node,
    desk: &Desk,
    launch: &Arc<Launch>,
    git: &Git,
    login: Option<&Secret>,
) -> Result<(), Error> {
    let for_thread = launch.clone();
    let hidden = node.hidden();
    let folder = git.folder().map(ToOwned::to_owned);
    let groups = off_thread(move || {
        let account = Account::look_up(&for_thread.user)?;
        if let Some(folder) = folder {
            Reachable::new(&for_thread.allowed, &hidden, &account).open(&account, &folder)??;
        }
        io::Result::Ok((!account.runs_the_agent()).then_some(account.groups))
    });
    let stall = node.config.limits.pull_stall.0.to_string();
    let settings = [
        ("GIT_CONFIG_GLOBAL", "/dev/null"),
        ("GIT_TERMINAL_PROMPT", "0"),
        ("GIT_SSH_COMMAND", SSH),
        ("GIT_HTTP_LOW_SPEED_LIMIT", "1"),
        ("GIT_HTTP_LOW_SPEED_TIME", &stall),
    ];
    let env = settings
        .into_iter()
        .map(|(name, value)| (name, value.to_owned()))
        .chain(login.into_iter().flat_map(|login| login_variables(git, login)));
    let env = env.collect();
    let cloner = Cloner { desk, groups: groups.await?, env };
    timeout(TIMEOUT, cloner.check_out(git))
        .await
        .map_err(|_| UserError::new("it took over an hour"))?
}
