//! `brood ps`.

mod json;
mod table;

use crate::client::{self, Job, Target};
use crate::model::{LOCAL_JOB, WorldId, node_names};
use crate::os::{self, fd};
use crate::slurm::{self, StepRecord};
use crate::wire::control::{Answer, HostStatus, Query, State, Status, StepStatus};
use crate::wire::pool::Waiter;
use std::collections::BTreeMap;
use std::time::Duration;

const ANSWER_TIME: Duration = Duration::from_secs(10);

/// Show a job's steps as a tree, and what each waits for
#[derive(clap::Args)]
pub struct Options {
    /// A job, or a step with its descendants [default: this shell's job, or else all of yours]
    #[arg(value_name = "JOB")]
    target: Option<Target>,
    /// Also list each rank, with its pid, node, cores and GPUs
    #[arg(short, long)]
    long: bool,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

/// What all the hubs of a job say, and the controller of the other steps.
#[derive(Default)]
struct Listing {
    status: Status,
    /// Each node as the family with the most slots there sees it, and the CPUs that all families
    /// hold on it.
    hosts: BTreeMap<String, (HostStatus, u32)>,
    queue: Vec<Waiter>,
}

/// A step with its depth in the tree.
type Row<'a> = (usize, &'a StepStatus);

pub fn run(options: &Options) -> Result<(), String> {
    let text = match options.target.clone().or_else(|| Target::from_environment().ok()) {
        Some(target) => {
            let (listing, job) = list(&target)?;
            let rows = listing.tree(target.world(&job));
            if options.json {
                format!("{:#}\n", json::render(&listing, job.leader(), &rows))
            } else {
                table::render(&listing, &rows, options.long)
            }
        }
        None => show_own_jobs(options)?,
    };
    // A reader that has seen enough, as `head`, is no error.
    let _ = fd::write_all(std::io::stdout(), text.as_bytes());
    Ok(())
}

/// Those that have steps, after the families that run on this host outside any job.
fn show_own_jobs(options: &Options) -> Result<String, String> {
    let mut ids = vec![LOCAL_JOB];
    match slurm::commands::own_jobs() {
        Ok(own) => ids.extend(own),
        Err(why) if has_slurm() => return Err(format!("cannot list your jobs: {why}")),
        Err(_) => {}
    }
    // A job may have ended since.
    let listed =
        ids.into_iter().map(|id| list(&Target::of_job(id)).inspect_err(|why| os::say(why)));
    let jobs: Vec<_> =
        listed.flatten().filter(|(listing, _)| !listing.status.steps.is_empty()).collect();
    if options.json {
        let render = |(listing, job): &(Listing, Job)| {
            json::render(listing, job.leader(), &listing.tree(None))
        };
        return Ok(format!("{:#}\n", jobs.iter().map(render).collect::<serde_json::Value>()));
    }
    let render = |listing: &Listing| table::render(listing, &listing.tree(None), options.long);
    let tables: Vec<_> = jobs.iter().map(|(listing, _)| render(listing)).collect();
    Ok(if tables.is_empty() { render(&Listing::default()) } else { tables.join("\n") })
}

fn has_slurm() -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|directory| directory.join("squeue").exists())
}

fn list(target: &Target) -> Result<(Listing, Job), String> {
    let (site, job) = target.open(1)?;
    let (mut steps, queue) = job.census(&site.cluster).map_err(|why| why.to_string())?;
    let mut listing = Listing::default();
    // There may be a thousand, and their hubs know no more than the pool.
    let waiting: BTreeMap<_, _> =
        queue.iter().filter(|run| !run.is_running).map(|run| (run.id, queued(run))).collect();
    steps.retain(|step| !waiting.contains_key(&step.id.world()));
    listing.queue = queue;
    for family in client::families(&steps) {
        let visit = client::Visit::open(&family, &site.cluster).map_err(|why| why.to_string());
        let ask = |mut visit: client::Visit| visit.ask(Query::Status, Some(ANSWER_TIME));
        // Slurm's commands do not say which family a step is of, so a child may come again.
        let is_new =
            |step: &&StepRecord| listing.status.steps.iter().all(|seen| seen.id != step.id.world());
        let listed: Vec<_> = family.steps.iter().filter(is_new).map(foreign).collect();
        if listed.is_empty() {
            continue;
        }
        match visit.and_then(|visit| visit.map_or(Ok(None), ask)) {
            Ok(Some(Answer::Status(status))) => listing.add(status, &family.steps),
            // Slurm has stopped the hub too, if its srun runs within the job.
            Err(_) if job.record.suspended => {
                let frozen = |step| StepStatus { state: State::Frozen, ..step };
                listing.status.steps.extend(listed.into_iter().map(frozen));
            }
            Err(why) => {
                os::say(&why);
                listing.status.steps.extend(listed);
            }
            // A run that the controller does not know has just started or ended.
            Ok(_) => listing.status.steps.extend(listed.into_iter().filter(|step| step.ranks > 0)),
        }
    }
    listing.status.steps.extend(waiting.into_values());
    // A step may not have been told, as when its nodes were stopped before they could say.
    if job.record.suspended {
        let live = listing.status.steps.iter_mut();
        let live = live.filter(|step| !matches!(step.state, State::Ended | State::Unmanaged));
        live.for_each(|step| step.state = State::Frozen);
    }
    Ok((listing, job))
}

fn foreign(step: &StepRecord) -> StepStatus {
    let nodes = node_names(&step.nodes).unwrap_or_default();
    let age = Duration::from_secs(step.seconds);
    StepStatus { nodes, ..without_ranks(step.id.world(), &step.name, step.tasks, age) }
}

fn queued(run: &Waiter) -> StepStatus {
    StepStatus {
        state: State::Waiting,
        ..without_ranks(run.id, &run.program, run.processes, run.age)
    }
}

/// For a step whose ranks no hub has told of.
fn without_ranks(id: WorldId, program: &str, ranks: u32, age: Duration) -> StepStatus {
    StepStatus {
        id,
        parent: None,
        program: program.into(),
        ranks,
        nodes: Vec::new(),
        protocol: None,
        state: State::Unmanaged,
        age,
        waits: Vec::new(),
        problems: Vec::new(),
        processes: Vec::new(),
    }
}

fn state_name(state: State) -> &'static str {
    match state {
        State::Waiting => "waiting",
        State::Starting => "starting",
        State::Running => "running",
        State::Suspended => "suspended",
        State::Frozen => "suspended-by-slurm",
        State::Ending => "ending",
        State::Ended => "ended",
        State::Unmanaged => "unmanaged",
    }
}

impl Listing {
    fn add(&mut self, mut status: Status, listed: &[StepRecord]) {
        // Only Slurm knows the name of a first step that was not given one.
        for step in status.steps.iter_mut().filter(|step| step.parent.is_none()) {
            let is_its =
                |listed: &&StepRecord| listed.id.world() == step.id && !listed.name.is_empty();
            if let Some(listed) = listed.iter().find(is_its) {
                step.program.clone_from(&listed.name);
            }
        }
        self.status.steps.extend(status.steps);
        self.status.spawns.extend(status.spawns);
        self.status.names.extend(status.names);
        for host in status.hosts {
            let (finest, held) = self.hosts.entry(host.name.clone()).or_insert((host.clone(), 0));
            *held += host.load * host.cpus_per_slot;
            if host.slots > finest.slots {
                *finest = host;
            }
        }
    }

    /// The free slots and all slots.
    fn slots(&self) -> (u32, u32) {
        let add = |(free, all), (host, held): &(HostStatus, u32)| {
            let taken = held.div_ceil(host.cpus_per_slot.max(1));
            (free + host.slots.saturating_sub(taken), all + host.slots)
        };
        self.hosts.values().fold((0, 0), add)
    }

    /// Each step after its parent.
    fn tree(&self, only: Option<WorldId>) -> Vec<Row<'_>> {
        let steps = || self.status.steps.iter().rev();
        let tops =
            steps().filter(|step| only.map_or(step.parent.is_none(), |only| only == step.id));
        let (mut stack, mut rows) = (tops.map(|step| (0, step)).collect::<Vec<_>>(), Vec::new());
        while let Some((depth, step)) = stack.pop() {
            let children = steps().filter(|child| child.parent == Some(step.id));
            stack.extend(children.map(|child| (depth + 1, child)));
            rows.push((depth, step));
        }
        rows
    }
}
