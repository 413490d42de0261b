//! Waiting for a job's steps to end.
//!
//! A hub says when its family is through, children that are yet to start included. Only steps that
//! have no hub to ask are polled at the controller.

use super::{Job, families};
use crate::model::WorldId;
use crate::net::rendezvous::Cluster;
use crate::slurm::{Error, StepId, StepRecord};
use crate::wire::control::{Answer, Query};
use std::collections::BTreeSet;
use std::time::Duration;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub struct Wait {
    pub cluster: Cluster,
    pub job: Job,
    /// Only this step and its descendants.
    pub only: Option<WorldId>,
    /// The step that the caller runs in.
    pub own: Option<StepId>,
    /// The world that it is a part of, if that is forked.
    pub own_world: Option<WorldId>,
}

impl Wait {
    /// Returns once they have ended. `progress` is told which steps are left, each time it looks.
    pub fn run(&self, mut progress: impl FnMut(&[StepRecord])) -> Result<(), String> {
        // The controller may list a step a little longer than it runs.
        let mut ended = BTreeSet::new();
        let mut hubless = BTreeSet::new();
        let mut pause = FIRST_PAUSE;
        loop {
            let mut steps = match self.job.steps_and_runs(&self.cluster) {
                Err(Error::UnknownJob) => return Ok(()),
                steps => steps.map_err(|why| {
                    format!("cannot list the steps of job {}: {why}", self.job.leader())
                })?,
            };
            steps.retain(|step| !ended.contains(&step.id));
            let mut families = families(&steps);
            families.retain(|family| self.only.is_none_or(|only| family.root <= StepId::of(only)));
            progress(&steps);
            let (mut woken, mut polled) = (false, false);
            for family in families {
                let others = || family.steps.iter().filter(|step| Some(step.id) != self.own);
                // A hub that is found missing in a step's first moments may be about to listen.
                let young = family.steps.iter().all(|step| step.seconds < 2);
                let visit = if hubless.contains(&family.root) {
                    None
                } else {
                    super::Visit::open(&family, &self.cluster).ok().flatten()
                };
                let query = Query::Wait {
                    step: self.only,
                    except: self.own_world.or(self.own.map(StepId::world)),
                };
                match visit.and_then(|mut visit| visit.ask(query, None).ok().flatten()) {
                    Some(Answer::Done) if self.only.is_some() => return Ok(()),
                    Some(Answer::Done) => {
                        woken |= others().next().is_some();
                        ended.extend(others().map(|step| step.id));
                    }
                    Some(_) => {}
                    None => {
                        hubless.extend((!young).then_some(family.root));
                        polled |= others()
                            .any(|step| self.only.is_none_or(|only| only == step.id.world()));
                    }
                }
            }
            if polled {
                std::thread::sleep(pause);
                pause = LONGEST_PAUSE.min(pause.mul_f32(1.3));
            } else if !woken {
                return Ok(());
            }
        }
    }
}
