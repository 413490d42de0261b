//! Cutting `mpiexec`'s words into options and programs. No parser library takes long options after
//! a single dash.

use super::options::OPTIONS;
use super::row::{self, Effect, Row};
use crate::model::mpi::Dialect;
use crate::model::{lines, shown};
use crate::run::read_text;
use bytes::Bytes;
use std::collections::VecDeque;

/// An option with its values, or a variable or a parameter that stands for one.
#[derive(Clone)]
pub struct Given {
    pub row: &'static Row,
    /// As the user wrote it.
    pub name: String,
    pub values: Vec<Bytes>,
    /// The program that it stands before. Absent if it is not from the command line.
    pub program: Option<usize>,
}

#[derive(Default)]
pub struct Words {
    pub options: Vec<Given>,
    /// Each with its arguments.
    pub programs: Vec<Vec<Bytes>>,
    pub has_file: bool,
}

impl Given {
    pub fn value(&self) -> Bytes {
        self.values.first().cloned().unwrap_or_default()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.value()).into_owned()
    }

    pub fn count(&self) -> Result<u32, String> {
        count(&self.text())
    }
}

pub fn count(text: &str) -> Result<u32, String> {
    let number = text.trim().parse().ok().filter(|number| (1..=i32::MAX as u32).contains(number));
    number.ok_or_else(|| format!("give a number of 1 or more, not `{}`", shown(text.as_bytes())))
}

/// Reads any launcher's words for on and off.
pub fn switch(text: &str) -> Result<bool, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "on" | "yes" | "y" | "true" | "t" | "enable" | "enabled" => Ok(true),
        "0" | "off" | "no" | "n" | "false" | "f" | "disable" | "disabled" => Ok(false),
        _ => Err(format!("give 1 or 0, not `{}`", shown(text.as_bytes()))),
    }
}

/// The words of each line of a file that has any, as a shell would cut them.
pub fn of_file(name: &str) -> Result<Vec<Vec<String>>, String> {
    let text = read_text(name)?;
    let ends = |line: &str| line.trim_end().to_owned();
    let joined = lines(&text).map(ends).collect::<Vec<_>>().join("\n").replace("\\\n", " ");
    let mut all = Vec::new();
    for line in joined.lines().filter(|line| !line.trim_start().starts_with("//")) {
        let unclosed = || {
            let (name, line) = (shown(name.as_bytes()), shown(line.as_bytes()));
            format!("cannot read {name}: `{line}` lacks a closing quote")
        };
        all.push(shlex::split(line).ok_or_else(unclosed)?);
    }
    all.retain(|words| !words.is_empty());
    Ok(all)
}

/// A word of the command line, or the end of a line in a file of programs.
enum Token {
    Word(Bytes),
    EndOfLine,
}

impl Words {
    /// It stops at an option that asks for something else than a run, which is then the last.
    pub fn read(words: impl IntoIterator<Item = Bytes>, dialect: Dialect) -> Result<Self, String> {
        let (mut all, mut rest) = (Self::default(), words.into_iter().map(Token::Word).collect());
        let mut is_open = true;
        while let Some(token) = VecDeque::pop_front(&mut rest) {
            // After a line of only options, those are for the next line's program.
            let Token::Word(word) = token else { continue };
            if word.starts_with(b"-") && word != "--" {
                let given = all.option(&word, &mut rest, dialect)?;
                match (given.row.effect, given.row.name()) {
                    (Effect::Reading, "configfile") => all.insert_file(&given.text(), &mut rest)?,
                    (Effect::Reading, _) => return Ok(Self { options: vec![given], ..all }),
                    _ => all.options.push(given),
                }
                continue;
            }
            let mut program = Vec::from_iter((word != "--").then_some(word));
            is_open = false;
            while program.last().is_none_or(|word| word != ":")
                && let Some(Token::Word(word)) = rest.pop_front()
            {
                program.push(word);
            }
            is_open |= program.pop_if(|word| word == ":").is_some();
            all.programs.push(program);
        }
        let is_orphan =
            |given: &Given| given.program == Some(all.programs.len()) && given.row.name() == "n";
        if is_open || all.options.iter().any(is_orphan) {
            all.programs.push(Vec::new());
        }
        Ok(all)
    }

    fn option(
        &self,
        word: &Bytes,
        rest: &mut VecDeque<Token>,
        dialect: Dialect,
    ) -> Result<Given, String> {
        let end = word.iter().position(|&byte| byte == b'=');
        let name = shown(&word[..end.unwrap_or(word.len())]);
        let row = row::find(OPTIONS, name.trim_start_matches('-'), dialect)
            .ok_or_else(|| format!("no launcher has the option {name}: see `mpiexec --help`"))?;
        let mut values = Vec::from_iter(end.map(|end| word.slice(end + 1..)));
        let wanted = row.values.split_whitespace().count();
        if values.len() > wanted && !matches!(row.effect, Effect::Refused | Effect::Reading) {
            return Err(format!("{name} takes no value"));
        }
        // `NAME=VALUE` is as good as the two words.
        let is_pair = |values: &[Bytes]| {
            row.values == "NAME VALUE" && values.first().is_some_and(|name| name.contains(&b'='))
        };
        while values.len() < wanted && !is_pair(&values) {
            let Some(Token::Word(value)) = rest.pop_front() else {
                return Err(format!("{name} lacks its value: give {name} {}", row.values));
            };
            values.push(value);
        }
        let given = Given { row, name, values, program: Some(self.programs.len()) };
        if matches!(row.effect, Effect::Refused) { Err(refusal(&given)) } else { Ok(given) }
    }

    /// Puts a file's lines in the place of its option.
    fn insert_file(&mut self, name: &str, rest: &mut VecDeque<Token>) -> Result<(), String> {
        if std::mem::replace(&mut self.has_file, true) {
            let name = shown(name.as_bytes());
            return Err(format!("cannot read {name}: only one file of programs may be given"));
        }
        let line = |words: Vec<String>| {
            words.into_iter().map(|word| Token::Word(word.into())).chain([Token::EndOfLine])
        };
        *rest = of_file(name)?.into_iter().flat_map(line).chain(rest.drain(..)).collect();
        Ok(())
    }
}

pub fn refusal(given: &Given) -> String {
    format!("brood's mpiexec cannot honour {}: {}", given.name, given.row.text)
}
