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
};

use crate::{
    Sizing, Skipped, Source, Trace,
    traces::{
        model::{Machine, Part, TraceJob},
        nodes::inventory,
        table::{Row, Table, Unusable, unusable},
    },
};

/// The fields that XDMoD asks for, with `--noheader`.
const XDMOD: &str = "jobid jobidraw cluster partition qos account group gid user uid submit eligible start end \
                     elapsed exitcode state nnodes ncpus reqcpus reqmem reqtres alloctres timelimit nodelist jobname";
const WHAT_TO_DUMP: &str = "make the dump with `sacct --allusers --allocations --parsable2 \
    --format=JobID,User,Partition,JobName,Submit,Start,Elapsed,Timelimit,NNodes,NCPUS,AllocTRES,NodeList`";
const CPU_COLUMNS: [&str; 3] = ["NCPUS", "AllocCPUS", "ReqCPUS"];
const NO_LIMIT: [&str; 4] = ["UNLIMITED", "INFINITE", "Partition_Limit", "INVALID"];
/// Real dumps hold overflowed sizes.
const MAX_MEMORY_PER_NODE: Bytes = Bytes::gib(64 * 1024);

pub(super) fn find(source: &Source) -> Option<Table<'_>> {
    let with_header = ["JobID", "JobIDRaw"].iter().find_map(|id| Table::find(source, &[id]));
    with_header.or_else(|| {
        let columns: Vec<&str> = XDMOD.split_whitespace().collect();
        let is_xdmod = |separator: u8| {
            source.text.lines().take(50).any(|line| {
                let cells: Vec<&str> = line.split(char::from(separator)).collect();
                cells.len() >= columns.len()
                    && [10, 14, 15].iter().all(|&at| cells[at].contains(':'))
            })
        };
        let separator =
            [b'|', b';', b'\t', b','].into_iter().find(|separator| is_xdmod(*separator))?;
        Some(Table::without_header(source, separator, &columns))
    })
}

/// `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`.
fn duration(text: &str) -> Option<Seconds> {
    let (days, clock) =
        text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
    let fields: Vec<u64> = clock
        .split(':')
        .map(|f| f.split('.').next()?.parse::<u32>().ok().map(u64::from))
        .collect::<Option<_>>()?;
    let sizes: &[u64] = match (days, fields.len()) {
        (_, 4..) => return None,
        (None, 1 | 2) => &[60, 1],
        _ => &[3600, 60, 1],
    };
    let days = u64::from(days.map_or(Some(0), |days| days.parse::<u32>().ok())?);
    Some(Seconds(
        days * 86_400 + fields.iter().zip(sizes).map(|(count, size)| count * size).sum::<u64>(),
    ))
}

/// Slurm pads its fields. `1:30` is a spreadsheet's work, and may be hours and minutes.
fn duration_in(row: &Row<'_>, column: &str) -> Result<Seconds, Unusable> {
    let text = row.text(column);
    if text.len() == 4 && text.find(':') == Some(1) {
        let fault = format!("`{text}` in `{column}` could be hours or minutes");
        return Err(Unusable::File(
            UserError::new(fault).hint("save it with hours, minutes and seconds"),
        ));
    }
    duration(text).map_or_else(|| unusable(&format!("`{column}` is not a duration")), Ok)
}

/// Megabytes, unless it has a unit.
fn size(text: &str) -> Option<Bytes> {
    text.parse().or_else(|_| format!("{text}M").parse()).ok()
}

/// One count out of `cpu=12,gres/gpu=2,gres/gpu:a100=2,mem=31000M`. A typed count repeats the plain one.
fn tres<'a>(row: &'a Row<'_>, name: &str) -> Option<&'a str> {
    ["AllocTRES", "ReqTRES"].iter().find_map(|column| {
        let counts = || row.text(column).split(',').filter_map(|count| count.split_once('='));
        let plain = counts().find(|(key, _)| key.eq_ignore_ascii_case(name));
        plain
            .or_else(|| counts().find(|(key, _)| key.split(':').next() == Some(name)))
            .map(|(_, value)| value)
    })
}

/// What a job holds on each of its nodes.
#[derive(Default, Clone, Copy)]
struct Share {
    cpus: Cpus,
    memory: Bytes,
    gpus: u64,
}

fn share(row: &Row<'_>) -> Result<(u64, Share), Unusable> {
    let from_tres =
        |name| tres(row, name).and_then(|count| count.parse::<u32>().ok()).map(u64::from);
    let count = |columns: &[&str], name| match (from_tres(name), row.first_of(columns)) {
        (Some(count), _) => Ok(count),
        (None, Some(column)) => row.count(column),
        (None, None) => Ok(1),
    };
    let nodes = count(&["NNodes", "AllocNodes"], "node")?.max(1);
    let cpus = count(&CPU_COLUMNS, "cpu")?.div_ceil(nodes).clamp(1, limits::CPUS.0 / 1000);
    let of_gres = || {
        let gres = row
            .text(row.first_of(&["AllocGRES", "ReqGRES"])?)
            .split(',')
            .find(|gres| gres.starts_with("gpu"))?;
        Some(gres.rsplit(':').next()?.parse::<u32>().unwrap_or(1).into())
    };
    let gpus = from_tres("gres/gpu").map(|all| all.div_ceil(nodes)).or_else(of_gres).unwrap_or(0);
    let asked = row.text("ReqMem");
    let memory = tres(row, "mem").and_then(size).map(|all| all.share(1, nodes)).or_else(|| {
        match asked.strip_suffix('c') {
            Some(each) => Some(size(each)?.share(cpus, 1)),
            None => size(asked.trim_end_matches('n')),
        }
    });
    let memory = memory
        .filter(|memory| *memory <= MAX_MEMORY_PER_NODE)
        .unwrap_or_default()
        .max(limits::MIN_MEMORY);
    Ok((nodes, Share { cpus: Cpus::whole(cpus), memory, gpus }))
}

/// When, and on which nodes, a job really ran.
struct Ran {
    nodes: Vec<NodeName>,
    from_ms: i64,
    for_ms: u64,
    share: Share,
}

fn job(table: &Table<'_>, row: &Row<'_>) -> Result<(TraceJob, Ran), Unusable> {
    if row.text(row.first_of(&["JobID"]).unwrap_or("JobIDRaw")).contains('.') {
        return unusable("it is a step of a job");
    }
    let never = ["", "unknown", "none"].contains(&row.text("Start").to_lowercase().as_str());
    if (never && table.has("Start")) || row.text("NodeList").eq_ignore_ascii_case("None assigned") {
        return unusable("it never started");
    }
    let submit_ms = row.moment("Submit")?;
    let from_ms = if never { submit_ms } else { row.moment("Start")? };
    let for_ms = match row.first_of(&["ElapsedRaw", "Elapsed"]) {
        Some("Elapsed") => duration_in(row, "Elapsed")?.0 * 1000,
        Some(raw) => row.count(raw)? * 1000,
        None => (row.moment("End")? - from_ms)
            .try_into()
            .or_else(|_| unusable("it ends before it starts"))?,
    };
    let limit = row
        .first_of(&["Timelimit", "TimelimitRaw"])
        .filter(|column| !NO_LIMIT.iter().any(|word| word.eq_ignore_ascii_case(row.text(column))))
        .map(|column| duration_in(row, column))
        .transpose()?;
    let (nodes, share) = share(row)?;
    let role = RoleSpec {
        replicas: nodes.try_into().unwrap_or(u32::MAX),
        one_per_node: true,
        gpus: Gpus::whole(share.gpus),
        cpus: Some(share.cpus),
        memory: Some(share.memory),
        ..RoleSpec::default()
    };
    let limit = limit.filter(|limit| (Seconds(1)..=limits::TIME).contains(limit));
    let part = Part::new(row.text("JobName"), vec![role], limit, for_ms);
    let queue = row.text(row.first_of(&["Partition"]).unwrap_or("Account"));
    let nodes = hostlist::expand(&row.text("NodeList").replace('.', "-")).unwrap_or_default();
    Ok((
        TraceJob::single(row.text("User"), queue, submit_ms, part),
        Ran { nodes, from_ms, for_ms, share },
    ))
}

/// A dump has no list of nodes, so each is taken to be as large as the most that it ever held.
fn machines(runs: &[Ran]) -> Vec<Machine> {
    let mut changes: BTreeMap<&NodeName, Vec<(i64, bool, Share)>> = BTreeMap::new();
    for ran in runs {
        let until = ran.from_ms + ran.for_ms.max(1).cast_signed();
        for node in &ran.nodes {
            changes
                .entry(node)
                .or_default()
                .extend([(ran.from_ms, true, ran.share), (until, false, ran.share)]);
        }
    }
    let machines = changes.into_iter().map(|(name, mut changes)| {
        changes.sort_by_key(|(at, starts, _)| (*at, *starts));
        let mut held = [0i64; 3];
        let mut most = [0i64; 3];
        for (_, starts, share) in changes {
            for (kind, amount) in [share.cpus.0, share.memory.0, share.gpus].into_iter().enumerate()
            {
                held[kind] =
                    held[kind].saturating_add(if starts { 1 } else { -1 } * amount.cast_signed());
                most[kind] = most[kind].max(held[kind]);
            }
        }
        let [cpus, memory, gpus] = most.map(i64::unsigned_abs);
        (name.clone(), inventory(Cpus(cpus), Bytes(memory), gpus, ""))
    });
    machines.collect()
}

pub(super) fn read(table: &Table<'_>, sizing: &Sizing) -> Result<Trace, UserError> {
    let has_any = |columns: &[&str]| columns.iter().any(|column| table.has(column));
    table.require(&["Submit"]).map_err(|error| error.hint(WHAT_TO_DUMP))?;
    table.refuse_day_numbers("Submit")?;
    if !has_any(&["Elapsed", "ElapsedRaw", "End"])
        || !(has_any(&CPU_COLUMNS) || has_any(&["AllocTRES", "ReqTRES"]))
    {
        return Err(UserError::new(
            "the dump does not say how long its jobs ran, or on how many CPUs",
        )
        .hint(WHAT_TO_DUMP));
    }
    let mut skipped = Skipped::default();
    let (jobs, runs): (Vec<_>, Vec<_>) =
        table.read(&mut skipped, |row| job(table, row))?.into_iter().unzip();
    let own = machines(&runs);
    let sizes = own.iter().map(|(_, node)| Share {
        cpus: node.cpus,
        memory: node.memory,
        gpus: node.gpus.len() as u64,
    });
    let most =
        sizes.chain(runs.iter().map(|ran| ran.share)).fold(Share::default(), |most, one| Share {
            cpus: most.cpus.max(one.cpus),
            memory: most.memory.max(one.memory),
            gpus: most.gpus.max(one.gpus),
        });
    let note = match sizing.nodes {
        None => format!(
            "the cluster is the {} in the dump, each as large as the most that it held",
            counted(own.len(), "node")
        ),
        Some(_) => format!(
            "unless stated, a node is as large as the largest in the dump: {} CPUs, {}, {}",
            most.cpus,
            most.memory,
            counted(most.gpus, "GPU")
        ),
    };
    let pools =
        sizing.pools(own, &inventory(most.cpus, most.memory, most.gpus, ""), &mut skipped)?;
    Ok(Trace { jobs, pools, skipped, notes: vec![note] })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurms_six_forms_of_a_duration() {
        let forms = ["5", "4:00", "1:02:03", "2-12", "2-12:30", "2-12:30:01"].map(duration);
        assert_eq!(
            forms,
            [300, 240, 3723, 216_000, 217_800, 217_801].map(|seconds| Some(Seconds(seconds)))
        );
        assert_eq!(["UNLIMITED", "", "1:2:3:4"].map(duration), [None; 3]);
    }
}
