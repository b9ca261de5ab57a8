//! `sacct`: lists jobs, whether or not they have ended.

mod fields;

use std::{collections::BTreeSet, ffi::OsString, time::SystemTime};

use remuda_common::{
    api::slurm::{JobQuery, MAX_ROWS, SlurmState},
    base::{
        text::joined,
        time::{TimeZone, Timestamp},
    },
};
use remuda_submit::sbatch::{Direction, moment};

use self::fields::{FIELDS, Record, WITH_DETAILS, accounted_state};
use crate::{
    failure::{Failure, Outcome, print},
    format::{Format, Style},
    frontend::Frontend,
    jobs::{self, Entry, Filter, Named},
    options::{Grammar, Options, flag, value},
    text::{UNITS, Unit},
};

const DEFAULT_FORMAT: &str = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode";
const BRIEF_FORMAT: &str = "JobID,State,ExitCode";
const ERROR_PREFIX: &str = "sacct: error: Problem talking to the database: ";
const EPOCH: Timestamp = Timestamp::from_millis(0);

const GRAMMAR: Grammar = Grammar {
    command: "sacct",
    usage: "[OPTION...]",
    supported: &[
        value("account", Some('A')),
        // There is one cluster, so the next three change nothing in Slurm either.
        flag("allclusters", Some('L')),
        flag("federation", None),
        flag("local", None),
        flag("allocations", Some('X')),
        flag("allusers", Some('a')),
        flag("array", None),
        flag("brief", Some('b')),
        value("clusters", Some('M')),
        value("delimiter", None),
        value("endtime", Some('E')),
        value("format", Some('o')),
        flag("help", Some('h')),
        flag("helpformat", Some('e')),
        value("jobs", Some('j')),
        value("name", None),
        flag("noconvert", None),
        value("nodelist", Some('N')),
        flag("noheader", Some('n')),
        flag("parsable", Some('p')),
        flag("parsable2", Some('P')),
        value("partition", Some('r')),
        value("qos", Some('q')),
        value("starttime", Some('S')),
        value("state", Some('s')),
        value("units", None),
        value("user", Some('u')),
    ],
    refused: &[
        value("associations", Some('x')),
        flag("batch-script", Some('B')),
        flag("completion", Some('c')),
        value("constraints", Some('C')),
        flag("duplicates", Some('D')),
        flag("env-vars", None),
        value("file", Some('f')),
        value("flags", Some('F')),
        value("group", Some('g')),
        flag("json", None),
        flag("long", Some('l')),
        value("ncpus", Some('I')),
        value("nnodes", Some('i')),
        value("reason", Some('R')),
        value("timelimit-max", Some('K')),
        value("timelimit-min", Some('k')),
        flag("truncate", Some('T')),
        flag("verbose", Some('v')),
        value("wckeys", Some('W')),
        flag("yaml", None),
    ],
    aliases: &[
        ("accounts", "account"),
        ("cluster", "clusters"),
        ("fields", "format"),
        ("uid", "user"),
    ],
    variables: &[("SACCT_FORMAT", "format"), ("SLURM_CLUSTERS", "clusters")],
};

fn read_format(options: &Options) -> Outcome<Format<'static, Record>> {
    let items = match options.last_of(&["format", "brief"]).map(|option| option.name) {
        Some("format") => options.list("format"),
        Some(_) => BRIEF_FORMAT.split(',').collect(),
        None => DEFAULT_FORMAT.split(',').collect(),
    };
    Format::of_prefixes(items, FIELDS)
        .map_err(|name| options.error(format!("Invalid field requested: \"{name}\"")))
}

fn read_unit(options: &Options) -> Outcome<Unit> {
    match options.value("units") {
        Some(text) => {
            let position = UNITS.iter().position(|unit| text.to_uppercase().starts_with(*unit));
            position
                .map(Unit::Fixed)
                .ok_or_else(|| options.error(format!("Invalid unit type '{text}'")))
        }
        None if options.has("noconvert") => Ok(Unit::MEBIBYTES),
        None => Ok(Unit::Fitting),
    }
}

/// The time in which a job must have been in the queue, or in one of the states that are asked for.
#[derive(Clone, Copy)]
struct Window {
    from: Timestamp,
    /// `None` for now, by the cluster's clock.
    until: Option<Timestamp>,
}

impl Window {
    /// The defaults depend on whether jobs and states are named, as in Slurm.
    fn read(options: &Options) -> Outcome<Self> {
        let now = SystemTime::now().into();
        let zone = TimeZone::system();
        let parse = |text: &str| {
            moment(text, now, &zone, Direction::Past).map_err(|error| {
                Failure::new(format!("Invalid time specification (pos=0): {text}")).because(error)
            })
        };
        let start = options.value("starttime").map(parse).transpose()?;
        let end = options.value("endtime").map(parse).transpose()?;
        let from = match start {
            Some(start) => start,
            None if options.has("jobs") => EPOCH,
            None if options.has("state") => now,
            None => parse("today")?,
        };
        if end.is_some_and(|end| end < from) && start.is_some() {
            return Err(options.error("Start time requested is after end time"));
        }
        let until = if options.has("state") { end.or(start) } else { end };
        Ok(Self { from, until: until.filter(|until| *until != now) })
    }

    /// Whether a span of time, which may not have ended, overlaps the window.
    fn overlaps(self, start: Timestamp, end: Option<Timestamp>) -> bool {
        self.until.is_none_or(|until| start <= until) && end.is_none_or(|end| end >= self.from)
    }

    fn has_in_state(self, entry: &Entry, state: SlurmState) -> bool {
        match state {
            SlurmState::Pending => self.overlaps(entry.job.submitted_at, entry.started_at()),
            SlurmState::Running => {
                entry.run().is_some_and(|run| self.overlaps(run.started_at, entry.ended_at()))
            }
            _ => {
                accounted_state(entry) == state
                    && entry.ended_at().is_some_and(|end| self.overlaps(end, Some(end)))
            }
        }
    }
}

/// The jobs of `--jobs`, and which of their lines are wanted.
struct Wanted<'a> {
    named: Named,
    /// The ids that are given with no step.
    whole: BTreeSet<&'a str>,
    /// The ids that are given with `.batch`.
    batch_steps: BTreeSet<&'a str>,
    names_steps: bool,
}

impl<'a> Wanted<'a> {
    fn read(options: &'a Options) -> Outcome<Self> {
        let mut ids = Vec::new();
        let mut whole = BTreeSet::new();
        let mut batch_steps = BTreeSet::new();
        for word in options.list("jobs") {
            let (id, step) = word.split_once('.').unwrap_or((word, ""));
            ids.push(id);
            match step {
                "" => whole.insert(id),
                "batch" => batch_steps.insert(id),
                // The steps of `srun` are not recorded.
                _ => false,
            };
        }
        let named = Named::read(ids).map_err(|word| {
            Failure::new(format!("sacct: fatal: Bad job/step specified: {word}"))
        })?;
        let names_steps = options.list("jobs").iter().any(|word| word.contains('.'));
        Ok(Self { named, whole, batch_steps, names_steps })
    }

    fn has(&self, record: &Record) -> bool {
        if !self.names_steps {
            return true;
        }
        let id = record.entry.id();
        let spellings = [id.to_string(), id.number(), id.job.to_string()];
        let is_in = |ids: &BTreeSet<&str>| spellings.iter().any(|id| ids.contains(id.as_str()));
        is_in(&self.whole) || (record.is_batch_step && is_in(&self.batch_steps))
    }
}

pub async fn run(frontend: &impl Frontend, words: &[OsString]) -> Outcome {
    let options = GRAMMAR.read(words)?;
    if options.has("helpformat") {
        return print(joined(FIELDS.iter().map(|field| field.name), "\n"));
    }
    if !options.operands.is_empty() {
        return Err(options.error(format!("Unknown arguments:\n {}", options.operands.join("\n "))));
    }
    let format = read_format(&options)?;
    let unit = read_unit(&options)?;
    let window = Window::read(&options)?;
    let filter = Filter::of(&options)?;
    let mut wanted = Wanted::read(&options)?;
    let states = jobs::read_states(&options.list("state")).map_err(|word| {
        Failure::new(format!("sacct: fatal: unrecognized job state value '{word}'"))
    })?;
    let has_all_users = options.has("allusers") || options.value("user") == Some("-1");
    let users =
        if has_all_users { Vec::new() } else { options.users("user", "Invalid user id")? };
    let query = JobQuery {
        only_own: users.is_empty() && !has_all_users && !options.has("jobs"),
        users,
        names: options.list("name").into_iter().map(str::to_owned).collect(),
        ended_since: Some(window.from),
        with_details: format.has(WITH_DETAILS),
        ..JobQuery::default()
    };

    let client = jobs::connect(frontend, ERROR_PREFIX)?;
    let mut entries = jobs::load(&client, query, &mut wanted.named, ERROR_PREFIX).await?;
    entries.retain(|entry| {
        let is_in_window = if options.has("state") {
            states.iter().any(|state| window.has_in_state(entry, *state))
        } else {
            window.overlaps(entry.job.submitted_at, entry.ended_at())
        };
        is_in_window && filter.selects(entry)
    });
    if options.has("array") {
        entries = jobs::one_for_each_task(entries)
            .ok_or_else(|| options.error(format!("--array lists at most {MAX_ROWS} tasks")))?;
    }
    let mut records = Vec::new();
    for entry in entries {
        let entry = Entry { unit, ..entry };
        let has_step = entry.job.is_batch && entry.run().is_some() && !options.has("allocations");
        let step = has_step.then(|| Record { entry: entry.clone(), is_batch_step: true });
        records.push(Record { entry, is_batch_step: false });
        records.extend(step);
    }
    records.retain(|record| wanted.has(record));
    let parsable = options.last_of(&["parsable", "parsable2"]).map(|option| option.name);
    let style = Style::of_accounting(parsable, options.value("delimiter"));
    format.print(&style, !options.has("noheader"), records)
}
