//! `brood ps --json`. Scripts rely on these keys, which `docs/cli.md` lists.

use super::{Listing, Row, state_name};
use crate::model::WorldId;
use crate::wire::control::{RankStatus, SpawnStatus, WaitStatus};
use crate::wire::pool::Waiter;
use serde_json::{Value, json};

pub fn render(listing: &Listing, job: u32, rows: &[Row]) -> Value {
    let name = |(name, step): &(String, WorldId)| json!({"name": name, "step": step.to_string()});
    let (free, total) = listing.slots();
    json!({
        "job": job,
        "steps": rows.iter().map(step).collect::<Value>(),
        "slots": (total > 0).then(|| json!({"free": free, "total": total})),
        "spawns": listing.status.spawns.iter().map(spawn).collect::<Value>(),
        "queue": listing.queue.iter().map(waiter).collect::<Value>(),
        "names": listing.status.names.iter().map(name).collect::<Value>(),
    })
}

fn step((_, step): &Row) -> Value {
    json!({
        "step": step.id.to_string(),
        "parent": step.parent.map(|parent| parent.to_string()),
        "program": step.program,
        "ranks": step.ranks,
        "nodes": step.nodes,
        "protocol": step.protocol.map(|protocol| protocol.to_string()),
        "state": state_name(step.state),
        "seconds": step.age.as_secs_f64(),
        "problems": step.problems,
        "waits": step.waits.iter().map(wait).collect::<Value>(),
        "processes": step.processes.iter().map(process).collect::<Value>(),
    })
}

fn process(RankStatus { rank, pid, node, cpus, gpus }: &RankStatus) -> Value {
    json!({"rank": rank, "pid": pid, "node": node, "cores": cpus, "gpus": gpus})
}

fn wait(wait: &WaitStatus) -> Value {
    let missing = |(id, ranks): &(WorldId, _)| json!({"step": id.to_string(), "ranks": ranks});
    json!({
        "in": wait.what,
        "seconds": wait.age.as_secs_f64(),
        "missing": wait.missing.iter().map(missing).collect::<Value>(),
    })
}

fn waiter(waiter: &Waiter) -> Value {
    json!({
        "step": waiter.id.to_string(),
        "spawn": waiter.is_running,
        "processes": waiter.processes,
        "reason": waiter.reason,
        "seconds": waiter.age.as_secs_f64(),
    })
}

fn spawn(spawn: &SpawnStatus) -> Value {
    json!({
        "parent": spawn.parent.to_string(),
        "program": spawn.program,
        "processes": spawn.processes,
        "seconds": spawn.age.as_secs_f64(),
    })
}
