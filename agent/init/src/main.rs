//! PID 1 of every container. It runs the command, forwards signals, reaps, writes the log, and
//! serves sessions. Under their names, it is also the Slurm commands that scripts call.

mod cgroup;
mod children;
mod console;
mod output;
mod sessions;
mod slurm;
mod stdin;
mod stopping;
mod system;

use std::{
    convert::Infallible,
    env,
    ffi::{OsStr, OsString},
    fs::{self, File},
    io::{self, Read},
    os::unix::{ffi::OsStrExt, net::UnixListener, process::ExitStatusExt},
    path::Path,
    process::{self, ExitStatus},
    sync::{Arc, Mutex, MutexGuard, PoisonError, atomic::Ordering, mpsc},
    thread,
    time::{Duration, Instant},
};

use remuda_wire::{
    exit_marker::{self, ExitMarker},
    frame::{self, Stream},
    session::{Exec, Size},
    setup::{CHECK, HOLD, Input, Mode, RUN, SECRETS, SLURM_DIRECTORY, SOCKET, Setup, WARN_SIGNAL},
};

use crate::{
    children::{CANNOT_RUN, Child, Children, Kind, code_of},
    console::Console,
    output::Output,
    sessions::Host,
    stdin::Stdin,
    stopping::Stopper,
    system::{SIGCHLD, SIGHUP, SIGKILL, SIGPIPE, SIGTERM},
};

/// What outlives the command, such as the `tee` of `exec > >(tee log)`, has this long to finish.
const LAST_WORDS: Duration = Duration::from_secs(3);

/// As Slurm gives by default.
const REQUEUE_GRACE: Duration = Duration::from_secs(30);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Outcome {
    code: i32,
    verdict: ExitMarker,
}

impl Outcome {
    /// Of a command that nothing had asked to stop.
    fn of_command(status: ExitStatus) -> Self {
        let code = code_of(status);
        let verdict = match status.signal() {
            Some(signal) => ExitMarker::Signalled(signal as u8),
            None => ExitMarker::Finished(code),
        };
        Self { code, verdict }
    }
}

fn main() {
    let arguments = Vec::from_iter(env::args_os());
    if let Some((program, rest)) = arguments.split_first()
        && let Some(code) = slurm::run_as(Path::new(program), rest)
    {
        process::exit(code);
    }
    system::hold_all();
    let arguments: Vec<_> =
        arguments.iter().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    if arguments == [CHECK] {
        return;
    }
    // Anywhere but at PID 1, a broadcast would reach all of the user's processes.
    let (1, Some(setup)) = (process::id(), Setup::from_arguments(&arguments)) else {
        eprintln!("this program is only for remuda's agent to run, as PID 1 of a container");
        process::exit(CANNOT_RUN);
    };
    if let Err(error) = exit_marker::claim(setup.log.as_ref()) {
        eprintln!("this attempt has run before, or was never meant to: {error}");
        process::exit(CANNOT_RUN);
    }

    // The job's output files and its checkpoint directory are made here, and a log that its owner must read.
    if let Some(umask) = setup.limits.umask {
        system::set_umask(umask & 0o077);
    }
    let output = Arc::new(Mutex::new(Output::new(&setup)));
    if let Err(error) = system::allow_many_files() {
        lock(&output).complain(&format!("cannot raise the limit on open files: {error}"));
    }
    let outcome = run(&setup, &output).unwrap_or_else(|message| {
        lock(&output).complain(&message);
        Outcome { code: CANNOT_RUN, verdict: ExitMarker::Unable }
    });
    if cgroup::has_oom_kill()
        && let Err(error) = exit_marker::record_out_of_memory(setup.log.as_ref())
    {
        lock(&output).complain(&format!("cannot record that it ran out of memory: {error}"));
    }
    if let Err(error) = exit_marker::record(setup.log.as_ref(), outcome.verdict) {
        lock(&output).complain(&format!("cannot record exit code {}: {error}", outcome.code));
    }
    process::exit(outcome.code);
}

/// The variables that Docker has not been told of.
fn own_variables(setup: &Setup) -> io::Result<Vec<OsString>> {
    let file = Path::new(RUN).join(SECRETS);
    let secrets = fs::read(&file)?;
    fs::remove_file(file)?;
    let mut all: Vec<_> =
        secrets.split(|byte| *byte == 0).map(|pair| OsStr::from_bytes(pair).to_owned()).collect();
    if setup.mode == Mode::Slurm {
        let mut path = OsString::from(format!("PATH={SLURM_DIRECTORY}:"));
        path.push(env::var_os("PATH").unwrap_or_default());
        all.push(path);
    }
    Ok(all)
}

/// The agent removes the file once it has set the limits that need the container to exist.
fn wait_while_held() {
    while Path::new(RUN).join(HOLD).exists() {
        thread::sleep(Duration::from_millis(5));
    }
}

fn pipe_stdin(
    main: &mut Child,
    kind: Input,
    output: &Arc<Mutex<Output>>,
) -> io::Result<Arc<Stdin>> {
    // The command sees the end of its input only when no other handle on the pipe is left.
    let pipe = std::mem::replace(&mut main.input, File::open("/dev/null")?);
    let stdin = Arc::new(Stdin::new(pipe));
    let watched = stdin.clone();
    let output = output.clone();
    sessions::in_background(move || {
        if !watched.until_abandoned(stdin::CLIENT_TIMEOUT) {
            return;
        }
        match kind {
            Input::Stream => lock(&output).complain(
                "`remuda run` has gone before the end of the input; a command that reads it will wait",
            ),
            _ => watched.end(),
        }
    })?;
    Ok(stdin)
}

fn run(setup: &Setup, output: &Arc<Mutex<Output>>) -> Result<Outcome, String> {
    let variables =
        own_variables(setup).map_err(|error| format!("cannot read its secrets: {error}"))?;

    env::set_current_dir(&setup.workdir).map_err(|error| {
        let hint = "a job sees only the folders on the allow-list, and its mounts";
        format!("cannot enter {}: {error}; {hint}", setup.workdir)
    })?;
    lock(output).open_copies(setup)?;
    if let Some(directory) = &setup.checkpoint {
        fs::create_dir_all(directory)
            .map_err(|error| format!("cannot make {directory}: {error}"))?;
    }
    wait_while_held();
    let children = Arc::new(Children::new(variables, setup));
    let no_sessions = |error| format!("cannot take sessions: {error}");
    let listener = UnixListener::bind(Path::new(RUN).join(SOCKET)).map_err(no_sessions)?;
    if setup.mode == Mode::Slurm {
        slurm::take_steps(&children)?;
    }

    let terminal = (setup.mode == Mode::Terminal).then_some(Size::USUAL);
    let exec = Exec {
        command: setup.command.iter().map(Into::into).collect(),
        terminal,
        ..Exec::default()
    };
    let only_waits = setup.mode == Mode::Slurm && setup.command.is_empty();
    let mut main = match (!only_waits).then(|| children.spawn(Kind::Main, &exec)).transpose() {
        Ok(main) => main,
        Err((code, message)) => {
            lock(output).complain(&message);
            return Ok(Outcome { code, verdict: ExitMarker::Finished(code) });
        }
    };
    let keyboard = main.as_ref().filter(|_| terminal.is_some()).map(|main| main.input.try_clone());
    let console =
        keyboard.transpose().map_err(no_sessions)?.map(|terminal| Arc::new(Console::new(terminal)));
    let stdin = match &mut main {
        Some(main) if setup.stdin != Input::Empty && terminal.is_none() => {
            Some(pipe_stdin(main, setup.stdin, output).map_err(no_sessions)?)
        }
        _ => None,
    };
    sessions::serve_visitors(
        listener,
        Host { children: children.clone(), console: console.clone(), stdin },
    )
    .map_err(no_sessions)?;

    let (pumping, pumps) = mpsc::channel::<Infallible>();
    let outcome = thread::scope(|scope| {
        for (stream, pipe) in main.iter_mut().flat_map(|main| main.outputs.drain(..)) {
            let console = console.as_deref();
            let pumping = pumping.clone();
            scope.spawn(move || (pump(pipe, stream, output, console), drop(pumping)));
        }
        drop(pumping);
        let outcome = supervise(main.as_ref(), setup, &children);
        // This returns as soon as the pipes have closed, which is usually at once.
        let Err(_closed_or_late) = pumps.recv_timeout(LAST_WORDS);
        system::broadcast(SIGKILL);
        outcome
    });
    let give_up_at = Instant::now() + LAST_WORDS;
    while sessions::UNREPORTED.load(Ordering::Relaxed) > 0 && Instant::now() < give_up_at {
        children.reap();
        thread::sleep(Duration::from_millis(10));
    }
    for console in console.iter() {
        console.close(outcome.code);
    }
    Ok(outcome)
}

fn pump(mut pipe: File, stream: Stream, output: &Mutex<Output>, console: Option<&Console>) {
    let mut buffer = vec![0; frame::LONGEST];
    loop {
        match pipe.read(&mut buffer) {
            Ok(0) => return,
            Ok(length) => {
                lock(output).write(stream, &buffer[..length]);
                for console in console.iter() {
                    console.show(&buffer[..length]);
                }
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            // A terminal gives an error in place of the end.
            Err(_) if console.is_some() => return,
            Err(error) => {
                return lock(output).complain(&format!("cannot read the output: {error}"));
            }
        }
    }
}

/// Signals go to the main process alone, so that its workers live to write a checkpoint. Slurm's
/// scripts and interactive shells pass nothing on, so there a stop reaches every process.
fn supervise(main: Option<&Child>, setup: &Setup, children: &Children) -> Outcome {
    let mut code = None;
    let mut stopped_by = None;
    let mut requeues = false;
    let stopper = Stopper::new(setup.grace);
    loop {
        let signal = system::next();
        let running = main.filter(|_| code.is_none()).map(|main| main.id);
        let to_main = |number| running.into_iter().for_each(|id| system::send(id, number));
        let number = signal.number;
        let is_from_outside = signal.sender == 0;
        let is_stop = is_from_outside && [SIGTERM, setup.stop_signal].contains(&number);
        stopped_by = stopped_by.or(is_stop.then_some(number));
        match (setup.mode, setup.warning) {
            _ if [SIGCHLD, SIGPIPE].contains(&number) => {}
            (_, Some((warning, true))) if is_from_outside && number == WARN_SIGNAL.1 => {
                to_main(warning)
            }
            (_, Some((warning, false))) if is_from_outside && number == WARN_SIGNAL.1 => {
                for id in children.of_kind(Kind::Step) {
                    system::send(id, warning);
                }
            }
            (Mode::Slurm, _) if number == slurm::REQUEUE_SIGNAL => {
                if stopped_by.is_none() {
                    stopped_by = Some(SIGTERM);
                    requeues = true;
                    system::broadcast(SIGTERM);
                    thread::spawn(|| {
                        thread::sleep(REQUEUE_GRACE);
                        system::broadcast(SIGKILL);
                    });
                }
            }
            (Mode::Slurm, _) if is_stop => stopper.signal_all(number),
            (Mode::Command, _) if is_stop && let Some(id) = running => {
                stopper.signal_one(id, number)
            }
            (Mode::Terminal, _) if is_stop => {
                system::broadcast(number);
                to_main(SIGHUP);
            }
            _ => to_main(number),
        }

        let none_left = children.reap();
        let ended = main
            .map_or(stopped_by.map(|_| ExitStatus::default()), |main| main.exit.try_recv().ok());
        if let Some(exit) = ended.filter(|_| code.is_none()) {
            let Some(stop) = stopped_by else { return Outcome::of_command(exit) };
            code = Some(code_of(exit));
            // A wrapping shell dies at once and passes nothing on. What it started still gets the
            // signal, and the rest of the grace period.
            if setup.mode == Mode::Command {
                stopper.signal_all(stop);
            }
            for id in children.of_kind(Kind::Visitor) {
                children.signal_group(id, SIGHUP);
            }
        }
        if let Some(code) = code.filter(|_| none_left) {
            let verdict = if requeues { ExitMarker::Requeue } else { ExitMarker::Unfinished };
            return Outcome { code, verdict };
        }
    }
}
