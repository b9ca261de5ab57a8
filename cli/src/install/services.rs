//! Installs and starts remuda's services with systemd. Without systemd, it prints what to run.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::Context;
use remuda_client::files::{PUBLIC, if_present, replace};
use remuda_common::base::error::{UserError, excerpt};

use crate::{local::paths::Paths, output};

/// The account that the coordinator, nats-server and the relay run as.
pub const USER: &str = "remuda";
const PACKAGED_BINARY: &str = "/usr/bin/remuda";
const GENERATED_HEADER: &str = "# remuda writes this afresh. Change it with `systemctl edit`.\n";
const SYSUSERS_LINE: &str = include_str!("../../../deploy/systemd/remuda.sysusers");

/// One of remuda's daemons.
#[derive(Clone, Copy)]
pub struct Service {
    /// The service's subcommand. Its unit is `remuda-NAME.service`.
    name: &'static str,
    /// The text of the unit file.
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

/// Every service, in the order in which they are stopped.
const ALL: [Service; 4] = [AGENT, RELAY, COORDINATOR, NATS];
const LOCAL_UNITS: &str = "/etc/systemd/system";
const PACKAGED_UNITS: &str = "/lib/systemd/system";

/// Runs a program to its end, and fails with its stderr if it fails.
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

/// Writes a file unless it has this content already, and returns whether it was written.
pub fn write_if_changed(path: &Path, content: &[u8], mode: u32) -> anyhow::Result<bool> {
    let is_changed = if_present(fs::read(path))?.is_none_or(|old| old != content);
    if is_changed {
        replace(path, content, mode)?;
    }
    Ok(is_changed)
}

/// A program in a place where a service can run it.
pub struct InstalledProgram {
    path: PathBuf,
    /// Whether this call has put a new program there.
    is_new: bool,
}

/// Copies a program to /usr/local/bin, unless it is under /usr already. A service must not run from a
/// home directory, which the service cannot enter and whose user could replace the program.
pub fn install_program(program: &Path) -> anyhow::Result<InstalledProgram> {
    if program.starts_with("/usr") {
        return Ok(InstalledProgram { path: program.to_owned(), is_new: false });
    }
    let path = Path::new("/usr/local/bin").join(program.file_name().context("it has no name")?);
    let is_new = write_if_changed(&path, &fs::read(program)?, 0o755)?;
    if is_new {
        output::note(format_args!("copied {} to {}", program.display(), path.display()));
    }
    Ok(InstalledProgram { path, is_new })
}

impl Service {
    fn unit_name(self) -> String {
        format!("remuda-{}.service", self.name)
    }

    /// Makes sure that systemd has a unit that runs `program`, and returns whether anything changed.
    fn install_unit(self, program: &Path) -> anyhow::Result<bool> {
        let local_unit = Path::new(LOCAL_UNITS).join(self.unit_name());
        let packaged_unit = Path::new(PACKAGED_UNITS).join(self.unit_name());
        if program != Path::new(PACKAGED_BINARY) || !packaged_unit.exists() {
            let unit = self.unit.replace(PACKAGED_BINARY, &program.to_string_lossy());
            return write_if_changed(
                &local_unit,
                format!("{GENERATED_HEADER}{unit}").as_bytes(),
                PUBLIC,
            );
        }
        // A unit that was generated before the package was installed would hide the package's unit.
        remove_if_generated(&local_unit)
    }
}

/// Removes a unit file if remuda has written it, and returns whether it has.
fn remove_if_generated(unit: &Path) -> anyhow::Result<bool> {
    let text = if_present(fs::read(unit))?;
    let is_generated = text.is_some_and(|text| text.starts_with(GENERATED_HEADER.as_bytes()));
    if is_generated {
        fs::remove_file(unit)?;
    }
    Ok(is_generated)
}

/// Proof that systemd manages this installation.
pub struct Systemd;

impl Systemd {
    pub fn find(paths: &Paths) -> Option<Self> {
        let is_running = Path::new("/run/systemd/system").is_dir();
        if is_running && !paths.has_custom_root { Some(Self) } else { None }
    }

    fn create_service_user(&self) -> anyhow::Result<()> {
        run(Command::new("systemd-sysusers").args(["--inline", SYSUSERS_LINE.trim()]))
    }

    /// Gives a file or a directory tree to `owner`, and to the group of the services' user.
    pub fn set_owner(&self, owner: &str, path: &Path) -> anyhow::Result<()> {
        self.create_service_user()?;
        run(Command::new("chown").args(["-R", &format!("{owner}:{USER}"), "--"]).arg(path))
    }

    /// Fails unless the coordinator's service could read a file.
    pub fn require_readable(&self, path: &Path) -> anyhow::Result<()> {
        self.create_service_user()?;
        // The unit's sandbox hides these directories.
        let is_hidden =
            ["/home", "/root", "/tmp"].iter().any(|directory| path.starts_with(directory));
        let mut read_test = Command::new("runuser");
        read_test.args(["-u", USER, "--", "test", "-r"]).arg(path);
        if is_hidden || run(&mut read_test).is_err() {
            let message = format!("the coordinator could not read {}", path.display());
            let hint = format!(
                "keep it under /etc, and let the user {USER} read it, as with `chgrp {USER} FILE; chmod g+r FILE`"
            );
            return Err(UserError::new(message).hint(hint).into());
        }
        Ok(())
    }

    /// The names of remuda's units that systemd has a file for.
    pub fn installed_units(&self) -> Vec<String> {
        let is_installed = |unit: &String| {
            [LOCAL_UNITS, PACKAGED_UNITS].iter().any(|place| Path::new(place).join(unit).exists())
        };
        ALL.into_iter().map(Service::unit_name).filter(is_installed).collect()
    }

    /// Stops and disables every service, and removes the unit files that are not the package's.
    pub fn remove_services(&self) -> anyhow::Result<()> {
        for unit in self.installed_units() {
            run(Command::new("systemctl").args(["disable", "--now", &unit]))?;
            remove_if_generated(&Path::new(LOCAL_UNITS).join(unit))?;
        }
        run(Command::new("systemctl").arg("daemon-reload"))
    }

    fn start(&self, services: &[Service], mut is_changed: bool) -> anyhow::Result<()> {
        let program = install_program(&env::current_exe()?)?;
        for service in services {
            is_changed |= service.install_unit(&program.path)?;
        }
        let units: Vec<String> = services.iter().map(|service| service.unit_name()).collect();
        run(Command::new("systemctl").arg("daemon-reload"))?;
        run(Command::new("systemctl").arg("reenable").args(&units))?;
        if program.is_new {
            run(Command::new("systemctl").args(["try-restart", "remuda-*.service"]))?;
        }
        run(Command::new("systemctl")
            .arg(if is_changed { "restart" } else { "start" })
            .args(&units))?;
        output::note(format_args!("systemd runs {}", units.join(" and ")));
        Ok(())
    }
}

/// Starts services, or says how to. With `is_changed`, services that are running are restarted.
pub fn start(paths: &Paths, services: &[Service], is_changed: bool) -> anyhow::Result<()> {
    if let Some(systemd) = Systemd::find(paths) {
        return systemd.start(services, is_changed);
    }
    let again = if is_changed { ", and restart any that runs already" } else { "" };
    output::note(format_args!(
        "systemd does not look after this installation, so keep these running{again}:"
    ));
    for service in services {
        output::to_stderr(format_args!("    remuda {}", service.name));
    }
    Ok(())
}
