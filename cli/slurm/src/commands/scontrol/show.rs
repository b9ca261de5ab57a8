//! `scontrol show`. Each thing is a record of `Key=value` pairs, on several lines or on one.

use std::{env, time::SystemTime};

use remuda_common::{
    api::slurm::{JobQuery, Partition, SlurmNode},
    base::{limits, text::joined},
    job::slurm::CLUSTER_NAME,
};
use remuda_wire::{hostlist, slurm::VERSION};

use super::keyword;
use crate::{
    failure::{Failure, INVALID_JOB_ID, Outcome, print},
    frontend::Frontend,
    job_fields::{self, value_of},
    jobs::{self, Entry, LOAD_JOBS_ERROR, MIN_JOB_AGE, Named},
    nodes::{self, LOAD_PARTITIONS_ERROR, State},
    options::items,
    text::{self, or, or_null},
};

const ENTITIES: [(&str, usize); 8] = [
    ("config", 1),
    ("hostnames", 5),
    ("hostlist", 5),
    ("hostlistsorted", 9),
    ("jobs", 1),
    ("jobid", 4),
    ("nodes", 1),
    ("partitions", 1),
];

/// The lines of one record.
type Record = Vec<String>;

fn print_records(records: impl IntoIterator<Item = Record>, is_one_line: bool) -> Outcome {
    for record in records {
        if is_one_line {
            print(record.join(" "))?;
        } else {
            print(record.join("\n   ") + "\n")?;
        }
    }
    Ok(())
}

fn job_record(entry: &Entry) -> Record {
    let job = &entry.job;
    let field = |name| value_of(entry, name);
    let pairs = |pairs: &[(&str, &'static str)]| {
        joined(pairs.iter().map(|(key, name)| format!("{key}={}", field(name))), " ")
    };
    let time = |time: Option<_>| or(time.map(text::moment), "Unknown");
    let array = job_fields::task_indexes(entry)
        .map(|tasks| format!(" ArrayJobId={} ArrayTaskId={tasks}", job.id));
    let (code, signal) = entry.row.end.as_ref().map_or((0, 0), |end| (end.code, end.signal));
    let is_per_cpu = entry.details().is_some_and(|details| details.memory_per_cpu.is_some());
    let memory_key = if is_per_cpu { "MinMemoryCPU" } else { "MinMemoryNode" };
    let mut record = vec![
        format!("JobId={}{} JobName={}", field("JobID"), or(array, ""), job.name),
        format!("UserId={}({}) GroupId={}({})", job.user, job.uid, field("GroupName"), job.gid),
        pairs(&[
            ("Priority", "PriorityLong"),
            ("Nice", "Nice"),
            ("Account", "Account"),
            ("QOS", "QOS"),
        ]),
        pairs(&[("JobState", "State"), ("Reason", "Reason"), ("Dependency", "Dependency")]),
        format!(
            "{} ExitCode={code}:{signal}",
            pairs(&[
                ("Requeue", "Requeue"),
                ("Restarts", "RestartCnt"),
                ("BatchFlag", "BatchFlag")
            ])
        ),
        format!(
            "RunTime={} TimeLimit={}",
            text::duration(entry.elapsed()),
            or(job.time_limit.map(text::duration), "UNLIMITED")
        ),
        pairs(&[("SubmitTime", "SubmitTime"), ("EligibleTime", "EligibleTime")]),
        format!(
            "StartTime={} EndTime={}",
            time(entry.started_at()),
            time(job_fields::end_time(entry))
        ),
        pairs(&[("Partition", "Partition")]),
        format!(
            "ReqNodeList={} ExcNodeList={}",
            or_null(field("ReqNodes")),
            or_null(field("ExcNodes"))
        ),
        pairs(&[("NodeList", "NodeList")]),
    ];
    record.extend(entry.nodes().first().map(|node| format!("BatchHost={node}")));
    record.extend([
        pairs(&[
            ("NumNodes", "NumNodes"),
            ("NumCPUs", "NumCPUs"),
            ("NumTasks", "NumTasks"),
            ("CPUs/Task", "cpus-per-task"),
        ]),
        pairs(&[("TRES", "tres-alloc")]),
        pairs(&[
            ("MinCPUsNode", "MinCpus"),
            (memory_key, "MinMemory"),
            ("MinTmpDiskNode", "MinTmpDisk"),
        ]),
        pairs(&[("Features", "Feature")]),
        pairs(&[("OverSubscribe", "OverSubscribe")]),
        pairs(&[("Command", "Command")]),
        pairs(&[("WorkDir", "WorkDir")]),
    ]);
    record.extend(job.booking.map(|booking| format!("Reservation={booking}")));
    record.extend(
        entry
            .details()
            .and_then(|details| details.comment.as_ref())
            .map(|comment| format!("Comment={comment}")),
    );
    if job.is_batch {
        record.extend(["StdErr", "StdIn", "StdOut"].map(|name| pairs(&[(name, name)])));
    }
    if entry.size().gpus.0 > 0 {
        record.push(pairs(&[("TresPerNode", "tres-per-node")]));
    }
    record
}

async fn show_jobs(frontend: &impl Frontend, id: Option<&str>, is_one_line: bool) -> Outcome {
    let unknown = || Failure::new(format!("{LOAD_JOBS_ERROR}{INVALID_JOB_ID}"));
    let mut named = Named::read(id.into_iter().flat_map(items)).map_err(|_| unknown())?;
    let query =
        JobQuery { ended_since: Some(jobs::lately()), with_details: true, ..JobQuery::default() };
    let client = jobs::connect(frontend, LOAD_JOBS_ERROR)?;
    let entries = jobs::load(&client, query, &mut named, LOAD_JOBS_ERROR).await?;
    match id {
        Some(_) if entries.is_empty() => Err(unknown()),
        None if entries.is_empty() => print("No jobs in the system"),
        _ => print_records(entries.iter().map(job_record), is_one_line),
    }
}

fn node_record(node: &SlurmNode, partitions: Vec<&str>) -> Record {
    let view = &node.view;
    let cpus = text::cpus(view.cpus_total);
    let mut state = match State::of(node) {
        State::Draining | State::Drained => format!("{}+drain", State::of_use(node).long_name()),
        state => state.long_name().to_owned(),
    };
    if !nodes::is_responding(node) {
        state += "+not_responding";
    }
    let mut record = vec![
        format!("NodeName={}", view.name),
        format!("CPUAlloc={} CPUEfctv={cpus} CPUTot={cpus}", nodes::allocated_cpus(node)),
        format!("AvailableFeatures={}", nodes::features(node)),
        format!("ActiveFeatures={}", nodes::features(node)),
        format!("Gres={}", nodes::gres(node)),
        format!("NodeHostName={}", view.name),
        format!(
            "RealMemory={} AllocMem={}",
            text::mebibytes(view.memory_total_bytes),
            text::mebibytes(nodes::allocated_memory(node))
        ),
        format!(
            "State={} TmpDisk={}",
            state.to_uppercase(),
            text::mebibytes(view.scratch_total_bytes)
        ),
        format!("Partitions={}", partitions.join(",")),
    ];
    record.extend(nodes::reason(node).map(|reason| format!("Reason={reason}")));
    record
}

async fn show_nodes(frontend: &impl Frontend, list: Option<&str>, is_one_line: bool) -> Outcome {
    let named = expand(list.unwrap_or_default())?;
    let cluster = nodes::load(&jobs::connect(frontend, LOAD_PARTITIONS_ERROR)?).await?;
    let mut positions = Vec::new();
    for name in &named {
        let Some(position) = cluster.nodes.iter().position(|node| node.view.name.as_str() == name)
        else {
            print(format_args!("Node {name} not found"))?;
            return Err(Failure::silent(1));
        };
        positions.push(position);
    }
    if named.is_empty() {
        positions.extend(0..cluster.nodes.len());
    }
    let record = |position: usize| {
        let partitions = cluster
            .partitions
            .iter()
            .filter(|partition| partition.nodes.binary_search(&position).is_ok());
        node_record(
            &cluster.nodes[position],
            partitions.map(|partition| partition.name.as_str()).collect(),
        )
    };
    print_records(positions.into_iter().map(record), is_one_line)
}

fn partition_record(partition: &Partition, all_nodes: &[SlurmNode]) -> Record {
    let nodes = || {
        partition
            .nodes
            .iter()
            .filter_map(|position| all_nodes.get(*position))
            .map(|node| &node.view)
    };
    let cpus: u64 = nodes().map(|node| text::cpus(node.cpus_total)).sum();
    let memory = text::size(nodes().map(|node| node.memory_total_bytes).sum(), text::Unit::Fitting);
    let gpus: u32 = nodes().map(|node| node.gpus_total).sum();
    let gpus = or((gpus > 0).then(|| format!(",gres/gpu={gpus}")), "");
    let count = partition.nodes.len();
    vec![
        format!("PartitionName={}", partition.name),
        "AllowGroups=ALL AllowAccounts=ALL AllowQos=ALL".to_owned(),
        format!("Default={}", if partition.is_default { "YES" } else { "NO" }),
        format!("DefaultTime={} Hidden=NO", or(partition.default_time.map(text::duration), "NONE")),
        format!(
            "MaxNodes=UNLIMITED MaxTime={} MinNodes=0",
            or(partition.max_time.map(text::duration), "UNLIMITED")
        ),
        format!("Nodes={}", or_null(text::host_list(nodes().map(|node| node.name.as_str())))),
        format!(
            "State={} TotalCPUs={cpus} TotalNodes={count}",
            if partition.is_up { "UP" } else { "DOWN" }
        ),
        format!("TRES=cpu={cpus},mem={memory},node={count}{gpus}"),
    ]
}

async fn show_partitions(
    frontend: &impl Frontend,
    name: Option<&str>,
    is_one_line: bool,
) -> Outcome {
    let mut cluster = nodes::load(&jobs::connect(frontend, LOAD_PARTITIONS_ERROR)?).await?;
    cluster.partitions.retain(|partition| name.is_none_or(|name| name == partition.name));
    if let Some(name) = name
        && cluster.partitions.is_empty()
    {
        print(format_args!("Partition {name} not found"))?;
        return Err(Failure::silent(1));
    }
    print_records(
        cluster.partitions.iter().map(|partition| partition_record(partition, &cluster.nodes)),
        is_one_line,
    )
}

/// The settings of Slurm's that clients read, and that have a meaning here.
fn show_config() -> Outcome {
    print(format_args!("Configuration data as of {}", text::moment(SystemTime::now().into())))?;
    for (key, value) in [
        ("ClusterName", CLUSTER_NAME.to_owned()),
        ("MaxArraySize", limits::ARRAY_TASKS.to_string()),
        ("MinJobAge", format!("{} sec", MIN_JOB_AGE.0)),
        ("SLURM_VERSION", VERSION.to_owned()),
    ] {
        print(format_args!("{key:23} = {value}"))?;
    }
    Ok(())
}

fn expand(list: &str) -> Outcome<Vec<String>> {
    hostlist::expand(list, limits::HOSTS)
        .ok_or_else(|| Failure::new(format!("Invalid hostlist: {list}")))
}

fn show_hosts(entity: &str, list: Option<&str>) -> Outcome {
    let of_job = env::var("SLURM_JOB_NODELIST").ok();
    let list = list
        .or(of_job.as_deref())
        .ok_or_else(|| Failure::error("scontrol", "host list is empty"))?;
    let names = expand(list)?;
    let mut names = names.iter().map(String::as_str);
    match entity {
        "hostnames" => names.try_for_each(print),
        "hostlist" => print(hostlist::compress(names)),
        _ => print(text::host_list(names)),
    }
}

/// `words` is not empty.
pub async fn run(frontend: &impl Frontend, words: &[String], is_one_line: bool) -> Outcome {
    let (first, name) = match words {
        [only] => {
            only.split_once('=').map_or((only.as_str(), None), |(first, name)| (first, Some(name)))
        }
        [first, name] => (first.as_str(), Some(name.as_str())),
        _ => return Err(Failure::new("too many arguments for keyword:show")),
    };
    match keyword(first.trim_end_matches("Name").trim_end_matches("name"), &ENTITIES)
        .or(keyword(first, &ENTITIES))
    {
        Some("config") => show_config(),
        Some("jobs" | "jobid") => show_jobs(frontend, name, is_one_line).await,
        Some("nodes") => show_nodes(frontend, name, is_one_line).await,
        Some("partitions") => show_partitions(frontend, name, is_one_line).await,
        Some(entity) => show_hosts(entity, name),
        None => Err(Failure::new(format!("invalid entity:{first} for keyword:show "))),
    }
}
