//! The protocol of a session, which connects a client to a running task: to a new process in it,
//! to its terminal, to its standard input, or to one of its ports.
//!
//! A message is its kind (1 byte), its length (4 bytes, big-endian) and its content. The client
//! opens with `Exec`, `Attach`, `Input`, `Connect` or `SignalTask`, and the init answers `Ready` or
//! `Refused`.

use std::{
    ffi::{OsStr, OsString},
    io::{self, Read},
    os::unix::ffi::OsStrExt,
    time::Duration,
};

/// The size of a message's header.
pub const HEADER: usize = 5;
/// The limit on a message's content. By default, Linux allows a program no more arguments and
/// variables than this.
const MAX_LENGTH: usize = 2 << 20;
/// The number of bytes that either side reads at a time.
pub const CHUNK_SIZE: usize = 32 << 10;
/// The init sends a message at least this often, so that both sides notice a dead connection.
pub const PING_INTERVAL: Duration = Duration::from_secs(10);
/// The kind of a [`Message::Connect`].
pub const CONNECT: u8 = b'C';

/// The size of a terminal.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    pub rows: u16,
    pub columns: u16,
}

/// A request to start a process in the task.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Exec {
    /// The program and its arguments. If it is empty, a shell is started.
    pub command: Vec<OsString>,
    /// Variables, each as `NAME=VALUE`.
    pub env: Vec<OsString>,
    pub directory: Option<OsString>,
    pub terminal: Option<Size>,
}

/// Which processes of a batch script get a signal.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum SignalTarget {
    /// The tasks that `srun` has started.
    Steps = b's',
    /// The script's own shell, or the command of a job that is no script.
    Main = b'm',
    All = b'a',
}

impl SignalTarget {
    fn decode(byte: u8) -> Option<Self> {
        [Self::Steps, Self::Main, Self::All].into_iter().find(|target| *target as u8 == byte)
    }
}

/// What a client and the init send each other.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Message {
    Exec(Exec),
    /// Attaches to the task's terminal. The number is how many bytes of output the client has already.
    Attach(Size, u64),
    /// Connects to a port on the task's loopback interface.
    Connect(u16),
    /// The client sends the command's standard input. The init sends `Eof` when it takes no more.
    Input,
    /// Sends a signal to processes of the task. The session ends with the answer.
    SignalTask(u8, SignalTarget),
    /// The session is open. After `Attach`, the number is the offset of the output that follows.
    /// After `Input`, it is how many bytes of input the command has had already.
    Ready(u64),
    /// Ends the session, for this reason.
    Refused(String),
    /// Input from the client, or output from the task.
    Data(Vec<u8>),
    /// Output on a process's stderr.
    Errors(Vec<u8>),
    /// The sender has no more data.
    Eof,
    Resize(Size),
    Signal(u8),
    Exit(u8),
    Ping,
}

impl Size {
    pub const DEFAULT: Self = Self { rows: 24, columns: 80 };

    fn encode(self) -> Vec<u8> {
        [self.rows.to_be_bytes(), self.columns.to_be_bytes()].concat()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let [a, b, c, d] = *bytes.first_chunk()?;
        Some(Self { rows: u16::from_be_bytes([a, b]), columns: u16::from_be_bytes([c, d]) })
    }
}

fn framed(kind: u8, content: &[u8]) -> Vec<u8> {
    [&[kind][..], &(content.len() as u32).to_be_bytes(), content].concat()
}

/// The length of the content that follows a header.
pub fn length(header: [u8; HEADER]) -> io::Result<usize> {
    let [_, length @ ..] = header;
    let length = u32::from_be_bytes(length) as usize;
    if length <= MAX_LENGTH { Ok(length) } else { Err(garbled()) }
}

fn garbled() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the session is garbled")
}

impl Exec {
    /// Each part is framed like a message, with a kind of its own.
    fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for word in &self.command {
            bytes.extend(framed(b'a', word.as_bytes()));
        }
        for variable in &self.env {
            bytes.extend(framed(b'e', variable.as_bytes()));
        }
        if let Some(directory) = &self.directory {
            bytes.extend(framed(b'f', directory.as_bytes()));
        }
        if let Some(size) = self.terminal {
            bytes.extend(framed(b't', &size.encode()));
        }
        bytes
    }

    fn decode(mut bytes: &[u8]) -> Option<Self> {
        let mut exec = Self::default();
        while let Some((header, rest)) = bytes.split_first_chunk() {
            let (part, rest) = rest.split_at_checked(length(*header).ok()?)?;
            let text = OsStr::from_bytes(part).to_owned();
            match header[0] {
                b'a' => exec.command.push(text),
                b'e' => exec.env.push(text),
                b'f' => exec.directory = Some(text),
                b't' => exec.terminal = Some(Size::decode(part)?),
                _ => return None,
            }
            bytes = rest;
        }
        bytes.is_empty().then_some(exec)
    }
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Exec(exec) => framed(b'X', &exec.encode()),
            Self::Attach(size, seen) => {
                framed(b'A', &[size.encode(), seen.to_be_bytes().into()].concat())
            }
            Self::Connect(port) => framed(CONNECT, &port.to_be_bytes()),
            Self::Input => framed(b'I', &[]),
            Self::SignalTask(number, target) => framed(b'K', &[*number, *target as u8]),
            Self::Ready(offset) => framed(b'R', &offset.to_be_bytes()),
            Self::Refused(reason) => framed(b'N', reason.as_bytes()),
            Self::Data(bytes) => framed(b'1', bytes),
            Self::Errors(bytes) => framed(b'2', bytes),
            Self::Eof => framed(b'.', &[]),
            Self::Resize(size) => framed(b'W', &size.encode()),
            Self::Signal(number) => framed(b'S', &[*number]),
            Self::Exit(code) => framed(b'Z', &[*code]),
            Self::Ping => framed(b'P', &[]),
        }
    }

    pub fn decode([kind, ..]: [u8; HEADER], content: Vec<u8>) -> io::Result<Self> {
        let decode = || {
            Some(match kind {
                b'X' => Self::Exec(Exec::decode(&content)?),
                b'A' => Self::Attach(
                    Size::decode(&content)?,
                    u64::from_be_bytes(*content.last_chunk()?),
                ),
                CONNECT => Self::Connect(u16::from_be_bytes(*content.first_chunk()?)),
                b'I' => Self::Input,
                b'K' => {
                    Self::SignalTask(*content.first()?, SignalTarget::decode(*content.get(1)?)?)
                }
                b'R' => Self::Ready(u64::from_be_bytes(*content.first_chunk()?)),
                b'N' => Self::Refused(String::from_utf8_lossy(&content).into_owned()),
                b'1' => Self::Data(content),
                b'2' => Self::Errors(content),
                b'.' => Self::Eof,
                b'W' => Self::Resize(Size::decode(&content)?),
                b'S' => Self::Signal(*content.first()?),
                b'Z' => Self::Exit(*content.first()?),
                b'P' => Self::Ping,
                _ => return None,
            })
        };
        decode().ok_or_else(garbled)
    }

    pub fn read(from: &mut impl Read) -> io::Result<Self> {
        let mut header = [0; HEADER];
        from.read_exact(&mut header)?;
        let mut content = vec![0; length(header)?];
        from.read_exact(&mut content)?;
        Self::decode(header, content)
    }
}
