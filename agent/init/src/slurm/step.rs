//! `srun`, which starts the tasks of a step through the inits on the job's nodes.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    fs::File,
    io::{self, Write},
    net::{SocketAddr, TcpStream},
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, Mutex, mpsc},
    thread,
    time::{Duration, Instant},
};

use remuda_wire::{
    session::{Exec, Message},
    setup::STEP_KEY,
    slurm::{expand_file_pattern, run_lengths},
};

use super::{
    environment::{
        from_init, host_names, join, of_allocation, original, required, step_addresses, variable,
    },
    layout::{JobAllocation, Layout},
    ledger::Ledger,
    options::Options,
    pmi,
    relay::{self, SharedFile, Sink, Sinks, TaskEnd},
};
use crate::{
    children::{NODE_VARIABLES, STEP_LIMITS},
    output::open_copy,
    peer::Peer,
    system::{self, SIGKILL},
};

/// The script starts as soon as its own node is ready, while another may still pull a large image.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3600);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// A step gets these variables whatever `--export` says, and also all that start with `SLURM`.
const ALWAYS_EXPORTED: [&str; 5] = ["HOME", "LOGNAME", "PATH", "USER", STEP_KEY];

/// A step that has been given its CPUs and GPUs.
struct Step {
    number: u64,
    options: Options,
    allocation: JobAllocation,
    layout: Layout,
}

/// Waits until the step fits beside the job's other steps, runs it, and returns its exit code.
pub fn run(arguments: &[OsString]) -> Result<i32, String> {
    let options = Options::read(arguments)?;
    if let Some(answer) = &options.answer {
        return writeln!(io::stdout(), "{answer}").map(|()| 0).map_err(|error| error.to_string());
    }
    if !options.is_quiet {
        for warning in &options.warnings {
            eprintln!("srun: warning: {warning}");
        }
    }
    let allocation = JobAllocation {
        nodes: host_names(&of_allocation::<String>("SLURM_JOB_NODELIST")?)?,
        cpus: of_allocation("SLURM_CPUS_ON_NODE")?,
        gpus: of_allocation("SLURM_GPUS_ON_NODE").unwrap_or(0),
        tasks: variable("SLURM_NTASKS").filter(|count| *count > 0),
        tasks_per_node: variable("SLURM_NTASKS_PER_NODE").filter(|count| *count > 0),
        cpus_per_task: variable("SRUN_CPUS_PER_TASK").or(variable("SLURM_CPUS_PER_TASK")),
        gpus_per_task: variable("SLURM_GPUS_PER_TASK"),
    };
    let ledger_error = |error| format!("cannot keep track of the job's steps: {error}");
    let mut should_announce_wait = !options.is_quiet;
    loop {
        let ledger = Ledger::lock().map_err(ledger_error)?;
        let held = ledger.held().map_err(ledger_error)?;
        if let Some(layout) = allocation.lay_out(&options, &held)? {
            let parts = if options.overlaps { &[][..] } else { &layout.parts };
            // The step holds its parts for as long as `_entry` is open.
            let (number, _entry) = ledger.add_step(parts).map_err(ledger_error)?;
            return Step { number, options, allocation, layout }.run();
        }
        drop(ledger);
        if should_announce_wait {
            eprintln!(
                "srun: waiting for other steps to free CPUs or GPUs; --overlap would share them"
            );
            should_announce_wait = false;
        }
        thread::sleep(RETRY_INTERVAL);
    }
}

/// Whether a variable differs between nodes, and still has the value that this node gave it.
fn is_unchanged_node_variable(name: &OsString, value: &OsString) -> bool {
    if !NODE_VARIABLES.iter().any(|known| name == known) {
        return false;
    }
    original(&name.to_string_lossy()).is_some_and(|known| known == value.as_encoded_bytes())
}

/// Connects to the init on a node, retrying until that init listens, and starts a task there.
fn start_task(address: SocketAddr, key: &str, exec: Exec) -> io::Result<Peer> {
    let deadline = Instant::now() + CONNECT_TIMEOUT;
    let mut socket = loop {
        match TcpStream::connect(address) {
            Err(error)
                if error.kind() == io::ErrorKind::ConnectionRefused
                    && Instant::now() < deadline =>
            {
                thread::sleep(RETRY_INTERVAL);
            }
            result => break result?,
        }
    };
    socket.set_nodelay(true)?;
    socket.write_all(key.as_bytes())?;
    let task = Peer::new(socket);
    task.send(&Message::Exec(exec))?;
    Ok(task)
}

fn share(stream: BorrowedFd<'_>) -> Result<SharedFile, String> {
    let descriptor = stream.try_clone_to_owned().map_err(|error| error.to_string())?;
    Ok(Arc::new(Mutex::new(File::from(descriptor))))
}

impl Step {
    /// The index among the job's nodes of the node that a task runs on.
    fn node_of(&self, rank: usize) -> usize {
        self.layout.parts[self.layout.tasks[rank].part].node
    }

    fn node_name_of(&self, rank: usize) -> &str {
        &self.allocation.nodes[self.node_of(rank)]
    }

    fn ranks_on(&self, part: usize) -> impl Iterator<Item = usize> {
        (0..self.layout.tasks.len()).filter(move |rank| self.layout.tasks[*rank].part == part)
    }

    /// The variables of `srun` that `--export` passes on, and those that it sets.
    fn exported_variables(&self) -> BTreeMap<OsString, OsString> {
        let items: Vec<_> = self.options.export.as_deref().unwrap_or("ALL").split(',').collect();
        let exports_all = items.iter().any(|item| item.eq_ignore_ascii_case("all"));
        let is_exported = |name: &str| {
            exports_all
                || name.starts_with("SLURM")
                || ALWAYS_EXPORTED.contains(&name)
                || items.contains(&name)
        };
        let mut variables: BTreeMap<_, _> =
            env::vars_os().filter(|(name, _)| is_exported(&name.to_string_lossy())).collect();
        for (name, value) in items.iter().filter_map(|item| item.split_once('=')) {
            variables.insert(name.into(), value.into());
        }
        variables
    }

    fn environment_of(&self, rank: usize) -> BTreeMap<OsString, OsString> {
        let Self { allocation, layout, options, .. } = self;
        let task = &layout.tasks[rank];
        let tasks_per_node = (0..layout.parts.len()).map(|part| self.ranks_on(part).count() as u64);
        let node_names = layout.parts.iter().map(|part| &allocation.nodes[part.node]);

        let mut variables = self.exported_variables();
        variables.retain(|name, value| !is_unchanged_node_variable(name, value));
        let mut set = |names: &[&str], value: String| {
            for name in names {
                variables.insert(name.into(), value.clone().into());
            }
        };
        set(&[STEP_LIMITS], system::current_limits().to_text());
        set(&["SLURM_PROCID"], rank.to_string());
        set(&["SLURM_LOCALID"], task.local_id.to_string());
        set(&["SLURM_NODEID"], task.part.to_string());
        set(&["SLURM_GTIDS"], join(self.ranks_on(task.part), ","));
        set(
            &["SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"],
            layout.tasks.len().to_string(),
        );
        set(&["SLURM_NNODES", "SLURM_STEP_NUM_NODES"], layout.parts.len().to_string());
        set(&["SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"], run_lengths(tasks_per_node));
        set(&["SLURM_JOB_NODELIST"], allocation.nodes.join(","));
        set(&["SLURM_STEP_NODELIST"], join(node_names, ","));
        set(&["SLURM_STEP_ID", "SLURM_STEPID"], self.number.to_string());
        set(&["SLURMD_NODENAME"], self.node_name_of(rank).to_owned());
        set(&["SLURM_LAUNCH_NODE_IPADDR"], variable("REMUDA_ADDRESS").unwrap_or_default());
        if allocation.gpus > 0 {
            set(&["CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS"], join(&task.gpus, ","));
        }
        if let Some(cpus) = options.cpus_per_task {
            set(&["SLURM_CPUS_PER_TASK"], cpus.to_string());
        }
        if let Some(tasks) = options.tasks_per_node {
            set(&["SLURM_NTASKS_PER_NODE"], tasks.to_string());
        }
        variables
    }

    fn exec_of(&self, rank: usize, pmi: Option<&pmi::Server>) -> Exec {
        let mut variables = self.environment_of(rank);
        // A step inside another step must not join the outer one's ranks.
        variables.retain(|name, _| name != pmi::PORT_VARIABLE && name != pmi::ID_VARIABLE);
        if let Some(pmi) = pmi {
            let port = format!("{}:{}", pmi.address.ip(), pmi.address.port());
            variables.insert(pmi::PORT_VARIABLE.into(), port.into());
            variables.insert(pmi::ID_VARIABLE.into(), pmi.ids[rank].to_string().into());
        }
        let mut pairs = Vec::new();
        for (mut pair, value) in variables {
            pair.push("=");
            pair.push(value);
            pairs.push(pair);
        }
        let current_directory = env::current_dir().unwrap_or_default();
        let directory = current_directory.join(self.options.directory.as_deref().unwrap_or(""));
        Exec {
            command: self.options.command.clone(),
            env: pairs,
            // Going through the components drops a trailing slash.
            directory: Some(directory.components().as_path().into()),
            terminal: None,
        }
    }

    /// Expands the pattern of `--output` or `--error` for one task.
    fn file_name(&self, pattern: &str, rank: usize) -> String {
        let text_of = |name| variable::<String>(name).unwrap_or_default();
        expand_file_pattern(pattern, |placeholder| {
            placeholder.pad(match placeholder.letter {
                Some('j') => text_of("SLURM_JOB_ID"),
                Some('J') => format!("{}.{}", text_of("SLURM_JOB_ID"), self.number),
                Some('A') => text_of("REMUDA_JOB_ID"),
                Some('a') => text_of("SLURM_ARRAY_TASK_ID"),
                Some('x') => text_of("SLURM_JOB_NAME").replace('/', "_"),
                Some('u') => text_of("SLURM_JOB_USER"),
                Some('s') => self.number.to_string(),
                Some('t') => rank.to_string(),
                Some('n') => self.layout.tasks[rank].part.to_string(),
                Some('N') => self.node_name_of(rank).to_owned(),
                Some(other) => other.to_string(),
                None => String::new(),
            })
        })
    }

    /// Opens the outputs of all tasks, in order of rank. Each file is opened only once.
    fn open_sinks(&self) -> Result<Vec<Sinks>, String> {
        let options = &self.options;
        let task_count = self.layout.tasks.len();
        let label_width = (task_count - 1).to_string().len();
        let srun_stdout = share(io::stdout().as_fd())?;
        let srun_stderr = share(io::stderr().as_fd())?;
        let mut files = BTreeMap::<String, SharedFile>::new();
        let mut open_sink = |rank: usize, pattern: Option<&String>, default: &SharedFile| {
            let mut file = default.clone();
            if let Some(pattern) = pattern {
                let name = self.file_name(pattern, rank);
                if !files.contains_key(&name) {
                    let opened = open_copy(name.as_ref(), options.appends)?;
                    files.insert(name.clone(), Arc::new(Mutex::new(opened)));
                }
                file = files[&name].clone();
            }
            let label =
                if options.labels { format!("{rank:>label_width$}: ") } else { String::new() };
            let is_line_buffered = task_count > 1 || options.labels;
            Ok::<_, String>(Sink { file, label, is_line_buffered, buffer: Vec::new() })
        };

        let stdout_pattern = options.output.as_ref();
        let stderr_pattern = options.errors.as_ref().or(stdout_pattern);
        let mut sinks = Vec::new();
        for rank in 0..task_count {
            sinks.push(Sinks {
                stdout: open_sink(rank, stdout_pattern, &srun_stdout)?,
                stderr: open_sink(rank, stderr_pattern, &srun_stderr)?,
            });
        }
        Ok(sinks)
    }

    /// A lone task needs no PMI, since MPI without it is a world of one.
    fn bind_pmi(&self, addresses: &[SocketAddr]) -> Result<Option<pmi::Server>, String> {
        if self.options.has_no_pmi || self.layout.tasks.len() == 1 {
            return Ok(None);
        }
        // Inside a step, `SLURM_NODEID` counts only that step's nodes.
        let node: usize = from_init("SLURM_NODEID").ok_or("cannot tell which node this is")?;
        let own = *addresses.get(node).ok_or("REMUDA_STEP_PEERS has been changed")?;
        let nodes = self.layout.tasks.iter().map(|task| task.part).collect();
        pmi::Server::bind(own, nodes)
            .map(Some)
            .map_err(|error| format!("cannot serve PMI: {error}"))
    }

    /// Runs all tasks, and returns the highest of their exit codes.
    fn run(&self) -> Result<i32, String> {
        let addresses = step_addresses()?;
        let key = required::<String>(STEP_KEY)?;
        let sinks = self.open_sinks()?;
        let pmi = self.bind_pmi(&addresses)?;
        let mut tasks = Vec::new();
        for rank in 0..self.layout.tasks.len() {
            let address =
                *addresses.get(self.node_of(rank)).ok_or("SLURM_JOB_NODELIST has been changed")?;
            let task =
                start_task(address, &key, self.exec_of(rank, pmi.as_ref())).map_err(|error| {
                    format!("cannot reach {} at {address}: {error}", self.node_name_of(rank))
                })?;
            tasks.push(task);
        }
        let tasks: Arc<[Peer]> = tasks.into();
        let ends = relay::start(&tasks, sinks, !self.options.has_no_input);
        pmi.map(pmi::Server::start)
            .transpose()
            .map_err(|error| format!("cannot serve PMI: {error}"))?;
        self.wait_for(&tasks, &ends)
    }

    /// Waits for all tasks to end. `--kill-on-bad-exit` and `--wait` make it kill the remaining ones.
    fn wait_for(&self, tasks: &[Peer], ends: &mpsc::Receiver<TaskEnd>) -> Result<i32, String> {
        let mut highest_code = 0;
        let mut kill_at: Option<Instant> = None;
        let mut has_killed = false;
        loop {
            let timeout = match kill_at {
                Some(time) if !has_killed => time.saturating_duration_since(Instant::now()),
                _ => Duration::MAX,
            };
            let TaskEnd { rank, code } = match ends.recv_timeout(timeout) {
                Ok(end) => end,
                Err(mpsc::RecvTimeoutError::Disconnected) => return Ok(highest_code),
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    relay::send_to_all(tasks, &Message::Signal(SIGKILL as u8));
                    has_killed = true;
                    continue;
                }
            };
            let node = self.node_name_of(rank);
            let code = code.map_err(|error| format!("{node}: task {rank}: {error}"))?;
            // A task that was killed because another failed must not hide that other task's code.
            let was_killed_for_a_failure = has_killed && highest_code != 0;
            if code != 0 && !was_killed_for_a_failure {
                eprintln!("srun: error: {node}: task {rank}: Exited with exit code {code}");
                highest_code = highest_code.max(code);
            }

            let kills_now = code != 0 && self.options.kills_on_bad_exit;
            let delay_seconds = if kills_now { Some(0) } else { self.options.wait };
            if let Some(seconds) = delay_seconds {
                let time = Instant::now() + Duration::from_secs(seconds);
                kill_at = Some(kill_at.map_or(time, |earlier| earlier.min(time)));
            }
        }
    }
}
