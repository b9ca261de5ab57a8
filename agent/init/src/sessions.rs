//! Serves sessions, which come from the agent on a Unix socket, and from `srun` over TCP.
//!
//! A session that needs several threads gives each a sender of a channel on which nothing is sent.
//! The channel closes when all those threads have ended, and until then the session sends pings.

use std::{
    convert::Infallible,
    fs::File,
    io::{self, Read, Write},
    net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    os::unix::net::UnixListener,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use remuda_wire::{
    frame::Stream,
    session::{CHUNK_SIZE, Exec, Message, PING_INTERVAL, SignalTarget, Size},
};

use crate::{
    children::{Child, ChildKind, Children, exit_code},
    console::Console,
    output::DRAIN_TIMEOUT,
    peer::Peer,
    stdin::Stdin,
    system::{self, SIGHUP, SIGKILL},
    threads::in_background,
};

const MAX_SESSIONS_PER_LISTENER: usize = 1024;
const OUTPUT_POLL_INTERVAL_MS: i32 = 100;
/// The most that Linux lets a pipe hold, by default.
const MAX_PIPE_SIZE: usize = 1 << 20;

/// The number of steps whose exit codes have not been sent yet.
static UNREPORTED_STEPS: AtomicUsize = AtomicUsize::new(0);

pub fn has_unreported_steps() -> bool {
    UNREPORTED_STEPS.load(Ordering::Relaxed) > 0
}

/// The parts of a task that a session from the agent can reach.
pub struct Targets {
    pub children: Arc<Children>,
    pub console: Option<Arc<Console>>,
    pub stdin: Option<Arc<Stdin>>,
}

/// Accepts connections in the background, and serves each in a thread of its own.
pub fn accept_all<Socket: Send + 'static>(
    max_sessions: usize,
    mut accept: impl FnMut() -> io::Result<Socket> + Send + 'static,
    serve: impl Fn(Socket) -> io::Result<()> + Send + Sync + 'static,
) -> io::Result<()> {
    // Each session holds a reference to `serve`, so the references count the sessions.
    let serve = Arc::new(serve);
    let mut accept_one = move || {
        let socket = accept()?;
        if Arc::strong_count(&serve) > max_sessions {
            return Ok(());
        }
        let serve = serve.clone();
        in_background(move || {
            // A session that fails is closed, which is all that its client can still be told.
            let _closed_either_way = serve(socket);
        })
    };
    in_background(move || {
        loop {
            if accept_one().is_err() {
                // There are no descriptors or threads left, until other sessions end.
                thread::sleep(Duration::from_millis(100));
            }
        }
    })
}

/// Serves the sessions that the agent relays from users.
pub fn serve_agent(listener: UnixListener, targets: Targets) -> io::Result<()> {
    accept_all(
        MAX_SESSIONS_PER_LISTENER,
        move || listener.accept(),
        move |(socket, _)| {
            let peer = Peer::new(socket);
            match (peer.receive()?, &targets.console) {
                (Message::Exec(exec), _) => run(&peer, &targets.children, ChildKind::Exec, &exec),
                (Message::Connect(port), _) => forward_port(&peer, port),
                (Message::Input, _) => receive_stdin(&peer, targets.stdin.clone()),
                (Message::SignalTask(number, target), _) => {
                    signal_task(&targets.children, number.into(), target);
                    peer.send(&Message::Ready(0))
                }
                (Message::Attach(size, seen), Some(console)) => attach(&peer, console, size, seen),
                _ => peer.send(&Message::Refused("this task has no terminal".to_owned())),
            }
        },
    )
}

fn signal_task(children: &Children, signal: i32, target: SignalTarget) {
    match target {
        SignalTarget::All => system::broadcast(signal),
        // As in Slurm, every process of a step gets the signal, and no child of the script does.
        SignalTarget::Steps => {
            for id in children.of_kind(ChildKind::Step) {
                children.signal_group(id, signal);
            }
        }
        SignalTarget::Main => {
            for id in children.of_kind(ChildKind::Main) {
                system::send(id, signal);
            }
        }
    }
}

/// Serves `srun`. Anyone on the network can connect, so a connection must start with the job's key.
pub fn serve_steps(listener: TcpListener, key: Vec<u8>, children: Arc<Children>) -> io::Result<()> {
    accept_all(
        MAX_SESSIONS_PER_LISTENER,
        move || listener.accept(),
        move |(mut socket, _)| {
            let mut given_key = vec![0; key.len()];
            socket.set_read_timeout(Some(PING_INTERVAL))?;
            socket.read_exact(&mut given_key)?;
            if !equal_in_constant_time(&given_key, &key) {
                return Ok(());
            }
            socket.set_read_timeout(None)?;
            socket.set_nodelay(true)?;
            let peer = Peer::new(socket);
            match peer.receive()? {
                Message::Exec(exec) => run(&peer, &children, ChildKind::Step, &exec),
                _ => Ok(()),
            }
        },
    )
}

/// Compares two keys of the same length, in a time that does not reveal where they differ.
fn equal_in_constant_time(a: &[u8], b: &[u8]) -> bool {
    a.iter().zip(b).fold(0, |differences, (a, b)| differences | (a ^ b)) == 0
}

/// Runs `work` in another thread and pings the peer meanwhile. Then it ends the session.
fn run_with_pings(peer: &Peer, work: impl FnOnce(&Peer) + Send + 'static) -> io::Result<()> {
    let (working, workers) = mpsc::channel();
    let client = peer.clone();
    in_background(move || {
        work(&client);
        drop(working);
    })?;
    peer.keep_alive(&workers);
    peer.hang_up();
    Ok(())
}

fn attach(peer: &Peer, console: &Console, size: Size, seen: u64) -> io::Result<()> {
    console.attach(peer, size, seen)?;
    let terminal = console.terminal.try_clone()?;
    run_with_pings(peer, move |client| {
        // A terminal turns keys like Ctrl-C into signals by itself.
        let ignore_signal = |_| {};
        let _client_has_gone = forward_input(client, terminal, true, ignore_signal);
    })
}

fn receive_stdin(peer: &Peer, stdin: Option<Arc<Stdin>>) -> io::Result<()> {
    let Some(stdin) = stdin else {
        return peer.send(&Message::Refused("this task takes no input".to_owned()));
    };
    run_with_pings(peer, move |client| {
        if stdin.receive(client).is_ok() {
            client.drain();
        }
    })
}

/// Passes the peer's input and signals to a process, until the peer has gone. Input that the
/// process no longer reads is dropped.
fn forward_input(
    peer: &Peer,
    input: File,
    is_terminal: bool,
    on_signal: impl Fn(i32),
) -> io::Result<Infallible> {
    let mut input = Some(input);
    loop {
        match (peer.receive()?, &mut input) {
            (Message::Data(bytes), Some(file)) => {
                let is_still_read = file.write_all(&bytes).is_ok();
                if !is_still_read {
                    input = None;
                }
            }
            (Message::Eof, _) if !is_terminal => input = None,
            (Message::Resize(size), Some(terminal)) if is_terminal => {
                system::resize(terminal, size)?;
            }
            (Message::Signal(number), _) => on_signal(number.into()),
            _ => {}
        }
    }
}

/// Passes a process's output to the peer.
///
/// A background process may hold the output open for ever. So once `deadline` has passed, this
/// sends only what the pipe already holds, however slowly the peer takes it.
fn forward_output(peer: &Peer, stream: Stream, mut output: File, deadline: &OnceLock<Instant>) {
    let mut buffer = vec![0; CHUNK_SIZE];
    let mut late_reads_left = MAX_PIPE_SIZE / CHUNK_SIZE;
    while late_reads_left > 0 {
        if deadline.get().is_some_and(|deadline| *deadline <= Instant::now()) {
            if !system::is_readable(&output, 0) {
                return;
            }
            late_reads_left -= 1;
        } else if !system::is_readable(&output, OUTPUT_POLL_INTERVAL_MS) {
            continue;
        }
        // A terminal reports its end as an error.
        let Ok(length @ 1..) = output.read(&mut buffer) else { return };
        let bytes = buffer[..length].to_vec();
        let message = match stream {
            Stream::Stdout => Message::Data(bytes),
            Stream::Stderr => Message::Errors(bytes),
        };
        if peer.send(&message).is_err() {
            return;
        }
    }
}

/// Runs a process for the peer, and relays its input, output and exit code.
fn run(peer: &Peer, children: &Arc<Children>, kind: ChildKind, exec: &Exec) -> io::Result<()> {
    peer.send(&Message::Ready(0))?;
    let Child { id, input, outputs, exit } = match children.spawn(kind, exec) {
        Ok(child) => child,
        Err(error) => {
            peer.send(&Message::Errors(format!("remuda: {}\n", error.message).into()))?;
            peer.end_with(&Message::Exit(error.code as u8));
            peer.drain();
            return Ok(());
        }
    };
    let is_step = kind == ChildKind::Step;
    let hang_up_signal = if is_step { SIGKILL } else { SIGHUP };
    let is_terminal = exec.terminal.is_some();
    in_background({
        let peer = peer.clone();
        let children = children.clone();
        move || {
            let on_signal = |number| {
                // A step's workers must live to write a checkpoint, so only the step is signalled.
                if is_step && number != SIGKILL && children.of_kind(ChildKind::Step).contains(&id) {
                    system::send(id, number);
                } else {
                    children.signal_group(id, number);
                }
            };
            let _peer_has_gone = forward_input(&peer, input, is_terminal, on_signal);
            children.signal_group(id, hang_up_signal);
        }
    })?;

    if is_step {
        UNREPORTED_STEPS.fetch_add(1, Ordering::Relaxed);
    }
    let output_deadline = &OnceLock::new();
    let code = thread::scope(|scope| -> io::Result<i32> {
        for (stream, output) in outputs {
            let forward = move || forward_output(peer, stream, output, output_deadline);
            thread::Builder::new().spawn_scoped(scope, forward)?;
        }
        let status = loop {
            if let Ok(status) = exit.recv_timeout(PING_INTERVAL) {
                break status;
            }
            if peer.send(&Message::Ping).is_err() {
                children.signal_group(id, hang_up_signal);
            }
        };
        output_deadline.get_or_init(|| Instant::now() + DRAIN_TIMEOUT);
        Ok(exit_code(status))
    });
    if is_step {
        // Nothing of the step may be left, because its GPUs are about to go to another step.
        system::send_to_group(id, SIGKILL);
    }
    let result = code.map(|code| peer.end_with(&Message::Exit(code as u8)));
    if is_step {
        UNREPORTED_STEPS.fetch_sub(1, Ordering::Relaxed);
    }
    result
}

/// Connects the peer to a port on the task's loopback interface.
fn forward_port(peer: &Peer, port: u16) -> io::Result<()> {
    let addresses =
        [SocketAddr::from((Ipv6Addr::LOCALHOST, port)), (Ipv4Addr::LOCALHOST, port).into()];
    let server = match TcpStream::connect(&addresses[..]) {
        Ok(server) => Arc::new(server),
        Err(error) => {
            let message = format!("nothing in the task answers on port {port}: {error}");
            return peer.send(&Message::Refused(message));
        }
    };
    server.set_nodelay(true)?;
    peer.send(&Message::Ready(0))?;

    let (working, workers) = mpsc::channel();
    in_background({
        let peer = peer.clone();
        let server = server.clone();
        let working = working.clone();
        move || {
            let _peer_has_gone = copy_from_server(&server, &peer);
            drop(working);
        }
    })?;
    in_background({
        let peer = peer.clone();
        let server = server.clone();
        move || {
            let _either_has_gone = copy_to_server(&peer, &server);
            let _already_closed = server.shutdown(Shutdown::Both);
            drop(working);
        }
    })?;
    peer.keep_alive(&workers);
    server.shutdown(Shutdown::Both)
}

fn copy_from_server(mut server: &TcpStream, peer: &Peer) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK_SIZE];
    while let Ok(length @ 1..) = server.read(&mut buffer) {
        peer.send(&Message::Data(buffer[..length].to_vec()))?;
    }
    peer.send(&Message::Eof)
}

fn copy_to_server(peer: &Peer, mut server: &TcpStream) -> io::Result<Infallible> {
    loop {
        match peer.receive()? {
            Message::Data(bytes) => server.write_all(&bytes)?,
            Message::Eof => server.shutdown(Shutdown::Write)?,
            _ => {}
        }
    }
}
