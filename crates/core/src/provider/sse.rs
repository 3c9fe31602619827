//! Splits a response body into the data of its server-sent events.
//!
//! Written here because an event's size must be bounded, a last event without its blank line must
//! count, and some servers answer a request for a stream with plain JSON.

#[derive(Debug, PartialEq)]
pub struct TooLong;

#[derive(Debug)]
pub struct Events {
    limit: usize,
    /// Bytes, because a chunk can end inside a character.
    line: Vec<u8>,
    data: Vec<u8>,
    after_cr: bool,
    /// Whether the body is one JSON document; unknown until its first visible byte.
    plain: Option<bool>,
}

impl Events {
    pub fn new(limit: usize) -> Self {
        Self { limit, line: Vec::new(), data: Vec::new(), after_cr: false, plain: None }
    }

    /// Reads the next chunk, and gives `event` the data of each event that it ends.
    pub fn push(&mut self, mut chunk: &[u8], event: &mut impl FnMut(&[u8])) -> Result<(), TooLong> {
        let opens_json = |byte: &u8| matches!(byte, b'{' | b'[');
        self.plain = self.plain.or_else(|| chunk.trim_ascii_start().first().map(opens_json));
        if self.plain == Some(true) {
            self.data.extend_from_slice(chunk);
            return self.within_limit();
        }
        while let Some(end) = memchr::memchr2(b'\n', b'\r', chunk) {
            let second_half = self.after_cr && end == 0 && chunk[0] == b'\n';
            self.after_cr = chunk[end] == b'\r';
            if !second_half {
                self.line.extend_from_slice(&chunk[..end]);
                self.within_limit()?;
                self.end_line(event);
            }
            chunk = &chunk[end + 1..];
        }
        self.after_cr &= chunk.is_empty();
        self.line.extend_from_slice(chunk);
        self.within_limit()
    }

    /// Whether the body is one JSON document, which `finish` gives as its only event.
    pub fn is_plain(&self) -> bool {
        self.plain == Some(true)
    }

    /// Ends the body.
    pub fn finish(&mut self, event: &mut impl FnMut(&[u8])) {
        self.end_line(event);
        self.end_line(event);
    }

    fn within_limit(&self) -> Result<(), TooLong> {
        if self.line.len() + self.data.len() > self.limit { Err(TooLong) } else { Ok(()) }
    }

    fn end_line(&mut self, event: &mut impl FnMut(&[u8])) {
        let line = self.line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.line);
        if line.is_empty() {
            if !self.data.trim_ascii().is_empty() {
                event(self.data.trim_ascii());
            }
            self.data.clear();
        } else if let Some(data) = line.strip_prefix(b"data:") {
            self.data.extend_from_slice(data);
            self.data.push(b'\n');
        }
        self.line.clear();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn events(body: &str, chunk_size: usize, finish: bool) -> Vec<String> {
        let (mut reader, mut found) = (Events::new(1_000), vec![]);
        let mut keep = |data: &[u8]| found.push(String::from_utf8(data.to_vec()).unwrap());
        body.as_bytes().chunks(chunk_size).for_each(|chunk| reader.push(chunk, &mut keep).unwrap());
        if finish {
            reader.finish(&mut keep);
        }
        found
    }

    #[test]
    fn every_framing_gives_its_events_before_the_end() {
        let body =
            "\u{feff}data: café\r\n\r\n: waiting\n\nevent: x\rdata:a\rdata:b\r\rdata:[DONE]\n\n";
        for chunk_size in 1..body.len() {
            assert_eq!(events(body, chunk_size, false), ["café", "a\nb", "[DONE]"]);
        }
    }

    #[test]
    fn an_unfinished_last_event_and_a_plain_body_count() {
        assert_eq!(events("data: last", 3, true), ["last"]);
        assert_eq!(events("\n\n{\"a\":\n\n1}", 1, true), ["{\"a\":\n\n1}"]);
    }

    #[test]
    fn an_endless_event_is_refused() {
        assert_eq!(Events::new(10).push(b"data: 1\ndata: 2\ndata: 3\n", &mut |_| {}), Err(TooLong));
    }

    proptest! {
        #[test]
        fn any_split_gives_the_same_events(body in "(data:|é|\r|\n|:| |\\{){0,40}", size in 1..9usize) {
            prop_assert_eq!(events(&body, size, true), events(&body, 1_000, true));
        }
    }
}
