//! PID 1 of every container. It runs the command, forwards signals, reaps, and writes the log.
//!
//! `init LOG_FOLDER LOG_LIMIT STOP_SIGNAL WORKDIR OUTPUT append|replace COMMAND...`, where OUTPUT may
//! be empty.

mod signals;

use std::{
    convert::Infallible,
    env,
    ffi::{OsStr, OsString},
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::process::ExitStatusExt,
    path::Path,
    process::{self, Child, Command, Stdio},
    sync::{Mutex, PoisonError, mpsc},
    thread,
    time::Duration,
};

use remuda_init::{
    frame::{self, Stream},
    verdict::{self, Verdict},
    writer::Writer,
};
use signals::{Reaped, SIGCHLD, SIGKILL, SIGTERM};

/// As a shell has them.
const CANNOT_RUN: i32 = 126;
const NOT_FOUND: i32 = 127;
/// What outlives the command, such as the `tee` of `exec > >(tee log)`, has this long to finish.
const LAST_WORDS: Duration = Duration::from_secs(3);

struct Output {
    log: Writer,
    copy: Option<File>,
}

impl Output {
    fn write(&mut self, stream: Stream, bytes: &[u8]) {
        self.log.write(stream, bytes);
        if let Some(Err(error)) = self.copy.as_mut().map(|file| file.write_all(bytes)) {
            self.copy = None;
            self.complain(&format!("stopped writing the output file: {error}"));
        }
    }

    fn complain(&mut self, message: &str) {
        self.write(Stream::Stderr, format!("remuda: {message}\n").as_bytes());
    }
}

struct Outcome {
    code: i32,
    verdict: Verdict,
}

impl Outcome {
    fn of_command(code: i32, interrupted: bool) -> Self {
        Self {
            code,
            verdict: if interrupted { Verdict::Unfinished } else { Verdict::Finished(code) },
        }
    }
}

fn main() {
    signals::hold_all();
    let arguments: Vec<OsString> = env::args_os().skip(1).collect();
    let limit = arguments.get(1).and_then(|limit| limit.to_str()?.parse().ok());
    let stop_signal = arguments.get(2).and_then(|number| number.to_str()?.parse().ok());
    // Anywhere but at PID 1, a broadcast would reach all of the user's processes.
    let (
        1,
        Some(limit),
        Some(stop_signal),
        [folder, _, _, workdir, copy, mode, program, rest @ ..],
    ) = (process::id(), limit, stop_signal, &arguments[..])
    else {
        eprintln!("this program is only for remuda's agent to run, as PID 1 of a container");
        process::exit(CANNOT_RUN);
    };
    if let Err(error) = verdict::claim(folder.as_ref()) {
        eprintln!("this attempt has run before, or was never meant to: {error}");
        process::exit(CANNOT_RUN);
    }
    let mut output = Output { log: Writer::new(folder.into(), limit), copy: None };
    let outcome = match prepare(&mut output, workdir.as_ref(), copy.as_ref(), mode == "append") {
        Err(message) => {
            output.complain(&message);
            Outcome { code: CANNOT_RUN, verdict: Verdict::Unable }
        }
        Ok(()) => match spawn(workdir, program, rest) {
            Ok(child) => run(child, stop_signal, &mut output),
            Err((code, message)) => {
                output.complain(&message);
                Outcome::of_command(code, false)
            }
        },
    };
    if let Err(error) = verdict::record(folder.as_ref(), outcome.verdict) {
        output.complain(&format!("cannot record exit code {}: {error}", outcome.code));
    }
    process::exit(outcome.code);
}

fn prepare(output: &mut Output, workdir: &Path, copy: &Path, appends: bool) -> Result<(), String> {
    if let Some(parent) = copy.parent() {
        let file = fs::create_dir_all(parent).and_then(|()| {
            File::options().create(true).write(true).append(appends).truncate(!appends).open(copy)
        });
        output.copy =
            Some(file.map_err(|error| format!("cannot write {}: {error}", copy.display()))?);
    }
    env::set_current_dir(workdir).map_err(|error| {
        let hint = "a job sees only the folders on the allow-list, and its mounts";
        format!("cannot enter {}: {error}; {hint}", workdir.display())
    })
}

fn spawn(workdir: &OsStr, program: &OsStr, arguments: &[OsString]) -> Result<Child, (i32, String)> {
    let mut command = Command::new(program);
    command.args(arguments).env("PWD", workdir);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    signals::release_for(&mut command);
    command.spawn().map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => (NOT_FOUND, format!("{}: command not found", program.display())),
        _ => (CANNOT_RUN, format!("cannot run {}: {error}", program.display())),
    })
}

fn run(mut child: Child, stop_signal: i32, output: &mut Output) -> Outcome {
    let output = &Mutex::new(output);
    let (pumping, pumps) = mpsc::channel::<Infallible>();
    thread::scope(|scope| {
        if let (Some(stdout), Some(stderr)) = (child.stdout.take(), child.stderr.take()) {
            let also_pumping = pumping.clone();
            scope.spawn(move || pump(stdout, Stream::Stdout, output, pumping));
            scope.spawn(move || pump(stderr, Stream::Stderr, output, also_pumping));
        }
        let outcome = supervise(child.id(), stop_signal);
        // This returns as soon as both pipes have closed, which is usually at once.
        let Err(_closed_or_late) = pumps.recv_timeout(LAST_WORDS);
        signals::broadcast(SIGKILL);
        outcome
    })
}

fn pump(
    mut pipe: impl Read,
    stream: Stream,
    output: &Mutex<&mut Output>,
    _while_open: mpsc::Sender<Infallible>,
) {
    let lock = || output.lock().unwrap_or_else(PoisonError::into_inner);
    let mut buffer = vec![0; frame::LONGEST];
    loop {
        match pipe.read(&mut buffer) {
            Ok(0) => return,
            Ok(length) => lock().write(stream, &buffer[..length]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return lock().complain(&format!("cannot read the output: {error}")),
        }
    }
}

/// Signals go to the main process alone, so that its workers live to write a checkpoint.
fn supervise(main: u32, stop_signal: i32) -> Outcome {
    let (mut code, mut stopped_by) = (None, None);
    loop {
        let signal = signals::next();
        if signal.number != SIGCHLD {
            if code.is_none() {
                let is_stop =
                    [SIGTERM, stop_signal].contains(&signal.number) && signal.from_outside;
                stopped_by = stopped_by.or(is_stop.then_some(signal.number));
                signals::send(main, signal.number);
            }
            continue;
        }
        loop {
            match (signals::reap(), code) {
                (Reaped::Child(pid, status), None) if pid == main => {
                    let exit = status.code().unwrap_or(128 + status.signal().unwrap_or(0));
                    let Some(stop) = stopped_by else { return Outcome::of_command(exit, false) };
                    // A wrapping shell dies at once and passes nothing on. What it started still
                    // gets the signal, and the rest of the grace period.
                    code = Some(exit);
                    signals::broadcast(stop);
                }
                (Reaped::Child(..), _) => {}
                (Reaped::NoneLeft, Some(code)) => return Outcome::of_command(code, true),
                (Reaped::NoneReady | Reaped::NoneLeft, _) => break,
            }
        }
    }
}
