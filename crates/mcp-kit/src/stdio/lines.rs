//! Splits the input into lines without ever holding more than the limit.

use std::io::{BufRead, ErrorKind};

use serde_json::Value;

use super::NOT_READY_PAUSE;
use super::id::IdFinder;

#[derive(Debug, PartialEq)]
pub enum Line {
    Whole(Vec<u8>),
    TooLong { id: Value, limit: usize },
}

pub struct Lines<R> {
    input: R,
    limit: usize,
}

impl<R: BufRead> Lines<R> {
    pub fn new(input: R, limit: usize) -> Self {
        Self { input, limit }
    }

    /// Hands the next line to `take` in pieces. False if the input had already ended.
    fn read_line(&mut self, mut take: impl FnMut(&[u8])) -> bool {
        let mut begun = false;
        loop {
            let buffer = match self.input.fill_buf() {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    std::thread::sleep(NOT_READY_PAUSE);
                    continue;
                }
                Ok([]) | Err(_) => return begun,
                Ok(buffer) => buffer,
            };
            let end = memchr::memchr(b'\n', buffer);
            let length = end.unwrap_or(buffer.len());
            take(&buffer[..length]);
            self.input.consume(length + usize::from(end.is_some()));
            if end.is_some() {
                return true;
            }
            begun = true;
        }
    }
}

impl<R: BufRead> Iterator for Lines<R> {
    type Item = Line;

    fn next(&mut self) -> Option<Line> {
        let (limit, mut line, mut overflow) = (self.limit, Vec::new(), None);
        let found = self.read_line(|piece| {
            if overflow.is_none() && line.len() + piece.len() <= limit {
                line.extend_from_slice(piece);
            } else {
                let finder = overflow.get_or_insert_with(IdFinder::default);
                finder.feed(&std::mem::take(&mut line));
                finder.feed(piece);
            }
        });
        found.then(|| match overflow {
            Some(finder) => Line::TooLong { id: finder.finish(), limit },
            None => Line::Whole(line),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_chunking_gives_each_line_or_its_id(
            texts in prop::collection::vec(r#"[a"\\{},\n]{0,30}"#, 1..5),
            chunk in 1..50_usize,
            limit in 20..60_usize,
        ) {
            let line = |(id, text)| json!({"text": text, "id": id}).to_string();
            let lines: Vec<String> = texts.iter().enumerate().map(line).collect();
            let expected = lines.iter().enumerate().map(|(id, line)| match line.len() > limit {
                true => Line::TooLong { id: id.into(), limit },
                false => Line::Whole(line.clone().into()),
            });
            let input = lines.join("\n");
            let found = Lines::new(BufReader::with_capacity(chunk, input.as_bytes()), limit);
            prop_assert_eq!(found.collect::<Vec<_>>(), expected.collect::<Vec<_>>());
        }
    }
}
