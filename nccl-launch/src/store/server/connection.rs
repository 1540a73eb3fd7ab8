//! The server's connections, and the order in which they get their turns.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::time::Instant;

use mio::net::TcpStream;
use slab::Slab;

use super::door::Stage;
use super::engine::Mail;
use super::outbox::Outbox;
use crate::store::wire::Decoder;

pub struct Connection {
    pub socket: TcpStream,
    pub stage: Stage,
    /// Whether the client is ours.
    pub greeted: bool,
    /// When it is closed, unless it is admitted.
    pub deadline: Instant,
    /// Bytes that are read and not yet carried out.
    pub inbox: Vec<u8>,
    pub decoder: Decoder,
    /// Whether `inbox` may hold whole requests, left there until the client takes its replies.
    pub backlog: bool,
    pub outbox: Outbox,
    /// The memory that it is charged with.
    pub charged: usize,
    /// Events come only on a change, so these stay set until the socket would block.
    pub readable: bool,
    pub writable: bool,
    /// Whether an event told of the end of the input, which then no further event will.
    pub hung_up: bool,
    queued: bool,
}

impl Connection {
    pub fn new(socket: TcpStream, deadline: Instant) -> Self {
        Self {
            socket,
            stage: Stage::New,
            greeted: false,
            deadline,
            inbox: Vec::new(),
            decoder: Decoder::default(),
            backlog: false,
            outbox: Outbox::default(),
            charged: 0,
            readable: false,
            writable: true,
            hung_up: false,
            queued: false,
        }
    }

    /// Reads once, and returns how much. The end of the input is an error.
    pub fn receive(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.readable {
            return Ok(0);
        }
        match self.socket.read(buffer) {
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(len) => {
                // With epoll a short read shows that the socket is drained, which saves a call.
                self.readable = len == buffer.len() || self.hung_up || !cfg!(target_os = "linux");
                Ok(len)
            }
            Err(cause) => still_ready(cause)
                .map(|ready| self.readable = ready)
                .map(|()| 0),
        }
    }

    /// Writes once.
    pub fn send(&mut self) -> io::Result<()> {
        if self.can_send()
            && let Err(cause) = self.outbox.send(&self.socket)
        {
            self.writable = still_ready(cause)?;
        }
        Ok(())
    }

    pub fn can_send(&self) -> bool {
        self.writable && !self.outbox.is_empty()
    }

    /// Whether there is input to look at. A client that does not take its replies is not heard.
    pub fn can_receive(&self) -> bool {
        self.outbox.is_empty() && (self.readable || self.backlog)
    }
}

fn still_ready(cause: io::Error) -> io::Result<bool> {
    match cause.kind() {
        io::ErrorKind::WouldBlock => Ok(false),
        io::ErrorKind::Interrupted => Ok(true),
        _ => Err(cause),
    }
}

#[derive(Default)]
pub struct Connections {
    pub all: Slab<Connection>,
    turns: VecDeque<usize>,
}

impl Connections {
    /// Gives a connection a turn, after those that already wait for one.
    pub fn schedule(&mut self, id: usize) {
        if !std::mem::replace(&mut self.all[id].queued, true) {
            self.turns.push_back(id);
        }
    }

    pub fn scheduled(&self) -> usize {
        self.turns.len()
    }

    /// Whose turn it is; `None` if that connection has been closed.
    pub fn next_turn(&mut self) -> Option<usize> {
        let id = self.turns.pop_front()?;
        std::mem::take(&mut self.all.get_mut(id)?.queued).then_some(id)
    }
}

impl Mail for Connections {
    fn outbox(&mut self, client: usize) -> &mut Outbox {
        self.schedule(client);
        &mut self.all[client].outbox
    }
}
