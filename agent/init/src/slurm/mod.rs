//! The Slurm commands that batch scripts call, and the init's side of them.

mod layout;
mod ledger;
mod options;
mod step;
#[cfg(test)]
mod tests;

use std::{
    env,
    ffi::OsString,
    io::{self, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    os::unix::{ffi::OsStrExt, process::CommandExt},
    path::Path,
    process::{self, Command},
    str::FromStr,
    sync::Arc,
};

use remuda_wire::setup::STEP_KEY;

use crate::{
    children::{Children, cannot_run},
    sessions, system,
};

/// From inside, this asks the init to end the attempt and have it queued again. No program uses it.
pub const REQUEUE_SIGNAL: i32 = 16;
/// Under this name the init becomes a script or a step's task, once it knows that process's id.
pub const TASK_PROGRAM: &str = "slurm-task";
/// Among a step's variables: the umask and the soft limits of its `srun`.
pub const STEP_LIMITS: &str = "REMUDA_STEP_LIMITS";
/// Each node has its own value of these. A step keeps that, unless the script has set another.
pub const NODE_VARIABLES: [&str; 2] = ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"];
/// A range of hosts stands for no more than this.
const MAX_HOSTS: usize = 100_000;

fn variable<T: FromStr>(name: &str) -> Option<T> {
    env::var(name).ok()?.parse().ok()
}

fn required<T: FromStr>(name: &str) -> Result<T, String> {
    variable(name).ok_or_else(|| format!("{name} is unset, or has been changed"))
}

/// Where each node of the job takes steps.
fn peers() -> Result<Vec<SocketAddr>, String> {
    let list = required::<String>("REMUDA_STEP_PEERS")?;
    list.split(',').map(|peer| peer.parse().map_err(|_| format!("{peer} is no address"))).collect()
}

pub fn take_steps(children: &Arc<Children>) -> Result<(), String> {
    let mut own =
        *peers()?.get(required::<usize>("SLURM_NODEID")?).ok_or("SLURM_NODEID has been changed")?;
    // The address that others use need not be one that this node can bind.
    match own.ip() {
        address if address.is_loopback() => {}
        IpAddr::V4(_) => own.set_ip(Ipv4Addr::UNSPECIFIED.into()),
        IpAddr::V6(_) => own.set_ip(Ipv6Addr::UNSPECIFIED.into()),
    }
    let key = children
        .env
        .iter()
        .find_map(|pair| pair.as_bytes().strip_prefix(format!("{STEP_KEY}=").as_bytes()));
    let key = key.ok_or("it has no key for steps")?.to_vec();
    let serving = TcpListener::bind(own)
        .and_then(|listener| sessions::serve_steps(listener, key, children.clone()));
    serving.map_err(|error| format!("cannot take steps at {own}: {error}"))
}

/// The exit code, if the program is one of Slurm's.
pub fn run_as(program: &Path, arguments: &[OsString]) -> Option<i32> {
    let name = program.file_name()?.to_str()?;
    let outcome = match name {
        "srun" => step::run(arguments),
        "scontrol" => scontrol(arguments),
        TASK_PROGRAM => return become_task(arguments),
        _ => return None,
    };
    Some(outcome.unwrap_or_else(|message| {
        eprintln!("{name}: error: {message}");
        1
    }))
}

/// Returns only if the command cannot be run.
fn become_task(command: &[OsString]) -> Option<i32> {
    let (program, arguments) = command.split_first()?;
    let own_id = process::id().to_string();
    let error = Command::new(program).args(arguments).env("SLURM_TASK_PID", own_id).exec();
    let (code, message) = cannot_run(program, &error);
    eprintln!("remuda: {message}");
    Some(code)
}

fn is_own_id(id: &str) -> bool {
    let of = |name| variable::<String>(name).unwrap_or_default();
    [of("SLURM_JOB_ID"), format!("{}_{}", of("SLURM_ARRAY_JOB_ID"), of("SLURM_ARRAY_TASK_ID"))]
        .iter()
        .any(|own| own == id)
}

fn scontrol(arguments: &[OsString]) -> Result<i32, String> {
    let words: Vec<_> = arguments.iter().map(|word| word.to_str().unwrap_or_default()).collect();
    let list = match words[..] {
        ["show", "hostname" | "hostnames"] => required("SLURM_JOB_NODELIST")?,
        ["show", "hostname" | "hostnames", list] => list.to_owned(),
        ["requeue", id] if is_own_id(id) => {
            system::send(1, REQUEUE_SIGNAL);
            return Ok(0);
        }
        _ => {
            return Err(format!(
                "remuda has only `scontrol show hostnames` and `scontrol requeue $SLURM_JOB_ID`, not `{}`",
                words.join(" ")
            ));
        }
    };
    let lines: String = host_names(&list)?.into_iter().map(|name| name + "\n").collect();
    match io::stdout().write_all(lines.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.to_string()),
        _ => Ok(0),
    }
}

fn host_names(list: &str) -> Result<Vec<String>, String> {
    remuda_wire::hostlist::expand(list, MAX_HOSTS)
        .ok_or_else(|| format!("`{list}` is not a list of hosts"))
}
