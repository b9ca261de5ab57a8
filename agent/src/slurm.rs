//! What a container needs for a Slurm script, besides the script's variables.

use std::path::{Path, PathBuf};

use remuda_init::setup::{SLURM_COMMANDS, SLURM_FOLDER};

use crate::docker::request::private;

const BASH: &str = "/bin/bash";
/// `module` is a shell function. Slurm passes it on from the login shell, which a laptop has not.
/// OpenHPC's profile defines nothing while `SLURM_NODELIST` is set.
const WITH_MODULES: &str = r#"if ! declare -F module >/dev/null; then
    for profile in /etc/profile.d/*[Mm]odule*.sh /etc/profile.d/*lmod*.sh; do
        [ ! -r "$profile" ] || SLURM_NODELIST= . "$profile"
    done
fi
exec "$0" "$@""#;

/// This blocks.
pub(crate) fn command(arguments: &[String], has_image: bool) -> Vec<String> {
    let wrapper = [BASH, "-c", WITH_MODULES]
        .map(str::to_owned)
        .into_iter()
        .filter(|_| !has_image && Path::new(BASH).exists());
    wrapper
        .chain([private("script").display().to_string()])
        .chain(arguments.iter().cloned())
        .collect()
}

/// For a script that sets PATH afresh, as `#!/bin/bash -l` does.
pub(crate) fn fallback_variable() -> (String, String) {
    let names = SLURM_COMMANDS.join("|");
    let body = format!(
        r#"() {{ case $1 in {names}) exec {SLURM_FOLDER}/"$@";; esac; echo "$0: $1: command not found" >&2; return 127; }}"#
    );
    ("BASH_FUNC_command_not_found_handle%%".to_owned(), body)
}

/// Where the init is mounted as Slurm's commands. A node that still has Slurm's own has them covered.
/// This blocks.
pub(crate) fn command_paths(has_image: bool) -> Vec<PathBuf> {
    let in_folder = |folder| SLURM_COMMANDS.map(|name| Path::new(folder).join(name));
    let of_node = ["/usr/bin", "/usr/local/bin"]
        .into_iter()
        .flat_map(in_folder)
        .filter(|path| !has_image && path.is_file());
    of_node.chain(in_folder(SLURM_FOLDER)).collect()
}
