//! Runs one task: prepares its files, starts its command, copies its output, and records how it ended.

use std::{
    convert::Infallible,
    env,
    ffi::{OsStr, OsString},
    fs::{self, File},
    io::{self, Read},
    os::unix::{ffi::OsStrExt, net::UnixListener},
    path::Path,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use remuda_wire::{
    exit_marker::{self, ExitMarker},
    frame::{self, Stream},
    session::{Exec, Size},
    setup::{
        COMMAND, FIREWALL_HOLD, HOLD, Input, Mode, RUN, SECRETS, SLURM_DIRECTORY, SOCKET, Setup,
    },
    writer::Fill,
};

use crate::{
    cgroup,
    children::{CANNOT_RUN, Child, ChildKind, Children, task_variable},
    console::Console,
    fence::Fence,
    output::{DRAIN_TIMEOUT, Output},
    process_limit,
    sessions::{self, Targets},
    slurm,
    stdin::{self, Stdin},
    supervisor::{TaskExit, supervise},
    system::{self, SIGKILL},
    threads::{in_background, lock},
};

/// How often a task whose log has no room tries to write again.
const ROOM_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Runs the task to its end, and returns the code that the container should exit with.
pub fn run(setup: &Setup) -> i32 {
    // The init creates the job's output files and checkpoint directory, so it takes the job's
    // umask. It also creates the log, which the owner must be able to read whatever that umask is.
    if let Some(umask) = setup.limits.umask {
        system::set_umask(umask & 0o077);
    }
    let output = Arc::new(Mutex::new(Output::new(setup)));
    let log_error = |message: &str| lock(&output).write_error(message);
    if let Err(error) = system::raise_open_file_limit() {
        log_error(&format!("cannot raise the limit on open files: {error}"));
    }
    let outcome = run_command(setup, &output).unwrap_or_else(|message| {
        log_error(&message);
        TaskExit { code: CANNOT_RUN, marker: ExitMarker::InitFailed }
    });
    process_limit::report(&output);
    if cgroup::has_oom_kill()
        && let Err(error) = exit_marker::record_out_of_memory(setup.log.as_ref())
    {
        log_error(&format!("cannot record that it ran out of memory: {error}"));
    }
    if let Err(error) = exit_marker::record(setup.log.as_ref(), outcome.marker) {
        log_error(&format!("cannot record exit code {}: {error}", outcome.code));
    }
    outcome.code
}

/// An error means that the init did not get as far as running the command.
fn run_command(setup: &Setup, output: &Arc<Mutex<Output>>) -> Result<TaskExit, String> {
    let variables =
        take_extra_variables(setup).map_err(|error| format!("cannot read its secrets: {error}"))?;
    let command =
        take_list(COMMAND).map_err(|error| format!("cannot read its command: {error}"))?;
    let fence = Fence::start().map_err(|error| format!("cannot read its lease: {error}"))?;
    let wait_for_fence = || fence.as_deref().map_or((), Fence::wait_until_allowed);
    wait_for_fence();
    prepare_files(setup, output)?;
    wait_while_held();
    wait_for_fence();
    process_limit::watch(output.clone())
        .map_err(|error| format!("cannot watch its limit on processes: {error}"))?;
    let children = Arc::new(Children::new(variables, setup));
    let session_error = |error| format!("cannot take sessions: {error}");
    let listener = UnixListener::bind(Path::new(RUN).join(SOCKET)).map_err(session_error)?;
    if setup.mode == Mode::Slurm {
        slurm::listen_for_steps(&children)?;
    }

    // In a Slurm job, only the first node runs the script. The other nodes just wait for steps.
    let has_command = setup.mode != Mode::Slurm || !command.is_empty();
    let mut main = None;
    if has_command {
        let exec = Exec {
            command,
            terminal: (setup.mode == Mode::Terminal).then_some(Size::DEFAULT),
            ..Exec::default()
        };
        match children.spawn(ChildKind::Main, &exec) {
            Ok(child) => main = Some(child),
            Err(error) => {
                lock(output).write_error(&error.message);
                return Ok(TaskExit { code: error.code, marker: ExitMarker::Finished(error.code) });
            }
        }
    }

    let mut console = None;
    let mut stdin = None;
    if let Some(main) = &mut main {
        if setup.mode == Mode::Terminal {
            console = Some(Arc::new(Console::new(main.input.try_clone().map_err(session_error)?)));
        } else if setup.stdin != Input::Empty {
            stdin = Some(take_stdin(main, setup.stdin, output).map_err(session_error)?);
        }
    }
    let targets = Targets { children: children.clone(), console: console.clone(), stdin };
    sessions::serve_agent(listener, targets).map_err(session_error)?;

    let outcome = supervise_and_copy_output(main, setup, &children, output, console.as_deref());
    wait_for_steps_to_report(&children);
    if let Some(console) = console {
        console.close(outcome.code);
    }
    Ok(outcome)
}

/// Reads a file in which the agent has ended each item with a NUL, and deletes the file.
fn take_list(name: &str) -> io::Result<Vec<OsString>> {
    let file = Path::new(RUN).join(name);
    let content = fs::read(&file)?;
    fs::remove_file(file)?;
    let Some(items) = content.strip_suffix(&[0]) else { return Ok(Vec::new()) };
    Ok(items.split(|byte| *byte == 0).map(|item| OsStr::from_bytes(item).to_owned()).collect())
}

/// The variables that Docker does not know of: the job's own, its secrets, and for a Slurm job a
/// `PATH` that finds `srun`.
fn take_extra_variables(setup: &Setup) -> io::Result<Vec<OsString>> {
    let mut variables = take_list(SECRETS)?;
    if setup.mode == Mode::Slurm {
        let mut path = OsString::from(format!("PATH={SLURM_DIRECTORY}:"));
        path.push(task_variable(&variables, "PATH").unwrap_or_default());
        variables.push(path);
    }
    Ok(variables)
}

fn prepare_files(setup: &Setup, output: &Mutex<Output>) -> Result<(), String> {
    env::set_current_dir(&setup.workdir).map_err(|error| {
        let hint = "a job sees only the directories on the allow-list, and its mounts";
        format!("cannot enter {}: {error}; {hint}", setup.workdir)
    })?;
    lock(output).open_copies(setup)?;
    if let Some(directory) = &setup.checkpoint {
        fs::create_dir_all(directory)
            .map_err(|error| format!("cannot make {directory}: {error}"))?;
    }
    Ok(())
}

/// Some limits, and the firewall, can be set only on a container that exists. The agent removes a
/// hold file when it has set each.
fn wait_while_held() {
    while [HOLD, FIREWALL_HOLD].iter().any(|hold| Path::new(RUN).join(hold).exists()) {
        thread::sleep(Duration::from_millis(5));
    }
}

/// Hands the command's standard input over to sessions, and watches for its client to disappear.
fn take_stdin(
    main: &mut Child,
    kind: Input,
    output: &Arc<Mutex<Output>>,
) -> io::Result<Arc<Stdin>> {
    // The command sees the end of its input only when no other handle on the pipe is left.
    let pipe = std::mem::replace(&mut main.input, File::open("/dev/null")?);
    let stdin = Arc::new(Stdin::new(pipe));
    let watched = stdin.clone();
    let output = output.clone();
    in_background(move || {
        if !watched.wait_until_abandoned(stdin::CLIENT_TIMEOUT) {
            return;
        }
        match kind {
            Input::Stream => lock(&output).write_error(
                "`remuda run` has gone before the end of the input; a command that reads it will wait",
            ),
            Input::Terminal | Input::Empty => watched.close(),
        }
    })?;
    Ok(stdin)
}

/// Returns when the command has ended and its output has been copied. Whatever the command has
/// left running is killed.
fn supervise_and_copy_output(
    mut main: Option<Child>,
    setup: &Setup,
    children: &Children,
    output: &Mutex<Output>,
    console: Option<&Console>,
) -> TaskExit {
    let pipes = main.as_mut().map(|main| std::mem::take(&mut main.outputs)).unwrap_or_default();
    // Nothing is sent on this channel. It closes when the last copying thread drops its sender.
    let (copying, copiers) = mpsc::channel::<Infallible>();
    let has_ended = &AtomicBool::new(false);
    thread::scope(|scope| {
        for (stream, pipe) in pipes {
            let copying = copying.clone();
            scope.spawn(move || {
                copy_output(pipe, stream, output, console, has_ended);
                drop(copying);
            });
        }
        drop(copying);
        let outcome = supervise(main.as_ref(), setup, children);
        has_ended.store(true, Ordering::Relaxed);
        // The pipes usually close at once, unless a background process still holds them.
        let Err(_closed_or_timed_out) = copiers.recv_timeout(DRAIN_TIMEOUT);
        system::broadcast(SIGKILL);
        outcome
    })
}

/// Copies a pipe to its end. While the log has no room, the pipe fills, and the command waits.
fn copy_output(
    mut pipe: File,
    stream: Stream,
    output: &Mutex<Output>,
    console: Option<&Console>,
    has_command_ended: &AtomicBool,
) {
    // A task whose command has ended must not keep its GPUs while it waits for room.
    let fill =
        || if has_command_ended.load(Ordering::Relaxed) { Fill::PastLimit } else { Fill::ToLimit };
    let mut buffer = vec![0; frame::MAX_LENGTH];
    loop {
        match pipe.read(&mut buffer) {
            Ok(0) => return,
            Ok(length) => {
                while !lock(output).try_write(stream, &buffer[..length], fill()) {
                    thread::sleep(ROOM_POLL_INTERVAL);
                }
                if let Some(console) = console {
                    console.show(&buffer[..length]);
                }
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            // A terminal reports its end as an error.
            Err(_) if console.is_some() => return,
            Err(error) => {
                lock(output).write_error(&format!("cannot read the output: {error}"));
                return;
            }
        }
    }
}

/// Gives the sessions of killed steps time to send their exit codes to `srun`.
fn wait_for_steps_to_report(children: &Children) {
    let deadline = Instant::now() + DRAIN_TIMEOUT;
    while sessions::has_unreported_steps() && Instant::now() < deadline {
        children.reap();
        thread::sleep(Duration::from_millis(10));
    }
}
