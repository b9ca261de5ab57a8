//! The one table of the options of `#SBATCH` lines, `sbatch` and `srun`.

use self::Support::{Absent, Hint, Refused, Yes};
use super::getopt::{
    self, Syntax,
    Takes::{self, JoinedValue, Nothing, Value},
};

/// What remuda does with an option.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Support {
    /// It acts on the option.
    Yes,
    /// It warns, and goes on. The job runs no differently without the option.
    Hint,
    /// It refuses the option by name.
    Refused,
    /// Slurm has no such option there either.
    Absent,
}

/// Where an option is given.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Context {
    /// To `sbatch`, or on an `#SBATCH` line.
    Batch,
    /// To `srun`, inside a job.
    Step,
}

struct Row {
    syntax: Syntax,
    batch: Support,
    step: Support,
}

const fn row(
    long: &'static str,
    short: Option<char>,
    takes: Takes,
    batch: Support,
    step: Support,
) -> Row {
    Row { syntax: Syntax { long, short, takes }, batch, step }
}

const ROWS: &[Row] = &[
    row("account", Some('A'), Value, Yes, Hint),
    row("accel-bind", None, Value, Absent, Hint),
    row("acctg-freq", None, Value, Hint, Hint),
    row("array", Some('a'), Value, Yes, Absent),
    row("bb", None, Value, Refused, Refused),
    row("bbf", None, Value, Refused, Refused),
    row("bcast", None, JoinedValue, Absent, Refused),
    row("begin", Some('b'), Value, Yes, Hint),
    row("chdir", Some('D'), Value, Yes, Yes),
    row("cluster", None, Value, Yes, Hint),
    row("cluster-constraint", None, Value, Refused, Refused),
    row("clusters", Some('M'), Value, Yes, Hint),
    row("comment", None, Value, Yes, Hint),
    row("constraint", Some('C'), Value, Yes, Hint),
    row("container", None, Value, Refused, Refused),
    row("container-image", None, Value, Yes, Refused),
    row("container-mounts", None, Value, Yes, Refused),
    row("container-workdir", None, Value, Yes, Refused),
    row("contiguous", None, Nothing, Hint, Hint),
    row("core-spec", Some('S'), Value, Hint, Hint),
    row("cores-per-socket", None, Value, Hint, Hint),
    row("cpu-bind", None, Value, Absent, Hint),
    row("cpu_bind", None, Value, Absent, Hint),
    row("cpu-freq", None, Value, Hint, Hint),
    row("cpus-per-gpu", None, Value, Yes, Hint),
    row("cpus-per-task", Some('c'), Value, Yes, Yes),
    row("deadline", None, Value, Refused, Refused),
    row("delay-boot", None, Value, Hint, Hint),
    row("dependency", Some('d'), Value, Yes, Hint),
    row("distribution", Some('m'), Value, Hint, Yes),
    row("error", Some('e'), Value, Yes, Yes),
    row("exact", None, Nothing, Absent, Yes),
    row("exclude", Some('x'), Value, Yes, Yes),
    row("exclusive", None, JoinedValue, Yes, Yes),
    row("export", None, Value, Yes, Yes),
    row("export-file", None, Value, Refused, Absent),
    row("external-launcher", None, Nothing, Absent, Refused),
    row("extra-node-info", Some('B'), Value, Hint, Hint),
    row("get-user-env", None, JoinedValue, Hint, Absent),
    row("gid", None, Value, Refused, Refused),
    row("gpu-bind", None, Value, Hint, Hint),
    row("gpu-freq", None, Value, Hint, Hint),
    row("gpus", Some('G'), Value, Yes, Yes),
    row("gpus-per-node", None, Value, Yes, Yes),
    row("gpus-per-socket", None, Value, Refused, Refused),
    row("gpus-per-task", None, Value, Yes, Yes),
    row("gres", None, Value, Yes, Yes),
    row("gres-flags", None, Value, Hint, Hint),
    row("help", Some('h'), Nothing, Yes, Yes),
    row("hint", None, Value, Hint, Hint),
    row("hold", Some('H'), Nothing, Yes, Refused),
    row("ignore-pbs", None, Nothing, Yes, Absent),
    row("immediate", Some('I'), JoinedValue, Absent, Refused),
    row("input", Some('i'), Value, Yes, Yes),
    row("job-name", Some('J'), Value, Yes, Hint),
    row("jobid", None, Value, Absent, Yes),
    row("kill-on-bad-exit", Some('K'), JoinedValue, Absent, Yes),
    row("kill-on-invalid-dep", None, Value, Hint, Absent),
    row("label", Some('l'), Nothing, Absent, Yes),
    row("licenses", Some('L'), Value, Refused, Refused),
    row("mail-type", None, Value, Hint, Hint),
    row("mail-user", None, Value, Hint, Hint),
    row("mcs-label", None, Value, Refused, Refused),
    row("mem", None, Value, Yes, Hint),
    row("mem-bind", None, Value, Hint, Hint),
    row("mem-per-cpu", None, Value, Yes, Hint),
    row("mem-per-gpu", None, Value, Yes, Hint),
    row("mincpus", None, Value, Refused, Refused),
    row("mpi", None, Value, Absent, Yes),
    row("multi-prog", None, Nothing, Absent, Refused),
    row("network", None, Value, Yes, Hint),
    row("nice", None, JoinedValue, Yes, Hint),
    row("no-kill", Some('k'), JoinedValue, Refused, Refused),
    row("no-requeue", None, Nothing, Yes, Absent),
    row("nodefile", Some('F'), Value, Refused, Refused),
    row("nodelist", Some('w'), Value, Yes, Yes),
    row("nodes", Some('N'), Value, Yes, Yes),
    row("ntasks", Some('n'), Value, Yes, Yes),
    row("ntasks-per-core", None, Value, Hint, Hint),
    row("ntasks-per-gpu", None, Value, Yes, Refused),
    row("ntasks-per-node", None, Value, Yes, Yes),
    row("ntasks-per-socket", None, Value, Hint, Hint),
    row("open-mode", None, Value, Yes, Yes),
    row("output", Some('o'), Value, Yes, Yes),
    row("overcommit", Some('O'), Nothing, Refused, Yes),
    row("overlap", None, Nothing, Absent, Yes),
    row("oversubscribe", Some('s'), Nothing, Hint, Hint),
    row("parsable", None, Nothing, Yes, Absent),
    row("partition", Some('p'), Value, Yes, Hint),
    row("power", None, Value, Hint, Hint),
    row("prefer", None, Value, Hint, Hint),
    row("priority", None, Value, Refused, Refused),
    row("profile", None, Value, Hint, Hint),
    row("propagate", None, JoinedValue, Refused, Refused),
    row("pty", None, Nothing, Absent, Refused),
    row("qos", Some('q'), Value, Yes, Hint),
    row("quiet", Some('Q'), Nothing, Yes, Yes),
    row("reboot", None, Nothing, Refused, Refused),
    row("relative", Some('r'), Value, Absent, Yes),
    row("requeue", None, Nothing, Yes, Absent),
    row("reservation", None, Value, Yes, Hint),
    row("signal", None, Value, Yes, Hint),
    row("sockets-per-node", None, Value, Hint, Hint),
    row("spread-job", None, Nothing, Hint, Hint),
    row("switches", None, Value, Hint, Hint),
    row("task-epilog", None, Value, Absent, Refused),
    row("task-prolog", None, Value, Absent, Refused),
    row("tasks-per-node", None, Value, Yes, Yes),
    row("test-only", None, Nothing, Yes, Refused),
    row("thread-spec", None, Value, Hint, Hint),
    row("threads-per-core", None, Value, Hint, Hint),
    row("time", Some('t'), Value, Yes, Hint),
    row("time-min", None, Value, Hint, Hint),
    row("tmp", None, Value, Yes, Hint),
    row("uid", None, Value, Refused, Refused),
    row("unbuffered", Some('u'), Nothing, Absent, Yes),
    row("usage", None, Nothing, Yes, Yes),
    row("use-min-nodes", None, Nothing, Hint, Hint),
    row("verbose", Some('v'), Nothing, Hint, Hint),
    row("version", Some('V'), Nothing, Yes, Yes),
    row("wait", Some('W'), Nothing, Yes, Absent),
    row("wait", Some('W'), Value, Absent, Yes),
    row("wait-all-nodes", None, Value, Hint, Absent),
    row("wckey", None, Value, Hint, Hint),
    row("whole", None, Nothing, Absent, Yes),
    row("workdir", None, Value, Yes, Absent),
    row("wrap", None, Value, Yes, Absent),
];

impl Context {
    fn options(self) -> impl Iterator<Item = (Syntax, Support)> {
        let in_context = move |row: &Row| match self {
            Self::Batch => (row.syntax, row.batch),
            Self::Step => (row.syntax, row.step),
        };
        ROWS.iter().map(in_context).filter(|(_, support)| *support != Absent)
    }

    /// Every option that Slurm has here, whether or not remuda supports it.
    pub fn syntax(self) -> Vec<Syntax> {
        self.options().map(|(syntax, _)| syntax).collect()
    }

    /// What `--help` prints.
    pub fn help(self, usage: &str) -> String {
        let supported = self.options().filter(|(_, support)| *support == Yes);
        getopt::help(usage, supported.map(|(syntax, _)| syntax))
    }

    pub fn support(self, long: &str) -> Support {
        let found = self.options().find(|(syntax, _)| syntax.long == long);
        found.map_or(Absent, |(_, support)| support)
    }
}
