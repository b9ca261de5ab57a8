//! The client's end of a session in a running task.

use std::{io, time::Duration};

use remuda_common::{
    api::jobs::SessionQuery,
    base::{
        error::{UserError, excerpt},
        ids::JobId,
    },
    protocol::agent::SESSION_PROTOCOL,
};
use remuda_wire::session::{self, HEADER, Message, PIECE, PING_EVERY};
use reqwest::Upgraded;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadHalf, WriteHalf},
    time::timeout,
};

use crate::{
    client::{Client, Error},
    output::write_now,
};

const SILENCE: Duration = PING_EVERY.saturating_mul(4);

pub struct Incoming(ReadHalf<Upgraded>);
pub struct Outgoing(WriteHalf<Upgraded>);

pub struct Session {
    pub incoming: Incoming,
    pub outgoing: Outgoing,
    /// Of a terminal's output, where it goes on.
    pub offset: u64,
}

fn broken(error: io::Error) -> Error {
    Error::Interrupted(match error.kind() {
        io::ErrorKind::UnexpectedEof => "the session was cut off".to_owned(),
        _ => format!("the session broke: {error}"),
    })
}

impl Incoming {
    /// A refusal is an error. Once this has been cancelled, the session is of no more use.
    pub async fn next(&mut self) -> Result<Message, Error> {
        loop {
            let read = async {
                let mut header = [0; HEADER];
                self.0.read_exact(&mut header).await?;
                let mut content = vec![0; session::length(header)?];
                self.0.read_exact(&mut content).await?;
                Message::decode(header, content)
            };
            match timeout(SILENCE, read)
                .await
                .unwrap_or_else(|late| Err(late.into()))
                .map_err(broken)?
            {
                Message::Ping => {}
                Message::Refused(why) => {
                    return Err(Error::Failed(UserError::new(excerpt(&why, 400))));
                }
                message => return Ok(message),
            }
        }
    }
}

impl Outgoing {
    pub async fn send(&mut self, message: &Message) -> Result<(), Error> {
        write_now(&mut self.0, &message.encode()).await.map_err(broken)
    }
}

impl Session {
    pub async fn open(
        client: &Client,
        job: JobId,
        query: &SessionQuery,
        first: &Message,
    ) -> Result<Self, Error> {
        let request = client.get(&format!("jobs/{job}/session")).query(query);
        let (incoming, outgoing) =
            tokio::io::split(client.upgrade(request, SESSION_PROTOCOL).await?);
        let mut incoming = Incoming(incoming);
        let mut outgoing = Outgoing(outgoing);
        outgoing.send(first).await?;
        match incoming.next().await? {
            Message::Ready(offset) => Ok(Self { incoming, outgoing, offset }),
            _ => Err(broken(io::ErrorKind::InvalidData.into())),
        }
    }

    /// Joins a session that leads to a port with a connection here, until both have ended.
    pub async fn carry(self, local: impl AsyncRead + AsyncWrite) -> anyhow::Result<()> {
        let Self { mut incoming, mut outgoing, .. } = self;
        let (mut from, mut to) = tokio::io::split(local);
        let up = async {
            let mut piece = vec![0; PIECE];
            while let length @ 1.. = from.read(&mut piece).await? {
                outgoing.send(&Message::Data(piece[..length].to_vec())).await?;
            }
            anyhow::Ok(outgoing.send(&Message::Eof).await?)
        };
        let down = async {
            while let Message::Data(bytes) = incoming.next().await? {
                write_now(&mut to, &bytes).await?;
            }
            anyhow::Ok(tokio::io::AsyncWriteExt::shutdown(&mut to).await?)
        };
        tokio::try_join!(up, down).map(drop)
    }
}
