//! What a job asks for, as `show`, a dry run and the portal list it.
//!
//! The functions here name every field of the job and the role, so a new field does not compile until
//! it has a row or is left out on purpose.

use std::fmt::Display;

use crate::{
    base::{
        text::{counted, joined},
        units::Bytes,
    },
    job::{
        files::{Files, Input, WORKSPACE},
        spec::{JobSpec, RoleSpec},
    },
};

const PART_OF_THE_NODE: &str = "its part of the node";

/// Labels, each with a value.
#[derive(Default)]
struct Rows(Vec<(&'static str, String)>);

impl Rows {
    fn add(&mut self, label: &'static str, value: impl Display) {
        self.0.push((label, value.to_string()));
    }

    /// Adds a row for each value, and so none for `None`.
    fn add_each(&mut self, label: &'static str, values: impl IntoIterator<Item = impl Display>) {
        for value in values {
            self.add(label, value);
        }
    }

    fn add_or(&mut self, label: &'static str, value: Option<impl Display>, default: &str) {
        match value {
            Some(value) => self.add(label, value),
            None => self.add(label, default),
        }
    }

    /// Adds one row with all the values, unless there are none.
    fn add_list(
        &mut self,
        label: &'static str,
        values: impl IntoIterator<Item = impl Display>,
        separator: &str,
    ) {
        let mut values = values.into_iter().peekable();
        if values.peek().is_some() {
            self.add(label, joined(values, separator));
        }
    }
}

/// The job's settings as rows of a label and a value.
pub fn spec_fields(spec: &JobSpec) -> Vec<(&'static str, String)> {
    let JobSpec {
        // Callers show the name and the class above these rows.
        name: _,
        class: _,
        // These two are part of each role's `command` row.
        shell: _,
        slurm: _,
        // `remuda trace` shows its effect.
        trace: _,
        pool,
        booking,
        array,
        opportunistic,
        no_preempt,
        signal,
        time_limit,
        grace,
        output,
        priority,
        deadline,
        locality,
        exclusive,
        roles,
        lead,
        after,
        retries,
        speculate,
        keep_going,
        files,
        secrets,
        ports,
        network,
        webhook,
        retry_of,
    } = spec;

    let mut rows = Rows::default();
    for role in roles {
        add_role(&mut rows, spec, role);
    }
    rows.add_or("time limit", *time_limit, "none");
    rows.add("grace", format_args!("{grace}, after SIG{signal}"));
    rows.add_each("array", array);
    rows.add_each("pool", pool);
    rows.add_each("booking", booking);
    if *opportunistic {
        rows.add("preempted", "first: it is opportunistic");
    }
    if *no_preempt {
        rows.add("preempted", "never");
    }
    rows.add("priority", priority);
    rows.add_each("deadline", deadline.map(|at| format!("{at:#}")));
    if spec.max_tasks() > 1 {
        rows.add("locality", locality);
    }
    rows.add_each("output", output.as_ref().map(|path| path.display()));
    if *exclusive {
        rows.add("nodes", "whole ones");
    }
    add_files(&mut rows, files);
    rows.add_list("secrets", secrets, ", ");
    rows.add_list("ports", ports, ", ");
    rows.add_each("network", network);
    rows.add_each("lead", lead);
    rows.add_list("waits for", &after.jobs, if after.any_one { ", or " } else { ", " });
    if retries.count > 0 {
        rows.add(
            "retries",
            format_args!("up to {}, the first after {}", retries.count, retries.delay),
        );
    }
    rows.add_each("on node loss", retries.on_node_loss);
    rows.add_each("retry of", retry_of.map(|job| format!("job {job}")));
    if *speculate {
        rows.add("stragglers", "get one duplicate");
    }
    if *keep_going {
        rows.add("failures", "never stop the other tasks");
    }
    rows.add_each("webhook", webhook);
    rows.0
}

fn add_role(rows: &mut Rows, spec: &JobSpec, role: &RoleSpec) {
    let RoleSpec {
        // The scheduler sets this, and the submitter does not.
        prefers_empty_gpu: _,
        name,
        replicas,
        max_replicas,
        elastic,
        one_per_node,
        auxiliary,
        after,
        image,
        entrypoint,
        command,
        env,
        gpus,
        gpu_model,
        gpu_memory,
        cuda,
        labels,
        features,
        hosts,
        exclude,
        cpus,
        memory,
        scratch,
        auto_memory,
        auto_gpu_memory,
        mounts,
        workdir,
    } = role;

    if spec.max_tasks() > 1 {
        let range = max_replicas.map(|max| format!(" to {max}")).unwrap_or_default();
        let tasks = counted(format_args!("{replicas}{range}"), "task");
        let layout = if *one_per_node {
            ", one on each node"
        } else if *elastic {
            ", elastic"
        } else {
            ""
        };
        rows.add("role", format_args!("{name}: {tasks}{layout}"));
    }
    rows.add_or("image", image.as_ref(), "none: the node's own software");
    if command.is_empty() {
        rows.add("command", default_command(spec, role));
    } else {
        rows.add("command", shell_words::join(command));
    }
    let model = gpu_model.as_ref().map(|model| format!("{model}:")).unwrap_or_default();
    if gpus.0 == 0 && gpu_memory.is_some() {
        rows.add("gpus", format_args!("{model}a part of one"));
    } else {
        rows.add("gpus", format_args!("{model}{gpus}"));
    }
    rows.add_or("cpus", *cpus, PART_OF_THE_NODE);
    rows.add_or("memory", describe_size(*memory, *auto_memory), PART_OF_THE_NODE);
    rows.add_or(
        "workdir",
        workdir.as_ref().map(|path| path.display()),
        default_workdir(spec, role),
    );
    if *auxiliary {
        rows.add("auxiliary", "stopped when the others have finished");
    }
    rows.add_each("entrypoint", entrypoint.as_deref().map(shell_words::quote));
    rows.add_each("cuda", cuda.map(|version| format!("{version} or later")));
    rows.add_list("after", after, ", ");
    rows.add_list("constraint", features, "&");
    rows.add_each("gpu memory", describe_size(*gpu_memory, *auto_gpu_memory));
    rows.add_each("scratch", *scratch);
    rows.add_each("label", labels.iter().map(|(key, value)| format!("{key}={value}")));
    rows.add_list("hosts", hosts, ",");
    rows.add_list("exclude", exclude, ",");
    rows.add_each("mount", mounts);
    rows.add_each("env", env.iter().map(|(name, value)| format!("{name}={value}")));
}

fn default_command(spec: &JobSpec, role: &RoleSpec) -> &'static str {
    if spec.slurm.is_some() {
        "a Slurm script"
    } else if role.entrypoint.is_some() {
        "none"
    } else if spec.shell {
        "a shell"
    } else {
        "the image's own"
    }
}

fn default_workdir(spec: &JobSpec, role: &RoleSpec) -> &'static str {
    if spec.files.has_workspace(role) {
        WORKSPACE
    } else if role.image.is_some() {
        "the image's own"
    } else {
        "home"
    }
}

fn describe_size(size: Option<Bytes>, is_auto: bool) -> Option<String> {
    match (size, is_auto) {
        (Some(size), true) => Some(format!("auto: {size}")),
        (None, true) => Some("auto, with no earlier run to go by".to_owned()),
        (size, false) => size.map(|size| size.to_string()),
    }
}

fn add_files(rows: &mut Rows, files: &Files) {
    let Files { workspace, inputs, outputs, checkpoint } = files;
    rows.add_each("workspace", workspace);
    rows.add_each("input", inputs.iter().map(describe_input));
    rows.add_list("outputs", outputs, ", ");
    rows.add_each("checkpoint", checkpoint);
}

fn describe_input(Input { source, to, sha256, unpack }: &Input) -> String {
    let verb = if *unpack { "unpacked in" } else { "at" };
    let checked = sha256.map(|digest| format!(", with SHA-256 {digest}"));
    format!("{source}, {verb} {to}{}", checked.unwrap_or_default())
}
