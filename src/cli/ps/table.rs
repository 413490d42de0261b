//! `brood ps` for people.

use super::{Listing, Row, state_name};
use crate::model::{WorldId, ranges};
use crate::wire::control::{SpawnStatus, WaitStatus};
use std::time::Duration;

const HEADER: [&str; 7] = ["STEP", "PROGRAM", "RANKS", "NODES", "PROTOCOL", "STATE", "AGE"];

pub fn render(listing: &Listing, rows: &[Row]) -> String {
    let cells: Vec<_> =
        [HEADER.map(String::from)].into_iter().chain(rows.iter().map(cells)).collect();
    let width = |column: usize| cells.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..HEADER.len()).filter_map(width).collect();
    let line = |row: &[String; 7]| {
        let padded = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}"));
        format!("{}\n", padded.collect::<Vec<_>>().join("  ").trim_end())
    };
    let (table, notes) = (cells.iter().map(line).collect(), notes(listing, rows));
    if notes.is_empty() { table } else { format!("{table}\n{}\n", notes.join("\n")) }
}

fn cells(&(depth, step): &Row) -> [String; 7] {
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
