//! The queues, job classes and task types of a SYNTH file, and how jobs are drawn from them.
//!
//! The order of the draws decides which jobs a seed gives, so it must not change.

use std::ops::Range;

use rand::RngExt;
use rand_pcg::Pcg64;
use remuda_common::base::{
    error::{UserError, excerpt},
    units::Gpus,
};

use super::{
    Job, Task,
    json::Object,
    sample::{Sample, Weighted},
};

const MIN_MEMORY_MB: u64 = 1024;
const MAX_ARRIVAL_S: f64 = 1e12;
const MAX_DEADLINE_MS: f64 = 1e15;
/// The priorities that Hadoop gives the tasks of the older form.
const MAP_PRIORITY: u64 = 20;
const REDUCE_PRIORITY: u64 = 10;

/// One entry of a class's `tasks`.
struct TaskType {
    kind: String,
    priority: u64,
    execution_type: String,
    count: Sample,
    time: Sample,
    memory: Sample,
    vcores: Sample,
    gpus: Sample,
}

fn read_execution_type(object: &Object<'_>, key: &str) -> Result<String, UserError> {
    object.either(key, "GUARANTEED", "OPPORTUNISTIC")
}

impl TaskType {
    fn read(task: &Object<'_>) -> Result<Self, UserError> {
        Ok(Self {
            kind: task.text("type", "task").to_lowercase(),
            priority: task.number("priority")? as u64,
            execution_type: read_execution_type(task, "execution_type")?,
            count: Sample::read(task, "count")?,
            time: Sample::read(task, "time")?,
            memory: Sample::read(task, "max_memory")?,
            vcores: Sample::read(task, "max_vcores")?,
            gpus: if task.has("gpus") {
                Sample::read(task, "gpus")?
            } else {
                Sample::Constant(0.0)
            },
        })
    }

    /// Reads the `map` or `reduce` tasks of the older form, whose keys are in the class itself.
    fn read_legacy(class: &Object<'_>, kind: &str, priority: u64) -> Result<Self, UserError> {
        let initial = &kind[..1];
        Ok(Self {
            kind: kind.to_owned(),
            priority,
            execution_type: read_execution_type(class, &format!("{kind}_execution_type"))?,
            count: Sample::read_legacy(class, &format!("{initial}tasks"))?,
            time: Sample::read_legacy(class, &format!("{initial}time"))?,
            memory: Sample::read_legacy(class, &format!("{kind}_max_memory"))?,
            vcores: Sample::read_legacy(class, &format!("{kind}_max_vcores"))?,
            gpus: Sample::Constant(0.0),
        })
    }

    /// Draws tasks that have the same size, each with a run time of its own.
    /// Returns `None` if there would be more than `max_tasks`.
    fn draw(&self, random: &mut Pcg64, max_tasks: usize) -> Option<Vec<Task>> {
        let count = self.count.draw_whole(random);
        if count > max_tasks as u64 {
            return None;
        }
        let memory_mb = self.memory.draw_whole(random).max(MIN_MEMORY_MB);
        let vcores = self.vcores.draw_whole(random).max(1);
        let gpus = self.gpus.draw(random);
        let gpus = Gpus::from_count(if gpus > 1.0 { gpus.round() } else { gpus });
        let draw_task = |_| Task {
            kind: self.kind.clone(),
            priority: self.priority,
            execution_type: self.execution_type.clone(),
            time_ms: self.time.draw_whole(random),
            memory_mb,
            vcores,
            gpus,
        };
        Some((0..count).map(draw_task).collect())
    }
}

/// One entry of a workload's `job_classes`.
struct JobClass {
    name: String,
    user: String,
    kind: String,
    params: serde_json::Value,
    duration: Sample,
    /// The chance that a job has a deadline. Hadoop calls such a job a reservation.
    deadline_chance: Sample,
    /// The time from a job's submission to its deadline, as a multiple of its duration.
    deadline_factor: Sample,
    task_types: Vec<TaskType>,
}

impl JobClass {
    fn read(class: &Object<'_>) -> Result<Self, UserError> {
        let duration;
        let deadline_chance;
        let deadline_factor;
        let mut task_types = Vec::new();
        if class.has("tasks") {
            duration = Sample::read(class, "duration")?;
            deadline_chance = Sample::read(class, "reservation")?;
            deadline_factor = Sample::read(class, "deadline_factor")?;
            for task in class.objects("tasks")? {
                task_types.push(TaskType::read(&task)?);
            }
        } else if class.has("mtasks_avg") {
            duration = Sample::read_legacy(class, "dur")?;
            deadline_chance = Sample::Constant(class.number("chance_of_reservation")?);
            deadline_factor = Sample::read_legacy(class, "deadline_factor")?;
            task_types.push(TaskType::read_legacy(class, "map", MAP_PRIORITY)?);
            task_types.push(TaskType::read_legacy(class, "reduce", REDUCE_PRIORITY)?);
        } else {
            return Err(class.error("", "has neither `tasks` nor `mtasks_avg`"));
        }
        Ok(Self {
            name: excerpt(&class.text("class_name", "class"), 100),
            user: class.text("user_name", "user"),
            kind: class.either("type", "mapreduce", "stream")?,
            params: class.get("params").cloned().unwrap_or_default(),
            duration,
            deadline_chance,
            deadline_factor,
            task_types,
        })
    }
}

/// One entry of the file's `workloads`.
pub(super) struct Queue {
    name: String,
    classes: Weighted<JobClass>,
    /// The periods in which jobs arrive, in seconds.
    arrival_periods: Weighted<Range<u64>>,
}

impl Queue {
    pub fn read(workload: &Object<'_>) -> Result<Self, UserError> {
        let mut classes = Vec::new();
        for class in workload.objects("job_classes")? {
            classes.push((JobClass::read(&class)?, class.number("class_weight")?));
        }
        let periods = read_arrival_periods(workload)?;
        Ok(Self {
            name: workload.text("queue_name", &workload.text("workload_name", "default")),
            classes: Weighted::new(workload, "job_classes", classes)?,
            arrival_periods: Weighted::new(workload, "time_distribution", periods)?,
        })
    }

    /// Draws a job, which has no name yet. Returns `None` if it would have more than `max_tasks`.
    pub fn draw(&self, random: &mut Pcg64, max_tasks: usize) -> Option<Job> {
        let period = self.arrival_periods.draw(random).clone();
        let submit_ms = random.random_range(period) * 1000;
        let class = self.classes.draw(random);
        let duration_ms = class.duration.draw_whole(random) * 1000;
        let has_deadline = random.random::<f64>() < class.deadline_chance.draw(random);
        let allowed_ms = class.deadline_factor.draw(random) * duration_ms as f64;
        let deadline_ms = submit_ms + allowed_ms.ceil().min(MAX_DEADLINE_MS) as u64;
        let mut tasks: Vec<Task> = Vec::new();
        for task_type in &class.task_types {
            tasks.extend(task_type.draw(random, max_tasks - tasks.len())?);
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
            deadline_ms: has_deadline.then_some(deadline_ms),
            total_task_time_ms: tasks.iter().map(|task| task.time_ms).sum(),
            tasks,
        })
    }
}

/// Reads `time_distribution` as weighted periods. Each lasts until the next one starts, and for
/// at least a second.
fn read_arrival_periods(workload: &Object<'_>) -> Result<Vec<(Range<u64>, f64)>, UserError> {
    let mut starts = Vec::new();
    for entry in workload.objects("time_distribution")? {
        let start = entry.number("time")?.min(MAX_ARRIVAL_S) as u64;
        starts.push((start, entry.number("weight")?));
    }
    starts.sort_by_key(|&(start, _)| start);

    let mut periods = Vec::new();
    for (index, &(start, weight)) in starts.iter().enumerate() {
        let next_start = starts.get(index + 1).map_or(0, |&(next_start, _)| next_start);
        periods.push((start..next_start.max(start + 1), weight));
    }
    Ok(periods)
}
