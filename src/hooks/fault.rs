//! Turns Lua's errors into one line that starts with a file and, where Lua knows it, a line.

use super::Script;
use mlua::Error;

/// Lua shows a longer file name as `...` and its last bytes.
const NAME_BYTES: usize = 59;

/// The longest message, in characters.
const MOST: usize = 1000;

pub fn describe(script: &Script, error: &Error) -> String {
    let path = script.path.display().to_string();
    let (mut cause, mut trace) = (error, "");
    while let Error::CallbackError { cause: inner, traceback } = cause {
        (cause, trace) = (inner, traceback);
    }
    let text = match cause {
        Error::MemoryError(_) => format!(
            "stopped at the memory limit of {} MiB (memory= in plugstack.conf)",
            script.limits.mebibytes
        ),
        Error::SyntaxError { message, .. } | Error::RuntimeError(message) => message.clone(),
        other => other.to_string(),
    };
    let (text, trace) = text.split_once("\nstack traceback:").unwrap_or((&text, trace));
    let mut text = match (position(text), trace.lines().find_map(position)) {
        (Some(_), _) => text.into(),
        (None, Some(position)) => format!("{position}: {text}"),
        (None, None) => format!("{path}: {text}"),
    };
    let tail = path.len().checked_sub(NAME_BYTES - 3).and_then(|start| path.get(start..));
    if let Some(tail) = tail {
        text = text.replacen(&format!("...{tail}"), &path, 1);
    }
    one_line(&text)
}

/// A script's own words, made fit for a log or a terminal.
pub fn one_line(text: &str) -> String {
    let words: Vec<_> = text.split(char::is_control).filter(|part| !part.is_empty()).collect();
    words.join(" ").chars().take(MOST).collect()
}

/// The `FILE:LINE` that a message or a line of a traceback starts with.
fn position(text: &str) -> Option<&str> {
    let (position, _) = text.trim_start().split_once(": ")?;
    position.rsplit_once(':')?.1.parse::<u32>().ok().map(|_| position)
}
