//! The fields of `squeue`.

use std::path::Path;

use nix::unistd::{Gid, Group};
use remuda_common::{
    api::slurm::{Details, Reason, SlurmState, Tasks},
    base::{limits, text::joined, time::Timestamp, units::Seconds},
    job::{
        dependencies::Condition,
        slurm::{CLUSTER_NAME, OutputNames},
    },
};

use crate::{
    format::Field,
    jobs::{Entry, state_code},
    text::{self, or, or_null},
};

/// The fields that need a job's [`Details`], which are left out of a listing unless they are asked for.
pub const WITH_DETAILS: &[&str] = &[
    "Command",
    "Comment",
    "cpus-per-task",
    "Dependency",
    "ExcNodes",
    "Feature",
    "MinCpus",
    "MinMemory",
    "MinTmpDisk",
    "NumTasks",
    "OverSubscribe",
    "ReqNodes",
    "Requeue",
    "StdErr",
    "StdOut",
    "WorkDir",
];

/// A detail, or `(null)` if the job lacks it or the caller may not see it.
fn detail(entry: &Entry, read: impl Fn(&Details) -> Option<String>) -> String {
    or_null(entry.details().and_then(read).unwrap_or_default())
}

fn hosts(entry: &Entry, read: fn(&Details) -> &Vec<String>) -> String {
    text::host_list(entry.details().into_iter().flat_map(read).map(String::as_str))
}

pub fn group_name(entry: &Entry) -> String {
    match Group::from_gid(Gid::from_raw(entry.job.gid)) {
        Ok(Some(group)) => group.name,
        _ => entry.job.gid.to_string(),
    }
}

/// Slurm's priorities are positive, and 0 means that a job is held.
pub fn priority(entry: &Entry) -> i64 {
    match entry.row.reason {
        Reason::JobHeldUser | Reason::JobHeldAdmin => 0,
        _ => i64::from(limits::PRIORITY) + 1 + i64::from(entry.job.priority),
    }
}

pub fn time_left(entry: &Entry) -> Option<Seconds> {
    Some(Seconds(entry.job.time_limit?.0.saturating_sub(entry.elapsed().0)))
}

/// When the job has ended, or else reaches its time limit.
pub fn end_time(entry: &Entry) -> Option<Timestamp> {
    entry.ended_at().or_else(|| Some(entry.started_at()? + entry.job.time_limit?))
}

pub fn task_indexes(entry: &Entry) -> Option<String> {
    match &entry.row.tasks {
        Tasks::Whole => None,
        Tasks::One(task) => Some(task.to_string()),
        Tasks::Several(tasks) => Some(text::indexes(tasks)),
    }
}

fn nodes_or_reason(entry: &Entry) -> String {
    match entry.row.state {
        SlurmState::Pending
        | SlurmState::Failed
        | SlurmState::Timeout
        | SlurmState::OutOfMemory => {
            format!("({:?})", entry.row.reason)
        }
        _ => entry.node_list(),
    }
}

fn dependency(entry: &Entry) -> Option<String> {
    let after = &entry.details()?.after;
    let is_open = entry.row.state == SlurmState::Pending
        && matches!(
            entry.row.reason,
            Reason::Dependency | Reason::JobHeldUser | Reason::JobHeldAdmin
        );
    let terms = after.jobs.iter().map(|dependency| {
        let kind = match dependency.condition {
            Condition::Ok => "afterok",
            Condition::Any => "afterany",
            Condition::Failed => "afternotok",
            Condition::SameIndexOk => "aftercorr",
        };
        format!("{kind}:{}(unfulfilled)", dependency.job)
    });
    (is_open && !after.jobs.is_empty())
        .then(|| joined(terms, if after.any_one { "?" } else { "," }))
}

fn output_file(entry: &Entry, pattern: Option<&str>) -> Option<String> {
    let job = &entry.job;
    let node = entry.nodes().first().map_or("%N", |node| node.as_str());
    let names = OutputNames { id: entry.id(), name: &job.name, user: &job.user, node };
    let directory = entry.details()?.workdir.as_deref().unwrap_or(Path::new(""));
    job.is_batch.then(|| directory.join(names.stdout(pattern)).display().to_string())
}

fn memory_per_node_or_cpu(entry: &Entry) -> String {
    let size = entry.size();
    let per_cpu = entry.details().and_then(|details| details.memory_per_cpu);
    text::size(per_cpu.unwrap_or(size.memory.share(1, size.nodes.max(1).into())), entry.unit)
}

fn cpus_per_task(entry: &Entry) -> String {
    entry.details().and_then(|details| details.cpus_per_task).unwrap_or(1).to_string()
}

fn gpus_per_node(entry: &Entry) -> String {
    let size = entry.size();
    let count = size.gpus.0.div_ceil(1000).div_ceil(size.nodes.max(1).into());
    or((count > 0).then(|| format!("gres:gpu:{count}")), "N/A")
}

/// The status as `wait` gives it: the exit code above the signal.
fn wait_status(entry: &Entry) -> String {
    entry.row.end.as_ref().map_or(0, |end| end.code << 8 | i32::from(end.signal)).to_string()
}

const fn field(
    letter: char,
    name: &'static str,
    title: &'static str,
    value: fn(&Entry) -> String,
) -> Field<Entry> {
    Field::of_queue(letter, name, title, value)
}

/// The value of one field.
pub fn value_of(entry: &Entry, name: &str) -> String {
    FIELDS
        .iter()
        .find(|field| field.name == name)
        .map(|field| (field.value)(entry))
        .unwrap_or_default()
}

pub const FIELDS: &[Field<Entry>] = &[
    field('a', "Account", "ACCOUNT", |entry| entry.job.account.clone()),
    field('F', "ArrayJobID", "ARRAY_JOB_ID", |entry| entry.job.id.to_string()),
    field('K', "ArrayTaskID", "ARRAY_TASK_ID", |entry| or(task_indexes(entry), "N/A")),
    field(' ', "BatchFlag", "BATCH_FLAG", |entry| u8::from(entry.job.is_batch).to_string()),
    field('B', "BatchHost", "EXEC_HOST", |entry| or(entry.nodes().first(), "n/a")),
    field(' ', "Cluster", "CLUSTER", |_| CLUSTER_NAME.to_owned()),
    field('o', "Command", "COMMAND", |entry| detail(entry, |details| details.command.clone())),
    field('k', "Comment", "COMMENT", |entry| detail(entry, |details| details.comment.clone())),
    field(' ', "cpus-per-task", "CPUS_PER_TASK", cpus_per_task),
    field('E', "Dependency", "DEPENDENCY", |entry| or_null(dependency(entry).unwrap_or_default())),
    field(' ', "EligibleTime", "ELIGIBLE_TIME", |entry| text::moment(entry.eligible_at())),
    field('e', "EndTime", "END_TIME", |entry| {
        or(end_time(entry).map(text::moment), if entry.run().is_some() { "NONE" } else { "N/A" })
    }),
    field('x', "ExcNodes", "EXC_NODES", |entry| hosts(entry, |details| &details.exclude)),
    field(' ', "exit_code", "EXIT_CODE", wait_status),
    field('f', "Feature", "FEATURES", |entry| {
        detail(entry, |details| Some(details.features.join("&")))
    }),
    field('G', "GroupID", "GROUP", |entry| entry.job.gid.to_string()),
    field('g', "GroupName", "GROUP", group_name),
    field('i', "JobArrayID", "JOBID", Entry::written_id),
    field('A', "JobID", "JOBID", |entry| entry.id().number()),
    field(' ', "MaxCPUs", "MAX_CPUS", |entry| text::cpus(entry.size().cpus).to_string()),
    field(' ', "MaxNodes", "MAX_NODES", |entry| entry.size().nodes.to_string()),
    field('c', "MinCpus", "MIN_CPUS", cpus_per_task),
    field('m', "MinMemory", "MIN_MEMORY", memory_per_node_or_cpu),
    field('d', "MinTmpDisk", "MIN_TMP_DISK", |entry| {
        text::size(entry.details().map(|details| details.scratch).unwrap_or_default(), entry.unit)
    }),
    field('j', "Name", "NAME", |entry| entry.job.name.clone()),
    field('y', "Nice", "NICE", |entry| (-entry.job.priority).to_string()),
    field('N', "NodeList", "NODELIST", Entry::node_list),
    field('C', "NumCPUs", "CPUS", |entry| text::cpus(entry.size().cpus).to_string()),
    field('D', "NumNodes", "NODES", |entry| entry.size().nodes.to_string()),
    field(' ', "NumTasks", "TASKS", |entry| {
        entry.details().and_then(|details| details.tasks).unwrap_or(entry.size().nodes).to_string()
    }),
    field('h', "OverSubscribe", "OVER_SUBSCRIBE", |entry| {
        let is_exclusive = entry.details().is_some_and(|details| details.is_exclusive);
        if is_exclusive { "NO" } else { "OK" }.to_owned()
    }),
    field('P', "Partition", "PARTITION", |entry| entry.job.partition.clone()),
    field('p', "Priority", "PRIORITY", |entry| {
        format!("{:.14}", priority(entry) as f64 / f64::from(u32::MAX))
    }),
    field('Q', "PriorityLong", "PRIORITY", |entry| priority(entry).to_string()),
    field('q', "QOS", "QOS", |entry| entry.job.qos.clone()),
    field('r', "Reason", "REASON", |entry| format!("{:?}", entry.row.reason)),
    field('R', "ReasonList", "NODELIST(REASON)", nodes_or_reason),
    field('n', "ReqNodes", "REQ_NODES", |entry| hosts(entry, |details| &details.hosts)),
    field(' ', "Requeue", "REQUEUE", |entry| {
        u8::from(entry.details().is_none_or(|details| details.may_requeue)).to_string()
    }),
    field('v', "Reservation", "RESERVATION", |entry| or(entry.job.booking, "(null)")),
    field(' ', "RestartCnt", "RESTART_COUNT", |entry| entry.row.restarts.to_string()),
    field('S', "StartTime", "START_TIME", |entry| {
        or(entry.started_at().or(entry.job.begin).map(text::moment), "N/A")
    }),
    field('T', "State", "STATE", |entry| entry.row.state.to_string()),
    field('t', "StateCompact", "ST", |entry| state_code(entry.row.state).to_owned()),
    field(' ', "StdErr", "STDERR", |entry| {
        detail(entry, |details| {
            output_file(entry, details.stderr.as_deref().or(details.stdout.as_deref()))
        })
    }),
    field(' ', "StdOut", "STDOUT", |entry| {
        detail(entry, |details| output_file(entry, details.stdout.as_deref()))
    }),
    field('V', "SubmitTime", "SUBMIT_TIME", |entry| text::moment(entry.job.submitted_at)),
    field('L', "TimeLeft", "TIME_LEFT", |entry| {
        or(time_left(entry).map(text::short_duration), "UNLIMITED")
    }),
    field('l', "TimeLimit", "TIME_LIMIT", |entry| {
        or(entry.job.time_limit.map(text::short_duration), "UNLIMITED")
    }),
    field('M', "TimeUsed", "TIME", |entry| text::short_duration(entry.elapsed())),
    field(' ', "tres-alloc", "TRES_ALLOC", |entry| {
        text::resources(entry.size(), entry.unit).join(",")
    }),
    field('b', "tres-per-node", "TRES_PER_NODE", gpus_per_node),
    field('U', "UserID", "UID", |entry| entry.job.uid.to_string()),
    field('u', "UserName", "USER", |entry| entry.job.user.to_string()),
    field('Z', "WorkDir", "WORK_DIR", |entry| {
        detail(entry, |details| Some(details.workdir.as_ref()?.display().to_string()))
    }),
    // No job here has any of these, so each has the value that Slurm shows for a job without it.
    field('O', "Contiguous", "CONTIGUOUS", |_| "0".to_owned()),
    field('I', "Cores", "CORES_PER_SOCKET", |_| "*".to_owned()),
    field('X', "CoreSpec", "CORE_SPEC", |_| "N/A".to_owned()),
    field(' ', "Deadline", "DEADLINE", |_| "N/A".to_owned()),
    field('W', "Licenses", "LICENSES", |_| "(null)".to_owned()),
    field('Y', "SchedNodes", "SCHEDNODES", |_| "(null)".to_owned()),
    field('z', "SCT", "S:C:T", |_| "*:*:*".to_owned()),
    field('H', "Sockets", "SOCKETS_PER_NODE", |_| "*".to_owned()),
    field(' ', "StdIn", "STDIN", |_| "/dev/null".to_owned()),
    field('J', "Threads", "THREADS_PER_CORE", |_| "*".to_owned()),
    field(' ', "tres-per-job", "TRES_PER_JOB", |_| "N/A".to_owned()),
    field('w', "WCKey", "WCKEY", |_| "(null)".to_owned()),
];
