//! `brood ps`.

use crate::client::{self, Target};
use crate::model::{StepId, ranges};
use crate::slurm;
use crate::slurm::controller::Step;
use crate::sys::{self, fd};
use crate::wire::control::{Answer, Query, State, Status, StepStatus};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::Duration;

const ANSWER_TIME: Duration = Duration::from_secs(10);

/// Show a job's steps as a tree, and what each waits for
#[derive(clap::Args)]
pub struct Options {
    /// A job, or a step with its descendants [default: this shell's job]
    #[arg(value_name = "JOB")]
    target: Option<Target>,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

/// What all the hubs of a job say, and the controller of the other steps.
#[derive(Default)]
struct Listing {
    status: Status,
    /// Each node's slots, and the ranks that brood has on it.
    hosts: BTreeMap<String, (u32, u32)>,
}

pub fn run(options: &Options) -> Result<(), String> {
    let target = options.target.clone().map_or_else(Target::from_environment, Ok)?;
    let (realm, job) = target.open(1)?;
    let mut listing = Listing::default();
    for family in client::families(&job.steps().map_err(|why| why.to_string())?) {
        let visit = family.visit(&realm).map_err(|why| why.to_string());
        let ask = |mut visit: client::Visit| visit.ask(Query::Status, Some(ANSWER_TIME));
        match visit.and_then(|visit| visit.map_or(Ok(None), ask)).inspect_err(|why| sys::say(why)) {
            Ok(Some(Answer::Status(status))) => listing.add(status, &family.steps),
            _ => listing.status.steps.extend(family.steps.iter().map(foreign)),
        }
    }
    let rows = listing.tree(target.step.map(|step| StepId { job: job.leader(), step }));
    let text = if options.json {
        format!("{:#}\n", listing.json(job.leader(), &rows))
    } else {
        listing.table(&rows)
    };
    // A reader that has seen enough, as `head`, is no error.
    let _ = fd::write_all(std::io::stdout(), text.as_bytes());
    Ok(())
}

fn foreign(step: &Step) -> StepStatus {
    StepStatus {
        id: step.id,
        parent: None,
        program: step.name.clone(),
        ranks: step.tasks,
        nodes: slurm::expand_hosts(&step.nodes).unwrap_or_default(),
        protocol: None,
        state: State::Unmanaged,
        age: Duration::from_secs(step.seconds),
        waits: Vec::new(),
    }
}

fn state_name(state: State) -> &'static str {
    match state {
        State::Starting => "starting",
        State::Running => "running",
        State::Suspended => "suspended",
        State::Frozen => "suspended-by-slurm",
        State::Ending => "ending",
        State::Ended => "ended",
        State::Unmanaged => "unmanaged",
    }
}

fn age(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..3600 => format!("{}:{:02}", seconds / 60, seconds % 60),
        seconds => format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60),
    }
}

impl Listing {
    fn add(&mut self, mut status: Status, listed: &[Step]) {
        // Only Slurm knows the name of a first step that was not given one.
        for step in status.steps.iter_mut().filter(|step| step.parent.is_none()) {
            if let Some(listed) = listed.iter().find(|listed| listed.id == step.id) {
                step.program.clone_from(&listed.name);
            }
        }
        self.status.steps.extend(status.steps);
        self.status.spawns.extend(status.spawns);
        self.status.names.extend(status.names);
        for (name, slots, load) in status.hosts {
            self.hosts.entry(name).or_insert((slots, 0)).1 += load;
        }
    }

    /// The free slots and all slots.
    fn slots(&self) -> (u32, u32) {
        let add = |(free, all), &(slots, load): &(u32, u32)| {
            (free + slots.saturating_sub(load), all + slots)
        };
        self.hosts.values().fold((0, 0), add)
    }

    /// Each step after its parent, with its depth.
    fn tree(&self, only: Option<StepId>) -> Vec<(usize, &StepStatus)> {
        let steps = || self.status.steps.iter().rev();
        let tops =
            steps().filter(|step| only.map_or(step.parent.is_none(), |only| only == step.id));
        let (mut stack, mut rows) = (tops.map(|step| (0, step)).collect::<Vec<_>>(), Vec::new());
        while let Some((depth, step)) = stack.pop() {
            stack.extend(
                steps()
                    .filter(|child| child.parent == Some(step.id))
                    .map(|child| (depth + 1, child)),
            );
            rows.push((depth, step));
        }
        rows
    }

    fn table(&self, rows: &[(usize, &StepStatus)]) -> String {
        let cells = rows.iter().map(|&(depth, step)| {
            [
                format!("{}{}", "  ".repeat(depth), step.id),
                step.program.clone(),
                step.ranks.to_string(),
                match &step.nodes[..] {
                    [first, _, _, _, ..] => format!("{first},+{}", step.nodes.len() - 1),
                    few => few.join(","),
                },
                step.protocol.map_or("-".into(), |protocol| protocol.to_string()),
                state_name(step.state).into(),
                age(step.age),
            ]
        });
        let header =
            ["STEP", "PROGRAM", "RANKS", "NODES", "PROTOCOL", "STATE", "AGE"].map(String::from);
        let cells: Vec<_> = [header].into_iter().chain(cells).collect();
        let width =
            |column: usize| cells.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let mut text = String::new();
        for row in &cells {
            let padded =
                row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", width(column)));
            let _ = writeln!(text, "{}", padded.collect::<Vec<_>>().join("  ").trim_end());
        }
        let notes = self.notes(rows);
        if notes.is_empty() { text } else { format!("{text}\n{}\n", notes.join("\n")) }
    }

    fn notes(&self, rows: &[(usize, &StepStatus)]) -> Vec<String> {
        let mut notes = Vec::new();
        for (step, wait) in
            rows.iter().flat_map(|(_, step)| step.waits.iter().map(move |wait| (step, wait)))
        {
            let missing = wait.missing.iter().map(|(world, ranks)| {
                let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
                let whose = if *world == step.id { String::new() } else { format!(" of {world}") };
                format!("{noun} {}{whose}", ranges(ranks))
            });
            let (missing, seconds) =
                (missing.collect::<Vec<_>>().join(" and "), wait.age.as_secs());
            notes.push(format!(
                "{} waits in {} for {missing}, for {seconds} s so far",
                step.id, wait.what
            ));
        }
        notes.extend(self.status.spawns.iter().map(|spawn| {
            let (count, seconds) = (spawn.processes, spawn.age.as_secs());
            format!(
                "{} is spawning {count} of {}, for {seconds} s so far",
                spawn.parent, spawn.program
            )
        }));
        notes.extend(
            self.status.names.iter().map(|(name, step)| format!("{step} has published {name}")),
        );
        if let (free, all @ 1..) = self.slots() {
            notes.push(format!("free slots: {free} of {all}"));
        }
        notes
    }

    fn json(&self, job: u32, rows: &[(usize, &StepStatus)]) -> Value {
        let step = |(_, step): &(usize, &StepStatus)| {
            let waits = step.waits.iter().map(|wait| {
                let missing = wait.missing.iter().map(|(id, ranks)| json!({"step": id.to_string(), "ranks": ranks}));
                json!({"in": wait.what, "seconds": wait.age.as_secs_f64(), "missing": missing.collect::<Value>()})
            });
            json!({
                "step": step.id.to_string(),
                "parent": step.parent.map(|parent| parent.to_string()),
                "program": step.program,
                "ranks": step.ranks,
                "nodes": step.nodes,
                "protocol": step.protocol.map(|protocol| protocol.to_string()),
                "state": state_name(step.state),
                "seconds": step.age.as_secs_f64(),
                "waits": waits.collect::<Value>(),
            })
        };
        let spawns = self.status.spawns.iter().map(|spawn| {
            let (parent, seconds) = (spawn.parent.to_string(), spawn.age.as_secs_f64());
            json!({"parent": parent, "program": spawn.program, "processes": spawn.processes, "seconds": seconds})
        });
        let names = self
            .status
            .names
            .iter()
            .map(|(name, step)| json!({"name": name, "step": step.to_string()}));
        let (free, total) = self.slots();
        json!({
            "job": job,
            "steps": rows.iter().map(step).collect::<Value>(),
            "slots": (total > 0).then(|| json!({"free": free, "total": total})),
            "spawns": spawns.collect::<Value>(),
            "names": names.collect::<Value>(),
        })
    }
}
