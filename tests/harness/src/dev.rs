//! A whole cluster in one process, as `remuda dev` runs it.

use crate::{Cli, Process, Sandbox};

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
