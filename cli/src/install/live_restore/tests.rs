//! Each test has its own stand-in dockerd, socket and files, in a temporary directory.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink},
    path::PathBuf,
    process::Stdio,
    time::Duration,
};

use tempfile::TempDir;
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
};

use super::{Outcome, Setup};

const STAND_IN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stand-in-dockerd.py");
const DEFAULT_FILE: &str = "docker/daemon.json";
const BEFORE: &str = "{\n    \"runtimes\": {\"nvidia\": {}},\n    \"debug\": false\n}\n";
const AFTER: &str = "{\n    \"runtimes\": {\"nvidia\": {}},\n    \"debug\": false,\n    \"live-restore\": true\n}\n";

struct Machine {
    setup: Setup,
    directory: TempDir,
    _daemon: Child,
}

impl Machine {
    async fn new(flags: &[&str]) -> Self {
        Self::with_daemon_named("dockerd", flags).await
    }

    async fn with_daemon_named(name: &str, flags: &[&str]) -> Self {
        // `main` does this for the real program. It fails only if another test has done it already.
        drop(remuda_client::bus::provider().as_ref().clone().install_default());
        let directory = TempDir::new().unwrap();
        let program = directory.path().join(name);
        symlink(STAND_IN, &program).unwrap();
        let mut command = Command::new(program);
        command.args(flags).current_dir(&directory).stdout(Stdio::piped()).kill_on_drop(true);
        let mut daemon = command.spawn().unwrap();
        // The stand-in prints once it listens.
        daemon.stdout.as_mut().unwrap().read_u8().await.unwrap();
        let setup = Setup {
            socket: directory.path().join("docker.sock"),
            default_config_file: directory.path().join(DEFAULT_FILE),
            reload_timeout: Duration::from_secs(60),
            reason_to_keep: None,
        };
        Self { setup, directory, _daemon: daemon }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Asserts that the run fails with `words`, and neither changes the file nor reloads Docker.
    async fn assert_left_alone(&self, text: &str, words: &str) {
        self.write(DEFAULT_FILE, text);
        let error = format!("{:#}", self.setup.run().await.unwrap_err());
        assert!(error.contains(words), "{error}");
        assert_eq!(self.read(DEFAULT_FILE), text);
        assert!(!self.path("reloaded").exists());
    }
}

#[tokio::test]
async fn the_setting_is_added_once_and_the_link_mode_and_owner_stay() {
    let machine = Machine::new(&[]).await;
    let target = machine.write("docker/managed.json", BEFORE);
    fs::set_permissions(&target, Permissions::from_mode(0o640)).unwrap();
    if nix::unistd::geteuid().is_root() {
        chown(&target, Some(4242), Some(4243)).unwrap();
    }
    let before = target.metadata().unwrap();
    let link = machine.path(DEFAULT_FILE);
    symlink("managed.json", &link).unwrap();

    assert_eq!(machine.setup.run().await.unwrap(), Outcome::EditedAndReloaded(link.clone()));
    assert!(link.is_symlink());
    assert_eq!(machine.read("docker/managed.json"), AFTER);
    let after = target.metadata().unwrap();
    assert_eq!(after.mode(), before.mode());
    assert_eq!(after.uid(), before.uid());
    assert_eq!(after.gid(), before.gid());
    assert_eq!(machine.setup.run().await.unwrap(), Outcome::AlreadyOn);
}

#[tokio::test]
async fn a_missing_file_is_created() {
    let machine = Machine::new(&[]).await;
    machine.setup.run().await.unwrap();
    assert_eq!(machine.read(DEFAULT_FILE), "{\n  \"live-restore\": true\n}\n");
}

#[tokio::test]
async fn a_setting_that_docker_has_not_read_yet_needs_only_a_reload() {
    let machine = Machine::new(&[]).await;
    let file = machine.write(DEFAULT_FILE, AFTER);
    assert_eq!(machine.setup.run().await.unwrap(), Outcome::Reloaded(file));
    assert_eq!(machine.read(DEFAULT_FILE), AFTER);
}

#[tokio::test]
async fn the_file_that_dockerd_was_given_is_the_one_that_changes() {
    for flags in [&["--config-file", "own.json"][..], &["--config-file=own.json"]] {
        let machine = Machine::new(flags).await;
        machine.write("own.json", BEFORE);
        machine.setup.run().await.unwrap();
        assert_eq!(machine.read("own.json"), AFTER);
        assert!(!machine.path(DEFAULT_FILE).exists());
    }
}

#[tokio::test]
async fn a_change_that_docker_does_not_take_is_undone() {
    let mut machine = Machine::new(&["--refuse-reloads"]).await;
    machine.setup.reload_timeout = Duration::from_millis(300);
    let error = machine.setup.run().await.unwrap_err().to_string();
    assert!(error.contains("did not take the setting") && error.ends_with("is undone"), "{error}");
    assert!(!machine.path("docker").exists());

    machine.write(DEFAULT_FILE, BEFORE);
    machine.setup.run().await.unwrap_err();
    assert_eq!(machine.read(DEFAULT_FILE), BEFORE);
}

#[tokio::test]
async fn docker_is_left_alone_under_swarm_or_a_conflicting_flag() {
    for (flag, words) in [
        ("--swarm-state=active", "in a Swarm"),
        ("--swarm-state=locked", "in a Swarm"),
        ("--live-restore=false", "runs with `--live-restore=false`"),
    ] {
        Machine::new(&[flag]).await.assert_left_alone(BEFORE, words).await;
    }
}

#[tokio::test]
async fn docker_is_left_alone_when_the_admin_says_so() {
    let mut machine = Machine::new(&[]).await;
    machine.setup.reason_to_keep = Some("the admin says so");
    machine.assert_left_alone(BEFORE, "left alone because the admin says so").await;
}

#[tokio::test]
async fn a_file_that_cannot_be_parsed_is_not_overwritten() {
    let machine = Machine::new(&[]).await;
    machine.assert_left_alone("{\"debug\": true,}", "not a valid JSON object").await;
}

#[tokio::test]
async fn a_process_that_is_not_dockerd_gets_no_signal() {
    let machine = Machine::with_daemon_named("proxy", &[]).await;
    machine.assert_left_alone(BEFORE, "served by `proxy`").await;
}
