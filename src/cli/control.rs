//! `brood signal`, `suspend`, `resume` and `terminate`.

use crate::client::{self, Job, Target};
use crate::link::rendezvous::{Realm, Refusal};
use crate::model::StepId;
use crate::wire::control::{Answer, Query, Verb};
use crate::{slurm, sys};

pub fn parse_step(text: &str) -> Result<Target, String> {
    let target: Target = text.parse()?;
    match target.step {
        Some(_) => Ok(target),
        None => Err(format!("name a step, as in {text}.0; `brood ps {text}` lists them")),
    }
}

/// Finds a job that this user may act on. The hubs check that again, where it counts.
pub fn open(target: Option<&Target>) -> Result<(Realm, Job), String> {
    let target = target.cloned().map_or_else(Target::from_environment, Ok)?;
    slurm::load(1)?;
    let (realm, job) = (slurm::realm()?, target.resolve()?);
    if !realm.entitles(sys::uid(), job.record.owner) {
        return Err(Refusal::Permission.to_string());
    }
    Ok((realm, job))
}

pub fn run(target: &Target, verb: Verb) -> Result<(), String> {
    let (realm, job) = open(Some(target))?;
    let step = StepId { job: job.leader(), step: target.step.unwrap_or_default() };
    let mut families = client::families(&job.steps().map_err(|why| why.to_string())?);
    // A step that has ended is not listed, but may have descendants in any family before it.
    let lists = |family: &client::Family| family.steps.iter().any(|listed| listed.id == step);
    let listed = families.iter().any(lists);
    families.retain(|family| if listed { lists(family) } else { family.root <= step });
    for family in families {
        let Some(mut visit) = family.visit(&realm).map_err(|why| why.to_string())? else {
            if listed && job.steps().is_ok_and(|steps| steps.iter().any(|listed| listed.id == step))
            {
                return Err(format!("step {target} is not running under --mpi=brood: use scancel"));
            }
            continue;
        };
        // The hub has deadlines of its own, for its nodes and for the children that it waits for.
        match visit.ask(Query::Control(step, verb), None)? {
            Some(Answer::Done) => return Ok(()),
            Some(Answer::Refused(reason)) => return Err(reason),
            None if listed && verb == Verb::Terminate => return Ok(()),
            _ => {}
        }
    }
    Err(format!("step {target} is not running"))
}
