//! Each launcher's tags and files for the ranks' output.

use super::line::Line;
use super::words::Given;
use crate::model::mpi::Dialect;
use crate::model::output::{Buffering, ExitCodes, Files, Label, Pattern, Terminal};
use crate::model::shown;

/// What follows the user's name in that of a file for standard output, and for standard error.
type Endings = [&'static str; 2];

pub const OF_VERSION_4: Endings = ["/%G/rank.%R/stdout", "/%G/rank.%R/stderr"];
pub const IN_DIRECTORY: Endings = ["/%n/rank.%R/stdout", "/%n/rank.%R/stderr"];
pub const NAMED: Endings = [".%n.%R.out", ".%n.%R.err"];

/// The parts of a tag that several options make up.
#[derive(Default)]
pub struct Tags {
    /// Open MPI's pattern for the rank.
    pub rank: &'static str,
    pub has_time: bool,
}

pub fn set_label(line: &mut Line, pattern: &[u8]) -> Result<(), String> {
    line.options.output.label = Label::Pattern(Pattern::parse(pattern)?);
    Ok(())
}

pub fn at_launcher(given: &Given) -> Result<Option<Files>, String> {
    Ok(Some(Files::AtLauncher(Pattern::parse_name(&given.value())?)))
}

pub fn list_exit_codes(line: &mut Line) -> Result<(), String> {
    let form = if line.dialect == Dialect::Intel { ExitCodes::Intel } else { ExitCodes::Hydra };
    line.options.output.exit_codes = Some(form);
    Ok(())
}

/// `text` is a name, and then any qualifiers after colons.
pub fn set_files(line: &mut Line, text: &str, endings: Endings) -> Result<(), String> {
    let (name, copy) = qualified(line, text);
    if name.is_empty() {
        return Err("the name of a file cannot be empty".into());
    }
    let files = |ending: &str| {
        let name = Pattern::literal(name.to_owned()).then(Pattern::parse(ending.as_bytes())?);
        Ok::<_, String>(Some(Files::OnNode { name, copy }))
    };
    line.options.output.stdout = files(endings[0])?;
    line.options.output.stderr = files(endings[1])?;
    Ok(())
}

/// Takes the qualifiers off a word. Says whether text that goes to files is to be shown too.
fn qualified<'a>(line: &mut Line, mut word: &'a str) -> (&'a str, bool) {
    let mut copy = true;
    while let Some((rest, qualifier)) = word.rsplit_once(':') {
        match qualifier.to_ascii_lowercase().as_str() {
            "nocopy" => copy = false,
            "copy" => copy = true,
            "raw" => line.options.output.buffering = Buffering::None,
            _ => break,
        }
        word = rest;
    }
    (word, copy)
}

/// Open MPI 5's `--output`.
pub fn set_output(line: &mut Line, given: &Given) -> Result<(), String> {
    for word in given.text().split(',') {
        let (name, value) = word.split_once('=').unwrap_or((word, ""));
        match qualified(line, name).0.to_ascii_lowercase().as_str() {
            "" => {}
            "tag" => line.tags.rank = "[%G,%r]",
            "tag-detailed" => line.tags.rank = "[%G,%r][%h:%i]",
            "tag-fullname" => line.tags.rank = "[%n,%r]",
            "rank" => line.tags.rank = "[%r]",
            "timestamp" => line.tags.has_time = true,
            "merge" | "merge-stderr-to-stdout" => line.options.output.merges_stderr = true,
            "raw" => line.options.output.buffering = Buffering::None,
            "dir" | "directory" => set_files(line, value, IN_DIRECTORY)?,
            "file" | "filename" => set_files(line, value, NAMED)?,
            _ => {
                let (word, known) = (shown(word.as_bytes()), given.row.text);
                return Err(format!("in place of `{word}`, give {known}"));
            }
        }
    }
    Ok(())
}

/// Puts the tag together, and gives Open MPI's ranks their terminals.
pub fn finish(line: &mut Line) -> Result<(), String> {
    let (Tags { rank, has_time }, output) = (&line.tags, &mut line.options.output);
    output.terminal = line.dialect.is_open_mpi().then(Terminal::default);
    let pattern = match (line.dialect, has_time) {
        (_, false) if rank.is_empty() => return Ok(()),
        (Dialect::Intel, true) if rank.is_empty() => "%D : ".into(),
        (Dialect::OpenMpi5, true) => format!("[%d]{rank}<%s>: "),
        (Dialect::OpenMpi5, false) => format!("{rank}<%s>: "),
        (_, true) => format!("%d{rank}<%s>:"),
        (_, false) => format!("{rank}<%s>:"),
    };
    let tag = Pattern::parse(pattern.as_bytes())?;
    output.label = Label::Pattern(match &output.label {
        Label::Pattern(own) => tag.then(own.clone()),
        _ => tag,
    });
    Ok(())
}
