//! What a container needs for a Slurm script, besides the script's variables.

use std::path::{Path, PathBuf};

use remuda_wire::setup::{SLURM_COMMANDS, SLURM_DIRECTORY};

use crate::runtime::private_path;

const BASH: &str = "/bin/bash";
/// Defines the shell function `module`, and then runs the script. Slurm would pass that function on from
/// the submitter's login shell, but a job from a laptop has none.
/// OpenHPC's profile defines nothing while `SLURM_NODELIST` is set.
const WITH_MODULES: &str = r#"if ! declare -F module >/dev/null; then
    for profile in /etc/profile.d/*[Mm]odule*.sh /etc/profile.d/*lmod*.sh; do
        [ ! -r "$profile" ] || SLURM_NODELIST= . "$profile"
    done
fi
exec "$0" "$@""#;

/// The variable through which bash imports [`not_found_handler`].
pub const NOT_FOUND_HANDLER_VARIABLE: &str = "BASH_FUNC_command_not_found_handle%%";

/// The command that runs the job's script. This blocks.
pub fn command(arguments: &[String], has_image: bool) -> Vec<String> {
    let mut command = Vec::new();
    if !has_image && Path::new(BASH).exists() {
        command.extend([BASH, "-c", WITH_MODULES].map(str::to_owned));
    }
    command.push(private_path("script").display().to_string());
    command.extend_from_slice(arguments);
    command
}

/// A bash function that finds Slurm's commands for a script that resets PATH, as `#!/bin/bash -l` does.
pub fn not_found_handler() -> String {
    let names = SLURM_COMMANDS.join("|");
    format!(
        r#"() {{ case $1 in {names}) exec {SLURM_DIRECTORY}/"$@";; esac; echo "$0: $1: command not found" >&2; return 127; }}"#
    )
}

/// Where the init is mounted as Slurm's commands. On a node that still has Slurm, the init
/// covers the real commands too. This blocks.
pub fn command_paths(has_image: bool) -> Vec<PathBuf> {
    let in_directory = |directory| SLURM_COMMANDS.map(|name| Path::new(directory).join(name));
    let of_node = ["/usr/bin", "/usr/local/bin"]
        .into_iter()
        .flat_map(in_directory)
        .filter(|path| !has_image && path.is_file());
    of_node.chain(in_directory(SLURM_DIRECTORY)).collect()
}

#[cfg(test)]
mod tests {
    use std::{fs, process::Command};

    use super::*;

    #[test]
    fn a_script_gets_module_from_a_profile_that_skips_slurms_jobs() {
        let profiles = tempfile::tempdir().unwrap();
        let lmod =
            "[ -n \"$SLURM_NODELIST\" ] && return\nmodule() { echo loaded; }\nexport -f module\n";
        fs::write(profiles.path().join("lmod.sh"), lmod).unwrap();
        let prelude = WITH_MODULES.replace("/etc/profile.d", profiles.path().to_str().unwrap());
        let mut bash = Command::new(BASH);
        bash.args(["-c", &prelude, BASH, "-c", "module; echo $SLURM_NODELIST"]);
        let output = bash.env_clear().env("SLURM_NODELIST", "gpu01").output().unwrap();
        assert_eq!(output.stdout, b"loaded\ngpu01\n");
    }
}
