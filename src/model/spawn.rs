//! A request to start more processes.

use super::placement::Shape;
use super::{OnFailure, limits, mpi, shown, split_pair, variable};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use std::fmt;

/// More than Linux lets a program have, and little enough for the message to its trampoline.
const COMMAND_BYTES: usize = limits::SPAWN_BYTES / 2;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SpawnRequest {
    pub commands: Vec<Command>,
    /// Keys and values that the children can get before their first fence.
    pub preput: Vec<(Bytes, Bytes)>,
    /// The parent's environment, as `NAME=value`.
    pub environment: Vec<Bytes>,
    /// The parent's working directory; empty for that of `srun`.
    pub directory: Bytes,
    /// Whether the parent has another root directory than its host, as in a container.
    pub contained: bool,
    /// The words of `SpawnWrapper`.
    pub wrapper: Vec<Bytes>,
    /// What the parent's host is made of, if the request has a `map_by`.
    pub shape: Option<Shape>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Command {
    pub program: Bytes,
    /// Without `argv[0]`.
    pub arguments: Vec<Bytes>,
    /// Signed, so that an impossible size reaches the check that explains it.
    pub processes: i64,
    /// MPI's info keys. Of a key that stands twice, the last counts.
    pub info: Vec<(Bytes, Bytes)>,
    /// `NAME=value` to add for this command alone, after those of the `env` key.
    pub environment: Vec<Bytes>,
}

/// All that the trampoline needs to become one command.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Program {
    /// With `argv[0]`.
    pub argv: Vec<Bytes>,
    pub environment: Vec<Bytes>,
    /// The parent's directory, against which `wdir`, `path` and a relative program are resolved.
    pub base: Bytes,
    pub wdir: Option<Bytes>,
    pub path: Option<Bytes>,
    /// As in [`SpawnRequest`].
    pub contained: bool,
    pub wrapper: Vec<Bytes>,
    /// The CPUs to bind to, if any. The node fills them in for each rank.
    pub cpus: Vec<u32>,
}

// Environments hold users' secrets, so traces show none.
impl fmt::Debug for SpawnRequest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_list().entries(&self.commands).finish()
    }
}

impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} x {:?} {:?}", self.processes, self.program, self.arguments)
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.argv.fmt(f)
    }
}

impl SpawnRequest {
    /// How many its commands ask for in all.
    pub fn processes(&self) -> u32 {
        let sizes = self.commands.iter().map(|c| u32::try_from(c.processes).unwrap_or(0));
        sizes.fold(0, u32::saturating_add)
    }

    /// Says what makes the request impossible on any cluster.
    pub fn check(&self) -> Result<(), String> {
        if self.commands.is_empty() {
            return Err("the request has no command".into());
        }
        let mut total = 0_i64;
        for command in &self.commands {
            total = total.saturating_add(command.processes);
            if command.program.is_empty() {
                return Err("a command has no program name".into());
            }
            if command.processes < 1 || total > limits::SPAWN_PROCESSES.into() {
                return Err(format!(
                    "{} processes is an impossible size: ask for 1 to {} in all",
                    command.processes,
                    limits::SPAWN_PROCESSES
                ));
            }
            let program = command.to_program(self);
            let texts = program.argv.iter().chain(&program.environment);
            let mut texts = texts.chain(&program.wdir).chain(&program.path);
            if texts.clone().map(|text| text.len() + 1).sum::<usize>() > COMMAND_BYTES {
                return Err(format!(
                    "a command's arguments and variables are over the limit of {} MiB: pass them \
                     in a file",
                    COMMAND_BYTES >> 20
                ));
            }
            if let Some(text) = texts.find(|text| text.contains(&0)) {
                return Err(format!("`{}` holds a NUL byte", shown(text)));
            }
            if let Some(entry) = program.environment.iter().find(|e| !is_assignment(e)) {
                let entry = shown(entry);
                return Err(format!("`{entry}` in the `env` key is not NAME=value"));
            }
        }
        self.on_failure().map(drop)
    }

    /// The world's own `OnFailure`, if it has one: from the info key of any command, or else from
    /// the children's environment. Open MPI passes on `env`, but no key that it does not know.
    pub fn on_failure(&self) -> Result<Option<OnFailure>, String> {
        let keyed = self.commands.iter().find_map(|command| command.info("on_failure").cloned());
        let in_variables = || {
            let added = self.commands.iter().flat_map(|c| c.to_program(self).environment);
            let added: Vec<_> = added.rev().collect();
            let value = variable(&added, OnFailure::VARIABLE);
            value.or(variable(&self.environment, OnFailure::VARIABLE)).map(Bytes::copy_from_slice)
        };
        let text = keyed.or_else(in_variables).map(|text| shown(text.trim_ascii()));
        let parse = |text: String| {
            OnFailure::parse(&text)
                .map_err(|wanted| format!("on_failure={text} is not valid: give {wanted}"))
        };
        text.filter(|text| !text.is_empty()).map(parse).transpose()
    }

    /// The name of the step, as `squeue -s` shows it: the first program's file name.
    pub fn name(&self) -> String {
        let program = self.commands.first().map_or(&[][..], |c| &c.program);
        let file = program.rsplit(|&byte| byte == b'/').next();
        shown(file.map_or(program, |file| &file[..file.len().min(100)]))
    }

    /// The programs, for a message.
    pub fn programs(&self) -> String {
        let mut names: Vec<_> = self.commands.iter().map(|c| shown(&c.program)).collect();
        names.dedup();
        names.truncate(4);
        names.join(", ")
    }

    /// Whether the parent is an MPI library, which next waits for every child to connect to it.
    pub fn parent_waits(&self) -> bool {
        mpi::LIBRARIES.iter().any(|library| library.awaits_children(self))
    }

    /// The port at which it waits, if that is one where ranks meet by publishing names.
    pub fn port(&self) -> Option<Bytes> {
        mpi::Ports::of_spawn(self)
    }
}

impl Program {
    /// Where it is to start. Empty if that depends on the directory of `srun`.
    pub fn directory(&self) -> Bytes {
        match &self.wdir {
            Some(wdir) if wdir.starts_with(b"/") => wdir.clone(),
            Some(wdir) if !self.base.is_empty() => [&self.base[..], wdir].join(&b'/').into(),
            _ => self.base.clone(),
        }
    }
}

fn is_assignment(entry: &Bytes) -> bool {
    split_pair(entry).is_some_and(|(name, _)| !name.is_empty())
}

impl Command {
    /// The value of an info key, unless it is missing or empty.
    pub fn info(&self, key: &str) -> Option<&Bytes> {
        let (_, value) = self.info.iter().rfind(|(name, _)| name == key)?;
        (!value.is_empty()).then_some(value)
    }

    /// What the trampoline runs for this command of `request`.
    pub fn to_program(&self, request: &SpawnRequest) -> Program {
        let listed = self.info("env").into_iter().flat_map(|text| {
            let lines = text.split(|&byte| byte == b'\n');
            lines.filter(|line| !line.is_empty()).map(|line| text.slice_ref(line))
        });
        Program {
            argv: [&self.program].into_iter().chain(&self.arguments).cloned().collect(),
            environment: listed.chain(self.environment.iter().cloned()).collect(),
            base: request.directory.clone(),
            wdir: self.info("wdir").cloned(),
            path: self.info("path").cloned(),
            contained: request.contained,
            wrapper: request.wrapper.clone(),
            cpus: Vec::new(),
        }
    }
}

/// The sizes from 1 to `most` that MPI's `soft` key allows, ascending. It is a comma list of `a`,
/// `a:b` and `a:b:stride`.
pub fn soft_sizes(text: &[u8], most: u32) -> Result<Vec<u32>, String> {
    let bad = |why: &str| format!("soft={} {why}", shown(text));
    let mut allowed = vec![false; most as usize + 1];
    for triplet in String::from_utf8_lossy(text).split(',') {
        let numbers: Result<Vec<i32>, _> = triplet.split(':').map(|n| n.trim().parse()).collect();
        let (first, last, stride) = match numbers.as_deref() {
            Ok(&[only]) => (only, only, 1),
            Ok(&[first, last]) => (first, last, 1),
            Ok(&[first, last, stride]) if stride != 0 => (first, last, stride),
            _ => return Err(bad("is not a list of a, a:b or a:b:stride")),
        };
        let (low, high) = if stride > 0 { (first, last) } else { (last, first) };
        for size in i64::from(low.max(1))..=i64::from(high).min(most.into()) {
            allowed[size as usize] |= (size - i64::from(first)) % i64::from(stride) == 0;
        }
    }
    let sizes: Vec<u32> = (1..=most).filter(|&size| allowed[size as usize]).collect();
    if sizes.is_empty() {
        return Err(bad(&format!("allows no size from 1 to {most}")));
    }
    Ok(sizes)
}
