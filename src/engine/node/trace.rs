//! The entries that `BROOD_TRACE` makes of requests and answers.

use crate::model::Proc;
use crate::wire::link::{Edge, Note};
use std::fmt::{self, Debug, Write};

/// Takes text up to its limit, so that a fence's data is never formatted whole.
struct Clipped(String);

impl Write for Clipped {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() > 300 {
            return Err(fmt::Error);
        }
        self.0.write_str(text)
    }
}

pub fn note(proc: Proc, edge: Edge, what: &dyn Debug) -> Note {
    let mut text = Clipped(String::new());
    if write!(text, "{what:?}").is_err() {
        text.0.push_str("...");
    }
    Note { micros: None, proc, edge, text: text.0 }
}
