//! Tells a Slurm script from a plain one, and makes a plain script a job's command.

use std::path::{Component, Path};

use remuda_common::{
    base::error::{UserError, excerpt},
    job::{
        files::Workspace,
        slurm::DIRECTIVE_PREFIX,
        spec::{JobSpec, check_name},
    },
};

use crate::builder::JobBuilder;

/// The shells that run the text after `-c`, and take the next word as `$0`.
const SHELLS: [&str; 6] = ["sh", "bash", "dash", "ash", "ksh", "zsh"];
/// Words after which a shell still expects the name of a program.
const BEFORE_A_PROGRAM: [&str; 11] =
    ["if", "then", "elif", "else", "do", "while", "until", "!", "exec", "time", "nohup"];

/// What a script is written for, as far as its name and its text show.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ScriptKind {
    /// It has an `#SBATCH` line, or the name of a batch script.
    Slurm,
    /// It has no directive, but calls `srun`.
    CallsSrun,
    /// It only mentions this word of Slurm's, as a launcher that runs anywhere might.
    Mentions(String),
    Plain,
}

impl ScriptKind {
    pub fn of(file_name: &str, text: &str) -> Self {
        let file_name = file_name.to_lowercase();
        let is_named = [".sbatch", ".slurm"].iter().any(|end| file_name.ends_with(end));
        let lines = text.split(['\n', '\r']).map(str::trim_start);
        // A directive that Slurm would ignore still shows what the script is for.
        let is_directive = |line: &str| {
            let start = line.get(..DIRECTIVE_PREFIX.len()).unwrap_or_default();
            start.eq_ignore_ascii_case(DIRECTIVE_PREFIX)
        };
        if is_named || lines.clone().any(is_directive) {
            return Self::Slurm;
        }
        let code = lines.map(without_comment);
        if code.clone().any(calls_srun) {
            return Self::CallsSrun;
        }
        let mut words =
            code.flat_map(|line| line.split(|c: char| !c.is_ascii_alphanumeric() && c != '_'));
        match words.find(|word| ["srun", "scontrol"].contains(word) || word.starts_with("SLURM_")) {
            Some(word) => Self::Mentions(excerpt(word, 60)),
            None => Self::Plain,
        }
    }

    /// Why a script with no directive is taken for a Slurm script, if it is.
    pub fn note(&self) -> Option<String> {
        let cause = match self {
            Self::CallsSrun => "calls srun".to_owned(),
            Self::Mentions(word) => format!("mentions {word}"),
            Self::Slurm | Self::Plain => return None,
        };
        Some(format!("the script {cause}, so it runs as a Slurm script: once, on its first node"))
    }

    /// Refuses a script that might be meant to run once, or once in each of several tasks.
    pub fn require_clear(&self) -> Result<(), UserError> {
        let Self::Mentions(word) = self else { return Ok(()) };
        Err(UserError::new(format!(
            "it mentions {word} and has no `{DIRECTIVE_PREFIX}` line, so it may be meant to run \
             once, as a Slurm script does, or in every task"
        ))
        .hint(format!(
            "to run it in every task, put it after `--`; to run it once, add the line `{DIRECTIVE_PREFIX}`"
        )))
    }
}

fn without_comment(line: &str) -> &str {
    if line.starts_with('#') { "" } else { line.split(" #").next().unwrap_or(line) }
}

fn calls_srun(line: &str) -> bool {
    line.split([';', '|', '&', '(', '`', '{']).any(|command| {
        let mut words = command.split_whitespace();
        let program = words.find(|word| !BEFORE_A_PROGRAM.contains(word) && !word.contains('='));
        program.is_some_and(|program| program.rsplit('/').next() == Some("srun"))
    })
}

/// A warning for a Slurm script that has been given nodes on which it may start nothing.
pub fn unused_nodes_warning(job: &JobSpec) -> Option<String> {
    let batch = job.slurm.as_ref()?;
    let nodes = job.roles.first()?.replicas;
    let has_launcher = ["srun", "mpirun", "mpiexec"].iter().any(|name| batch.script.contains(name));
    if nodes > 1 && !has_launcher {
        return Some(format!(
            "a Slurm script runs only on the first of its {nodes} nodes, and this one never calls srun"
        ));
    }
    let tasks = batch.ntasks.filter(|tasks| *tasks < nodes)?;
    Some(format!("the script's --ntasks is {tasks}, so srun does not use all of its {nodes} nodes"))
}

/// A script that is no Slurm script. It runs in every task, as any other command does.
pub struct PlainScript {
    /// The file as the submitter has named it. `None` if the text has come from elsewhere.
    pub path: Option<String>,
    pub text: String,
}

impl PlainScript {
    /// Makes the script the job's command. Call this after the job's other settings, which decide
    /// whether the tasks will have the file.
    pub fn set_as_command(
        &self,
        builder: &mut JobBuilder,
        arguments: Vec<String>,
        may_upload: bool,
    ) -> Result<(), UserError> {
        let mut command = self.interpreter();
        let is_shell = command.iter().flat_map(|words| words.split([' ', '/'])).any(is_a_shell);
        // A shell would take a carriage return in the file for part of a word.
        let can_read_file =
            may_upload && self.is_where_tasks_start(builder) && !self.text.contains('\r');
        match &self.path {
            Some(path) if can_read_file || !is_shell => command.push(path.clone()),
            _ if is_shell => {
                let text = self.text.replace("\r\n", "\n").replace('\r', "\n");
                let own_name = self.path.clone().unwrap_or_else(|| "script".to_owned());
                command.extend(["-c".to_owned(), text, own_name]);
            }
            _ => {
                return Err(UserError::new("a script that is no shell script must be in a file")
                    .hint("put its program and the file's name after `--`"));
            }
        }
        command.extend(arguments);
        builder.set_command(command);

        let file_name = self.path.as_deref().and_then(|path| Path::new(path).file_name()?.to_str());
        let name = excerpt(file_name.unwrap_or("script"), 100);
        if builder.job.name.is_empty() && check_name(&name).is_ok() {
            builder.job.name = name;
        }
        Ok(())
    }

    /// The program that the `#!` line names, and the one argument that Linux would give it. Naming
    /// the program lets a file run that is not executable.
    fn interpreter(&self) -> Vec<String> {
        let first_line = self.text.trim_start().split(['\n', '\r']).next().unwrap_or_default();
        let line = first_line.strip_prefix("#!").unwrap_or_default().trim();
        match line.split_once([' ', '\t']) {
            Some((program, argument)) => vec![program.to_owned(), argument.trim().to_owned()],
            None if line.is_empty() => vec!["/bin/bash".to_owned()],
            None => vec![line.to_owned()],
        }
    }

    /// Whether the file is under the submitter's directory, and the tasks start in that directory or
    /// in a copy of it.
    fn is_where_tasks_start(&self, builder: &JobBuilder) -> bool {
        let Some(path) = &self.path else { return false };
        let is_plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        let here = &builder.context;
        let has_this_directory = match &builder.job.files.workspace {
            Some(Workspace::Upload(upload)) => upload.path == here.folder,
            Some(Workspace::Git(_)) => false,
            // A directory that holds the user's home is never uploaded unasked.
            None => !here.home.as_ref().is_some_and(|home| home.starts_with(&here.folder)),
        };
        Path::new(path).components().all(is_plain)
            && has_this_directory
            && builder.role.workdir.is_none()
    }
}

fn is_a_shell(word: &str) -> bool {
    SHELLS.contains(&word)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_directive_a_name_or_a_call_of_srun_makes_a_slurm_script() {
        let mentions = |word: &str| ScriptKind::Mentions(word.to_owned());
        for (name, text, expected) in [
            ("a.sh", "#!/bin/sh\n# once ran with srun\ntorchrun a.py # no srun", ScriptKind::Plain),
            ("a.sh", "#!/bin/sh\n##SBATCH -N2\n./mysrun", ScriptKind::Plain),
            ("a.sh", "#!/bin/sh\r#SBATCH\rtrue", ScriptKind::Slurm),
            ("a.sh", "  #sbatch -N2\ntrue", ScriptKind::Slurm),
            ("a.SBATCH", "true", ScriptKind::Slurm),
            ("a.sh", "cd x && A=1 /usr/bin/srun python a.py", ScriptKind::CallsSrun),
            ("a.sh", "if true; then time srun hostname; fi", ScriptKind::CallsSrun),
            ("a.sh", "LAUNCH=\"srun\"; $LAUNCH hostname", mentions("srun")),
            ("a.sh", "echo ${SLURM_PROCID:-$RANK}", mentions("SLURM_PROCID")),
        ] {
            assert_eq!(ScriptKind::of(name, text), expected, "{text}");
        }
    }
}
