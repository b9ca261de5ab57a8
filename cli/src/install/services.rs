//! Has systemd run remuda's services or, where there is none, says what to run.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::Context;
use remuda_client::files::{PUBLIC, if_present, replace};
use remuda_common::base::error::{UserError, excerpt};

use crate::{local::paths::Paths, output};

pub const USER: &str = "remuda";
const PACKAGED: &str = "/usr/bin/remuda";
const GENERATED: &str = "# remuda writes this afresh. Change it with `systemctl edit`.\n";
const SYSTEM_USER: &str = include_str!("../../../deploy/systemd/remuda.sysusers");

#[derive(Clone, Copy)]
pub struct Service {
    /// Of its subcommand, and of its unit after `remuda-`.
    name: &'static str,
    unit: &'static str,
}

pub const NATS: Service =
    Service { name: "nats", unit: include_str!("../../../deploy/systemd/remuda-nats.service") };
pub const COORDINATOR: Service = Service {
    name: "coordinator",
    unit: include_str!("../../../deploy/systemd/remuda-coordinator.service"),
};
pub const AGENT: Service =
    Service { name: "agent", unit: include_str!("../../../deploy/systemd/remuda-agent.service") };
pub const RELAY: Service =
    Service { name: "relay", unit: include_str!("../../../deploy/systemd/remuda-relay.service") };

fn run(command: &mut Command) -> anyhow::Result<()> {
    let program = command.get_program().display().to_string();
    let output =
        command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {program}"))?;
    anyhow::ensure!(
        output.status.success(),
        "{program} failed: {}",
        excerpt(&String::from_utf8_lossy(&output.stderr), 400)
    );
    Ok(())
}

/// Says whether it has changed.
pub fn write_if_changed(path: &Path, content: &[u8], mode: u32) -> anyhow::Result<bool> {
    let is_changed = if_present(fs::read(path))?.is_none_or(|old| old != content);
    if is_changed {
        replace(path, content, mode)?;
    }
    Ok(is_changed)
}

/// A service must not run from a home, which it cannot enter and whose user could change it. Gives
/// the place, and whether the program there is new.
pub fn for_the_system(program: &Path) -> anyhow::Result<(PathBuf, bool)> {
    if program.starts_with("/usr") {
        return Ok((program.to_owned(), false));
    }
    let target = Path::new("/usr/local/bin").join(program.file_name().context("it has no name")?);
    let is_new = write_if_changed(&target, &fs::read(program)?, 0o755)?;
    if is_new {
        output::note(format_args!("copied {} to {}", program.display(), target.display()));
    }
    Ok((target, is_new))
}

pub struct Systemd;

impl Systemd {
    pub fn find(paths: &Paths) -> Option<Self> {
        (!paths.is_moved && Path::new("/run/systemd/system").is_dir()).then_some(Self)
    }

    /// Gives these to the services' own user, whom it makes if need be.
    pub fn hand_over(&self, owner: &str, paths: &[&Path]) -> anyhow::Result<()> {
        run(Command::new("systemd-sysusers").args(["--inline", SYSTEM_USER.trim()]))?;
        paths.iter().try_for_each(|path| {
            run(Command::new("chown").args(["-R", &format!("{owner}:{USER}"), "--"]).arg(path))
        })
    }

    pub fn require_readable(&self, path: &Path) -> anyhow::Result<()> {
        self.hand_over(USER, &[])?;
        let is_hidden =
            ["/home", "/root", "/tmp"].iter().any(|directory| path.starts_with(directory));
        if is_hidden
            || run(Command::new("runuser").args(["-u", USER, "--", "test", "-r"]).arg(path))
                .is_err()
        {
            let hint = format!(
                "keep it under /etc, and let the user {USER} read it, as with `chgrp {USER} FILE; chmod g+r FILE`"
            );
            return Err(UserError::new(format!(
                "the coordinator could not read {}",
                path.display()
            ))
            .hint(hint)
            .into());
        }
        Ok(())
    }

    fn start(&self, services: &[Service], mut is_changed: bool) -> anyhow::Result<()> {
        let (program, is_new) = for_the_system(&env::current_exe()?)?;
        let units: Vec<_> =
            services.iter().map(|service| format!("remuda-{}.service", service.name)).collect();
        for (service, unit) in services.iter().zip(&units) {
            let own = Path::new("/etc/systemd/system").join(unit);
            if program != Path::new(PACKAGED)
                || !Path::new("/lib/systemd/system").join(unit).exists()
            {
                let text = format!(
                    "{GENERATED}{}",
                    service.unit.replace(PACKAGED, &program.to_string_lossy())
                );
                is_changed |= write_if_changed(&own, text.as_bytes(), PUBLIC)?;
            } else if if_present(fs::read(&own))?
                .is_some_and(|text| text.starts_with(GENERATED.as_bytes()))
            {
                // From before the package, whose unit it would hide.
                fs::remove_file(own)?;
                is_changed = true;
            }
        }
        run(Command::new("systemctl").arg("daemon-reload"))?;
        run(Command::new("systemctl").arg("reenable").args(&units))?;
        if is_new {
            run(Command::new("systemctl").args(["try-restart", "remuda-*.service"]))?;
        }
        run(Command::new("systemctl")
            .arg(if is_changed { "restart" } else { "start" })
            .args(&units))?;
        output::note(format_args!("systemd runs {}", units.join(" and ")));
        Ok(())
    }
}

pub fn start(paths: &Paths, services: &[Service], is_changed: bool) -> anyhow::Result<()> {
    if let Some(systemd) = Systemd::find(paths) {
        return systemd.start(services, is_changed);
    }
    let again = if is_changed { ", and restart any that runs already" } else { "" };
    output::note(format_args!(
        "systemd does not look after this installation, so keep these running{again}:"
    ));
    for service in services.iter() {
        output::to_stderr(format_args!("    remuda {}", service.name));
    }
    Ok(())
}
