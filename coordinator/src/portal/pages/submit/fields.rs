//! The fields of the form. Each is one setting, as a flag or a job file would give it.

use remuda_common::{
    base::units::Bytes,
    job::{
        dependencies::Condition,
        files::Workspace,
        spec::{JobSpec, RoleSpec},
    },
};
use remuda_submit::builder::Setting;

use self::Shape::{Class, Line, List, Switch, Text};

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    Line,
    /// One value, in several lines.
    Text,
    /// One value on each line.
    List,
    Switch,
    /// One of the policy's classes.
    Class,
}

pub struct Field<T> {
    pub name: &'static str,
    pub label: &'static str,
    pub example: &'static str,
    pub shape: Shape,
    pub setting: Setting,
    /// Most jobs need it. The others are folded away.
    pub is_usual: bool,
    /// What a job that is cloned has for it.
    pub show: fn(&T) -> String,
    pub clear: fn(&mut T),
}

fn or_empty(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

fn each(values: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    values.into_iter().map(|value| value.to_string()).collect::<Vec<_>>().join(separator)
}

fn size(size: Option<Bytes>, is_auto: bool) -> String {
    if is_auto { "auto".to_owned() } else { or_empty(size.map(Bytes::exactly)) }
}

fn count(role: &RoleSpec, of_nodes: bool) -> String {
    match role.max_replicas {
        _ if role.one_per_node != of_nodes => String::new(),
        Some(most) => format!("{}..{most}", role.replicas),
        None => or_empty(Some(role.replicas).filter(|count| *count > 1)),
    }
}

fn clear_count(role: &mut RoleSpec) {
    role.replicas = 1;
    role.max_replicas = None;
    role.elastic = false;
    role.one_per_node = false;
}

fn clear_git(job: &mut JobSpec) {
    job.files.workspace.take_if(|it| matches!(it, Workspace::Git(_)));
}

fn command(role: &RoleSpec) -> String {
    match &role.command[..] {
        [shell, flag, line] if shell == "/bin/sh" && flag == "-c" => line.clone(),
        words => shell_words::join(words),
    }
}

const fn field<T>(
    (name, label, example): (&'static str, &'static str, &'static str),
    (shape, setting, is_usual): (Shape, Setting, bool),
    show: fn(&T) -> String,
    clear: fn(&mut T),
) -> Field<T> {
    Field { name, label, example, shape, setting, is_usual, show, clear }
}

#[rustfmt::skip]
pub const OF_JOB: &[Field<JobSpec>] = &[
    field(("name", "Name", "from the command"), (Line, Setting::Name, true),
        |job| job.name.clone(), |job| job.name.clear()),
    field(("class", "Class", ""), (Class, Setting::Class, true),
        |job| or_empty(job.class.as_ref()), |job| job.class = None),
    field(("time", "Time limit", "12h"), (Line, Setting::Time, true),
        |job| or_empty(job.time_limit), |job| job.time_limit = None),
    field(("array", "Array", "0-99%8"), (Line, Setting::Array, false),
        |job| or_empty(job.array.as_ref()), |job| job.array = None),
    field(("priority", "Priority", "0"), (Line, Setting::Priority, false),
        |job| or_empty(Some(job.priority).filter(|it| *it != 0)), |job| job.priority = 0),
    field(("deadline", "Deadline", "36h"), (Line, Setting::Deadline, false),
        |job| or_empty(job.deadline.map(|at| format!("{at:#}"))), |job| job.deadline = None),
    field(("retries", "Retries", "0"), (Line, Setting::Retries, false),
        |job| or_empty(Some(job.retries.count).filter(|it| *it > 0)), |job| job.retries.count = 0),
    field(("pool", "Pool", "the class's own"), (Line, Setting::Pool, false),
        |job| or_empty(job.pool.as_ref()), |job| job.pool = None),
    field(("locality", "Locality", "pack, spread or any"), (Line, Setting::Locality, false),
        |job| or_empty(Some(job.locality).filter(|it| *it != JobSpec::default().locality)),
        |job| job.locality = JobSpec::default().locality),
    field(("after", "After these jobs succeed", "12, 13"), (Line, Setting::AfterJobs(Condition::Ok), false),
        |job| each(job.after.jobs.iter().map(|it| it.job), ", "), |job| job.after.jobs.clear()),
    field(("git", "Git repository", "https://host/path"), (Line, Setting::Git, false),
        |job| or_empty(job.files.git().map(|git| &git.url)), clear_git),
    field(("ref", "Its branch, tag or commit", "main"), (Line, Setting::GitRef, false),
        |job| or_empty(job.files.git().and_then(|git| git.reference.as_ref())), clear_git),
    field(("git-secret", "Your secret for it", "GIT_TOKEN"), (Line, Setting::GitSecret, false),
        |job| or_empty(job.files.git().and_then(|git| git.secret.as_ref())), clear_git),
    field(("checkpoint", "Checkpoint folder", "ckpt"), (Line, Setting::Checkpoint, false),
        |job| or_empty(job.files.checkpoint.as_ref()), |job| job.files.checkpoint = None),
    field(("secrets", "Secrets, by name", "HF_TOKEN"), (Line, Setting::Secret, false),
        |job| each(&job.secrets, ", "), |job| job.secrets.clear()),
    field(("ports", "Ports to forward", "8888"), (Line, Setting::Port, false),
        |job| each(&job.ports, ", "), |job| job.ports.clear()),
    field(("outputs", "Outputs to collect, one on each line", "model"), (List, Setting::Outputs, false),
        |job| each(&job.files.outputs, "\n"), |job| job.files.outputs.clear()),
    field(("opportunistic", "Use only idle capacity", ""), (Switch, Setting::Opportunistic, false),
        |job| or_empty(job.opportunistic.then_some("yes")), |job| job.opportunistic = false),
];

#[rustfmt::skip]
pub const OF_ROLE: &[Field<RoleSpec>] = &[
    field(("command", "Command", "python train.py"), (Text, Setting::Script, true),
        command, |role| role.command.clear()),
    field(("image", "Image", "the node's own software"), (Line, Setting::Image, true),
        |role| or_empty(role.image.as_ref()), |role| role.image = None),
    field(("entrypoint", "Entry point", "the image's own"), (Line, Setting::Entrypoint, false),
        |role| or_empty(role.entrypoint.as_ref()), |role| role.entrypoint = None),
    field(("cuda", "Least CUDA of the driver", "12.8"), (Line, Setting::Cuda, false),
        |role| or_empty(role.cuda), |role| role.cuda = None),
    field(("gpus", "GPUs for each task", "1, 0.25 or h100:2"), (Line, Setting::Gpus, true),
        |role| match &role.gpu_model {
            Some(model) => format!("{model}:{}", role.gpus),
            None => or_empty(Some(role.gpus).filter(|it| it.0 > 0)),
        },
        |role| (role.gpus, role.gpu_model) = Default::default()),
    field(("replicas", "Tasks", "1"), (Line, Setting::Replicas, true),
        |role| count(role, false), clear_count),
    field(("cpus", "CPUs", "its part of the node"), (Line, Setting::Cpus, true),
        |role| or_empty(role.cpus), |role| role.cpus = None),
    field(("memory", "Memory", "16G, or auto"), (Line, Setting::Memory, true),
        |role| size(role.memory, role.auto_memory),
        |role| (role.memory, role.auto_memory) = (None, false)),
    field(("nodes", "Or one task on each of so many nodes", "4"), (Line, Setting::Nodes, false),
        |role| count(role, true), clear_count),
    field(("gpu-memory", "GPU memory", "20G, or auto"), (Line, Setting::GpuMemory, false),
        |role| size(role.gpu_memory, role.auto_gpu_memory),
        |role| (role.gpu_memory, role.auto_gpu_memory) = (None, false)),
    field(("workdir", "Working folder", "~/project"), (Line, Setting::Workdir, false),
        |role| or_empty(role.workdir.as_ref().map(|it| it.display())), |role| role.workdir = None),
    field(("hosts", "Only these nodes", "gpu[01-08]"), (Line, Setting::Hosts, false),
        |role| each(&role.hosts, ","), |role| role.hosts.clear()),
    field(("env", "Variables, one on each line", "NAME=VALUE"), (List, Setting::Variable, false),
        |role| each(role.env.iter().map(|(name, value)| format!("{name}={value}")), "\n"),
        |role| role.env.clear()),
    field(("mounts", "Mounts, one on each line", "/data:/data:ro"), (List, Setting::Mount, false),
        |role| each(&role.mounts, "\n"), |role| role.mounts.clear()),
    field(("auxiliary", "It serves the other roles, and stops when they end", ""), (Switch, Setting::Auxiliary, false),
        |role| or_empty(role.auxiliary.then_some("yes")), |role| role.auxiliary = false),
];
