//! A `remuda dev`.

use crate::{Cli, Process, Sandbox};

pub struct Dev {
    pub process: Process,
    /// Finds the cluster as a newcomer's would, with no `REMUDA_CONFIG`.
    pub cli: Cli,
}

impl Dev {
    pub fn start(sandbox: &Sandbox, flags: &[&str]) -> Self {
        Self::start_as(sandbox, None, flags)
    }

    pub fn start_as(sandbox: &Sandbox, ids: Option<(u32, u32)>, flags: &[&str]) -> Self {
        // Else every other test's directory would be on the allow-list.
        let mut cli = sandbox.cli(None).with_env("TMPDIR", sandbox.folder("tmp"));
        cli.ids = ids;
        let dir = sandbox.path("shared/dev");
        let mut command = cli.command(&["dev", "--port", "0", "--dir", dir.to_str().unwrap()]);
        let mut process = Process::spawn(command.args(flags), &sandbox.folder("daemons"), "dev");
        process.until_it_says("ready at");
        Self { process, cli }
    }
}
