//! Slurm's accounting, as `sacct --parsable2` prints it.

use std::collections::BTreeMap;

use remuda_common::{
    base::{
        error::UserError,
        hostlist,
        ids::NodeName,
        limits,
        text::counted,
        units::{Bytes, Cpus, Gpus, Seconds},
    },
    job::spec::RoleSpec,
    node::inventory::Inventory,
};

use crate::traces::{
    model::{Node, Part, Skipped, Trace, TraceJob},
    nodes::{Sizing, inventory},
    source::Source,
    table::{LINES_SEARCHED, Row, RowError, Table, skip_row},
};

/// The columns of the dump that XDMoD makes, which has no header.
const XDMOD_COLUMNS: &str = "jobid jobidraw cluster partition qos account group gid user uid \
    submit eligible start end elapsed exitcode state nnodes ncpus reqcpus reqmem reqtres alloctres \
    timelimit nodelist jobname";
const DUMP_HINT: &str = "make the dump with `sacct --allusers --allocations --parsable2 \
    --format=JobID,User,Partition,JobName,Submit,Start,Elapsed,Timelimit,NNodes,NCPUS,AllocTRES,NodeList`";
const CPU_COLUMNS: [&str; 3] = ["NCPUS", "AllocCPUS", "ReqCPUS"];
const TRES_COLUMNS: [&str; 2] = ["AllocTRES", "ReqTRES"];
const NO_TIME_LIMIT: [&str; 4] = ["UNLIMITED", "INFINITE", "Partition_Limit", "INVALID"];
/// Real dumps hold sizes that have overflowed. A size above this one is ignored.
const MAX_MEMORY_PER_NODE: Bytes = Bytes::gib(64 * 1024);

/// The dump's table, if the file is a dump.
pub(super) fn find(source: &Source) -> Option<Table<'_>> {
    Table::find(source, &["JobID"])
        .or_else(|| Table::find(source, &["JobIDRaw"]))
        .or_else(|| find_xdmod(source))
}

/// Recognises XDMoD's dump by the three columns that always hold a colon.
fn find_xdmod(source: &Source) -> Option<Table<'_>> {
    let columns: Vec<&str> = XDMOD_COLUMNS.split_whitespace().collect();
    let is_xdmod_row = |row: Row<'_>| {
        ["submit", "elapsed", "exitcode"].iter().all(|column| row.text(column).contains(':'))
    };
    [b'|', b';', b'\t', b',']
        .into_iter()
        .map(|separator| Table::without_header(source, separator, &columns))
        .find(|table| table.rows().take(LINES_SEARCHED).any(is_xdmod_row))
}

pub(super) fn read(table: &Table<'_>, sizing: &Sizing) -> Result<Trace, UserError> {
    table.require(&["Submit"]).map_err(|error| error.hint(DUMP_HINT))?;
    table.refuse_day_numbers("Submit")?;
    let has_run_times = table.has_any(&["Elapsed", "ElapsedRaw", "End"]);
    let has_cpus = table.has_any(&CPU_COLUMNS) || table.has_any(&TRES_COLUMNS);
    if !has_run_times || !has_cpus {
        let message = "the dump does not say how long its jobs ran, or on how many CPUs";
        return Err(UserError::new(message).hint(DUMP_HINT));
    }
    let mut skipped = Skipped::default();
    let rows = table.read(&mut skipped, |row| read_job(table, row))?;
    let (jobs, allocations): (Vec<_>, Vec<_>) = rows.into_iter().unzip();

    let nodes = infer_nodes(&allocations);
    let node_sizes = nodes.iter().map(|node| Resources::of(&node.inventory));
    let job_sizes = allocations.iter().map(|allocation| allocation.per_node);
    let largest = node_sizes.chain(job_sizes).fold(Resources::default(), Resources::max);
    let note = match sizing.nodes {
        None => format!(
            "the cluster is the {} in the dump, each as large as the most that it held",
            counted(nodes.len(), "node")
        ),
        Some(_) => format!(
            "unless stated, a node is as large as the largest in the dump: {} CPUs, {}, {}",
            largest.cpus,
            largest.memory,
            counted(largest.gpus, "GPU")
        ),
    };
    let clusters = sizing.clusters(nodes, &largest.to_inventory(), &mut skipped)?;
    Ok(Trace { jobs, clusters, skipped, notes: vec![note] })
}

/// Amounts of the resources of one node.
#[derive(Default, Clone, Copy)]
struct Resources {
    cpus: Cpus,
    memory: Bytes,
    gpus: u64,
}

impl Resources {
    fn of(node: &Inventory) -> Self {
        Self { cpus: node.cpus, memory: node.memory, gpus: node.gpus.len() as u64 }
    }

    fn to_inventory(self) -> Inventory {
        inventory(self.cpus, self.memory, self.gpus, None)
    }

    fn combine(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
        Self {
            cpus: Cpus(operation(self.cpus.0, other.cpus.0)),
            memory: Bytes(operation(self.memory.0, other.memory.0)),
            gpus: operation(self.gpus, other.gpus),
        }
    }

    fn max(self, other: Self) -> Self {
        self.combine(other, u64::max)
    }
}

/// When and where a job ran on the real cluster.
struct RecordedRun {
    nodes: Vec<NodeName>,
    start_ms: i64,
    run_ms: u64,
    per_node: Resources,
}

fn read_job(table: &Table<'_>, row: &Row<'_>) -> Result<(TraceJob, RecordedRun), RowError> {
    if row.first_text(&["JobID", "JobIDRaw"]).contains('.') {
        return skip_row("it is a step of a job");
    }
    let lacks_start = ["", "unknown", "none"].contains(&row.text("Start").to_lowercase().as_str());
    let lacks_nodes = row.text("NodeList").eq_ignore_ascii_case("None assigned");
    if (lacks_start && table.has("Start")) || lacks_nodes {
        return skip_row("it never started");
    }
    let submit_ms = row.time_ms("Submit")?;
    let start_ms = if lacks_start { submit_ms } else { row.time_ms("Start")? };
    let run_ms = match row.first_filled(&["ElapsedRaw", "Elapsed"]) {
        Some("Elapsed") => read_duration(row, "Elapsed")?.0 * 1000,
        Some(column) => row.whole_number(column)? * 1000,
        None => u64::try_from(row.time_ms("End")? - start_ms)
            .or_else(|_| skip_row("it ends before it starts"))?,
    };
    let time_limit = read_time_limit(row)?;
    let node_count = read_count(row, "node", &["NNodes", "AllocNodes"])?.max(1);
    let per_node = read_resources_per_node(row, node_count)?;

    let role = RoleSpec {
        replicas: node_count.try_into().unwrap_or(u32::MAX),
        one_per_node: true,
        gpus: Gpus::whole(per_node.gpus),
        cpus: Some(per_node.cpus),
        memory: Some(per_node.memory),
        ..RoleSpec::default()
    };
    let part = Part::new(row.text("JobName"), vec![role], time_limit, run_ms);
    let queue = row.first_text(&["Partition", "Account"]);
    let job = TraceJob::single(row.text("User"), queue, submit_ms, part);
    // A job whose nodes cannot be read is still replayed. It only adds no nodes to the cluster.
    let nodes = hostlist::expand(&row.text("NodeList").replace('.', "-")).unwrap_or_default();
    Ok((job, RecordedRun { nodes, start_ms, run_ms, per_node }))
}

fn read_time_limit(row: &Row<'_>) -> Result<Option<Seconds>, RowError> {
    let Some(column) = row.first_filled(&["Timelimit", "TimelimitRaw"]) else { return Ok(None) };
    if NO_TIME_LIMIT.iter().any(|word| word.eq_ignore_ascii_case(row.text(column))) {
        return Ok(None);
    }
    let limit = read_duration(row, column)?;
    Ok((Seconds(1)..=limits::TIME).contains(&limit).then_some(limit))
}

fn read_duration(row: &Row<'_>, column: &str) -> Result<Seconds, RowError> {
    let text = row.text(column);
    // Slurm pads with zeros, so a spreadsheet wrote `1:30`, and may have dropped the seconds.
    if text.len() == 4 && text.find(':') == Some(1) {
        let message = format!("`{text}` in `{column}` could be hours or minutes");
        let error = UserError::new(message).hint("save it with hours, minutes and seconds");
        return Err(RowError::Fatal(error));
    }
    parse_duration(text).ok_or_else(|| RowError::Skip(format!("`{column}` is not a duration")))
}

/// Parses `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`. Fractions are dropped.
fn parse_duration(text: &str) -> Option<Seconds> {
    let number = |digits: &str| digits.parse::<u32>().ok().map(u64::from);
    let (days, clock) = match text.split_once('-') {
        Some((days, clock)) => (Some(number(days)?), clock),
        None => (None, text),
    };
    let mut fields = Vec::new();
    for field in clock.split(':') {
        fields.push(number(field.split('.').next()?)?);
    }
    let seconds_per_field: &[u64] = match (days, fields.len()) {
        (_, 4..) => return None,
        (None, 1 | 2) => &[60, 1],
        _ => &[3600, 60, 1],
    };
    let seconds: u64 = fields.iter().zip(seconds_per_field).map(|(count, unit)| count * unit).sum();
    Some(Seconds(days.unwrap_or(0) * 86_400 + seconds))
}

/// Parses a size, which is in megabytes unless it has a unit.
fn parse_size(text: &str) -> Option<Bytes> {
    text.parse().or_else(|_| format!("{text}M").parse()).ok()
}

/// One value out of a list of trackable resources (TRES), such as
/// `cpu=12,gres/gpu=2,gres/gpu:a100=2,mem=31000M`. An entry with a type, like `gres/gpu:a100`,
/// repeats the entry without one, so it counts only where that entry is missing.
fn tres<'a>(row: &'a Row<'_>, name: &str) -> Option<&'a str> {
    TRES_COLUMNS.iter().find_map(|column| {
        let entries = || row.text(column).split(',').filter_map(|entry| entry.split_once('='));
        let untyped = entries().find(|(key, _)| key.eq_ignore_ascii_case(name));
        let typed = || entries().find(|(key, _)| key.split(':').next() == Some(name));
        untyped.or_else(typed).map(|(_, value)| value)
    })
}

fn tres_count(row: &Row<'_>, name: &str) -> Option<u64> {
    tres(row, name)?.parse::<u32>().ok().map(u64::from)
}

/// A count from the TRES, or else from the first of `columns` that has one, or else 1.
fn read_count(row: &Row<'_>, tres_name: &str, columns: &[&str]) -> Result<u64, RowError> {
    match (tres_count(row, tres_name), row.first_filled(columns)) {
        (Some(count), _) => Ok(count),
        (None, Some(column)) => row.whole_number(column),
        (None, None) => Ok(1),
    }
}

fn read_resources_per_node(row: &Row<'_>, node_count: u64) -> Result<Resources, RowError> {
    let all_cpus = read_count(row, "cpu", &CPU_COLUMNS)?;
    let cpus = all_cpus.div_ceil(node_count).clamp(1, limits::CPUS.0 / 1000);
    let gpus = match tres_count(row, "gres/gpu") {
        Some(all_gpus) => all_gpus.div_ceil(node_count),
        None => gres_gpus(row).unwrap_or(0),
    };
    let memory = match tres(row, "mem").and_then(parse_size) {
        Some(all_memory) => Some(all_memory.share(1, node_count)),
        None => requested_memory(row, cpus),
    };
    let memory = match memory {
        Some(memory) if memory <= MAX_MEMORY_PER_NODE => memory.max(limits::MIN_MEMORY),
        _ => limits::MIN_MEMORY,
    };
    Ok(Resources { cpus: Cpus::whole(cpus), memory, gpus })
}

/// The GPUs on each node, from the `gpu:a100:2` or bare `gpu` that older versions of Slurm print.
fn gres_gpus(row: &Row<'_>) -> Option<u64> {
    let mut entries = row.first_text(&["AllocGRES", "ReqGRES"]).split(',');
    let entry = entries.find(|entry| entry.starts_with("gpu"))?;
    let count: u32 = entry.rsplit(':').next()?.parse().unwrap_or(1);
    Some(count.into())
}

/// The memory on each node, from `ReqMem`. That is per CPU if it ends with `c`, and else per node.
fn requested_memory(row: &Row<'_>, cpus_per_node: u64) -> Option<Bytes> {
    let text = row.text("ReqMem");
    match text.strip_suffix('c') {
        Some(per_cpu) => Some(parse_size(per_cpu)?.share(cpus_per_node, 1)),
        None => parse_size(text.trim_end_matches('n')),
    }
}

/// A dump does not describe its nodes, so each node is given the most that it ever held at once.
fn infer_nodes(allocations: &[RecordedRun]) -> Vec<Node> {
    /// At the same time, a job's end sorts before another job's start.
    #[derive(PartialEq, Eq, PartialOrd, Ord, Clone, Copy)]
    enum Change {
        End,
        Start,
    }

    let mut changes_by_node: BTreeMap<&NodeName, Vec<(i64, Change, Resources)>> = BTreeMap::new();
    for allocation in allocations {
        let end_ms = allocation.start_ms + allocation.run_ms.max(1).cast_signed();
        for name in &allocation.nodes {
            let changes = changes_by_node.entry(name).or_default();
            changes.push((allocation.start_ms, Change::Start, allocation.per_node));
            changes.push((end_ms, Change::End, allocation.per_node));
        }
    }

    let mut nodes = Vec::new();
    for (name, mut changes) in changes_by_node {
        changes.sort_by_key(|&(time_ms, change, _)| (time_ms, change));
        let mut held = Resources::default();
        let mut peak = Resources::default();
        for (_, change, amount) in changes {
            held = match change {
                Change::Start => held.combine(amount, u64::saturating_add),
                Change::End => held.combine(amount, u64::saturating_sub),
            };
            peak = peak.max(held);
        }
        nodes.push(Node { name: name.clone(), inventory: peak.to_inventory() });
    }
    nodes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurms_six_forms_of_a_duration() {
        let forms = ["5", "4:00", "1:02:03", "2-12", "2-12:30", "2-12:30:01"].map(parse_duration);
        assert_eq!(
            forms,
            [300, 240, 3723, 216_000, 217_800, 217_801].map(|seconds| Some(Seconds(seconds)))
        );
        assert_eq!(["UNLIMITED", "", "1:2:3:4"].map(parse_duration), [None; 3]);
    }
}
