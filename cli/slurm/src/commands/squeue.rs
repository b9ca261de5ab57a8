//! `squeue`: lists the jobs in the queue.

use std::{
    cmp::Reverse,
    ffi::OsString,
    time::{Duration, SystemTime},
};

use remuda_client::Client;
use remuda_common::{
    api::slurm::{JobQuery, MAX_ROWS, SlurmState},
    base::{time::Timestamp, units::Seconds},
    job::slurm::CLUSTER_NAME,
};
use remuda_wire::slurm::getopt::{Given, Syntax, Takes};

use crate::{
    failure::{Failure, INVALID_JOB_ID, Outcome, print},
    format::{Field, Format, Style},
    frontend::Frontend,
    job_fields::{self, FIELDS, WITH_DETAILS},
    jobs::{self, Entry, Filter, LOAD_JOBS_ERROR, Named},
    options::{Grammar, Options, flag, items, value},
    text::{self, Unit},
};

const DEFAULT_FORMAT: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG_FORMAT: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";
const DEFAULT_ORDER: &str = "P,t,-p";

const GRAMMAR: Grammar = Grammar {
    command: "squeue",
    usage: "[OPTION...]",
    supported: &[
        value("account", Some('A')),
        // No partition is hidden, and there is one cluster, so the next four change nothing in Slurm either.
        flag("all", Some('a')),
        flag("federation", None),
        flag("hide", None),
        flag("local", None),
        flag("array", Some('r')),
        value("clusters", Some('M')),
        value("format", Some('o')),
        value("Format", Some('O')),
        value("iterate", Some('i')),
        Syntax { long: "jobs", short: Some('j'), takes: Takes::JoinedValue },
        flag("long", Some('l')),
        flag("me", None),
        value("name", Some('n')),
        flag("noconvert", None),
        value("nodelist", Some('w')),
        flag("noheader", Some('h')),
        flag("only-job-state", None),
        value("partition", Some('p')),
        value("qos", Some('q')),
        value("reservation", Some('R')),
        value("sort", Some('S')),
        value("states", Some('t')),
        value("user", Some('u')),
    ],
    refused: &[
        flag("array-unique", None),
        flag("json", None),
        value("licenses", Some('L')),
        flag("priority", Some('P')),
        flag("sibling", None),
        flag("start", None),
        Syntax { long: "steps", short: Some('s'), takes: Takes::JoinedValue },
        flag("verbose", Some('v')),
        flag("yaml", None),
    ],
    aliases: &[
        ("accounts", "account"),
        ("cluster", "clusters"),
        ("nodes", "nodelist"),
        ("partitions", "partition"),
        ("users", "user"),
    ],
    variables: &[
        ("SLURM_CLUSTERS", "clusters"),
        ("SQUEUE_ACCOUNT", "account"),
        ("SQUEUE_ARRAY", "array"),
        ("SQUEUE_FORMAT", "format"),
        ("SQUEUE_FORMAT2", "Format"),
        ("SQUEUE_NAMES", "name"),
        ("SQUEUE_PARTITION", "partition"),
        ("SQUEUE_QOS", "qos"),
        ("SQUEUE_SORT", "sort"),
        ("SQUEUE_STATES", "states"),
        ("SQUEUE_USERS", "user"),
    ],
};

fn read_format(options: &Options) -> Outcome<Format<'static, Entry>> {
    let format = match options.last_of(&["format", "Format", "long"]) {
        Some(Given { name: "format", value }) => Format::of_letters(value, FIELDS),
        Some(Given { name: "Format", value }) => Format::of_names(value, FIELDS),
        Some(_) => Format::of_letters(LONG_FORMAT, FIELDS),
        None => Format::of_letters(DEFAULT_FORMAT, FIELDS),
    };
    format.map_err(|part| options.error(format!("Invalid job format specification: {part}")))
}

/// One key of `--sort`.
struct SortKey {
    field: &'static Field<Entry>,
    is_descending: bool,
}

/// What a field sorts by.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum SortValue {
    Number(i128),
    Text(String),
}

impl SortKey {
    fn read_all(options: &Options) -> Outcome<Vec<Self>> {
        let mut keys = Vec::new();
        let mut is_descending = false;
        for letter in options.value("sort").unwrap_or(DEFAULT_ORDER).chars() {
            if ",+-".contains(letter) {
                is_descending = letter == '-';
                continue;
            }
            let field = FIELDS.iter().find(|field| field.letter == Some(letter));
            let field = field
                .ok_or_else(|| options.error(format!("Invalid sort specification: {letter}")))?;
            keys.push(Self { field, is_descending: std::mem::take(&mut is_descending) });
        }
        Ok(keys)
    }

    fn value(&self, entry: &Entry) -> SortValue {
        let of_span =
            |span: Option<Seconds>| SortValue::Number(span.map_or(i128::MAX, |span| span.0.into()));
        let of_time = |time: Option<Timestamp>| {
            SortValue::Number(time.map_or(i128::MAX, |time| time.millis().into()))
        };
        match self.field.name {
            "JobArrayID" => {
                let (job, task) = entry.position();
                SortValue::Number(i128::from(job.0) << 32 | i128::from(task))
            }
            "Priority" => SortValue::Number(job_fields::priority(entry).into()),
            "MinMemory" => SortValue::Number(
                (entry.size().memory.0 / u64::from(entry.size().nodes.max(1))).into(),
            ),
            "TimeUsed" => of_span(Some(entry.elapsed())),
            "TimeLimit" => of_span(entry.job.time_limit),
            "TimeLeft" => of_span(job_fields::time_left(entry)),
            "SubmitTime" => of_time(Some(entry.job.submitted_at)),
            "StartTime" => of_time(entry.started_at()),
            "EndTime" => of_time(job_fields::end_time(entry)),
            _ => {
                let text = (self.field.value)(entry);
                text.parse().map_or(SortValue::Text(text), SortValue::Number)
            }
        }
    }
}

/// The sorts are stable, so the first key, which is applied last, counts most.
fn sort(entries: &mut [Entry], keys: &[SortKey]) {
    for key in keys.iter().rev() {
        if key.is_descending {
            entries.sort_by_cached_key(|entry| Reverse(key.value(entry)));
        } else {
            entries.sort_by_cached_key(|entry| key.value(entry));
        }
    }
}

/// `-j` takes its list from the next word too.
fn read_ids(options: &Options) -> Outcome<Named> {
    let mut words = options.list("jobs");
    let mut operands = options.operands.iter();
    if options.has("jobs") {
        words.extend(operands.next().into_iter().flat_map(|list| items(list)));
    }
    if let Some(word) = operands.next() {
        return Err(options.error(format!("Unrecognized option: {word}")));
    }
    Named::read(words).map_err(|word| options.error(format!("Invalid job id: {word}")))
}

/// Everything that a command line asks for.
struct Listing<'a> {
    options: &'a Options,
    format: Format<'static, Entry>,
    order: Vec<SortKey>,
    named: Named,
    filter: Filter<'a>,
    states: Vec<SlurmState>,
    query: JobQuery,
}

impl<'a> Listing<'a> {
    fn read(options: &'a Options) -> Outcome<Self> {
        let format = read_format(options)?;
        let order = SortKey::read_all(options)?;
        let mut states = jobs::read_states(&options.list("states"))
            .map_err(|word| options.error(format!("Invalid job state specified: {word}")))?;
        if !options.has("states") {
            states.extend(SlurmState::ALL.iter().filter(|state| !state.is_final()));
        }
        // In Slurm, a job whose nodes are being set up has the base state of a running one.
        if states.contains(&SlurmState::Running) {
            states.push(SlurmState::Configuring);
        }
        let query = JobQuery {
            users: options.users("user", "Invalid user")?,
            only_own: options.has("me"),
            names: options.list("name").into_iter().map(str::to_owned).collect(),
            with_details: format.has(WITH_DETAILS)
                || order.iter().any(|key| WITH_DETAILS.contains(&key.field.name)),
            ..JobQuery::default()
        };
        Ok(Self {
            options,
            format,
            order,
            named: read_ids(options)?,
            filter: Filter::of(options)?,
            states,
            query,
        })
    }

    async fn print(&mut self, client: &Client) -> Outcome {
        let options = self.options;
        let mut query = self.query.clone();
        // Only a lone job that nobody has heard of lately is an error.
        let is_lone = self.named.jobs.len() == 1
            && query.users.is_empty()
            && query.names.is_empty()
            && !query.only_own;
        if is_lone || self.states.iter().any(|state| state.is_final()) {
            query.ended_since = Some(jobs::lately());
        }
        let mut entries = jobs::load(client, query, &mut self.named, LOAD_JOBS_ERROR).await?;
        let is_whole_job = self.named.jobs.values().all(Option::is_none);
        if is_lone && is_whole_job && entries.is_empty() {
            return Err(Failure::new(format!("{LOAD_JOBS_ERROR}{INVALID_JOB_ID}")));
        }
        entries
            .retain(|entry| self.states.contains(&entry.row.state) && self.filter.selects(entry));
        if options.has("array") {
            entries = jobs::one_for_each_task(entries)
                .ok_or_else(|| options.error(format!("--array lists at most {MAX_ROWS} tasks")))?;
        }
        if options.has("noconvert") {
            for entry in &mut entries {
                entry.unit = Unit::MEBIBYTES;
            }
        }
        sort(&mut entries, &self.order);

        let has_header = !options.has("noheader");
        if has_header && (options.has("long") || options.has("iterate")) {
            print(text::date_line(SystemTime::now().into()))?;
        }
        if has_header && options.has("clusters") {
            print(format_args!("CLUSTER: {CLUSTER_NAME}"))?;
        }
        self.format.print(&Style::Queue, has_header, entries)
    }
}

pub async fn run(frontend: &impl Frontend, words: &[OsString]) -> Outcome {
    let options = GRAMMAR.read(words)?;
    let mut listing = Listing::read(&options)?;
    let read_pause = |text: &str| {
        let seconds = text.parse::<u32>().ok().filter(|seconds| *seconds > 0);
        seconds.ok_or_else(|| options.error(format!("--iterate={text}")))
    };
    let pause = options.value("iterate").map(read_pause).transpose()?;
    let client = jobs::connect(frontend, LOAD_JOBS_ERROR)?;
    loop {
        listing.print(&client).await?;
        let Some(seconds) = pause else { return Ok(()) };
        print("")?;
        tokio::time::sleep(Duration::from_secs(seconds.into())).await;
    }
}
