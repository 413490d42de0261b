//! Questions to the controller through `squeue` and `scontrol`. That is slower than libslurm, but
//! one build serves every release from 20.11. Each blocks, for as long as Slurm's own timeouts allow.
#![forbid(unsafe_code)]

use super::records::{Error, JobRecord, StepId, StepRecord};
use super::site::{self, Site};
use crate::model::Proctrack;
use crate::net::ports;
use crate::net::rendezvous::Cluster;
use crate::os::{self, start};
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::{Command, Stdio};

/// The fields of a job, none of which holds a user's text.
const JOB_FIELDS: &str = "JobID:|,HetJobID:|,UserID:|,ArrayJobID:|,ArrayTaskID:|,State:|,\
                          Reason:|,PreemptTime:|,NodeList:|,EndTime:|";

fn ask(program: &str, arguments: &[&str]) -> Result<String, Error> {
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null()).env("SLURM_TIME_FORMAT", "%s");
    // These would filter or reshape the answer.
    for (name, _) in std::env::vars_os() {
        let bytes = name.as_encoded_bytes();
        if bytes.starts_with(b"SQUEUE_") || bytes.starts_with(b"SCONTROL_") {
            command.env_remove(name);
        }
    }
    let output = start::isolate(&mut command, Vec::new()).output();
    let output = output.map_err(|why| format!("cannot run {program}: {}", os::describe(&why)))?;
    let [answer, complaint] =
        [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
    if output.status.success() {
        return Ok(answer);
    }
    match complaint.lines().chain(answer.lines()).next() {
        Some(line) if line.contains("Invalid job id") => Err(Error::UnknownJob),
        Some(line) => Err(line.to_owned().into()),
        None => Err(format!("{program} ended with {}", output.status).into()),
    }
}

/// As [`super::jobs`], with the nodes of each.
pub fn jobs_with_nodes(job: u32) -> Result<Vec<(JobRecord, String)>, Error> {
    let job = format!("--jobs={job}");
    let text = ask("squeue", &["--noheader", "--all", "--states=all", &job, "-O", JOB_FIELDS])?;
    let read = |line| read_job(line).ok_or_else(|| format!("squeue printed `{line}`").into());
    text.lines().map(read).collect()
}

/// This user's jobs that run or are suspended. A heterogeneous one is given by its first component.
pub fn own_jobs() -> Result<Vec<u32>, Error> {
    let (user, states) = (format!("--user={}", os::uid()), "--states=running,suspended");
    let text = ask("squeue", &["--noheader", "--all", states, &user, "-O", JOB_FIELDS])?;
    let leaders = text.lines().filter_map(read_job).map(|(record, _)| record.leader);
    Ok(leaders.collect::<BTreeSet<_>>().into_iter().collect())
}

fn read_job(line: &str) -> Option<(JobRecord, String)> {
    let fields: Vec<_> = line.split('|').map(str::trim).collect();
    let [id, leader, owner, array, task, state, reason, preempted, nodes, ends, ..] = fields[..]
    else {
        return None;
    };
    let id = id.parse().ok()?;
    let ending = match state {
        "SUSPENDED" => None,
        _ if preempted.parse::<u64>().is_ok_and(|time| time > 0) => Some("was preempted"),
        "RUNNING" | "CONFIGURING" | "RESIZING" | "SIGNALING" | "STOPPED" => None,
        "PREEMPTED" => Some("was preempted"),
        "CANCELLED" => Some("was cancelled"),
        "TIMEOUT" | "DEADLINE" => Some("reached its time limit"),
        "NODE_FAIL" | "BOOT_FAIL" => Some("ended because a node failed"),
        "OUT_OF_MEMORY" => Some("ran out of memory"),
        // This state hides the one that the job ends in.
        "COMPLETING" if reason == "TimeLimit" => Some("reached its time limit"),
        "COMPLETING" => Some("is ending"),
        _ => Some("has ended"),
    };
    let record = JobRecord {
        id,
        leader: leader.parse().ok().filter(|&leader| leader != 0).unwrap_or(id),
        owner: owner.parse().ok()?,
        array: array.parse().ok().filter(|_| task != "N/A"),
        task: task.parse().ok(),
        pending_tasks: task.into(),
        pending: state == "PENDING",
        suspended: state == "SUSPENDED",
        ending,
        ends: ends.parse().ok(),
        finished: ending.is_some() && !["PENDING", "RUNNING"].contains(&state),
    };
    Some((record, nodes.into()))
}

/// The steps of one job. `task` is its index, if it is in an array.
pub fn steps(job: u32, task: Option<u32>) -> Result<Vec<StepRecord>, Error> {
    let text = match ask("scontrol", &["--oneliner", "show", "step", &job.to_string()]) {
        Err(Error::Other(why)) if why.contains("not found") => String::new(),
        text => text?,
    };
    let now = os::micros_since_epoch() / 1_000_000;
    Ok(text.lines().filter_map(|line| read_step(line, (job, task), now)).collect())
}

/// Absent for the batch step and its likes, and for a step of another task of the array.
fn read_step(line: &str, (job, task): (u32, Option<u32>), now: u64) -> Option<StepRecord> {
    // The name is the user's text, and may look like other fields.
    let (before, rest) = line.split_once(" Name=")?;
    let (name, after) = rest.rsplit_once(" Network=")?;
    let field = |key: &str| {
        let mut words = before.split(' ').chain(after.split(' '));
        words.find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    };
    let (of_job, step) = field("StepId")?.split_once('.')?;
    if of_job.split_once('_').and_then(|(_, task)| task.parse().ok()) != task {
        return None;
    }
    Some(StepRecord {
        id: StepId { job, step: step.split('+').next()?.parse().ok()? },
        name: name.into(),
        owner: number_in(field("UserId")?)?,
        tasks: field("Tasks")?.parse().ok()?,
        nodes: field("NodeList")?.into(),
        seconds: now.saturating_sub(field("StartTime")?.parse().unwrap_or(now)),
        srun_host: field("SrunHost:Pid")?.rsplit_once(':')?.0.into(),
        command_line: String::new(),
    })
}

/// Reads `450` or `slurm(450)`.
fn number_in(text: &str) -> Option<u32> {
    text.trim_end_matches(')').rsplit('(').next()?.parse().ok()
}

/// A job's generic resources.
pub struct Resources {
    /// What it has asked for on each node, as in `gres/gpu:2,gres/nic:1`.
    pub per_node: String,
    /// Each run of like nodes, as in `n[1-2]`, and what it has there, as in `gpu:2(IDX:0-1)`.
    pub held: Vec<(String, String)>,
}

pub fn generic_resources(job: &str) -> Result<Resources, Error> {
    let text = ask("scontrol", &["--details", "show", "job", job])?;
    // The id of an array or of a heterogeneous job also gives its other parts.
    let is_own = |record: &&str| record.starts_with(&format!("JobId={job} "));
    let lines = text.split("\n\n").find(is_own).ok_or(Error::UnknownJob)?.lines().map(str::trim);
    let per_node = lines.clone().find_map(|line| line.strip_prefix("TresPerNode="));
    let held = lines.filter_map(|line| line.strip_prefix("Nodes=")?.split_once(" GRES="));
    let first_word = |text: &str| text.split(' ').next().unwrap_or_default().into();
    let held = held.map(|(nodes, list)| (first_word(nodes), list.into())).collect();
    Ok(Resources { per_node: per_node.unwrap_or_default().into(), held })
}

pub fn site() -> Result<Site, String> {
    let text = ask("scontrol", &["show", "config"])
        .map_err(|why| format!("cannot read Slurm's configuration: {why}"))?;
    let value = |key: &str| {
        let mut pairs = text.lines().filter_map(|line| line.split_once('='));
        pairs.find(|(name, _)| name.trim() == key).map_or("", |(_, value)| value.trim())
    };
    let main = std::env::var_os("SLURM_CONF").map_or(value("SLURM_CONF").into(), PathBuf::from);

    Ok(Site {
        cluster: Cluster {
            cluster: value("ClusterName").into(),
            slurm_user: number_in(value("SlurmUser")).unwrap_or(0),
            ports: ports::parse_range(value("SrunPortRange")).unwrap_or(ports::DEFAULT_RANGE),
            munge: site::munge(value("AuthInfo")),
        },
        proctrack: Proctrack::parse(value("ProctrackType")),
        kill_wait: site::kill_wait(value("KillWait")),
        settings_file: Some(site::settings_beside(&main)),
    })
}

#[test]
fn a_step_is_read_whatever_its_name_and_only_for_its_own_task_of_an_array() {
    let line = "StepId=7_3.2 UserId=me(12) StartTime=90 NodeList=n[1-2] Tasks=4 \
                Name=a Tasks=9 Network=b Network=(null) SrunHost:Pid=head:77";
    let step = read_step(line, (9, Some(3)), 100).unwrap();
    assert_eq!((step.id.to_string(), step.owner, step.tasks), ("9.2".into(), 12, 4));
    assert_eq!((&*step.name, &*step.srun_host, step.seconds), ("a Tasks=9 Network=b", "head", 10));
    assert!(read_step(line, (7, Some(4)), 100).is_none());
    assert!(read_step(&line.replace("7_3.2", "7.batch"), (7, None), 100).is_none());
}
