//! Reads a consolidated reply as it streams.
//!
//! Replies are not XML: they hold `a < b && c`, chatter and code fences. The scanner looks only for
//! its own tags and records what it saw, leaving conclusions to the judge. It takes linear time,
//! and where the chunks are split makes no difference.

use std::collections::HashMap;

use super::Trimmer;
use super::tag::{self, Name, Sight, Tag};

/// One `<response>` element.
#[derive(Debug, Default)]
pub struct Element {
    body: Trimmer,
    pub closed: bool,
    /// A closing tag was found in it or after it that may belong to its text.
    pub stray_closer: bool,
}

impl Element {
    /// A complete answer that came in another form.
    pub fn whole(text: &str) -> Self {
        let mut element = Self { closed: true, ..Self::default() };
        element.body.push(text);
        element
    }

    pub fn text(&self) -> &str {
        self.body.trimmed()
    }
}

/// All that a reply held.
#[derive(Debug, Default)]
pub struct Scan {
    /// For each task, the elements that bore its ID.
    pub elements: Vec<Vec<Element>>,
    /// The task whose element was followed by text, and then by nothing more.
    pub trailed: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Place {
    Outside,
    Reasoning,
    /// In an element: a task's, or one with an ID that we never gave.
    Inside(Option<usize>),
}

#[derive(Debug)]
pub struct Scanner {
    tasks: HashMap<String, usize>,
    scan: Scan,
    place: Place,
    /// The task whose element closed last, with no other opened since.
    last_closed: Option<usize>,
    /// The model is repeating a task, so a `</task>` is due.
    echoing: bool,
    /// What may be the start of a tag.
    held: String,
}

impl Scanner {
    pub fn new(ids: &[String], in_reasoning: bool) -> Self {
        Self {
            tasks: ids.iter().cloned().zip(0..).collect(),
            scan: Scan { elements: ids.iter().map(|_| Vec::new()).collect(), trailed: None },
            place: if in_reasoning { Place::Reasoning } else { Place::Outside },
            last_closed: None,
            echoing: false,
            held: String::new(),
        }
    }

    /// Reads the next chunk, and gives `delta` each task's provisional text.
    pub fn push(&mut self, chunk: &str, delta: &mut impl FnMut(usize, &str)) {
        let mut buffer = std::mem::take(&mut self.held);
        buffer.push_str(chunk);
        // Text runs from `start`; tags are looked for from `at`.
        let (mut start, mut at) = (0, 0);
        let end = loop {
            let Some(open) = memchr::memchr(b'<', &buffer.as_bytes()[at..]).map(|found| at + found)
            else {
                break buffer.len();
            };
            match tag::sight(&buffer[open..]) {
                Sight::Partial => break open,
                Sight::Tag(tag) if self.heeds(&tag) => {
                    self.text(&buffer[start..open], delta);
                    self.tag(&tag);
                    (start, at) = (open + tag.length, open + tag.length);
                }
                Sight::Tag(_) | Sight::Text => at = open + 1,
            }
        };
        self.text(&buffer[start..end], delta);
        buffer.drain(..end);
        self.held = buffer;
    }

    pub fn scan(&self) -> &Scan {
        &self.scan
    }

    fn heeds(&self, tag: &Tag<'_>) -> bool {
        match self.place {
            Place::Outside => true,
            Place::Reasoning => tag.name == Name::Reasoning && tag.closing,
            Place::Inside(_) => tag.name != Name::Reasoning,
        }
    }

    fn text(&mut self, text: &str, delta: &mut impl FnMut(usize, &str)) {
        match self.place {
            Place::Inside(Some(task)) => {
                let elements = &mut self.scan.elements[task];
                let first = elements.len() == 1;
                let solid = elements.last_mut().map_or("", |element| element.body.push(text));
                if first && !solid.is_empty() {
                    delta(task, solid);
                }
            }
            Place::Outside if !text.trim().is_empty() => self.scan.trailed = self.last_closed,
            _ => {}
        }
    }

    fn tag(&mut self, tag: &Tag<'_>) {
        match (tag.name, tag.closing, self.place) {
            (Name::Reasoning, false, _) if !tag.is_empty_element() => self.place = Place::Reasoning,
            (Name::Reasoning, false, _) => {}
            (Name::Reasoning, true, Place::Reasoning) => self.place = Place::Outside,
            (Name::Reasoning, true, _) => {
                // Reasoning whose opener was never sent: all so far was a draft.
                self.scan.elements.iter_mut().for_each(Vec::clear);
                (self.last_closed, self.scan.trailed) = (None, None);
            }
            (Name::Response, false, _) => self.open(tag),
            (Name::Response, true, Place::Inside(task)) => self.close(task),
            (Name::Task, _, Place::Inside(task)) => self.suspect(task),
            (Name::Task, false, _) => self.echoing = !tag.is_empty_element(),
            (Name::Task, true, _) if self.echoing => self.echoing = false,
            (Name::Task | Name::Response, true, _) => self.suspect(self.last_closed),
        }
    }

    fn open(&mut self, tag: &Tag<'_>) {
        let task = tag.id().and_then(|id| self.tasks.get(&id).copied());
        if let Some(task) = task {
            self.scan.elements[task].push(Element::default());
            (self.last_closed, self.scan.trailed) = (None, None);
        }
        self.place = Place::Inside(task);
        if tag.is_empty_element() {
            self.close(task);
        }
    }

    fn close(&mut self, task: Option<usize>) {
        if let Some(element) = self.latest(task) {
            element.closed = true;
            self.last_closed = task;
        }
        self.place = Place::Outside;
    }

    fn suspect(&mut self, task: Option<usize>) {
        if let Some(element) = self.latest(task) {
            element.stray_closer = true;
        }
    }

    fn latest(&mut self, task: Option<usize>) -> Option<&mut Element> {
        self.scan.elements[task?].last_mut()
    }
}
