//! `brood stacks --json`. Scripts rely on these keys, which `docs/stacks.md` lists.

use crate::model::stacks::{Frame, Group, Place, Thread};
use serde_json::{Value, json};

pub fn render(job: u32, groups: &[Group]) -> Value {
    json!({"job": job, "groups": groups.iter().map(group).collect::<Value>()})
}

fn group(Group { step, ranks, node, stack }: &Group) -> Value {
    json!({
        "step": step.to_string(),
        "ranks": ranks.iter().collect::<Value>(),
        "node": node,
        "threads": stack.0.iter().map(thread).collect::<Value>(),
    })
}

fn thread(Thread { title, note, frames }: &Thread) -> Value {
    json!({"title": title, "note": note, "frames": frames.iter().map(frame).collect::<Value>()})
}

fn frame(Frame { function, place }: &Frame) -> Value {
    let (source, object) = match place {
        Place::Omitted => (None, None),
        Place::Source { file, line } => (Some((file, line)), None),
        Place::Object { file, address } => (None, Some((file, address))),
    };
    let ((file, line), (object, address)) = (source.unzip(), object.unzip());
    json!({"function": function, "file": file, "line": line, "object": object, "address": address})
}
