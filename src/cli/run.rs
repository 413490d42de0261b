//! `brood run`.

use super::streams::StreamFlags;
use crate::model::placement::{MapBy, Policy, Spelling, Words};
use crate::model::{Command, join_pair};
use crate::os;
use crate::run::{self, read_text};
use bytes::Bytes;
use clap::{Parser, value_parser};
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::process::ExitCode;

/// Run an MPI program, with no need for the plugin
///
/// In a job it uses the job's nodes, as one step however often the program spawns. Outside a job it
/// runs on this host. Several programs, apart by ` : `, make up one world. Each after the first may
/// have its own -n, --hosts, --hostfile, --wdir and --env.
#[derive(clap::Args)]
pub struct Options {
    /// Put this many ranks on each node in turn
    #[arg(long, value_name = "N", visible_alias = "ntasks-per-node", value_parser = value_parser!(u32).range(1..))]
    ppn: Option<u32>,

    /// The CPUs that each rank counts for, and is bound to by --bind-to [default: the job's]
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    cpus_per_task: Option<u32>,

    /// Give each rank this many of the job's GPUs [default: the job's, or else all to each]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    gpus_per_task: Option<u32>,

    #[command(flatten)]
    placement: Placement,

    #[command(flatten)]
    streams: StreamFlags,

    /// After this long, show where the ranks are, as `brood stacks` does, and kill them
    #[arg(long, value_name = "SECONDS", value_parser = value_parser!(u32).range(1..))]
    timeout: Option<u32>,

    #[command(flatten)]
    first: Program,
}

#[derive(clap::Args)]
struct Placement {
    /// Bind each rank to its own hwthread, core, l1cache to l3cache, numa or package. core:2 is two
    /// cores, and share an equal share of the node [default: what --map-by names, or else none]
    #[arg(long, value_name = "PART")]
    bind_to: Option<String>,

    /// Put ranks on each such part in turn, or on each node. ppr:2:numa puts two on each, and
    /// :PE=4 at the end gives each rank four cores
    #[arg(long, value_name = "PART")]
    map_by: Option<String>,

    /// Number the ranks round such parts or the nodes, or by fill in the order of their CPUs
    #[arg(long, value_name = "PART")]
    rank_by: Option<String>,

    /// Use only these CPUs of each node, as in 0-3,8
    #[arg(long, value_name = "LIST")]
    cpu_list: Option<String>,

    /// Take each rank's node and cores from lines such as `rank 0=n1 slot=0-3`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["map_by", "rank_by", "bind_to", "ppn"])]
    rankfile: Option<String>,

    /// Show each rank's CPUs and GPUs as it starts
    #[arg(long)]
    report_bindings: bool,

    /// Show where the ranks would run, and start none
    #[arg(long)]
    dry_run: bool,
}

impl Placement {
    fn read(&self) -> Result<Policy, String> {
        let words = Words {
            map_by: self.map_by.clone(),
            rank_by: self.rank_by.clone(),
            bind_to: self.bind_to.clone(),
            cpu_list: self.cpu_list.clone(),
            rank_file: self.rankfile.clone(),
            ..Words::default()
        };
        let policy = words.read(Spelling::Brood, &read_text)?;
        if policy.map == Some(MapBy::Sequence) {
            return Err("cannot map by `seq`: give --hostfile with --ppn 1".into());
        }
        Ok(Policy { reports: self.report_bindings || policy.reports, ..policy })
    }
}

#[derive(Parser)]
#[command(name = "brood run ... :", no_binary_name = true, about = None, long_about = None)]
struct Program {
    /// The number of ranks [default: the job's tasks; outside a job, or among several programs, 1]
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    ntasks: Option<u32>,

    /// Nodes of the job, as n1,n2 or n[1-4]. Counts, as in n1:2,n2, are followed in turn
    #[arg(
        short = 'H',
        long,
        value_name = "LIST",
        visible_short_alias = 'w',
        conflicts_with = "hostfile"
    )]
    hosts: Option<OsString>,

    /// The same from a file
    #[arg(long, value_name = "FILE")]
    hostfile: Option<OsString>,

    /// The working directory
    #[arg(long, value_name = "DIR", visible_alias = "chdir")]
    wdir: Option<OsString>,

    /// Set a variable. Ranks have all of this shell's besides
    #[arg(short = 'x', long, value_name = "NAME=VALUE")]
    env: Vec<OsString>,

    /// The program and its arguments, and after each ` : ` another
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    words: Vec<OsString>,
}

pub fn bytes(word: OsString) -> Bytes {
    word.into_vec().into()
}

/// `NAME=value` as it is, or else this process's variable of that name, if it has one.
pub fn assignment(word: OsString) -> Option<Bytes> {
    if word.as_encoded_bytes().contains(&b'=') {
        return Some(bytes(word));
    }
    Some(join_pair(word.as_encoded_bytes(), std::env::var_os(&word)?.as_encoded_bytes()))
}

pub fn run(options: Options) -> ExitCode {
    let Options { first, .. } = options;
    let variables = first.env.iter().cloned().filter_map(assignment).collect();
    let (mut commands, mut next) =
        (Vec::<Command>::new(), Some(Program { env: Vec::new(), ..first }));
    while let Some(program) = next {
        let (command, rest) = read(program, commands.first());
        commands.push(command);
        next = rest.map(Program::parse_from);
    }
    let placement = match options.placement.read() {
        Ok(policy) => policy,
        Err(why) => {
            os::say(&why);
            return ExitCode::from(2);
        }
    };
    exit_code(run::run(&run::RunSpec {
        commands,
        variables,
        per_node: options.ppn,
        cpus_per_task: options.cpus_per_task,
        gpus_per_task: options.gpus_per_task,
        placement,
        dry_run: options.placement.dry_run,
        output: options.streams.rules(),
        timeout: options.timeout,
        ..run::RunSpec::default()
    }))
}

/// Gives a program's command, and the words after its `:`. It has the hosts and the directory of
/// the `first`, unless it names its own.
fn read(mut program: Program, first: Option<&Command>) -> (Command, Option<Vec<OsString>>) {
    let colon = program.words.iter().position(|word| word == ":");
    let rest = colon.map(|colon| program.words.split_off(colon).split_off(1));
    let mut info = first.map(|first| first.info.clone()).unwrap_or_default();
    if program.hosts.is_some() || program.hostfile.is_some() {
        info.retain(|(key, _)| key == "wdir");
    }
    let keys = [("hosts", program.hosts), ("hostfile", program.hostfile), ("wdir", program.wdir)];
    info.extend(keys.into_iter().filter_map(|(key, value)| Some((key.into(), bytes(value?)))));
    let mut words = program.words.into_iter().map(bytes);
    let command = Command {
        program: words.next().unwrap_or_default(),
        arguments: words.collect(),
        processes: program.ntasks.unwrap_or(0).into(),
        info,
        environment: program.env.into_iter().filter_map(assignment).collect(),
    };
    (command, rest)
}

pub fn exit_code(outcome: Result<u8, String>) -> ExitCode {
    outcome.inspect_err(|why| os::say(why)).unwrap_or(1).into()
}
