//! Reading `mpiexec`'s command line. No parser library takes long options after a single dash.

use super::{HELP, Request};
use crate::cli::run::{assignment, bytes};
use crate::model::output::{Label, Pattern};
use crate::model::placement::{Spelling, Words};
use crate::model::{Command, OnFailure, Pmi, join_pair, lines, shown};
use crate::os;
use crate::run::Options;
use bytes::Bytes;
use std::collections::VecDeque;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

/// Open MPI's parameters that start so are for its own launcher, which does not run.
const OF_LAUNCHER: [&str; 7] =
    ["plm", "ras", "rmaps", "routed", "odls", "prte", "hwloc_base_binding"];

pub struct Reader {
    words: VecDeque<OsString>,
    options: Options,
    /// The command that is being read.
    command: Command,
    /// The key and the value that name the hosts of commands that name none.
    hosts: Option<(Bytes, Bytes)>,
    /// The option that is being read, as it was typed, and the value after its `=`.
    option: String,
    attached: Option<OsString>,
    has_read_file: bool,
    placement: Words,
}

impl Reader {
    pub fn new(words: VecDeque<OsString>) -> Self {
        let timeout = std::env::var("MPIEXEC_TIMEOUT").ok().and_then(|text| text.parse().ok());
        Self {
            words,
            options: Options { timeout: timeout.filter(|&time| time > 0), ..Options::default() },
            command: Command::default(),
            hosts: None,
            option: String::new(),
            attached: None,
            has_read_file: false,
            placement: Words::default(),
        }
    }

    pub(super) fn read(mut self) -> Result<Request, String> {
        loop {
            while let Some(name) = self.next_option() {
                if let Some(request) = self.take(&name)? {
                    return Ok(request);
                }
                if self.attached.is_some() {
                    return Err(format!("{} takes no value", self.option));
                }
            }
            if !self.take_program()? {
                self.options.placement =
                    self.placement.read(Spelling::Hydra, &crate::run::read_text)?;
                return Ok(Request::Run(Box::new(self.options)));
            }
        }
    }

    /// Its name, without dashes.
    fn next_option(&mut self) -> Option<String> {
        self.words.front().filter(|word| word.as_encoded_bytes().starts_with(b"-"))?;
        let word = self.words.pop_front().filter(|word| word != "--")?.into_vec();
        let mut parts = word.splitn(2, |&byte| byte == b'=');
        self.option = shown(parts.next()?);
        self.attached = parts.next().map(|value| OsString::from_vec(value.into()));
        Some(self.option.trim_start_matches('-').to_owned())
    }

    /// Says whether another follows.
    fn take_program(&mut self) -> Result<bool, String> {
        let length = self.words.iter().position(|word| word == ":").unwrap_or(self.words.len());
        let mut words = self.words.drain(..length).map(bytes);
        let program = words.next().ok_or("name a program to run: see `mpiexec --help`")?;
        let mut command =
            Command { program, arguments: words.collect(), ..std::mem::take(&mut self.command) };
        if command.info("hosts").or(command.info("hostfile")).is_none() {
            command.info.extend(self.hosts.clone());
        }
        self.options.commands.push(command);
        Ok(self.words.pop_front().is_some())
    }

    fn take(&mut self, name: &str) -> Result<Option<Request>, String> {
        let is_first = self.options.commands.is_empty();
        match name {
            "n" | "np" | "c" => self.command.processes = self.count()?.into(),
            "soft" | "path" | "wdir" => self.set_info(name)?,
            "wd" => self.set_info("wdir")?,
            "host" | "H" => self.set_info("hosts")?,
            "hosts" | "hostlist" => self.set_hosts("hosts")?,
            "f" | "hostfile" | "machinefile" => self.set_hosts("hostfile")?,
            "env" => self.pair().map(|entry| self.command.environment.push(entry))?,
            "genv" => self.pair().map(|entry| self.options.variables.push(entry))?,
            "x" => {
                let entry = assignment(self.value()?);
                let (all, own) = (&mut self.options.variables, &mut self.command.environment);
                if is_first { all } else { own }.extend(entry);
            }
            "mca" | "gmca" => self.set_parameter("OMPI_MCA_")?,
            "pmixmca" | "gpmixmca" => self.set_parameter("PMIX_MCA_")?,
            "ppn" | "perhost" | "npernode" | "N" => self.options.per_node = Some(self.count()?),
            "pernode" => self.options.per_node = Some(1),
            "rr" | "bynode" => self.options.cyclic = true,
            "map-by" => self.placement.map_by = Some(self.text()?),
            "bind-to" => self.placement.bind_to = Some(self.text()?),
            "cpus-per-proc" | "cpus-per-rank" => self.placement.cpus_per_rank = Some(self.count()?),
            "oversubscribe" => self.options.oversubscribe = Some(true),
            "nooversubscribe" => self.options.oversubscribe = Some(false),
            "usize" => self.options.universe_size = Some(self.count()?),
            "l" | "prepend-rank" | "tag-output" => {
                self.options.output.label = Label::Pattern(Pattern::parse(b"[%r] ")?);
            }
            "timeout" => self.options.timeout = Some(self.count()?),
            "pmi-port" => self.options.pmi = Some(Pmi::Port),
            "disable-auto-cleanup" | "enable-recovery" => {
                self.options.on_failure = Some(OnFailure::Continue)
            }
            "configfile" | "app" => self.read_file()?,
            "get-stack-traces" | "genvall" | "envall" | "allow-run-as-root"
            | "use-hwthread-cpus" => {}
            "h" | "help" => return Ok(Some(Request::Print(HELP.into()))),
            "V" | "version" => return Ok(Some(Request::Print(version()))),
            // MPICH's singleton gives this before `-pmi_args` under PMI_DEBUG.
            "v" if self.words.front().is_some_and(|word| word == "-pmi_args") => {}
            "pmi_args" => return self.singleton().map(Some),
            _ => {
                let option = &self.option;
                return Err(format!("brood's mpiexec cannot honour {option}: see its --help"));
            }
        }
        Ok(None)
    }

    fn value(&mut self) -> Result<OsString, String> {
        let value = self.attached.take().or_else(|| self.words.pop_front());
        value.ok_or_else(|| format!("{} lacks its value", self.option))
    }

    fn text(&mut self) -> Result<String, String> {
        Ok(self.value()?.to_string_lossy().into_owned())
    }

    fn count(&mut self) -> Result<u32, String> {
        let text = self.text()?;
        self.number(&text)
    }

    fn number(&self, text: &str) -> Result<u32, String> {
        let number = text.parse().ok().filter(|number| (1..=i32::MAX as u32).contains(number));
        number.ok_or_else(|| format!("{} needs a number of 1 or more, not `{text}`", self.option))
    }

    fn refuse(&self, value: &str) -> String {
        format!("brood's mpiexec cannot honour `{value}` in {}: see its --help", self.option)
    }

    /// `NAME VALUE` or `NAME=VALUE`.
    fn pair(&mut self) -> Result<Bytes, String> {
        let name = bytes(self.value()?);
        if name.contains(&b'=') { Ok(name) } else { Ok(join_pair(&name, &bytes(self.value()?))) }
    }

    fn set_info(&mut self, key: &str) -> Result<(), String> {
        let value = bytes(self.value()?);
        self.command.info.push((key.to_owned().into(), value));
        Ok(())
    }

    fn set_hosts(&mut self, key: &'static str) -> Result<(), String> {
        if !self.options.commands.is_empty() {
            return self.set_info(key);
        }
        self.hosts = Some((key.into(), bytes(self.value()?)));
        Ok(())
    }

    fn set_parameter(&mut self, prefix: &str) -> Result<(), String> {
        let (key, value) = (self.text()?, bytes(self.value()?));
        if key == "rmaps_base_oversubscribe" {
            self.options.oversubscribe = Some(value != "0" && value != "false");
        } else if OF_LAUNCHER.iter().any(|start| key.starts_with(start)) {
            return Err(self.refuse(&key));
        } else {
            self.options.variables.push(join_pair(format!("{prefix}{key}").as_bytes(), &value));
        }
        Ok(())
    }

    /// Puts a file's lines in the place of the option, as if they were apart by colons.
    fn read_file(&mut self) -> Result<(), String> {
        let name = self.value()?;
        let bad = |why: &str| format!("cannot read {}: {why}", name.display());
        if std::mem::replace(&mut self.has_read_file, true) {
            return Err(bad("only one file of programs may be given"));
        }
        let text = os::read_users_file(Path::new(&name)).map_err(|e| bad(&os::describe(&e)))?;
        let text = String::from_utf8(text).ok().filter(|text| !text.contains('\0'));
        let text = text.ok_or_else(|| bad("it is not UTF-8 text: save it as UTF-8"))?;
        let joined = lines(&text).collect::<Vec<_>>().join("\n").replace("\\\n", " ");
        let mut programs = Vec::new();
        for line in joined.lines() {
            let unclosed = || bad(&format!("`{}` lacks a closing quote", shown(line.as_bytes())));
            programs.push(shlex::split(line).ok_or_else(unclosed)?);
        }
        programs.retain(|words| !words.is_empty());
        let words = programs.join(&":".to_owned()).into_iter().map(OsString::from);
        self.words = words.chain(self.words.drain(..)).collect();
        Ok(())
    }

    /// After the port come an interface, a key and a pid, none of which MPICH fills in truly.
    fn singleton(&mut self) -> Result<Request, String> {
        let port = self.text()?;
        Ok(Request::Adopt { port: port.parse().map_err(|_| self.refuse(&port))? })
    }
}

/// Some tools choose their options by the name of an MPI library that they find in this.
fn version() -> String {
    let version = env!("CARGO_PKG_VERSION");
    format!("mpiexec (brood) {version}\nIt takes the common options of MPICH and of Open MPI.\n")
}
