//! `brood signal`, `suspend`, `resume` and `terminate`.

use crate::client::{self, Target};
use crate::slurm::StepId;
use crate::wire::control::{Answer, Query, Verb};

pub fn parse_step(text: &str) -> Result<Target, String> {
    let target: Target = text.parse()?;
    match target.step {
        Some(_) => Ok(target),
        None => Err(format!("name a step, as in {text}.0; `brood ps {text}` lists them")),
    }
}

pub fn run(target: &Target, verb: Verb) -> Result<(), String> {
    let (cluster, job) = target.open(1)?;
    let kills = matches!(verb, Verb::Terminate | Verb::Signal(libc::SIGKILL));
    if job.record.suspended && !kills {
        let id = job.leader();
        return Err(format!(
            "job {id} is suspended by Slurm: try again once it is resumed, or use `brood terminate`"
        ));
    }
    let step = StepId { job: job.leader(), step: target.step.unwrap_or_default() };
    let mut families = client::families(&job.steps().map_err(|why| why.to_string())?);
    // A step that has ended is not listed, but may have descendants in any family before it.
    let lists = |family: &client::Family| family.steps.iter().any(|listed| listed.id == step);
    let listed = families.iter().any(lists);
    families.retain(|family| if listed { lists(family) } else { family.root <= step });
    for family in families {
        let Some(mut visit) =
            client::Visit::open(&family, &cluster).map_err(|why| why.to_string())?
        else {
            if listed && job.steps().is_ok_and(|steps| steps.iter().any(|listed| listed.id == step))
            {
                return Err(format!("step {target} is not running under --mpi=brood: use scancel"));
            }
            continue;
        };
        // The hub has deadlines of its own, for its nodes and for the children that it waits for.
        match visit.ask(Query::Control(step.world(), verb), None)? {
            Some(Answer::Done) => return Ok(()),
            Some(Answer::Refused(reason)) => return Err(reason),
            None if listed && verb == Verb::Terminate => return Ok(()),
            _ => {}
        }
    }
    Err(format!("step {target} is not running"))
}
