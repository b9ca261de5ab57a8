//! Calls the real Docker through its CLI, and builds images without a registry.

use std::{collections::BTreeSet, path::Path, process::Command};

/// Runs `docker`, asserts success, and returns stdout.
#[track_caller]
pub fn docker(arguments: &[&str]) -> String {
    let output = Command::new("docker").args(arguments).output().expect("docker is installed");
    assert!(
        output.status.success(),
        "docker {arguments:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// An image of a few of this machine's programs. It is removed when dropped.
pub struct Image {
    pub name: String,
}

impl Image {
    /// Packs the programs with their shared libraries. `changes` are Dockerfile lines, such as `ENV A=b`.
    pub fn of(programs: &[impl AsRef<Path>], changes: &[&str]) -> Self {
        let mut files = BTreeSet::new();
        for program in programs.iter().map(AsRef::as_ref) {
            files.insert(program.display().to_string());
            let linked =
                String::from_utf8(Command::new("ldd").arg(program).output().unwrap().stdout)
                    .unwrap();
            files.extend(
                linked.split_whitespace().filter(|word| word.starts_with('/')).map(str::to_owned),
            );
        }
        let archive = tempfile::NamedTempFile::new().unwrap();
        let mut tar = Command::new("tar");
        let tar = tar.args(["--create", "--dereference", "--file"]).arg(archive.path()).args(files);
        assert!(tar.output().unwrap().status.success());

        let name = Self::unused_name();
        let mut arguments = vec!["import"];
        arguments.extend(changes.iter().flat_map(|change| ["--change", change]));
        docker(&[&arguments[..], &[archive.path().to_str().unwrap(), &name]].concat());
        Self { name }
    }

    pub fn with_shell(changes: &[&str]) -> Self {
        Self::of(&["/bin/sh", "/bin/cat", "/bin/true", "/usr/bin/id"], changes)
    }

    /// A new image name. Its registry is a closed port on this machine, so a pull fails at once.
    pub fn unused_name() -> String {
        format!("127.0.0.1:1/remuda-test:{}", uuid::Uuid::new_v4().simple())
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        docker(&["rmi", "--force", &self.name]);
    }
}
