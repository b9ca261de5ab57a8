//! A whole cluster in one process, as `remuda dev` runs it.

use std::{fs, os::unix::fs::MetadataExt};

use crate::{Cli, Process, Sandbox, USER_ID, proxy::engine_socket};

/// A running `remuda dev`, which is killed when this is dropped.
pub struct Dev {
    pub process: Process,
    /// A CLI that has no `REMUDA_CONFIG`, and so finds the cluster as a new user's CLI would.
    pub cli: Cli,
}

impl Dev {
    pub fn start(sandbox: &Sandbox, flags: &[&str]) -> Self {
        Self::start_as(sandbox, None, flags)
    }

    /// Starts the cluster as a user who may use Docker, and is not root.
    pub fn start_unprivileged(sandbox: &mut Sandbox, flags: &[&str]) -> Self {
        // The build directory may be closed to other users.
        let copy = sandbox.path("remuda");
        fs::copy(&sandbox.binary, &copy).unwrap();
        sandbox.binary = copy;
        let docker_group = fs::metadata(engine_socket()).unwrap().gid();
        Self::start_as(sandbox, Some((USER_ID, docker_group)), flags)
    }

    /// Starts the cluster with this uid and gid.
    pub fn start_as(sandbox: &Sandbox, ids: Option<(u32, u32)>, flags: &[&str]) -> Self {
        // The temporary directory is shared with jobs, and the default one holds every test's files.
        let mut cli = sandbox.cli(None).with_env("TMPDIR", sandbox.directory("tmp"));
        cli.ids = ids;
        let dir = sandbox.path("shared/dev");
        let mut command = cli.command(&["dev", "--port", "0", "--dir", dir.to_str().unwrap()]);
        let mut process = Process::spawn(command.args(flags), &sandbox.directory("daemons"), "dev");
        process.until_output("ready at");
        Self { process, cli }
    }
}
