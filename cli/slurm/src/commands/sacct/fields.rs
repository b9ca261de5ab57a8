//! The fields of `sacct`.

use remuda_common::{
    api::slurm::{Size, SlurmState},
    base::units::Seconds,
    job::slurm::CLUSTER_NAME,
};

use crate::{
    format::Field,
    job_fields,
    jobs::Entry,
    text::{self, Unit, or},
};

/// The fields that need a job's details.
pub const WITH_DETAILS: &[&str] = &["Comment", "Constraints", "WorkDir"];

/// One line of `sacct`: a job, or the step that is its script.
pub struct Record {
    pub entry: Entry,
    pub is_batch_step: bool,
}

/// The state by which `sacct` knows a job. It has none for starting or for stopping.
pub fn accounted_state(entry: &Entry) -> SlurmState {
    match entry.row.state {
        SlurmState::Configuring | SlurmState::Completing => SlurmState::Running,
        state => state,
    }
}

impl Record {
    /// A value that a step lacks.
    fn of_job(&self, value: impl ToString) -> String {
        if self.is_batch_step { String::new() } else { value.to_string() }
    }

    fn with_step(&self, id: String) -> String {
        if self.is_batch_step { id + ".batch" } else { id }
    }

    /// The script has only the first node's part.
    fn size(&self) -> Size {
        let size = self.entry.size();
        if !self.is_batch_step {
            return size;
        }
        let nodes = size.nodes.max(1).into();
        Size {
            nodes: 1,
            cpus: size.cpus.share(1, nodes),
            memory: size.memory.share(1, nodes),
            gpus: size.gpus.share(1, nodes),
        }
    }

    fn cpus(&self) -> String {
        text::cpus(self.size().cpus).to_string()
    }

    fn cpu_time(&self) -> Seconds {
        Seconds(self.entry.elapsed().0.saturating_mul(text::cpus(self.size().cpus)))
    }

    fn resources(&self, size: Size) -> String {
        let mut parts = text::resources(size, self.entry.unit);
        parts.sort();
        parts.join(",")
    }

    fn was_stopped(&self) -> bool {
        matches!(
            self.entry.row.state,
            SlurmState::Cancelled | SlurmState::Timeout | SlurmState::Preempted
        )
    }

    fn state(&self) -> String {
        let state = accounted_state(&self.entry);
        let Some(end) = &self.entry.row.end else { return state.to_string() };
        let was_killed = end.signal > 0 && state != SlurmState::OutOfMemory;
        match end.cancelled_by_uid {
            _ if self.is_batch_step && (self.was_stopped() || was_killed) => {
                SlurmState::Cancelled.to_string()
            }
            Some(uid) => format!("{state} by {uid}"),
            None => state.to_string(),
        }
    }

    fn exit_code(&self) -> String {
        match &self.entry.row.end {
            Some(end) if self.is_batch_step || !self.was_stopped() => {
                format!("{}:{}", end.code, end.signal)
            }
            _ => "0:0".to_owned(),
        }
    }

    fn node_list(&self) -> String {
        match self.entry.nodes().first() {
            None => "None assigned".to_owned(),
            Some(first) if self.is_batch_step => first.to_string(),
            Some(_) => self.entry.node_list(),
        }
    }

    /// Slurm has usage only for steps.
    fn peak_memory(&self) -> String {
        let has_usage = self.is_batch_step || !self.entry.job.is_batch;
        let peak = self.entry.run().and_then(|run| run.peak_memory);
        let unit = if self.entry.unit == Unit::Fitting { Unit::Fixed(0) } else { self.entry.unit };
        if has_usage { or(peak.map(|peak| text::size(peak, unit)), "") } else { String::new() }
    }

    /// One of the fields of `squeue`, empty where that has `(null)`.
    fn of_queue(&self, name: &str) -> String {
        let value = job_fields::value_of(&self.entry, name);
        self.of_job(if value == "(null)" { "" } else { &value })
    }
}

const fn field(name: &'static str, width: i32, value: fn(&Record) -> String) -> Field<Record> {
    Field::of_accounting(name, width, value)
}

pub const FIELDS: &[Field<Record>] = &[
    field("Account", 10, |record| record.entry.job.account.clone()),
    field("AllocCPUS", 10, Record::cpus),
    field("AllocNodes", 10, |record| {
        record.entry.run().map_or(0, |_| record.size().nodes).to_string()
    }),
    field("AllocTRES", 10, |record| {
        or(record.entry.run().map(|_| record.resources(record.size())), "")
    }),
    field("Cluster", 10, |_| CLUSTER_NAME.to_owned()),
    field("Comment", 14, |record| record.of_queue("Comment")),
    field("Constraints", 19, |record| record.of_queue("Feature")),
    field("CPUTime", 10, |record| text::duration(record.cpu_time())),
    field("CPUTimeRAW", 10, |record| record.cpu_time().0.to_string()),
    field("Elapsed", 10, |record| text::duration(record.entry.elapsed())),
    field("ElapsedRaw", 10, |record| record.entry.elapsed().0.to_string()),
    field("Eligible", 19, |record| text::moment(record.entry.eligible_at())),
    field("End", 19, |record| or(record.entry.ended_at().map(text::moment), "Unknown")),
    field("ExitCode", 8, Record::exit_code),
    field("GID", 6, |record| record.of_queue("GroupID")),
    field("Group", 9, |record| record.of_queue("GroupName")),
    field("JobID", -12, |record| record.with_step(record.entry.written_id())),
    field("JobIDRaw", -12, |record| record.with_step(record.entry.id().number())),
    field("JobName", 10, |record| {
        if record.is_batch_step { "batch".to_owned() } else { record.entry.job.name.clone() }
    }),
    field("MaxRSS", 10, Record::peak_memory),
    field("NCPUS", 10, Record::cpus),
    field("NNodes", 8, |record| record.size().nodes.to_string()),
    field("NodeList", 15, Record::node_list),
    field("NTasks", 8, |record| if record.is_batch_step { "1" } else { "" }.to_owned()),
    field("Partition", 10, |record| record.of_queue("Partition")),
    field("Priority", 10, |record| record.of_queue("PriorityLong")),
    field("QOS", 10, |record| record.of_queue("QOS")),
    field("Reason", 22, |record| record.of_queue("Reason")),
    field("ReqCPUS", 8, Record::cpus),
    field("ReqMem", 10, |record| {
        record.of_job(text::size(record.size().memory, record.entry.unit))
    }),
    field("ReqNodes", 8, |record| record.size().nodes.to_string()),
    field("ReqTRES", 10, |record| record.of_job(record.resources(record.size()))),
    field("Reservation", 20, |record| record.of_queue("Reservation")),
    field("Start", 19, |record| or(record.entry.started_at().map(text::moment), "Unknown")),
    field("State", 10, Record::state),
    field("Submit", 19, |record| text::moment(record.entry.job.submitted_at)),
    field("Timelimit", 10, |record| {
        record.of_job(or(record.entry.job.time_limit.map(text::duration), "UNLIMITED"))
    }),
    field("TimelimitRaw", 10, |record| {
        record
            .of_job(or(record.entry.job.time_limit.map(|limit| limit.0.div_ceil(60)), "UNLIMITED"))
    }),
    field("UID", 6, |record| record.of_queue("UserID")),
    field("User", 9, |record| record.of_queue("UserName")),
    field("WorkDir", 20, |record| record.of_queue("WorkDir")),
    // No job here is suspended or has a key. Slurm too shows no CPU time where it gathers none.
    field("Suspended", 10, |_| text::duration(Seconds(0))),
    field("TotalCPU", 10, |_| text::duration(Seconds(0))),
    field("WCKey", 10, |_| String::new()),
];
