//! The options of `srun`.

use std::{ffi::OsString, path::Path};

use super::environment::host_names;

/// The limit on any number in an option, such as the number of tasks.
const MAX_NUMBER: usize = 65_536;

const SHORT_NAMES: [(char, &str); 20] = [
    ('c', "cpus-per-task"),
    ('D', "chdir"),
    ('e', "error"),
    ('G', "gpus"),
    ('J', "job-name"),
    ('K', "kill-on-bad-exit"),
    ('l', "label"),
    ('m', "distribution"),
    ('N', "nodes"),
    ('n', "ntasks"),
    ('O', "overcommit"),
    ('o', "output"),
    ('Q', "quiet"),
    ('r', "relative"),
    ('t', "time"),
    ('u', "unbuffered"),
    ('v', "verbose"),
    ('W', "wait"),
    ('w', "nodelist"),
    ('x', "exclude"),
];
/// These options take no value, or only a value that is joined to them, as in `-K1`.
const FLAGS: [&str; 11] = [
    "exact",
    "exclusive",
    "kill-on-bad-exit",
    "label",
    "overcommit",
    "overlap",
    "pty",
    "quiet",
    "unbuffered",
    "verbose",
    "whole",
];
/// These options are accepted with a warning. They would divide the job's resources more finely
/// than remuda does.
const WITHOUT_EFFECT: [&str; 16] = [
    "cpus-per-gpu",
    "ntasks-per-core",
    "accel-bind",
    "cpu-bind",
    "cpu_bind",
    "gpu-bind",
    "gres-flags",
    "hint",
    "job-name",
    "mem",
    "mem-bind",
    "mem-per-cpu",
    "mem-per-gpu",
    "threads-per-core",
    "time",
    "verbose",
];

/// The GPUs that a step asks for.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Gpus {
    /// All of the job's GPUs on the node, shared with other steps.
    #[default]
    All,
    PerTask(usize),
    PerNode(usize),
    Total(usize),
}

/// A parsed command line of `srun`.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Options {
    pub nodes: Option<usize>,
    pub tasks: Option<usize>,
    pub tasks_per_node: Option<usize>,
    pub cpus_per_task: Option<usize>,
    pub gpus: Option<Gpus>,
    pub hosts: Vec<String>,
    pub exclude: Vec<String>,
    pub first_node: usize,
    pub is_cyclic: bool,
    /// The step neither waits for other steps nor makes them wait.
    pub overlaps: bool,
    pub labels: bool,
    pub kills_on_bad_exit: bool,
    /// The seconds that the other tasks may still run after the first task has ended.
    pub wait: Option<u64>,
    pub export: Option<String>,
    pub directory: Option<String>,
    pub output: Option<String>,
    pub errors: Option<String>,
    pub appends: bool,
    pub is_quiet: bool,
    pub warnings: Vec<String>,
    pub command: Vec<OsString>,
}

/// Splits a word like `--nodes=2` or `-ln4` into options. Each has its long name, and the value
/// that is joined to it, if any.
fn split_word(word: &str) -> Result<Vec<(&str, Option<&str>)>, String> {
    if let Some(long) = word.strip_prefix("--") {
        return Ok(match long.split_once('=') {
            Some((name, value)) => vec![(name, Some(value))],
            None => vec![(long, None)],
        });
    }
    let mut options = Vec::new();
    let mut letters = word[1..].chars();
    while let Some(letter) = letters.next() {
        let Some(&(_, name)) = SHORT_NAMES.iter().find(|(short, _)| *short == letter) else {
            return Err(format!("remuda does not support -{letter}"));
        };
        let rest = letters.as_str();
        let is_value = !rest.is_empty() && (!FLAGS.contains(&name) || rest.parse::<u8>().is_ok());
        if is_value {
            options.push((name, Some(rest)));
            break;
        }
        options.push((name, None));
    }
    Ok(options)
}

impl Options {
    pub fn read(arguments: &[OsString]) -> Result<Self, String> {
        let mut options = Self::default();
        let mut words = arguments.iter().peekable();
        while let Some(word) = words.next_if(|word| word.as_encoded_bytes().starts_with(b"-")) {
            let word = word.to_string_lossy();
            if word == "--" {
                break;
            }
            for (name, joined_value) in split_word(&word)? {
                let value = match joined_value {
                    Some(value) => value.into(),
                    None if FLAGS.contains(&name) => "".into(),
                    None => words.next().map(|next| next.to_string_lossy()).unwrap_or_default(),
                };
                options.apply(name, &value).map_err(|error| format!("--{name}: {error}"))?;
            }
        }
        options.command = words.cloned().collect();
        if options.command.is_empty() {
            Err("there is no command to run".to_owned())
        } else {
            Ok(options)
        }
    }

    fn apply(&mut self, name: &str, value: &str) -> Result<(), String> {
        let number = |text: &str, min: usize| {
            let number = text.parse().ok().filter(|number| (min..=MAX_NUMBER).contains(number));
            number.ok_or_else(|| format!("`{value}` is not a number from {min} to {MAX_NUMBER}"))
        };
        let file = || Some(if value == "none" { "/dev/null" } else { value }.to_owned());
        let gpus = || number(value.rsplit(':').next().unwrap_or(value), 0);
        match name {
            "nodes" => self.nodes = Some(number(value.split('-').next().unwrap_or(value), 1)?),
            "ntasks" => self.tasks = Some(number(value, 1)?),
            "ntasks-per-node" | "tasks-per-node" => self.tasks_per_node = Some(number(value, 1)?),
            "cpus-per-task" => self.cpus_per_task = Some(number(value, 1)?),
            "gpus-per-task" => self.gpus = Some(Gpus::PerTask(gpus()?)),
            // After --gpus-per-task, these options only repeat the total.
            "gpus" | "gpus-per-node" | "gres" if matches!(self.gpus, Some(Gpus::PerTask(_))) => {}
            "gpus" => self.gpus = Some(Gpus::Total(gpus()?)),
            "gpus-per-node" => self.gpus = Some(Gpus::PerNode(gpus()?)),
            "gres" if value.eq_ignore_ascii_case("none") => self.gpus = Some(Gpus::PerNode(0)),
            "gres" if value.split(':').next() == Some("gpu") => {
                let count = match gpus() {
                    // `gpu` and `gpu:MODEL` have no count, and ask for one GPU.
                    Err(_) if value.split(':').count() < 3 => 1,
                    count => count?,
                };
                self.gpus = Some(Gpus::PerNode(count));
            }
            "nodelist" => self.hosts = host_names(value)?,
            "exclude" => self.exclude = host_names(value)?,
            "relative" => self.first_node = number(value, 0)?,
            "distribution" if value.starts_with("block") || value.starts_with("cyclic") => {
                self.is_cyclic = value.starts_with('c')
            }
            "overlap" | "overcommit" => self.overlaps = true,
            "label" => self.labels = true,
            "kill-on-bad-exit" => self.kills_on_bad_exit = value != "0",
            "wait" => self.wait = Some(number(value, 0)? as u64).filter(|seconds| *seconds > 0),
            "export" => self.export = Some(value.to_owned()),
            "chdir" if !Path::new(value).is_dir() => {
                return Err(format!("{value} is not a directory"));
            }
            "chdir" => self.directory = Some(value.to_owned()),
            "output" => self.output = file(),
            "error" => self.errors = file(),
            "open-mode" => self.appends = value.eq_ignore_ascii_case("append"),
            "quiet" => self.is_quiet = true,
            // These options ask for what every step does anyway.
            "exact" | "exclusive" | "whole" | "unbuffered" | "jobid" => {}
            "mpi" | "cpu-bind" | "cpu_bind" | "gpu-bind" if value.eq_ignore_ascii_case("none") => {}
            "mpi" => self.warnings.push(
                "there is no PMI here, so the tasks of an MPI program do not find each other"
                    .to_owned(),
            ),
            _ if WITHOUT_EFFECT.contains(&name) => {
                self.warnings.push(format!("--{name} changes nothing here"))
            }
            _ if name.starts_with("container-") => {
                return Err(
                    "a step runs in the job's container; give this under #SBATCH".to_owned()
                );
            }
            "gres" | "distribution" => {
                return Err(format!("remuda does not support it with `{value}`"));
            }
            _ => return Err("remuda does not support it".to_owned()),
        }
        Ok(())
    }
}
