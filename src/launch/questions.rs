//! What every [`Allocation`](super::Allocation) does with a question, whatever its source of facts.

use super::{Family, Reporter, delegate, prepare};
use crate::engine::launch::{JobState, Report, SpawnId};
use crate::engine::placement::Demand;
use crate::model::{Host, SpawnRequest};
use crate::slurm::{Error, JobRecord};

/// Adds the family's wrapper to a request, and reports what `demands` makes of it.
pub fn prepare(
    (family, report): (&Family, &Reporter),
    (spawn, mut request): (SpawnId, SpawnRequest),
    demands: impl FnOnce(&mut SpawnRequest) -> Result<Vec<Demand>, String> + Send + 'static,
) {
    let wrapper = family.wrapper.clone();
    let failed = move |reason| Report::Prepared { spawn, outcome: Err(reason) };
    delegate(report, failed, move || {
        prepare::wrap(&mut request, &wrapper);
        let outcome = demands(&mut request).map(|demands| (request, demands));
        Report::Prepared { spawn, outcome }
    });
}

pub fn check_job(
    report: &Reporter,
    ask: impl FnOnce() -> Result<JobState, Error> + Send + 'static,
) {
    let answer = move || Report::Job(ask().map_err(|error| error.to_string()));
    delegate(report, |why| Report::Job(Err(why)), answer);
}

/// `hosts` is asked only if the job runs.
pub fn job_state(
    record: Option<&JobRecord>,
    hosts: impl FnOnce() -> Result<Vec<Host>, Error>,
) -> Result<JobState, Error> {
    let record = record.ok_or(Error::UnknownJob)?;
    Ok(match record.ending {
        Some(why) => JobState::Ending(why.into()),
        None if record.suspended => JobState::Suspended,
        None => JobState::Running(hosts()?),
    })
}
