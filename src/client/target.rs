//! The job or the step that a user names.

use super::Job;
use crate::model::{LOCAL_JOB, WorldId};
use crate::net::rendezvous::Refusal;
use crate::os;
use crate::slurm::{self, Error, Site};
use std::fmt;
use std::str::FromStr;

/// `JOB`, `JOB_TASK` or a SLUID, with or without `.STEP` or `.STEP.FORK`.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    text: String,
    name: Name,
    pub step: Option<u32>,
    fork: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Name {
    /// As a user types it: the id of an array does not say which task.
    Job(u32),
    /// As `SLURM_JOB_ID` has it: one task of an array goes by the array's id.
    Exact(u32),
    Task(u32, u32),
    Sluid(u64),
}

/// `s` and 13 digits of Crockford's base 32.
fn sluid(text: &str) -> Option<u64> {
    let digits = text.strip_prefix(['s', 'S']).filter(|digits| digits.len() == 13)?;
    let digits = digits.to_ascii_uppercase().replace('O', "0").replace(['I', 'L'], "1");
    let mut values = digits.chars().map(|digit| "0123456789ABCDEFGHJKMNPQRSTVWXYZ".find(digit));
    values
        .try_fold(0_u64, |sum, value| Some(sum.checked_mul(32)? + value? as u64))
        .filter(|&id| id != 0)
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let job = |digits: &str| digits.parse().ok().filter(|&id| id != 0);
        let parse = || {
            let mut parts = text.splitn(3, '.');
            let text = parts.next()?;
            let step = parts.next().map(str::parse).transpose().ok()?;
            let fork = parts.next().map_or(Some(0), job)?;
            let name = match text.split_once('_') {
                Some((array, task)) => Name::Task(job(array)?, task.parse().ok()?),
                None if text == "0" => Name::Exact(LOCAL_JOB),
                None => job(text).map(Name::Job).or(sluid(text).map(Name::Sluid))?,
            };
            Some(Self { text: text.into(), name, step, fork })
        };
        parse().ok_or_else(|| {
            "write JOB, JOB_TASK or JOB.STEP in numbers, as in 1234, 1234_5 or 1234.0".into()
        })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)?;
        let mut numbers = self.step.into_iter().chain((self.fork > 0).then_some(self.fork));
        numbers.try_for_each(|number| write!(f, ".{number}"))
    }
}

impl Target {
    /// The job that this process runs in.
    pub fn from_environment() -> Result<Self, String> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let unique =
            variable("SLURM_JOB_SLUID").and_then(|text| Some((Name::Sluid(sluid(&text)?), text)));
        let plain =
            variable("SLURM_JOB_ID").and_then(|text| Some((Name::Exact(text.parse().ok()?), text)));
        let (name, text) =
            plain.or(unique).ok_or("name a job: this shell is not in one (SLURM_JOB_ID)")?;
        Ok(Self { text, name, step: None, fork: 0 })
    }

    /// One job, by the id that `SLURM_JOB_ID` would give.
    pub fn of_job(id: u32) -> Self {
        Self { text: id.to_string(), name: Name::Exact(id), step: None, fork: 0 }
    }

    /// The world that is named, if one is.
    pub fn world(&self, job: &Job) -> Option<WorldId> {
        self.step.map(|number| WorldId { job: job.leader(), number, fork: self.fork })
    }

    /// Loads Slurm, which may end the process with `failure`, and finds the job if this user may act
    /// on it. The hubs check that again, where it counts.
    #[cfg_attr(not(feature = "plugin"), allow(unused_variables))]
    pub fn open(&self, failure: u8) -> Result<(Site, Job), String> {
        if self.name == Name::Exact(LOCAL_JOB) {
            return Ok((Site::local(), self.resolve()?));
        }
        // Without the libslurm of this build's release, Slurm's commands are asked.
        #[cfg(feature = "plugin")]
        let _ = slurm::load(failure);
        let (site, job) = (slurm::site()?, self.resolve()?);
        if !site.cluster.entitles(os::uid(), job.record.owner) {
            return Err(Refusal::Permission.to_string());
        }
        Ok((site, job))
    }

    /// The job, which must have started.
    fn resolve(&self) -> Result<Job, String> {
        let text = &self.text;
        let explain = |error| match (error, self.name) {
            (Error::UnknownJob, _) => format!("unknown job {text}: see squeue"),
            (Error::Other(why), Name::Sluid(_)) => {
                format!("cannot look up the SLUID {text}: {why}")
            }
            (Error::Other(why), _) => format!("cannot look up job {text}: {why}"),
        };
        let job = match self.name {
            Name::Exact(id) => Job::by_id(id),
            Name::Sluid(id) => slurm::jobs(0, id)
                .and_then(|records| Job::by_id(records.first().ok_or(Error::UnknownJob)?.id)),
            // Slurm lists the steps of an array's last task under the array's id.
            Name::Job(id) if self.step.is_some() => Job::by_id(id),
            Name::Job(id) => {
                let records = slurm::jobs(id, 0).map_err(explain)?;
                let tasks: Vec<_> = records.iter().filter(|job| job.array == Some(id)).collect();
                if tasks.len() > 1 || tasks.iter().any(|job| job.task.is_none()) {
                    return Err(format!(
                        "job {id} is an array: name one of its tasks, as {id}_TASK"
                    ));
                }
                Job::by_id(id)
            }
            Name::Task(id, task) => {
                let records = slurm::jobs(id, 0).map_err(explain)?;
                if records.iter().all(|job| job.array != Some(id)) {
                    return Err(format!("job {id} is not an array job: leave out _{task}"));
                }
                let exact = Job::among(&records, |job| job.task == Some(task));
                let queued = || {
                    Job::among(&records, |job| {
                        job.task.is_none() && lists(&job.pending_tasks, task)
                    })
                };
                exact.or_else(queued).ok_or(Error::UnknownJob)
            }
        };
        let job = job.map_err(explain)?;
        if job.record.pending {
            return Err(format!("job {text} is still pending, and has no steps yet"));
        }
        Ok(job)
    }
}

/// Whether a list such as `1,4-20:2%3` holds a task. One that Slurm has cut short may hold any.
fn lists(tasks: &str, task: u32) -> bool {
    let holds = |range: &str| {
        let (range, stride) = range.split_once(':').unwrap_or((range, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
        Some((first..=last).contains(&task) && (task - first).is_multiple_of(stride.parse().ok()?))
    };
    tasks.split('%').next().unwrap_or_default().split(',').any(|range| holds(range).unwrap_or(true))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_tasks_sluids_and_steps_are_told_apart() {
        let parse =
            |text: &str| text.parse::<Target>().map(|target| (target.name, target.step)).ok();
        assert_eq!(parse("12"), Some((Name::Job(12), None)));
        assert_eq!(parse("12_3.4"), Some((Name::Task(12, 3), Some(4))));
        assert_eq!(parse("s000000000001z"), Some((Name::Sluid(63), None)));
        for bad in [
            "",
            "12.0.0",
            "12.0.1.2",
            "12.",
            "12.batch",
            "12_",
            "12+1",
            "12_[1-2]",
            "sZZZZZZZZZZZZZ",
        ] {
            assert_eq!(parse(bad), None, "{bad}");
        }
    }

    #[test]
    fn pending_tasks_are_read_with_strides_and_limits() {
        let held: Vec<_> = (0..10).filter(|&task| lists("1,4-8:2%3", task)).collect();
        assert_eq!(held, [1, 4, 6, 8]);
    }
}
