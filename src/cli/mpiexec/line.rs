//! From a command line, with the variables and files that stand for options, to a run.

use super::detect::Original;
use super::hosts::{self, Named};
use super::options::OPTIONS;
use super::row::{self, Effect};
use super::streams::{self, Tags};
use super::words::{Given, Words, refusal, switch};
use super::{parameters, variables};
use crate::engine::host_lists::HostLists;
use crate::model::mpi::Dialect;
use crate::model::placement::{self, Level, Spelling, intel, parts};
use crate::model::{Command, join_pair, shown, variable};
use crate::os::{self, cpus};
use crate::run::{RunSpec, read_text};
use bytes::Bytes;

/// What has been asked for so far.
pub struct Line {
    pub dialect: Dialect,
    /// This process's, as `NAME=value`.
    pub environment: Vec<Bytes>,
    pub options: RunSpec,
    /// What each program names, and what counts if the first names none.
    pub hosts: Vec<Named>,
    pub default_hosts: Named,
    /// Whether the command line names any, so that a default file need not be read.
    pub names_hosts: bool,
    pub lists: HostLists,
    pub placement: placement::Words,
    /// The value of Intel MPI's `-binding`.
    pub pinning: Option<String>,
    pub reports: bool,
    pub tags: Tags,
    /// For the programs that name none.
    pub directory: Option<Bytes>,
    /// The launcher's MCA parameters, each with its last value.
    pub parameters: Vec<Given>,
    /// Open MPI's `mca_base_env_list`, and what parts it.
    pub exported: Bytes,
    pub delimiter: Option<u8>,
    /// The variables that ranks are not to have.
    pub unset: Vec<Bytes>,
    pub pid_file: Option<Bytes>,
}

impl Line {
    pub fn read(
        words: Words,
        original: &Original,
        environment: Vec<Bytes>,
    ) -> Result<Self, String> {
        let command = |words: &Vec<Bytes>| {
            let (program, arguments) = words.split_first()?;
            Some(Command {
                program: program.clone(),
                arguments: arguments.into(),
                ..Command::default()
            })
        };
        let commands: Option<Vec<_>> = words.programs.iter().map(command).collect();
        let commands = commands.ok_or("name a program to run: see `mpiexec --help`")?;
        let is_for_hosts = |given: &Given| {
            ["host", "f", "machinefile", "machine", "hosts-group"].contains(&given.row.name())
        };
        let mut line = Self {
            dialect: original.dialect,
            environment,
            hosts: vec![Named::default(); commands.len()],
            options: RunSpec { commands, dialect: Some(original.dialect), ..RunSpec::default() },
            default_hosts: Named::default(),
            names_hosts: words.options.iter().any(is_for_hosts),
            lists: HostLists::default(),
            placement: placement::Words::default(),
            pinning: None,
            reports: false,
            tags: Tags::default(),
            directory: None,
            parameters: Vec::new(),
            exported: Bytes::new(),
            delimiter: None,
            unset: Vec::new(),
            pid_file: None,
        };
        check_agreement(&words.options)?;

        // What comes later overrides.
        if line.dialect.is_open_mpi() {
            parameters::note_defaults(&mut line, original.file.as_deref());
        }
        let mut options = if words.has_file { Vec::new() } else { line.hydras_defaults()? };
        options.extend(words.options);
        let is_early = |given: &&Given| matches!(given.row.effect, Effect::Early(_));
        options.iter().filter(is_early).try_for_each(|given| line.apply(given))?;
        std::mem::take(&mut line.parameters).iter().try_for_each(|given| line.apply(given))?;
        variables::obey(&mut line)?;
        options.iter().filter(|given| !is_early(given)).try_for_each(|given| line.apply(given))?;

        line.finish_programs();
        line.finish_placement()?;
        hosts::finish(&mut line)?;
        streams::finish(&mut line)?;
        line.finish_sizes();
        Ok(line)
    }

    /// The options in hydra's own file.
    fn hydras_defaults(&self) -> Result<Vec<Given>, String> {
        let in_home =
            self.variable("HOME").map(|home| [&home[..], b"/.mpiexec.hydra.conf"].concat());
        let files = [self.variable("HYDRA_CONFIG_FILE"), in_home.map(Bytes::from)];
        let mut files = files.into_iter().flatten().filter(|_| self.dialect == Dialect::Hydra);
        let Some(file) = files.find(|file| os::path(file).is_file()) else { return Ok(Vec::new()) };
        let bad = |why: &str| format!("{} is not valid: {why}", shown(&file));
        let words = Words::read(["-configfile".into(), file.clone()], self.dialect);
        let words = words.map_err(|why| bad(&why))?;
        if words.programs.iter().any(|program| !program.is_empty()) {
            return Err(bad("it names a program, which only a file given by -configfile may"));
        }
        Ok(words.options.into_iter().map(|given| Given { program: None, ..given }).collect())
    }

    pub fn apply(&mut self, given: &Given) -> Result<(), String> {
        let named = |why: String| format!("{}: {why}", given.name);
        let is_switch = given.row.values.is_empty() && !given.values.is_empty();
        if is_switch && !switch(&given.text()).map_err(named)? {
            return Ok(());
        }
        match given.row.effect {
            // Its options have been read, and follow no program.
            _ if given.program.is_some_and(|program| program >= self.hosts.len()) => {
                self.apply(&Given { program: Some(0), ..given.clone() })
            }
            Effect::World(action) | Effect::Program(action) | Effect::Early(action) => {
                action(self, given).map_err(named)
            }
            Effect::As(name) => {
                let row = row::find(OPTIONS, name, self.dialect).ok_or_else(|| refusal(given))?;
                self.apply(&Given { row, ..given.clone() })
            }
            Effect::Reading | Effect::Accepted => Ok(()),
            Effect::Refused => Err(refusal(given)),
        }
    }

    pub fn is_in_job(&self) -> bool {
        self.variable("SLURM_JOB_ID").is_some()
    }

    /// One of this process's, unless it is empty.
    pub fn variable(&self, name: &str) -> Option<Bytes> {
        variable(&self.environment, name).filter(|it| !it.is_empty()).map(Bytes::copy_from_slice)
    }

    /// What a program's ranks will have.
    pub fn ranks_variable(&self, name: &str, program: usize) -> Option<Bytes> {
        let own = &self.options.commands[program].environment;
        let mut added = self.options.variables.iter().chain(own).rev();
        let added = added.find_map(|entry| variable(std::slice::from_ref(entry), name));
        added.map(Bytes::copy_from_slice).or_else(|| self.variable(name))
    }

    /// One that the launcher obeys. Intel MPI also obeys those that its options set.
    pub fn launchers_variable(&self, name: &str) -> Result<Option<Bytes>, String> {
        if self.dialect != Dialect::Intel {
            return Ok(self.variable(name));
        }
        let first = self.ranks_variable(name, 0);
        if (1..self.hosts.len()).any(|program| self.ranks_variable(name, program) != first) {
            return Err(format!("{name} differs between the programs: give one value with -genv"));
        }
        Ok(first.filter(|value| !value.is_empty()))
    }

    /// Those of one program, or of all.
    pub fn variables(&mut self, program: Option<usize>) -> &mut Vec<Bytes> {
        match program {
            Some(program) => &mut self.options.commands[program].environment,
            None => &mut self.options.variables,
        }
    }

    pub fn set_variable(&mut self, name: &str, value: &[u8]) -> Result<(), String> {
        self.options.variables.push(join_pair(name.as_bytes(), value));
        Ok(())
    }

    /// Puts a word at the start of a variable's list.
    pub fn add_to(&mut self, name: &str, word: &str, separator: char) -> Result<(), String> {
        let old = self.ranks_variable(name, 0);
        let rest = old.map(|old| [&[separator as u8], &old[..]].concat()).unwrap_or_default();
        self.set_variable(name, &[word.as_bytes(), &rest].concat())
    }

    /// `NAME VALUE` or `NAME=VALUE`.
    pub fn set_pair(&mut self, program: Option<usize>, given: &Given) -> Result<(), String> {
        let entry = given.values.join(&b'=');
        if entry.starts_with(b"=") {
            return Err("the name of a variable cannot be empty".into());
        }
        self.variables(program).push(entry.into());
        Ok(())
    }

    /// `NAME=VALUE`. A bare name asks for one of this process's, which ranks have anyway.
    pub fn export(&mut self, program: Option<usize>, entry: Bytes) {
        self.variables(program).extend(entry.contains(&b'=').then_some(entry));
    }

    fn command(&mut self, given: &Given) -> &mut Command {
        &mut self.options.commands[given.program.unwrap_or(0)]
    }

    /// All but Intel MPI take 0 for the default.
    pub fn set_size(&mut self, given: &Given) -> Result<(), String> {
        let is_default = given.value() == "0" && self.dialect != Dialect::Intel;
        self.command(given).processes = if is_default { 0 } else { given.count()?.into() };
        Ok(())
    }

    pub fn set_info(&mut self, given: &Given, key: &'static str) -> Result<(), String> {
        self.command(given).info.push((key.into(), given.value()));
        Ok(())
    }

    pub fn map_by(&mut self, text: &str) -> Result<(), String> {
        let (mut kept, mut avoids_home) = (Vec::new(), false);
        for word in text.split(':') {
            let is_nolocal = |word: &&str| word.eq_ignore_ascii_case("nolocal");
            avoids_home |= word.split(',').any(|word| is_nolocal(&word));
            kept.push(
                word.split(',').filter(|word| !is_nolocal(word)).collect::<Vec<_>>().join(","),
            );
        }
        self.lists.avoids_home |= avoids_home;
        self.placement.map_by = Some(kept.join(":"));
        Ok(())
    }

    pub fn bind_to(&mut self, text: &str) -> Result<(), String> {
        self.placement.bind_to = Some(text.into());
        Ok(())
    }

    fn finish_programs(&mut self) {
        let (list, delimiter) = (self.exported.clone(), self.delimiter.unwrap_or(b';'));
        for entry in list.split(|&byte| byte == delimiter) {
            self.export(None, list.slice_ref(entry.trim_ascii()));
        }
        let mut directory = self.directory.clone();
        for command in &mut self.options.commands {
            match command.info("wdir") {
                Some(own) if self.dialect == Dialect::Intel => directory = Some(own.clone()),
                Some(_) => {}
                None => command.info.extend(directory.clone().map(|it| ("wdir".into(), it))),
            }
        }
    }

    fn finish_placement(&mut self) -> Result<(), String> {
        let sizes = self.options.commands.iter().map(|command| command.processes as u32);
        self.placement.ranks = sizes
            .map(|size| (size > 0).then_some(size))
            .try_fold(0, |sum: u32, size| sum.checked_add(size?));
        let spelling = match self.dialect {
            Dialect::Hydra | Dialect::Intel => Spelling::Hydra,
            Dialect::OpenMpi4 => Spelling::OpenMpi4,
            Dialect::OpenMpi5 => Spelling::OpenMpi5,
        };
        let mut policy = self.placement.read(spelling, &read_text)?;
        let is_intel = self.dialect == Dialect::Intel;
        let variable = |name: &str| {
            Some(
                String::from_utf8_lossy(&self.ranks_variable(name, 0).filter(|_| is_intel)?).into(),
            )
        };
        // An option for CPUs overrides Intel MPI's variables.
        if policy.bind.is_none()
            && policy.pins.is_empty()
            && let Some(pinned) = intel::read(self.pinning.as_deref(), &variable)?
        {
            let map = policy.map.or(pinned.map);
            policy = placement::Policy { map, oversubscribe: policy.oversubscribe, ..pinned };
        }
        policy.reports |= self.reports;
        if self.dialect == Dialect::Hydra && self.placement.bind_to.is_some() && policy.binds() {
            // MPICH then builds its shared-memory trees by the topology.
            self.options.variables.insert(0, "HYDRA_USER_PROVIDED_BINDING=1".into());
        }
        self.options.placement = policy;
        Ok(())
    }

    /// Outside a job, hydra starts one rank, and the others one for each core.
    fn finish_sizes(&mut self) {
        let lacks_size = self.options.commands.iter().any(|command| command.processes == 0);
        if lacks_size && !self.is_in_job() && self.dialect != Dialect::Hydra {
            let unit = if self.placement.counts_threads { Level::Thread } else { Level::Core };
            let own = cpus::Topology::default().describe(&cpus::allowed(0));
            self.lists.local_slots = Some(parts(&own, unit).len() as u32);
        }
        self.options.host_lists = Some(std::mem::take(&mut self.lists));
    }
}

/// Refuses an option for the whole world that two programs give differently.
fn check_agreement(options: &[Given]) -> Result<(), String> {
    let mut firsts: Vec<&Given> = Vec::new();
    for given in options.iter().filter(|given| matches!(given.row.effect, Effect::World(_))) {
        match firsts.iter().find(|first| first.row.names == given.row.names) {
            Some(first) if first.program != given.program && first.values != given.values => {
                return Err(format!(
                    "{} holds for all programs, and is given as both `{}` and `{}`: keep one",
                    given.name,
                    shown(&first.value()),
                    shown(&given.value())
                ));
            }
            Some(_) => {}
            None => firsts.push(given),
        }
    }
    Ok(())
}
