//! Serves sessions: from the agent on a Unix socket, and from `srun` over TCP.

use std::{
    convert::Infallible,
    fs::File,
    io::{self, Read, Write},
    net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    os::{
        fd::OwnedFd,
        unix::net::{UnixListener, UnixStream},
    },
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use remuda_wire::{
    frame::Stream,
    session::{Exec, Message, PIECE, PING_EVERY},
};

use crate::{
    LAST_WORDS,
    children::{Child, Children, Kind, code_of},
    console::Console,
    lock,
    stdin::Stdin,
    system::{self, SIGHUP, SIGKILL},
};

/// On each of the two listeners.
const AT_ONCE: usize = 1024;
const LOOK_EVERY_MS: i32 = 100;
/// No pipe holds more.
const PIPE: usize = 1 << 20;

#[derive(Clone)]
pub struct Peer {
    /// It may be a TCP socket, which takes the same calls.
    socket: Arc<UnixStream>,
    sending: Arc<Mutex<()>>,
}

impl Peer {
    pub fn new(socket: impl Into<OwnedFd>) -> Self {
        Self { socket: Arc::new(socket.into().into()), sending: Arc::default() }
    }

    /// A failure may have torn a message, so it ends the session.
    pub fn send(&self, message: &Message) -> io::Result<()> {
        let _alone = lock(&self.sending);
        (&*self.socket).write_all(&message.encode()).inspect_err(|_| self.hang_up())
    }

    pub fn receive(&self) -> io::Result<Message> {
        Message::read(&mut &*self.socket)
    }

    pub fn set_patience(&self, patience: Duration) -> io::Result<()> {
        self.socket.set_write_timeout(Some(patience))
    }

    pub fn end_with(&self, last: &Message) {
        if self.send(last).is_ok() {
            // To close with input unread would reset the connection, and lose what was sent.
            let _already_gone = self.socket.shutdown(Shutdown::Write);
        }
    }

    pub fn hang_up(&self) {
        let _already_gone = self.socket.shutdown(Shutdown::Both);
    }

    /// Until `done` has no sender, or the peer has gone.
    fn keep_alive(&self, done: &mpsc::Receiver<Infallible>) {
        while done.recv_timeout(PING_EVERY) == Err(mpsc::RecvTimeoutError::Timeout)
            && self.send(&Message::Ping).is_ok()
        {}
    }
}

pub struct Host {
    pub children: Arc<Children>,
    pub console: Option<Arc<Console>>,
    pub stdin: Option<Arc<Stdin>>,
}

pub fn in_background(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().spawn(work).map(drop)
}

/// A session that fails is closed, which is all that its client can still be told.
fn accept_all<S: Send + 'static>(
    mut accept: impl FnMut() -> io::Result<S> + Send + 'static,
    serve: impl Fn(S) -> io::Result<()> + Send + Sync + 'static,
) -> io::Result<()> {
    let open = Arc::new(());
    let serve = Arc::new(serve);
    in_background(move || {
        loop {
            let place = open.clone();
            let serve = serve.clone();
            let started = accept().and_then(|socket| {
                if Arc::strong_count(&open) > AT_ONCE {
                    Ok(())
                } else {
                    in_background(move || drop((serve(socket), place)))
                }
            });
            if started.is_err() {
                // Out of descriptors or threads, until other sessions end.
                thread::sleep(Duration::from_millis(100));
            }
        }
    })
}

pub fn serve_visitors(listener: UnixListener, host: Host) -> io::Result<()> {
    accept_all(
        move || listener.accept(),
        move |(socket, _)| {
            let peer = Peer::new(socket);
            match (peer.receive()?, &host.console) {
                (Message::Exec(exec), _) => run(&peer, &host.children, Kind::Visitor, &exec),
                (Message::Connect(port), _) => connect(&peer, port),
                (Message::Input, _) => take_input(&peer, host.stdin.clone()),
                (Message::Attach(size, seen), Some(console)) => {
                    console.attach(&peer, size, seen)?;
                    let (typing, done) = mpsc::channel();
                    let client = peer.clone();
                    let terminal = console.terminal.try_clone()?;
                    in_background(move || {
                        drop((pass_input(&client, terminal, true, drop), typing))
                    })?;
                    peer.keep_alive(&done);
                    peer.hang_up();
                    Ok(())
                }
                _ => peer.send(&Message::Refused("this task has no terminal".to_owned())),
            }
        },
    )
}

fn take_input(peer: &Peer, stdin: Option<Arc<Stdin>>) -> io::Result<()> {
    let Some(stdin) = stdin else {
        return peer.send(&Message::Refused("this task takes no input".to_owned()));
    };
    let (receiving, done) = mpsc::channel();
    let client = peer.clone();
    in_background(move || {
        // To close with input unread would reset the connection before the client has the last word.
        if stdin.receive(&client).is_ok() {
            while client.receive().is_ok() {}
        }
        drop(receiving);
    })?;
    peer.keep_alive(&done);
    peer.hang_up();
    Ok(())
}

/// A connection starts with the job's key. Anyone on the network can make one.
pub fn serve_steps(listener: TcpListener, key: Vec<u8>, children: Arc<Children>) -> io::Result<()> {
    accept_all(
        move || listener.accept(),
        move |(mut socket, _)| {
            let mut given = vec![0; key.len()];
            socket.set_read_timeout(Some(PING_EVERY))?;
            socket.read_exact(&mut given)?;
            // In a time that does not depend on where they differ.
            if given.iter().zip(&key).fold(0, |differences, (a, b)| differences | (a ^ b)) != 0 {
                return Ok(());
            }
            socket.set_read_timeout(None)?;
            socket.set_nodelay(true)?;
            let peer = Peer::new(socket);
            match peer.receive()? {
                Message::Exec(exec) => run(&peer, &children, Kind::Step, &exec),
                _ => Ok(()),
            }
        },
    )
}

/// Until the peer has gone. Input that the process no longer takes is dropped.
fn pass_input(peer: &Peer, input: File, is_terminal: bool, signal: impl Fn(i32)) -> io::Result<()> {
    let mut input = Some(input);
    loop {
        match (peer.receive()?, &mut input) {
            (Message::Data(bytes), _) => {
                drop(input.take_if(|input| input.write_all(&bytes).is_err()))
            }
            (Message::Eof, _) if !is_terminal => input = None,
            (Message::Resize(size), Some(terminal)) if is_terminal => {
                system::resize(terminal, size)?
            }
            (Message::Signal(number), _) => signal(number.into()),
            _ => {}
        }
    }
}

/// What the process has left in the background may hold its output open. After `until`, only what has
/// been written already is passed on, however slowly the peer takes it.
fn pass_output(peer: &Peer, stream: Stream, mut output: File, until: &OnceLock<Instant>) {
    let mut piece = vec![0; PIECE];
    let mut left = PIPE / PIECE;
    while left > 0 {
        let is_late = until.get().is_some_and(|until| *until <= Instant::now());
        match system::is_readable(&output, if is_late { 0 } else { LOOK_EVERY_MS }) {
            true => left -= usize::from(is_late),
            false if is_late => return,
            false => continue,
        }
        // A terminal gives an error in place of the end.
        let Ok(length @ 1..) = output.read(&mut piece) else { return };
        let wrap = if stream == Stream::Stdout { Message::Data } else { Message::Errors };
        if peer.send(&wrap(piece[..length].to_vec())).is_err() {
            return;
        }
    }
}

/// Steps whose ends have not been sent yet. The init waits for them before it leaves.
pub static UNREPORTED: AtomicUsize = AtomicUsize::new(0);

fn run(peer: &Peer, children: &Arc<Children>, kind: Kind, exec: &Exec) -> io::Result<()> {
    peer.send(&Message::Ready(0))?;
    let Child { id, input, outputs, exit } = match children.spawn(kind, exec) {
        Ok(child) => child,
        Err((code, message)) => {
            peer.send(&Message::Errors(format!("remuda: {message}\n").into()))?;
            peer.end_with(&Message::Exit(code as u8));
            loop {
                peer.receive()?;
            }
        }
    };
    let at_hang_up = if kind == Kind::Step { SIGKILL } else { SIGHUP };
    let is_terminal = exec.terminal.is_some();
    let client = peer.clone();
    let family = children.clone();
    in_background(move || {
        // A step's own workers must live to write a checkpoint, so only it is signalled.
        let signal = |number| match kind == Kind::Step && number != SIGKILL {
            true if family.of_kind(kind).contains(&id) => system::send(id, number),
            _ => family.signal_group(id, number),
        };
        let _gone = pass_input(&client, input, is_terminal, signal);
        family.signal_group(id, at_hang_up);
    })?;

    let until = &OnceLock::new();
    let count = usize::from(kind == Kind::Step);
    UNREPORTED.fetch_add(count, Ordering::Relaxed);
    let code = thread::scope(|scope| {
        for (stream, output) in outputs {
            thread::Builder::new()
                .spawn_scoped(scope, move || pass_output(peer, stream, output, until))?;
        }
        let code = loop {
            match exit.recv_timeout(PING_EVERY) {
                Ok(status) => break code_of(status),
                Err(_) if peer.send(&Message::Ping).is_ok() => {}
                Err(_) => children.signal_group(id, at_hang_up),
            }
        };
        until.get_or_init(|| Instant::now() + LAST_WORDS);
        io::Result::Ok(code)
    });
    if kind == Kind::Step {
        // Its GPUs are about to go to another step.
        system::send_to_group(id, SIGKILL);
    }
    let sent = code.map(|code| peer.end_with(&Message::Exit(code as u8)));
    UNREPORTED.fetch_sub(count, Ordering::Relaxed);
    sent
}

fn connect(peer: &Peer, port: u16) -> io::Result<()> {
    let addresses =
        [SocketAddr::from((Ipv6Addr::LOCALHOST, port)), (Ipv4Addr::LOCALHOST, port).into()];
    let server = match TcpStream::connect(&addresses[..]) {
        Ok(server) => Arc::new(server),
        Err(error) => {
            return peer.send(&Message::Refused(format!(
                "nothing in the task answers on port {port}: {error}"
            )));
        }
    };
    server.set_nodelay(true)?;
    peer.send(&Message::Ready(0))?;

    let (working, done) = mpsc::channel();
    let client = peer.clone();
    let from = server.clone();
    let reading = working.clone();
    in_background(move || {
        let mut piece = vec![0; PIECE];
        while let Ok(length @ 1..) = (&*from).read(&mut piece)
            && client.send(&Message::Data(piece[..length].to_vec())).is_ok()
        {}
        drop((client.send(&Message::Eof), reading));
    })?;
    let client = peer.clone();
    let to = server.clone();
    in_background(move || {
        let pass = || -> io::Result<Infallible> {
            loop {
                match client.receive()? {
                    Message::Data(bytes) => (&*to).write_all(&bytes)?,
                    Message::Eof => to.shutdown(Shutdown::Write)?,
                    _ => {}
                }
            }
        };
        drop((pass(), to.shutdown(Shutdown::Both), working));
    })?;
    peer.keep_alive(&done);
    server.shutdown(Shutdown::Both)
}
