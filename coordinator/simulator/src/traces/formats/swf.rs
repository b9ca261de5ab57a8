//! The Standard Workload Format. Its processors are one pool, so they are one node's CPUs.

use remuda_common::{
    base::{
        error::UserError,
        limits,
        units::{Cpus, Seconds},
    },
    job::spec::RoleSpec,
};

use crate::{
    Nodes, Sizing, Skipped, Source, Trace,
    traces::{
        model::{MAX_ROWS, Part, Pool, TraceJob},
        nodes::{copies, inventory},
        table::{some_rows, too_many_rows},
    },
};

const FIELDS: usize = 18;

fn numbers(line: &str) -> Option<[f64; FIELDS]> {
    let has_decimal_commas =
        line.contains([';', '\t', ' ']) && line.matches(',').count() < FIELDS - 1;
    let line = line.replace(',', if has_decimal_commas { "." } else { " " });
    let fields = line
        .split(|c: char| c.is_whitespace() || c == ';' || c == '"')
        .filter(|field| !field.is_empty());
    let numbers: Option<Vec<f64>> =
        fields.map(|field| field.parse().ok().filter(|n: &f64| n.abs() < 1e13)).collect();
    numbers?.first_chunk().copied()
}

fn is_comment(line: &str) -> bool {
    line.trim_start_matches([' ', '"']).starts_with(';')
}

pub(super) fn is_one(source: &Source) -> bool {
    source
        .text
        .lines()
        .filter(|line| !is_comment(line))
        .take(50)
        .any(|line| numbers(line).is_some())
}

fn header(source: &Source, key: &str) -> Option<u64> {
    source.text.lines().take_while(|line| is_comment(line) || numbers(line).is_none()).find_map(
        |line| {
            let line = line.to_lowercase();
            let mut digits =
                line.split_once(key)?.1.split(|c: char| !c.is_ascii_digit() && c != '-');
            digits.find(|digits| !digits.is_empty())?.parse().ok()
        },
    )
}

pub(super) fn read(source: &Source, sizing: &Sizing) -> Result<Trace, UserError> {
    let processors = match sizing.nodes {
        _ if sizing.is_more_than_a_count() => {
            return Err(UserError::new("an SWF log has one pool of processors, and no nodes")
                .hint("`--nodes N` sets how many there are"));
        }
        Some(Nodes::Count(count)) => Some(count.into()),
        _ => header(source, "maxprocs:").or_else(|| header(source, "maxnodes:")),
    };
    let processors =
        processors.filter(|count| *count <= limits::CPUS.0 / 1000).ok_or_else(|| {
            UserError::new(format!("{} has no usable `; MaxProcs:` line", source.name))
                .hint("give the processors as `--nodes N`")
        })?;

    let mut jobs = Vec::new();
    let mut skipped = Skipped::default();
    let is_blank = |line: &str| line.chars().all(|c| c.is_whitespace() || c == ',' || c == '"');
    for (line, number) in
        source.text.lines().zip(1..).filter(|(line, _)| !is_comment(line) && !is_blank(line))
    {
        match numbers(line).ok_or("it is not 18 numbers").and_then(job) {
            Ok(job) => jobs.push(job),
            // A title, or a row of column names.
            Err(_)
                if jobs.is_empty()
                    && !line.trim_start().starts_with(|c: char| c.is_ascii_digit())
                    && line.matches(char::is_numeric).count() < FIELDS - 1 => {}
            Err(reason) => skipped.add(reason, Some(number)),
        }
        if jobs.len() > MAX_ROWS {
            return Err(too_many_rows(&source.name));
        }
    }
    jobs.sort_by_key(|(number, _)| *number);
    let jobs = some_rows(&source.name, jobs.into_iter().map(|(_, job)| job).collect(), &skipped)?;
    let machines = copies("pool", 1, &inventory(Cpus::whole(processors), limits::MEMORY, 0, ""))?;
    Ok(Trace { jobs, pools: vec![Pool { queue: None, machines }], skipped, notes: Vec::new() })
}

fn job(fields: [f64; FIELDS]) -> Result<(i64, TraceJob), &'static str> {
    let [number, submit, _, run, given, _, _, asked, limit, _, _, user, _, program, queue, ..] =
        fields;
    let processors = if asked > 0.0 { asked } else { given };
    if submit < 0.0 || run < 0.0 || processors < 1.0 {
        return Err("its submit time, run time or size is unknown");
    }
    let cpus = Some(Cpus::from_count(processors));
    let memory = Some(limits::MIN_MEMORY);
    let limit = (limit >= 1.0).then(|| Seconds(limit as u64).min(limits::TIME));
    let role = RoleSpec { cpus, memory, ..RoleSpec::default() };
    let part = Part::new(&program.to_string(), vec![role], limit, (run * 1000.0) as u64);
    let known = |id: f64| if id < 0.0 { String::new() } else { id.to_string() };
    Ok((
        number as i64,
        TraceJob::single(&known(user), &known(queue), (submit * 1000.0) as i64, part),
    ))
}
