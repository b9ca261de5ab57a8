//! `top`: what the running tasks are using.

use std::{
    cmp::Reverse,
    io::{self, IsTerminal},
    time::Duration,
};

use remuda_client::{Client, routes};
use remuda_common::{
    api::monitoring::{RunningTask, TaskFilter},
    base::ids::{JobId, NodeName, UserName},
};

use crate::output::{self, Format, or_dash};

const REDRAW_EVERY: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

#[derive(clap::Args)]
pub struct Args {
    /// Show only this job's tasks
    #[arg(value_name = "ID")]
    job: Option<JobId>,
    /// Show only this user's tasks
    #[arg(long, value_name = "NAME")]
    user: Option<UserName>,
    /// Show only the tasks on this node
    #[arg(long, value_name = "NAME")]
    node: Option<NodeName>,
    /// Print once and exit. This is the default when the output is not a terminal
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    format: Format,
}

fn table(tasks: &[RunningTask]) -> String {
    let rows = tasks.iter().map(|task| {
        let held = task.held;
        let used = task.figures;
        let rate = |bytes: Option<_>| or_dash(bytes.map(|bytes| format!("{bytes}/s")));
        [
            task.job.to_string(),
            task.name.clone(),
            task.user.to_string(),
            format!("{}.{}", task.role, task.index),
            task.node.to_string(),
            held.gpus.to_string(),
            output::percent(used.gpu_percent),
            or_dash(used.gpu_memory_used_bytes),
            format!("{}/{}", or_dash(used.cpus_used), held.cpus),
            format!("{}/{}", or_dash(used.memory_used_bytes), held.memory),
            rate(used.received_bytes_per_s),
            rate(used.sent_bytes_per_s),
        ]
    });
    output::table(
        [
            "JOB",
            "NAME",
            "USER",
            "TASK",
            "NODE",
            "GPUS",
            "BUSY",
            "GPU MEMORY",
            "CPUS",
            "MEMORY",
            "IN",
            "OUT",
        ],
        rows,
    )
}

/// The table, cut to the terminal's height. If not all tasks fit, it shows those that hold the most GPUs.
fn screen(mut tasks: Vec<RunningTask>) -> String {
    let height = rustix::termios::tcgetwinsize(io::stdout()).map_or(0, |size| size.ws_row);
    // The header, the line about the rest, and the cursor each take a row.
    let room = usize::from(height).saturating_sub(3);
    let count = tasks.len();
    if room == 0 || count <= room {
        return table(&tasks);
    }
    tasks.sort_by_key(|task| Reverse(task.held.gpus));
    format!("{}\nand {} more; `--once` lists all", table(&tasks[..room]), count - room)
}

pub async fn run(client: &Client, args: Args) -> anyhow::Result<()> {
    let filter = TaskFilter { job: args.job, user: args.user, node: args.node };
    let fetch = || client.call(routes::list_tasks(&filter));
    let first = fetch().await?;
    if args.once || args.format.json || !io::stdout().is_terminal() {
        return args.format.print(first.as_slice(), table);
    }
    let mut text = screen(first);
    loop {
        output::print(format_args!("{CLEAR_SCREEN}{text}"))?;
        tokio::time::sleep(REDRAW_EVERY).await;
        text = match fetch().await {
            Ok(tasks) => screen(tasks),
            Err(error) if error.is_transient() => format!("{error}; trying again"),
            Err(error) => return Err(error.into()),
        };
    }
}
