//! `srun`: starts the tasks of a step through the inits of the job's nodes, and relays for them.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    fs::{self, File},
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
    os::fd::AsFd,
    sync::{Arc, Mutex, mpsc},
    thread,
    time::{Duration, Instant},
};

use remuda_wire::{
    session::{Exec, Message, PIECE},
    setup::STEP_KEY,
};

use super::{
    NODE_VARIABLES, STEP_LIMITS, host_names,
    layout::{Allocation, Layout},
    ledger::Ledger,
    options::Options,
    peers, required, variable,
};
use crate::{
    lock,
    output::open_copy,
    sessions::Peer,
    system::{self, SIGCHLD, SIGKILL, SIGPIPE},
};

/// The script starts as soon as its own node is ready. Another may still be pulling a large image.
const NODES_UP_WITHIN: Duration = Duration::from_secs(3600);
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(100);

pub(super) fn listed<T: ToString>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

struct Step {
    number: u64,
    options: Options,
    allocation: Allocation,
    layout: Layout,
}

pub fn run(arguments: &[OsString]) -> Result<i32, String> {
    let options = Options::read(arguments)?;
    for warning in options.warnings.iter().filter(|_| !options.is_quiet) {
        eprintln!("srun: warning: {warning}");
    }
    let allocation = Allocation {
        nodes: host_names(&required::<String>("SLURM_JOB_NODELIST")?)?,
        cpus: required("SLURM_CPUS_ON_NODE")?,
        gpus: variable("SLURM_GPUS_ON_NODE").unwrap_or(0),
        tasks: variable("SLURM_NTASKS").filter(|count| *count > 0),
        tasks_per_node: variable("SLURM_NTASKS_PER_NODE").filter(|count| *count > 0),
        cpus_per_task: variable("SRUN_CPUS_PER_TASK").or(variable("SLURM_CPUS_PER_TASK")),
        gpus_per_task: variable("SLURM_GPUS_PER_TASK"),
    };
    let no_ledger = |error| format!("cannot keep track of the job's steps: {error}");
    let mut has_said = options.is_quiet;
    loop {
        let ledger = Ledger::open().map_err(no_ledger)?;
        if let Some(layout) = allocation.lay_out(&options, &ledger.held().map_err(no_ledger)?)? {
            let (number, _held) = ledger
                .enter(if options.overlaps { &[] } else { &layout.parts })
                .map_err(no_ledger)?;
            return Step { number, options, allocation, layout }.run();
        }
        drop(ledger);
        if !std::mem::replace(&mut has_said, true) {
            eprintln!(
                "srun: waiting for other steps to free CPUs or GPUs; --overlap would share them"
            );
        }
        thread::sleep(LOOK_AGAIN_AFTER);
    }
}

/// Whether a variable describes this node, and still has the value that the task started with.
fn is_this_nodes_own(name: &OsString, value: &OsString) -> bool {
    if !NODE_VARIABLES.iter().any(|own| name == own) {
        return false;
    }
    let pair = [name.as_encoded_bytes(), b"=", value.as_encoded_bytes()].concat();
    let of_init = fs::read("/proc/1/environ").unwrap_or_default();
    of_init.split(|byte| *byte == 0).any(|known| known == pair)
}

fn reach(address: SocketAddr, key: &str) -> io::Result<Peer> {
    let give_up_at = Instant::now() + NODES_UP_WITHIN;
    loop {
        match TcpStream::connect(address) {
            Err(error)
                if error.kind() == io::ErrorKind::ConnectionRefused
                    && Instant::now() < give_up_at =>
            {
                thread::sleep(LOOK_AGAIN_AFTER)
            }
            connected => {
                let mut socket = connected?;
                socket.set_nodelay(true)?;
                socket.write_all(key.as_bytes())?;
                return Ok(Peer::new(socket));
            }
        }
    }
}

fn to_all(tasks: &[Peer], message: &Message) {
    // A task that has ended takes nothing more.
    for task in tasks.iter() {
        drop(task.send(message));
    }
}

/// One task's stdout or stderr. Lines stay whole, so that those of several tasks do not mix.
struct Sink {
    file: Arc<Mutex<File>>,
    label: String,
    unfinished: Vec<u8>,
    is_shared: bool,
}

impl Sink {
    fn write(&mut self, bytes: &[u8], is_last: bool) -> io::Result<()> {
        self.unfinished.extend(bytes);
        let ends_line = |byte: &u8| b"\r\n".contains(byte);
        let whole = if is_last || !self.is_shared || self.unfinished.len() > PIECE {
            self.unfinished.len()
        } else {
            self.unfinished.iter().rposition(ends_line).map_or(0, |end| end + 1)
        };
        let lines = self.unfinished[..whole].split_inclusive(ends_line);
        let labelled =
            lines.flat_map(|line| [self.label.as_bytes(), line]).collect::<Vec<_>>().concat();
        self.unfinished.drain(..whole);
        lock(&self.file).write_all(&labelled)
    }
}

fn relay(task: &Peer, [mut stdout, mut stderr]: [Sink; 2]) -> io::Result<i32> {
    loop {
        match task.receive()? {
            Message::Data(bytes) => stdout.write(&bytes, false)?,
            Message::Errors(bytes) => stderr.write(&bytes, false)?,
            Message::Exit(code) => {
                return stdout.write(&[], true).and(stderr.write(&[], true)).map(|()| code.into());
            }
            _ => {}
        }
    }
}

impl Step {
    fn node_of(&self, rank: usize) -> usize {
        self.layout.parts[self.layout.tasks[rank].part].node
    }

    fn exported(&self) -> BTreeMap<OsString, OsString> {
        let items: Vec<_> = self.options.export.as_deref().unwrap_or("ALL").split(',').collect();
        let has_all = items.iter().any(|item| item.eq_ignore_ascii_case("all"));
        let is_kept = |name: &str| {
            has_all
                || name.starts_with("SLURM")
                || ["HOME", "LOGNAME", "PATH", "USER", STEP_KEY].contains(&name)
                || items.contains(&name)
        };
        let stated = items
            .iter()
            .filter_map(|item| item.split_once('='))
            .map(|(name, value)| (name.into(), value.into()));
        env::vars_os().filter(|(name, _)| is_kept(&name.to_string_lossy())).chain(stated).collect()
    }

    fn exec(&self, rank: usize) -> Exec {
        let Self { allocation, layout, .. } = self;
        let task = &layout.tasks[rank];
        let on_part =
            |part| (0..layout.tasks.len()).filter(move |rank| layout.tasks[*rank].part == part);
        let counts: Vec<_> = (0..layout.parts.len()).map(|part| on_part(part).count()).collect();
        let runs = counts.chunk_by(|a, b| a == b).map(|run| match run.len() {
            1 => run[0].to_string(),
            length => format!("{}(x{length})", run[0]),
        });
        let own: [(&[&str], String); 11] = [
            (&["SLURM_PROCID"], rank.to_string()),
            (&["SLURM_LOCALID"], task.local_id.to_string()),
            (&["SLURM_NODEID"], task.part.to_string()),
            (&["SLURM_GTIDS"], listed(on_part(task.part), ",")),
            (
                &["SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"],
                layout.tasks.len().to_string(),
            ),
            (&["SLURM_NNODES", "SLURM_STEP_NUM_NODES"], layout.parts.len().to_string()),
            (&["SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"], listed(runs, ",")),
            (
                &["SLURM_STEP_NODELIST"],
                listed(layout.parts.iter().map(|part| &allocation.nodes[part.node]), ","),
            ),
            (&["SLURM_STEP_ID", "SLURM_STEPID"], self.number.to_string()),
            (&["SLURMD_NODENAME"], allocation.nodes[self.node_of(rank)].clone()),
            (&["SLURM_LAUNCH_NODE_IPADDR"], variable("REMUDA_ADDRESS").unwrap_or_default()),
        ];
        let mut all = self.exported();
        all.retain(|name, value| !is_this_nodes_own(name, value));
        all.insert(STEP_LIMITS.into(), system::current_limits().to_text().into());
        all.extend(
            own.iter().flat_map(|(names, value)| {
                names.iter().map(move |name| (name.into(), value.into()))
            }),
        );
        if allocation.gpus > 0 {
            all.extend(
                ["CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS"]
                    .map(|name| (name.into(), listed(&task.gpus, ",").into())),
            );
        }
        let stated = [
            ("SLURM_CPUS_PER_TASK", self.options.cpus_per_task),
            ("SLURM_NTASKS_PER_NODE", self.options.tasks_per_node),
        ];
        all.extend(
            stated
                .into_iter()
                .filter_map(|(name, count)| Some((name.into(), count?.to_string().into()))),
        );
        let directory = env::current_dir()
            .unwrap_or_default()
            .join(self.options.folder.as_deref().unwrap_or_default());
        Exec {
            command: self.options.command.clone(),
            env: all
                .into_iter()
                .map(|(name, value)| OsString::from_iter([name, "=".into(), value]))
                .collect(),
            folder: Some(directory.components().as_path().into()),
            terminal: None,
        }
    }

    fn file_name(&self, pattern: &str, rank: usize) -> String {
        let mut name = String::new();
        let mut rest = pattern;
        while let Some((before, after)) = rest.split_once('%') {
            let code = after.trim_start_matches(|c: char| c.is_ascii_digit());
            let width = after[..after.len() - code.len()].parse().unwrap_or(0).min(10);
            let mut letters = code.chars();
            let of = |name| variable::<String>(name).unwrap_or_default();
            let value = match letters.next() {
                Some('j') => of("SLURM_JOB_ID"),
                Some('J') => format!("{}.{}", of("SLURM_JOB_ID"), self.number),
                Some('A') => of("REMUDA_JOB_ID"),
                Some('a') => of("SLURM_ARRAY_TASK_ID"),
                Some('x') => of("SLURM_JOB_NAME").replace('/', "_"),
                Some('u') => of("SLURM_JOB_USER"),
                Some('s') => self.number.to_string(),
                Some('t') => rank.to_string(),
                Some('n') => self.layout.tasks[rank].part.to_string(),
                Some('N') => self.allocation.nodes[self.node_of(rank)].clone(),
                other => other.map(String::from).unwrap_or_default(),
            };
            name += &format!("{before}{value:0>width$}");
            rest = letters.as_str();
        }
        name + rest
    }

    fn sinks(&self) -> Result<Vec<[Sink; 2]>, String> {
        let options = &self.options;
        let count = self.layout.tasks.len();
        let own = |stream: io::Result<_>| {
            stream
                .map(|end| Arc::new(Mutex::new(File::from(end))))
                .map_err(|error| error.to_string())
        };
        let own = [
            own(io::stdout().as_fd().try_clone_to_owned())?,
            own(io::stderr().as_fd().try_clone_to_owned())?,
        ];
        let patterns =
            [options.output.as_ref(), options.errors.as_ref().or(options.output.as_ref())];
        let mut files = BTreeMap::new();
        let mut sink = |rank: usize, stream: usize| {
            let file = match patterns[stream].map(|pattern| self.file_name(pattern, rank)) {
                None => own[stream].clone(),
                Some(name) => {
                    if !files.contains_key(&name) {
                        files.insert(
                            name.clone(),
                            Arc::new(Mutex::new(open_copy(name.as_ref(), options.appends)?)),
                        );
                    }
                    files[&name].clone()
                }
            };
            let width = (count - 1).to_string().len();
            let label = if options.labels { format!("{rank:>width$}: ") } else { String::new() };
            Ok::<_, String>(Sink {
                file,
                label,
                unfinished: Vec::new(),
                is_shared: count > 1 || options.labels,
            })
        };
        (0..count).map(|rank| Ok([sink(rank, 0)?, sink(rank, 1)?])).collect()
    }

    /// Gives the highest of its tasks' codes.
    fn run(&self) -> Result<i32, String> {
        let addresses = peers()?;
        let key = required::<String>(STEP_KEY)?;
        let sinks = self.sinks()?;
        let name_of = |rank| &self.allocation.nodes[self.node_of(rank)];
        let start = |rank| {
            let address =
                *addresses.get(self.node_of(rank)).ok_or("SLURM_JOB_NODELIST has been changed")?;
            let task = reach(address, &key)
                .and_then(|task| task.send(&Message::Exec(self.exec(rank))).map(|()| task));
            task.map_err(|error| format!("cannot reach {} at {address}: {error}", name_of(rank)))
        };
        let tasks: Arc<[Peer]> = (0..sinks.len()).map(start).collect::<Result<_, String>>()?;

        system::hold_all();
        let for_signals = tasks.clone();
        let for_input = tasks.clone();
        thread::spawn(move || {
            loop {
                // What the init sends, it has sent to the tasks as well.
                let signal = system::next();
                if signal.sender != 1 && ![SIGCHLD, SIGPIPE].contains(&signal.number) {
                    to_all(&for_signals, &Message::Signal(signal.number as u8));
                }
            }
        });
        thread::spawn(move || {
            let mut piece = vec![0; PIECE];
            while let Ok(length @ 1..) = io::stdin().read(&mut piece) {
                to_all(&for_input, &Message::Data(piece[..length].to_vec()));
            }
            to_all(&for_input, &Message::Eof);
        });
        let (tell, ends) = mpsc::sync_channel(sinks.len());
        for (rank, (task, sinks)) in tasks.iter().cloned().zip(sinks).enumerate() {
            let tell = tell.clone();
            thread::spawn(move || tell.send((rank, relay(&task, sinks))));
        }
        drop(tell);

        let mut highest = 0;
        let mut kill_at = None::<Instant>;
        let mut is_killed = false;
        loop {
            let patience = kill_at
                .filter(|_| !is_killed)
                .map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
            let (rank, code) = match ends.recv_timeout(patience) {
                Ok((rank, ended)) => (
                    rank,
                    ended.map_err(|error| format!("{}: task {rank}: {error}", name_of(rank)))?,
                ),
                Err(mpsc::RecvTimeoutError::Disconnected) => return Ok(highest),
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    to_all(&tasks, &Message::Signal(SIGKILL as u8));
                    is_killed = true;
                    continue;
                }
            };
            // The code of a task that was killed for another's failure says nothing new.
            if code != 0 && !(is_killed && highest != 0) {
                eprintln!(
                    "srun: error: {}: task {rank}: Exited with exit code {code}",
                    name_of(rank)
                );
                highest = highest.max(code);
            }
            let wait = if code != 0 && self.options.kills_on_bad_exit {
                Some(0)
            } else {
                self.options.wait
            };
            kill_at = kill_at
                .into_iter()
                .chain(wait.map(|seconds| Instant::now() + Duration::from_secs(seconds)))
                .min();
        }
    }
}
