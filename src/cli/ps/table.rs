//! `brood ps` for people.

use super::{Listing, Row, state_name};
use crate::model::{WorldId, ranges};
use crate::wire::control::{RankStatus, SpawnStatus, WaitStatus};
use crate::wire::pool::Waiter;
use std::time::Duration;

const HEADER: [&str; 7] = ["STEP", "PROGRAM", "RANKS", "NODES", "PROTOCOL", "STATE", "AGE"];

const RANK_HEADER: [&str; 6] = ["STEP", "RANK", "PID", "NODE", "CORES", "GPUS"];

pub fn render(listing: &Listing, rows: &[Row], long: bool) -> String {
    let mut parts = vec![columns(HEADER, rows.iter().map(cells))];
    if long {
        parts.push(columns(RANK_HEADER, rows.iter().flat_map(rank_cells)));
    }
    let notes = notes(listing, rows);
    parts.extend((!notes.is_empty()).then(|| notes.join("\n") + "\n"));
    parts.join("\n")
}

fn columns<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let cells: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let width = |column: usize| cells.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..N).filter_map(width).collect();
    let line = |row: &[String; N]| {
        let padded = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}"));
        format!("{}\n", padded.collect::<Vec<_>>().join("  ").trim_end())
    };
    cells.iter().map(line).collect()
}

fn rank_cells(&(_, step): &Row) -> Vec<[String; 6]> {
    let list = |numbers: &[u32]| if numbers.is_empty() { "-".into() } else { ranges(numbers) };
    let cells = |RankStatus { rank, pid, node, cpus, gpus }: &RankStatus| {
        [
            step.id.to_string(),
            rank.to_string(),
            pid.to_string(),
            node.clone(),
            list(cpus),
            list(gpus),
        ]
    };
    step.processes.iter().map(cells).collect()
}

fn cells(&(depth, step): &Row) -> [String; 7] {
    [
        format!("{}{}", "  ".repeat(depth), step.id),
        step.program.clone(),
        step.ranks.to_string(),
        match &step.nodes[..] {
            [first, _, _, _, ..] => format!("{first},+{}", step.nodes.len() - 1),
            [] => "-".into(),
            few => few.join(","),
        },
        step.protocol.map_or("-".into(), |protocol| protocol.to_string()),
        state_name(step.state).into(),
        age(step.age),
    ]
}

fn age(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..3600 => format!("{}:{:02}", seconds / 60, seconds % 60),
        seconds => format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60),
    }
}

fn notes(listing: &Listing, rows: &[Row]) -> Vec<String> {
    let mut notes = Vec::new();
    for (_, step) in rows {
        notes.extend(step.problems.iter().map(|problem| format!("{}: {problem}", step.id)));
        notes.extend(step.waits.iter().map(|wait| wait_note(step.id, wait)));
    }
    for SpawnStatus { parent, program, processes, age } in &listing.status.spawns {
        let seconds = age.as_secs();
        notes
            .push(format!("{parent} is spawning {processes} of {program}, for {seconds} s so far"));
    }
    for Waiter { id, is_running, reason, .. } in &listing.queue {
        notes.push(format!(
            "{id} waits to {}: {reason}",
            if *is_running { "spawn" } else { "start" }
        ));
    }
    for (name, step) in &listing.status.names {
        notes.push(format!("{step} has published {name}"));
    }
    if let (free, all @ 1..) = listing.slots() {
        notes.push(format!("free slots: {free} of {all}"));
    }
    notes
}

fn wait_note(step: WorldId, WaitStatus { what, missing, age }: &WaitStatus) -> String {
    let missing = missing.iter().map(|(world, ranks)| {
        let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
        let whose = if *world == step { String::new() } else { format!(" of {world}") };
        format!("{noun} {}{whose}", ranges(ranks))
    });
    let (missing, seconds) = (missing.collect::<Vec<_>>().join(" and "), age.as_secs());
    format!("{step} waits in {what} for {missing}, for {seconds} s so far")
}
