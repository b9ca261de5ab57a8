//! Workloads generated from the SYNTH files of Hadoop's Scheduler Load Simulator.

use std::{cell::RefCell, collections::BTreeSet};

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use remuda_common::{
    base::{
        error::{UserError, excerpt, quoted},
        units::{Bytes, Cpus, Gpus},
    },
    job::spec::RoleSpec,
    node::inventory::RACK,
};
use serde::Serialize;

use crate::{
    Sizing, Skipped, Source, Trace,
    traces::{
        model::{MAX_ROWS, Part, TraceJob},
        nodes::{copies, inventory},
        sample::{Object, Sample, Weighted},
    },
};

const MAX_FILE: Bytes = Bytes::mib(1);
const DEEPEST: usize = 64;
/// The size of a node in Hadoop's simulator.
const NODE: (Cpus, Bytes) = (Cpus::whole(10), Bytes::mib(10_240));
const MIN_MEMORY_MB: u64 = 1024;

#[derive(Debug, PartialEq, Serialize)]
pub struct Workload {
    pub nodes: u64,
    pub racks: u64,
    pub seed: u64,
    pub jobs: Vec<Job>,
    /// Hadoop ignores these too.
    pub unknown_keys: Vec<String>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Job {
    pub name: String,
    pub class: String,
    pub user: String,
    pub queue: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub params: serde_json::Value,
    pub submit_ms: u64,
    pub duration_ms: u64,
    pub deadline_ms: Option<u64>,
    pub total_task_time_ms: u64,
    pub tasks: Vec<Task>,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Task {
    #[serde(rename = "type")]
    pub kind: String,
    /// As in YARN, a lower number goes first.
    pub priority: u64,
    pub execution_type: String,
    pub time_ms: u64,
    pub memory_mb: u64,
    pub vcores: u64,
    pub gpus: Gpus,
}

struct TaskKind {
    /// With the fields that are not drawn.
    template: Task,
    count: Sample,
    time: Sample,
    memory: Sample,
    vcores: Sample,
    gpus: Sample,
}

struct Class {
    name: String,
    user: String,
    kind: String,
    params: serde_json::Value,
    duration: Sample,
    reservation: Sample,
    deadline_factor: Sample,
    tasks: Vec<TaskKind>,
}

struct Queue {
    name: String,
    classes: Weighted<Class>,
    /// From and until, in seconds.
    arrivals: Weighted<(u64, u64)>,
}

fn one_of(object: &Object<'_>, key: &str, words: [&str; 2]) -> Result<String, UserError> {
    let text = object.text(key, words[0]);
    let word = words.iter().find(|word| word.eq_ignore_ascii_case(&text)).map(ToString::to_string);
    word.ok_or_else(|| {
        object.fault(key, &format!("{} is neither {} nor {}", quoted(&text), words[0], words[1]))
    })
}

fn template(
    object: &Object<'_>,
    kind: String,
    priority: u64,
    execution_key: &str,
) -> Result<Task, UserError> {
    let execution_type = one_of(object, execution_key, ["GUARANTEED", "OPPORTUNISTIC"])?;
    Ok(Task { kind, priority, execution_type, time_ms: 0, memory_mb: 0, vcores: 0, gpus: Gpus(0) })
}

impl TaskKind {
    fn listed(task: &Object<'_>) -> Result<Self, UserError> {
        Ok(Self {
            template: template(
                task,
                task.text("type", "task").to_lowercase(),
                task.number("priority")? as u64,
                "execution_type",
            )?,
            count: task.sample("count")?,
            time: task.sample("time")?,
            memory: task.sample("max_memory")?,
            vcores: task.sample("max_vcores")?,
            gpus: task.get("gpus").map_or(Ok(Sample::Constant(0.0)), |_| task.sample("gpus"))?,
        })
    }

    fn legacy(class: &Object<'_>, kind: &str, priority: u64) -> Result<Self, UserError> {
        Ok(Self {
            template: template(
                class,
                kind.to_owned(),
                priority,
                &format!("{kind}_execution_type"),
            )?,
            count: class.pair(&format!("{}tasks", &kind[..1]))?,
            time: class.pair(&format!("{}time", &kind[..1]))?,
            memory: class.pair(&format!("{kind}_max_memory"))?,
            vcores: class.pair(&format!("{kind}_max_vcores"))?,
            gpus: Sample::Constant(0.0),
        })
    }

    /// Its size is drawn once, and its time for each task.
    fn draw(&self, random: &mut Pcg64, most: usize) -> Option<Vec<Task>> {
        let count =
            usize::try_from(self.count.draw_whole(random)).ok().filter(|count| *count <= most)?;
        let memory_mb = self.memory.draw_whole(random).max(MIN_MEMORY_MB);
        let vcores = self.vcores.draw_whole(random).max(1);
        let gpus = self.gpus.draw(random);
        let gpus = Gpus::from_count(if gpus > 1.0 { gpus.round() } else { gpus });
        let task = |_| Task {
            time_ms: self.time.draw_whole(random),
            memory_mb,
            vcores,
            gpus,
            ..self.template.clone()
        };
        Some((0..count).map(task).collect())
    }
}

impl Class {
    fn read(class: &Object<'_>) -> Result<Self, UserError> {
        let (duration, reservation, deadline_factor, tasks) = match class.get("tasks") {
            Some(_) => (
                class.sample("duration")?,
                class.sample("reservation")?,
                class.sample("deadline_factor")?,
                class.objects("tasks")?.iter().map(TaskKind::listed).collect::<Result<_, _>>()?,
            ),
            None if class.get("mtasks_avg").is_none() => {
                return Err(class.fault("", "has neither `tasks` nor `mtasks_avg`"));
            }
            None => (
                class.pair("dur")?,
                Sample::Constant(class.number("chance_of_reservation")?),
                class.pair("deadline_factor")?,
                vec![TaskKind::legacy(class, "map", 20)?, TaskKind::legacy(class, "reduce", 10)?],
            ),
        };
        let name = excerpt(&class.text("class_name", "class"), 100);
        let user = class.text("user_name", "user");
        let kind = one_of(class, "type", ["mapreduce", "stream"])?;
        let params = class.get("params").cloned().unwrap_or_default();
        Ok(Self { name, user, kind, params, duration, reservation, deadline_factor, tasks })
    }
}

impl Queue {
    fn read(workload: &Object<'_>) -> Result<Self, UserError> {
        let classes = workload.objects("job_classes")?;
        let classes =
            classes.iter().map(|class| Ok((Class::read(class)?, class.number("class_weight")?)));
        let buckets = workload.objects("time_distribution")?;
        let buckets = buckets
            .iter()
            .map(|bucket| Ok((bucket.number("time")?.min(1e12) as u64, bucket.number("weight")?)));
        let mut buckets = buckets.collect::<Result<Vec<_>, UserError>>()?;
        buckets.sort_by_key(|(time, _)| *time);
        let ends = buckets.iter().skip(1).map(|(time, _)| *time).chain([0]);
        let arrivals = buckets
            .iter()
            .zip(ends)
            .map(|(&(from, weight), until)| ((from, until.max(from + 1)), weight));
        Ok(Self {
            name: workload.text("queue_name", &workload.text("workload_name", "default")),
            classes: Weighted::new(
                workload,
                "job_classes",
                classes.collect::<Result<_, UserError>>()?,
            )?,
            arrivals: Weighted::new(workload, "time_distribution", arrivals.collect())?,
        })
    }

    fn draw(&self, random: &mut Pcg64, most_tasks: usize) -> Option<Job> {
        let &(from, until) = self.arrivals.draw(random);
        let submit_ms = random.random_range(from..until) * 1000;
        let class = self.classes.draw(random);
        let duration_ms = class.duration.draw_whole(random) * 1000;
        let has_deadline = random.random::<f64>() < class.reservation.draw(random);
        let allowed_ms =
            (class.deadline_factor.draw(random) * duration_ms as f64).ceil().min(1e15) as u64;
        let mut tasks: Vec<Task> = Vec::new();
        for kind in &class.tasks {
            tasks.extend(kind.draw(random, most_tasks - tasks.len())?);
        }
        Some(Job {
            name: String::new(),
            class: class.name.clone(),
            user: class.user.clone(),
            queue: self.name.clone(),
            kind: class.kind.clone(),
            params: class.params.clone(),
            submit_ms,
            duration_ms,
            deadline_ms: has_deadline.then_some(submit_ms + allowed_ms),
            total_task_time_ms: tasks.iter().map(|task| task.time_ms).sum(),
            tasks,
        })
    }
}

/// The example in Hadoop's own manual has comments and a trailing comma, so those are allowed.
fn parse(text: &str) -> Result<serde_json::Value, UserError> {
    let depths = text.bytes().scan(0usize, |depth, byte| {
        *depth = (*depth + usize::from(b"[{".contains(&byte)))
            .saturating_sub(b"]}".contains(&byte).into());
        Some(*depth)
    });
    if Bytes::of(text.len()) > MAX_FILE || depths.max() > Some(DEEPEST) {
        return Err(UserError::new(format!(
            "a SYNTH file is at most {MAX_FILE}, and {DEEPEST} levels deep"
        )));
    }
    json5::from_str(text).map_err(|error| UserError::new(format!("not valid JSON: {error}")))
}

impl Workload {
    /// The same file and seed give the same jobs, though not the ones that Hadoop would draw.
    pub fn generate(source: &Source, seed: Option<u64>) -> Result<Self, UserError> {
        Self::from_text(&source.text, seed).map_err(|error| error.at(&source.name))
    }

    fn from_text(text: &str, seed: Option<u64>) -> Result<Self, UserError> {
        let value = parse(text)?;
        let unread = RefCell::new(BTreeSet::new());
        let top = Object::new(String::new(), &value, &unread)?;
        let workloads = top.objects("workloads")?;
        let queues = workloads
            .iter()
            .map(|workload| Ok((Queue::read(workload)?, workload.number("workload_weight")?)));
        let queues = Weighted::new(&top, "workloads", queues.collect::<Result<_, UserError>>()?)?;
        let own_seed =
            top.get("rand_seed").and_then(serde_json::Value::as_i64).map(i64::cast_unsigned);
        let seed = seed
            .or(own_seed)
            .map_or_else(|| top.number("rand_seed").map(|seed| seed as u64), Ok)?;

        let too_many =
            || UserError::new(format!("the workload has more than {MAX_ROWS} jobs or tasks"));
        let count = Some(top.number("num_jobs")? as usize)
            .filter(|count| *count <= MAX_ROWS)
            .ok_or_else(too_many)?;
        if count == 0 {
            return Err(top.fault("num_jobs", "is missing, or 0"));
        }
        let mut random = Pcg64::seed_from_u64(seed);
        let mut jobs = Vec::new();
        let mut room = MAX_ROWS;
        for _ in 0..count {
            let job = queues.draw(&mut random).draw(&mut random, room).ok_or_else(too_many)?;
            room -= job.tasks.len();
            jobs.push(job);
        }
        jobs.sort_by_key(|job| job.submit_ms);
        for (job, number) in jobs.iter_mut().zip(0..) {
            job.name = format!("{}_{number:06}", job.class);
        }
        let nodes = top.number("num_nodes")? as u64;
        let racks = (nodes / (top.number("nodes_per_rack")? as u64).max(1)).max(1);
        Ok(Self { nodes, racks, seed, jobs, unknown_keys: unread.take().into_iter().collect() })
    }

    pub fn notes(&self) -> Vec<String> {
        self.unknown_keys
            .iter()
            .map(|key| format!("ignoring the unknown key {}", quoted(key)))
            .collect()
    }

    pub(crate) fn into_trace(self, sizing: &Sizing) -> Result<Trace, UserError> {
        let has_gpus = self.jobs.iter().flat_map(|job| &job.tasks).any(|task| task.gpus.0 > 0);
        let usual =
            inventory(NODE.0, NODE.1, if has_gpus { sizing.gpus_per_node() } else { 0 }, "");
        let mut skipped = Skipped::default();
        let notes = self.notes();
        let mut pools =
            sizing.pools(copies("node", self.nodes as usize, &usual)?, &usual, &mut skipped)?;
        for ((_, node), rack) in
            pools.iter_mut().flat_map(|pool| &mut pool.machines).zip((0..self.racks).cycle())
        {
            node.labels.insert(RACK.to_owned(), rack.to_string());
        }
        let (empty, jobs): (Vec<Job>, Vec<Job>) =
            self.jobs.into_iter().partition(|job| job.tasks.is_empty());
        for _ in empty.iter() {
            skipped.add("it drew no tasks", None);
        }
        let restarts = jobs
            .iter()
            .filter(|job| job.kind == "stream")
            .flat_map(|job| job.tasks.iter().map(|task| job.duration_ms / task.time_ms.max(1)));
        if restarts.fold(0, u64::saturating_add) > 10 * MAX_ROWS as u64 {
            return Err(UserError::new("its stream tasks would restart too often")
                .hint("a task's `time` is in milliseconds"));
        }
        Ok(Trace {
            jobs: jobs.into_iter().map(Job::into_trace_job).collect(),
            pools,
            skipped,
            notes,
        })
    }
}

impl Job {
    /// Tasks start one by one, as in YARN, so each is a job to the scheduler.
    fn into_trace_job(self) -> TraceJob {
        let is_stream = self.kind == "stream";
        let is_late = |task: &Task| !is_stream && task.kind == "reduce";
        let levels: BTreeSet<(bool, u64)> =
            self.tasks.iter().map(|task| (is_late(task), task.priority)).collect();
        let part = |task: &Task| {
            let cpus = Some(Cpus::whole(task.vcores));
            let memory = Some(Bytes::mib(task.memory_mb));
            let role = RoleSpec { gpus: task.gpus, cpus, memory, ..RoleSpec::default() };
            let mut part =
                Part::new(&format!("{} {}", self.class, task.kind), vec![role], None, task.time_ms);
            part.is_late = is_late(task);
            part.spec.opportunistic = task.execution_type == "OPPORTUNISTIC";
            part.spec.priority =
                -(levels.range((part.is_late, 0)..(part.is_late, task.priority)).take(999).count()
                    as i32);
            part
        };
        TraceJob {
            parts: self.tasks.iter().map(part).collect(),
            submit_ms: self.submit_ms.cast_signed(),
            deadline_ms: self.deadline_ms.map(u64::cast_signed),
            repeats_for_ms: is_stream.then_some(self.duration_ms),
            user: self.user,
            queue: self.queue,
        }
    }
}
