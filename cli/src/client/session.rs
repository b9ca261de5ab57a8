//! The client's end of a session: a connection into a running task, for a terminal, a command, a port
//! or the task's standard input.

use std::{io, time::Duration};

use remuda_client::{Client, Error, routes};
use remuda_common::{
    api::jobs::SessionQuery,
    base::{
        error::{UserError, excerpt},
        ids::JobId,
    },
    protocol::agent::SESSION_PROTOCOL,
};
use remuda_wire::session::{self, CHUNK_SIZE, HEADER, Message, PING_INTERVAL};
use reqwest::Upgraded;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf},
    time::timeout,
};

use crate::output::write_now;

/// A session counts as broken after this long without a message or a ping.
const READ_TIMEOUT: Duration = PING_INTERVAL.saturating_mul(4);

/// The half of a session that receives messages.
pub struct Incoming(ReadHalf<Upgraded>);

/// The half of a session that sends messages.
pub struct Outgoing(WriteHalf<Upgraded>);

/// An open session.
pub struct Session {
    pub incoming: Incoming,
    pub outgoing: Outgoing,
    /// The offset from which a terminal's output, or a task's input, continues.
    pub offset: u64,
}

fn broken(error: io::Error) -> Error {
    let message = match error.kind() {
        io::ErrorKind::UnexpectedEof => "the session was cut off".to_owned(),
        _ => format!("the session broke: {error}"),
    };
    Error::Interrupted(UserError::new(message))
}

impl Incoming {
    /// The next message that is not a ping. A refusal from the task is [`Error::Failed`].
    ///
    /// This is not cancel safe: once the future has been dropped, the session cannot be read again.
    pub async fn next(&mut self) -> Result<Message, Error> {
        loop {
            let read = timeout(READ_TIMEOUT, self.read_message()).await;
            match read.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(broken)? {
                Message::Ping => {}
                Message::Refused(reason) => {
                    return Err(Error::Failed(UserError::new(excerpt(&reason, 400))));
                }
                message => return Ok(message),
            }
        }
    }

    async fn read_message(&mut self) -> io::Result<Message> {
        let mut header = [0; HEADER];
        self.0.read_exact(&mut header).await?;
        let mut content = vec![0; session::length(header)?];
        self.0.read_exact(&mut content).await?;
        Message::decode(header, content)
    }
}

impl Outgoing {
    pub async fn send(&mut self, message: &Message) -> Result<(), Error> {
        write_now(&mut self.0, &message.encode()).await.map_err(broken)
    }
}

impl Session {
    /// Opens a session in a job. The `first` message says what the session is for.
    pub async fn open(
        client: &Client,
        job: JobId,
        query: &SessionQuery,
        first: &Message,
    ) -> Result<Self, Error> {
        let connection = client.upgrade(routes::open_session(job, query), SESSION_PROTOCOL).await?;
        let (reader, writer) = tokio::io::split(connection);
        let mut incoming = Incoming(reader);
        let mut outgoing = Outgoing(writer);
        outgoing.send(first).await?;
        match incoming.next().await? {
            Message::Ready(offset) => Ok(Self { incoming, outgoing, offset }),
            _ => Err(broken(io::ErrorKind::InvalidData.into())),
        }
    }

    /// Copies data both ways between a session that leads to a port and a local connection, until
    /// both directions have ended.
    pub async fn tunnel(self, local: impl AsyncRead + AsyncWrite) -> anyhow::Result<()> {
        let Self { mut incoming, mut outgoing, .. } = self;
        let (mut local_reader, mut local_writer) = tokio::io::split(local);
        let to_job = async {
            let mut buffer = vec![0; CHUNK_SIZE];
            while let length @ 1.. = local_reader.read(&mut buffer).await? {
                outgoing.send(&Message::Data(buffer[..length].to_vec())).await?;
            }
            outgoing.send(&Message::Eof).await?;
            anyhow::Ok(())
        };
        let from_job = async {
            while let Message::Data(bytes) = incoming.next().await? {
                write_now(&mut local_writer, &bytes).await?;
            }
            local_writer.shutdown().await?;
            anyhow::Ok(())
        };
        tokio::try_join!(to_job, from_job)?;
        Ok(())
    }
}
