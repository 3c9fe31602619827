//! Reads one HTTP reply as it arrives. A plain socket lets a test stall, hang up or break the rules.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read};
use std::net::TcpStream;

use serde_json::Value;

/// A reply whose head has come. Dropping it hangs up.
pub struct Exchange {
    pub status: u16,
    /// By their names in lower case.
    pub headers: HashMap<String, String>,
    socket: BufReader<TcpStream>,
    unread: Vec<u8>,
    ended: bool,
}

impl Exchange {
    #[track_caller]
    pub fn read(socket: TcpStream) -> Self {
        let mut socket = BufReader::new(socket);
        let mut head =
            socket.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let status = head.next().expect("a reply")[9..12].parse().unwrap();
        let header = |line: String| {
            let (name, value) = line.split_once(": ").unwrap();
            (name.to_lowercase(), value.into())
        };
        let headers = head.map(header).collect();
        Self { status, headers, socket, unread: Vec::new(), ended: false }
    }

    pub fn text(mut self) -> String {
        while self.read_more() {}
        String::from_utf8(self.unread).unwrap()
    }

    #[track_caller]
    pub fn json(self) -> Value {
        let text = self.text();
        serde_json::from_str(&text).expect(&text)
    }

    #[track_caller]
    pub fn with_status(self, status: u16) -> Self {
        assert!(self.status == status, "HTTP {}, not {status}: {}", { self.status }, self.text());
        self
    }

    /// The message of a refusal that must have this status.
    #[track_caller]
    pub fn refused(self, status: u16) -> String {
        self.with_status(status).json()["error"]["message"].as_str().expect("a message").into()
    }

    fn read_more(&mut self) -> bool {
        if self.ended {
            return false;
        }
        let (length, chunked) = match self.headers.get("content-length") {
            Some(length) => (length.parse().unwrap(), false),
            None => {
                let mut line = String::new();
                self.socket.read_line(&mut line).unwrap();
                (usize::from_str_radix(line.trim(), 16).expect("the reply was cut off"), true)
            }
        };
        let mut bytes = vec![0; length + if chunked { 2 } else { 0 }];
        self.socket.read_exact(&mut bytes).unwrap();
        self.unread.extend(&bytes[..length]);
        self.ended = !chunked || length == 0;
        true
    }
}

/// The data of each server-sent event.
impl Iterator for Exchange {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        loop {
            match self.unread.iter().position(|byte| *byte == b'\n') {
                Some(end) => {
                    let line: Vec<u8> = self.unread.drain(..=end).collect();
                    if let Some(data) = line.strip_prefix(b"data:").filter(|it| it != b" [DONE]\n")
                    {
                        return Some(serde_json::from_slice(data).expect("an event holds JSON"));
                    }
                }
                None if self.read_more() => {}
                None => return None,
            }
        }
    }
}
