//! A session leads into a running task: to a new process, to its terminal, to its standard input, or to
//! one of its ports.
//!
//! A message is its kind (1 byte), its length (4 bytes, big-endian) and its content. The client
//! opens with `Exec`, `Attach`, `Input` or `Connect`, and the init answers `Ready` or `Refused`.

use std::{
    ffi::{OsStr, OsString},
    io::{self, Read},
    os::unix::ffi::OsStrExt,
    time::Duration,
};

pub const HEADER: usize = 5;
/// Linux starts no program with more arguments and variables than this.
const LONGEST: usize = 2 << 20;
/// How much either side reads at a time.
pub const PIECE: usize = 32 << 10;
/// The init says something at least this often, so that both sides notice a dead connection.
pub const PING_EVERY: Duration = Duration::from_secs(10);
pub const CONNECT: u8 = b'C';

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Exec {
    /// Empty for a shell.
    pub command: Vec<OsString>,
    /// Each is `NAME=VALUE`.
    pub env: Vec<OsString>,
    pub folder: Option<OsString>,
    pub terminal: Option<Size>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Message {
    Exec(Exec),
    /// With how much of the terminal's output the client has already.
    Attach(Size, u64),
    Connect(u16),
    /// The client sends the command's standard input. The init says `Eof` when it takes no more.
    Input,
    /// After `Attach`, how much of the terminal's output comes before what follows. After `Input`,
    /// how much of the input the command has had.
    Ready(u64),
    /// This ends the session.
    Refused(String),
    Data(Vec<u8>),
    Errors(Vec<u8>),
    /// The sender has no more data.
    Eof,
    Resize(Size),
    Signal(u8),
    Exit(u8),
    Ping,
}

impl Size {
    pub const USUAL: Self = Self { rows: 24, columns: 80 };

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

/// Of the content that follows a header.
pub fn length(header: [u8; HEADER]) -> io::Result<usize> {
    let [_, length @ ..] = header;
    Some(u32::from_be_bytes(length) as usize)
        .filter(|length| *length <= LONGEST)
        .ok_or_else(garbled)
}

fn garbled() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the session is garbled")
}

impl Exec {
    /// Its parts are framed as messages are.
    fn encode(&self) -> Vec<u8> {
        let texts = [(b'a', &self.command[..]), (b'e', &self.env), (b'f', self.folder.as_slice())];
        let texts = texts
            .into_iter()
            .flat_map(|(kind, all)| all.iter().map(move |text| framed(kind, text.as_bytes())));
        texts.chain(self.terminal.map(|size| framed(b't', &size.encode()))).flatten().collect()
    }

    fn decode(mut bytes: &[u8]) -> Option<Self> {
        let mut exec = Self::default();
        while let Some((header, rest)) = bytes.split_first_chunk() {
            let (part, rest) = rest.split_at_checked(length(*header).ok()?)?;
            let text = OsStr::from_bytes(part).to_owned();
            match header[0] {
                b'a' => exec.command.push(text),
                b'e' => exec.env.push(text),
                b'f' => exec.folder = Some(text),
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
            Self::Ready(offset) => framed(b'R', &offset.to_be_bytes()),
            Self::Refused(why) => framed(b'N', why.as_bytes()),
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
