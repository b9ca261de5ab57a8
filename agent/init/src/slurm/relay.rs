//! Connects `srun` to the running tasks of its step: input and signals go out to the tasks, and
//! their output and exit codes come back.

use std::{
    fs::File,
    io::{self, Read, Write},
    sync::{Arc, Mutex, mpsc},
    thread,
};

use remuda_wire::session::{CHUNK_SIZE, Message};

use crate::{
    peer::Peer,
    system::{self, SIGCHLD, SIGPIPE},
    threads::lock,
};

/// A file that several tasks may write to.
pub type SharedFile = Arc<Mutex<File>>;

/// Where one task's stdout or stderr goes.
pub struct Sink {
    pub file: SharedFile,
    /// Written before each line, for `--label`.
    pub label: String,
    /// Whether only whole lines are written, so that the lines of several tasks do not mix.
    pub is_line_buffered: bool,
    pub buffer: Vec<u8>,
}

fn is_line_end(byte: &u8) -> bool {
    b"\r\n".contains(byte)
}

impl Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.buffer.extend(bytes);
        if !self.is_line_buffered || self.buffer.len() > CHUNK_SIZE {
            return self.flush();
        }
        let whole_lines = self.buffer.iter().rposition(is_line_end).map_or(0, |end| end + 1);
        self.write_out(whole_lines)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.write_out(self.buffer.len())
    }

    /// Moves the first `length` bytes of the buffer to the file.
    fn write_out(&mut self, length: usize) -> io::Result<()> {
        let mut labelled = Vec::new();
        for line in self.buffer[..length].split_inclusive(is_line_end) {
            labelled.extend(self.label.as_bytes());
            labelled.extend(line);
        }
        self.buffer.drain(..length);
        lock(&self.file).write_all(&labelled)
    }
}

pub struct Sinks {
    pub stdout: Sink,
    pub stderr: Sink,
}

/// The end of one task.
pub struct TaskEnd {
    pub rank: usize,
    /// The exit code, or the error that broke the connection or the output.
    pub code: io::Result<i32>,
}

pub fn send_to_all(tasks: &[Peer], message: &Message) {
    for task in tasks {
        let _task_has_ended = task.send(message);
    }
}

/// Starts the threads that relay for the tasks, which are given in order of rank.
/// The returned channel closes when every task has ended.
pub fn start(tasks: &Arc<[Peer]>, sinks: Vec<Sinks>, has_input: bool) -> mpsc::Receiver<TaskEnd> {
    system::block_all_signals();
    let signalled = tasks.clone();
    thread::spawn(move || forward_signals(&signalled));
    if has_input {
        let fed = tasks.clone();
        thread::spawn(move || forward_stdin(&fed));
    } else {
        send_to_all(tasks, &Message::Eof);
    }

    let (sender, ends) = mpsc::sync_channel(tasks.len());
    for (rank, (task, sinks)) in tasks.iter().cloned().zip(sinks).enumerate() {
        let sender = sender.clone();
        thread::spawn(move || sender.send(TaskEnd { rank, code: receive_output(&task, sinks) }));
    }
    ends
}

fn forward_signals(tasks: &[Peer]) {
    loop {
        let signal = system::next_signal();
        // When the init signals `srun`, it signals the tasks too, so they would get it twice.
        let is_from_init = signal.sender == 1;
        if !is_from_init && ![SIGCHLD, SIGPIPE].contains(&signal.number) {
            send_to_all(tasks, &Message::Signal(signal.number as u8));
        }
    }
}

fn forward_stdin(tasks: &[Peer]) {
    let mut buffer = vec![0; CHUNK_SIZE];
    while let Ok(length @ 1..) = io::stdin().read(&mut buffer) {
        send_to_all(tasks, &Message::Data(buffer[..length].to_vec()));
    }
    send_to_all(tasks, &Message::Eof);
}

/// Writes a task's output until the task ends, and returns its exit code.
fn receive_output(task: &Peer, mut sinks: Sinks) -> io::Result<i32> {
    loop {
        match task.receive()? {
            Message::Data(bytes) => sinks.stdout.write(&bytes)?,
            Message::Errors(bytes) => sinks.stderr.write(&bytes)?,
            Message::Exit(code) => {
                let stdout_result = sinks.stdout.flush();
                let stderr_result = sinks.stderr.flush();
                stdout_result.and(stderr_result)?;
                return Ok(code.into());
            }
            _ => {}
        }
    }
}
