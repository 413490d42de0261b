//! `brood signal`, `suspend`, `resume` and `terminate`.

use crate::client::{self, Job, Target};
use crate::net::rendezvous::Cluster;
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
    let (site, job) = target.open(1)?;
    if !job.record.suspended {
        return order(target, verb, (&site.cluster, &job));
    }
    let id = job.leader();
    let refusal = format!(
        "job {id} is suspended by Slurm: try again once it is resumed, or end all of it with \
         `scancel {id}`"
    );
    let kills = matches!(verb, Verb::Terminate | Verb::Signal(libc::SIGKILL));
    if !kills || site.freezes_suspended_jobs() {
        return Err(refusal);
    }
    // Slurm has stopped the hub too, if its srun runs within the job.
    order(target, verb, (&site.cluster, &job)).map_err(|why| format!("{why}; {refusal}"))
}

fn order(target: &Target, verb: Verb, (cluster, job): (&Cluster, &Job)) -> Result<(), String> {
    let world = target.world(job).ok_or("name a step")?;
    let step = StepId::of(world);
    let mut families =
        client::families(&job.steps_and_runs(cluster).map_err(|why| why.to_string())?);
    // A step that has ended is not listed, but may have descendants in any family before it.
    let lists = |family: &client::FamilySteps| family.steps.iter().any(|listed| listed.id == step);
    let listed = families.iter().any(lists);
    families.retain(|family| if listed { lists(family) } else { family.root <= step });
    for family in families {
        let Some(mut visit) =
            client::Visit::open(&family, cluster).map_err(|why| why.to_string())?
        else {
            if listed
                && job
                    .steps_and_runs(cluster)
                    .is_ok_and(|steps| steps.iter().any(|listed| listed.id == step))
            {
                return Err(format!("step {target} is not running under --mpi=brood: use scancel"));
            }
            continue;
        };
        // The hub has deadlines of its own, for its nodes and for the children that it waits for.
        match visit.ask(Query::Control(world, verb), None)? {
            Some(Answer::Done) => return Ok(()),
            Some(Answer::Refused(reason)) => return Err(reason),
            None if listed && verb == Verb::Terminate => return Ok(()),
            _ => {}
        }
    }
    Err(format!("step {target} is not running"))
}
