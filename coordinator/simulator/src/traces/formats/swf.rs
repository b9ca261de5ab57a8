//! The Standard Workload Format of the Parallel Workloads Archive.
//!
//! An SWF log has one pool of processors, which is simulated as the CPUs of a single node.

use remuda_common::{
    base::{
        error::UserError,
        limits,
        units::{Cpus, Seconds},
    },
    job::spec::RoleSpec,
};

use crate::traces::{
    model::{
        MAX_ROWS, Part, Skipped, Trace, TraceJob, VirtualCluster, require_rows, too_many_rows,
    },
    nodes::{Nodes, Sizing, identical_nodes, inventory},
    source::Source,
    table::LINES_SEARCHED,
};

const FIELDS: usize = 18;
const MAX_FIELD: f64 = 1e13;

/// Whether the file is an SWF log.
pub(super) fn matches(source: &Source) -> bool {
    let lines = source.text.lines().filter(|line| !is_comment(line));
    lines.take(LINES_SEARCHED).any(|line| parse_fields(line).is_some())
}

pub(super) fn read(source: &Source, sizing: &Sizing) -> Result<Trace, UserError> {
    let processors = processor_count(source, sizing)?;
    let mut numbered_jobs = Vec::new();
    let mut skipped = Skipped::default();
    for (line, line_number) in source.text.lines().zip(1..) {
        if is_comment(line) || is_blank(line) {
            continue;
        }
        match parse_job(line) {
            Ok(job) => numbered_jobs.push(job),
            Err(_) if numbered_jobs.is_empty() && is_title(line) => {}
            Err(reason) => skipped.add(reason, Some(line_number)),
        }
        if numbered_jobs.len() > MAX_ROWS {
            return Err(too_many_rows(&source.name));
        }
    }
    require_rows(&source.name, &numbered_jobs, &skipped)?;
    numbered_jobs.sort_by_key(|(number, _)| *number);
    let jobs = numbered_jobs.into_iter().map(|(_, job)| job).collect();

    let node = inventory(Cpus::whole(processors), limits::MEMORY, 0, None);
    let cluster = VirtualCluster::for_all_queues(identical_nodes("pool", 1, &node)?);
    Ok(Trace { jobs, clusters: vec![cluster], skipped, notes: Vec::new() })
}

fn processor_count(source: &Source, sizing: &Sizing) -> Result<u64, UserError> {
    if sizing.describes_nodes() {
        return Err(UserError::new("an SWF log has one pool of processors, and no nodes")
            .hint("`--nodes N` sets how many there are"));
    }
    let count = match sizing.nodes {
        Some(Nodes::Count(count)) => Some(count.into()),
        _ => header_value(source, "maxprocs:").or_else(|| header_value(source, "maxnodes:")),
    };
    count.filter(|count| *count <= limits::CPUS.0 / 1000).ok_or_else(|| {
        UserError::new(format!("{} has no usable `; MaxProcs:` line", source.name))
            .hint("give the processors as `--nodes N`")
    })
}

/// The number that follows `key`, in lower case, in the lines above the first job.
fn header_value(source: &Source, key: &str) -> Option<u64> {
    let is_header = |line: &&str| is_comment(line) || parse_fields(line).is_none();
    source.text.lines().take_while(is_header).find_map(|line| {
        let line = line.to_lowercase();
        let (_, value) = line.split_once(key)?;
        // The sign is kept, so that -1 for "unknown" is not read as 1.
        let mut numbers = value.split(|c: char| !c.is_ascii_digit() && c != '-');
        numbers.find(|number| !number.is_empty())?.parse().ok()
    })
}

fn is_comment(line: &str) -> bool {
    line.trim_start_matches([' ', '"']).starts_with(';')
}

fn is_blank(line: &str) -> bool {
    line.chars().all(|c| c.is_whitespace() || c == ',' || c == '"')
}

/// Whether a line is a title or a row of column names, and not a damaged job.
fn is_title(line: &str) -> bool {
    let starts_with_digit = line.trim_start().starts_with(|c: char| c.is_ascii_digit());
    !starts_with_digit && line.matches(char::is_numeric).count() < FIELDS - 1
}

/// Splits a line into numbers. The format separates them by runs of spaces, but a spreadsheet
/// saves them with commas, semicolons or tabs.
fn parse_fields(line: &str) -> Option<[f64; FIELDS]> {
    let has_decimal_commas =
        line.contains([';', '\t', ' ']) && line.matches(',').count() < FIELDS - 1;
    let line = line.replace(',', if has_decimal_commas { "." } else { " " });
    let numbers: Vec<f64> = line
        .split(|c: char| c.is_whitespace() || c == ';' || c == '"')
        .filter(|field| !field.is_empty())
        .map(|field| field.parse().ok().filter(|number: &f64| number.abs() < MAX_FIELD))
        .collect::<Option<_>>()?;
    numbers.first_chunk().copied()
}

/// Returns the job with its number in the log, or the reason to skip the line.
fn parse_job(line: &str) -> Result<(i64, TraceJob), &'static str> {
    let fields = parse_fields(line).ok_or("it is not 18 numbers")?;
    // The format numbers its fields from 1, and writes -1 for an unknown value.
    let field = |number: usize| fields[number - 1];
    let job_number = field(1);
    let submit_s = field(2);
    let run_s = field(4);
    let allocated_processors = field(5);
    let requested_processors = field(8);
    let requested_s = field(9);
    let user = field(12);
    let program = field(14);
    let queue = field(15);

    let processors =
        if requested_processors > 0.0 { requested_processors } else { allocated_processors };
    if submit_s < 0.0 || run_s < 0.0 || processors < 1.0 {
        return Err("its submit time, run time or size is unknown");
    }
    let role = RoleSpec {
        cpus: Some(Cpus::from_count(processors)),
        memory: Some(limits::MIN_MEMORY),
        ..RoleSpec::default()
    };
    let time_limit = (requested_s >= 1.0).then(|| Seconds(requested_s as u64).min(limits::TIME));
    let part = Part::new(&program.to_string(), vec![role], time_limit, (run_s * 1000.0) as u64);
    let name = |id: f64| if id < 0.0 { String::new() } else { id.to_string() };
    let job = TraceJob::single(&name(user), &name(queue), (submit_s * 1000.0) as i64, part);
    Ok((job_number as i64, job))
}
