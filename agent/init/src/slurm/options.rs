//! The options of `srun`.

use std::{ffi::OsString, path::Path};

use super::host_names;

/// A step has no more tasks than this.
const MOST: usize = 65_536;

const SHORT: [(char, &str); 20] = [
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
/// These take no value, or only one that is joined to them.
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
/// They tune a step inside what the job has, which here is not divided further.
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

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Gpus {
    /// All that the job has on the node, shared with other steps.
    #[default]
    All,
    PerTask(usize),
    PerNode(usize),
    InAll(usize),
}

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
    /// It neither waits for other steps nor holds them up.
    pub overlaps: bool,
    pub labels: bool,
    pub kills_on_bad_exit: bool,
    /// How many seconds the other tasks have after the first has ended.
    pub wait: Option<u64>,
    pub export: Option<String>,
    pub folder: Option<String>,
    pub output: Option<String>,
    pub errors: Option<String>,
    pub appends: bool,
    pub is_quiet: bool,
    pub warnings: Vec<String>,
    pub command: Vec<OsString>,
}

impl Options {
    pub fn read(arguments: &[OsString]) -> Result<Self, String> {
        let mut options = Self::default();
        let mut words = arguments.iter().peekable();
        while let Some(word) = words.next_if(|word| word.as_encoded_bytes().starts_with(b"-")) {
            let word = word.to_string_lossy();
            let mut given = Vec::new();
            match word.strip_prefix("--") {
                Some("") => break,
                Some(long) => given.push(
                    long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value))),
                ),
                None => {
                    let mut letters = word[1..].chars();
                    while let Some(letter) = letters.next() {
                        let known = SHORT.iter().find(|(short, _)| *short == letter);
                        let name =
                            known.ok_or_else(|| format!("remuda does not support -{letter}"))?.1;
                        let rest = letters.as_str();
                        let is_joined = !rest.is_empty()
                            && (!FLAGS.contains(&name) || rest.parse::<u8>().is_ok());
                        given.push((name, is_joined.then_some(rest)));
                        if is_joined {
                            break;
                        }
                    }
                }
            }
            for (name, joined) in given {
                let value = match joined {
                    None if !FLAGS.contains(&name) => {
                        words.next().map(|next| next.to_string_lossy()).unwrap_or_default()
                    }
                    _ => joined.unwrap_or_default().into(),
                };
                options.take(name, &value).map_err(|fault| format!("--{name}: {fault}"))?;
            }
        }
        options.command = words.cloned().collect();
        if options.command.is_empty() {
            Err("there is no command to run".to_owned())
        } else {
            Ok(options)
        }
    }

    fn take(&mut self, name: &str, value: &str) -> Result<(), String> {
        let number = |text: &str, least: usize| {
            let number = text.parse().ok().filter(|number| (least..=MOST).contains(number));
            number.ok_or_else(|| format!("`{value}` is not a number from {least} to {MOST}"))
        };
        let file = || Some(if value == "none" { "/dev/null" } else { value }.to_owned());
        let gpus = || number(value.rsplit(':').next().unwrap_or(value), 0);
        match name {
            "nodes" => self.nodes = Some(number(value.split('-').next().unwrap_or(value), 1)?),
            "ntasks" => self.tasks = Some(number(value, 1)?),
            "ntasks-per-node" | "tasks-per-node" => self.tasks_per_node = Some(number(value, 1)?),
            "cpus-per-task" => self.cpus_per_task = Some(number(value, 1)?),
            "gpus-per-task" => self.gpus = Some(Gpus::PerTask(gpus()?)),
            // Beside --gpus-per-task, these only repeat the sum.
            "gpus" | "gpus-per-node" | "gres" if matches!(self.gpus, Some(Gpus::PerTask(_))) => {}
            "gpus" => self.gpus = Some(Gpus::InAll(gpus()?)),
            "gpus-per-node" => self.gpus = Some(Gpus::PerNode(gpus()?)),
            "gres" if value.eq_ignore_ascii_case("none") => self.gpus = Some(Gpus::PerNode(0)),
            "gres" if value.split(':').next() == Some("gpu") => {
                // `gpu` and `gpu:MODEL` are one.
                self.gpus = Some(Gpus::PerNode(gpus().or_else(|fault| {
                    if value.split(':').count() < 3 { Ok(1) } else { Err(fault) }
                })?));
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
                return Err(format!("{value} is not a folder"));
            }
            "chdir" => self.folder = Some(value.to_owned()),
            "output" => self.output = file(),
            "error" => self.errors = file(),
            "open-mode" => self.appends = value.eq_ignore_ascii_case("append"),
            "quiet" => self.is_quiet = true,
            // These ask for what every step does.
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
