//! Cutting a stream into lines on its node, and putting the lines of many together at the launcher.

use super::{Field, Pattern, Stream, Target};
use crate::model::{Proc, limits};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The time, as labels give it.
#[derive(Clone, Copy)]
pub struct Moment<'a> {
    pub elapsed: Duration,
    pub date: Option<&'a Date>,
}

/// The local time, for [`Field::Date`] and [`Field::NumericDate`].
#[derive(Default)]
pub struct Date {
    pub in_words: String,
    pub in_numbers: String,
}

/// Cuts one stream into whole lines, and labels them.
pub struct Lines {
    label: Pattern,
    held: Vec<u8>,
    /// Whether the start of the current line has been passed on.
    is_inside: bool,
}

impl Lines {
    pub fn new(label: Pattern) -> Self {
        Self { label, held: Vec::new(), is_inside: false }
    }

    /// Takes more of the stream, and gives the lines that are now whole.
    pub fn push(&mut self, mut more: Bytes, now: Moment) -> Bytes {
        let whole = more.split_to(memchr::memrchr(b'\n', &more).map_or(0, |last| last + 1));
        let mut text = whole;
        if !text.is_empty() && self.holds_text() {
            self.held.extend_from_slice(&text);
            text = std::mem::take(&mut self.held).into();
        }
        self.held.extend_from_slice(&more);
        if text.is_empty() && self.held.len() > limits::OUTPUT_LINE {
            return self.flush(now);
        }
        self.labelled(text, now)
    }

    /// Gives what is held, whole or not.
    pub fn flush(&mut self, now: Moment) -> Bytes {
        let held = std::mem::take(&mut self.held);
        self.labelled(held.into(), now)
    }

    pub fn holds_text(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn is_inside(&self) -> bool {
        self.is_inside
    }

    pub fn label(&self, now: Moment) -> Bytes {
        let value = |field| match field {
            Field::Elapsed => Some(now.elapsed.as_secs().to_string()),
            Field::Date => Some(now.date?.in_words.clone()),
            Field::NumericDate => Some(now.date?.in_numbers.clone()),
            _ => None,
        };
        self.label.fill(value).text()
    }

    fn labelled(&mut self, text: Bytes, now: Moment) -> Bytes {
        let Some(&last) = text.last() else { return text };
        let was_inside = std::mem::replace(&mut self.is_inside, last != b'\n');
        if self.label.is_empty() {
            return text;
        }
        let (label, mut labelled) = (self.label(now), Vec::with_capacity(text.len()));
        for (index, line) in text.split_inclusive(|&byte| byte == b'\n').enumerate() {
            if index > 0 || !was_inside {
                labelled.extend_from_slice(&label);
            }
            labelled.extend_from_slice(line);
        }
        labelled.into()
    }
}

/// Whose a line is. Without labels, a rank's two streams continue each other's lines, as they would
/// if it ran alone.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Writer(pub Proc, pub Option<Stream>);

/// What the launcher must know of a piece of output.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Heading {
    pub target: Target,
    /// Absent if nothing is to be put between it and the output of others.
    pub writer: Option<Writer>,
    /// Its label, if it starts in the middle of a line and so has none.
    pub label: Bytes,
}

impl Heading {
    /// What must be written before `text`. `unfinished` is the writer of the target's last line for
    /// as long as that has no end.
    pub fn lead(&self, text: &[u8], unfinished: &mut Option<Writer>) -> Vec<u8> {
        let Some(&last) = text.last() else { return Vec::new() };
        match std::mem::replace(unfinished, self.writer.filter(|_| last != b'\n')) {
            before if before == self.writer => Vec::new(),
            Some(_) => [b"\n", &self.label[..]].concat(),
            None => self.label.to_vec(),
        }
    }
}
