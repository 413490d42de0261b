//! Questions to slurmctld. Each blocks, for as long as Slurm's own timeouts allow.

use super::library::{function, required};
use super::{expand_hosts, ffi};
use crate::os::c::{array, string};
use crate::slurm::{Error, JobRecord, StepId, StepRecord};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

pub struct Gres {
    /// What was asked for the job as a whole, as `gres/gpu:4`.
    pub totals: String,
    /// Each node with what the job has there, as `gpu:2(IDX:0-1)`.
    pub of_hosts: Vec<(String, String)>,
}

fn last_error() -> Error {
    let code = std::io::Error::last_os_error().raw_os_error().unwrap_or(0);
    if code == ffi::ESLURM_INVALID_JOB_ID as i32 {
        return Error::UnknownJob;
    }
    // SAFETY: this is the function's type, and it gives a static string.
    let why = unsafe {
        let describe = function::<unsafe extern "C" fn(c_int) -> *const c_char>(c"slurm_strerror");
        describe.map(|describe| string(describe(code)))
    };
    Error::Other(why.unwrap_or_else(|why| why))
}

/// Makes a call that allocates an answer, reads that, and frees it.
pub(super) fn ask<M, T>(
    [call, free]: [&CStr; 2],
    request: impl FnOnce(*mut c_void, *mut *mut M) -> c_int,
    read: impl FnOnce(&M) -> T,
) -> Result<T, Error> {
    let mut answer = null_mut();
    if request(required(call)?.as_ptr(), &raw mut answer) != 0 {
        return Err(last_error());
    }
    // SAFETY: after success the answer is NULL or whole, and `free` is its destructor.
    unsafe {
        let value = answer.as_ref().map(read).ok_or(Error::UnknownJob)?;
        function::<unsafe extern "C" fn(*mut M)>(free)?(answer);
        Ok(value)
    }
}

/// The steps of a job, with those of every task of an array that it leads.
pub fn steps(job: u32) -> Result<Vec<StepRecord>, Error> {
    // SAFETY: the function is the one that the shim expects.
    let request = |call, out| unsafe { ffi::shim_get_steps(call, job, out) };
    // SAFETY: the array and its strings are as Slurm unpacked them.
    let read = |answer: &ffi::job_step_info_response_msg_t| unsafe {
        let steps = array(answer.job_steps, answer.job_step_count).iter();
        let regular =
            steps.filter(|step| i64::from(step.step_id.step_id) <= ffi::SLURM_MAX_NORMAL_STEP_ID);
        let step = |step: &ffi::job_step_info_t| StepRecord {
            id: StepId { job: step.step_id.job_id, step: step.step_id.step_id },
            name: string(step.name),
            owner: step.user_id,
            tasks: step.num_tasks,
            nodes: string(step.nodes),
            seconds: step.run_time.try_into().unwrap_or(0),
            srun_host: string(step.srun_host),
            command_line: string(step.submit_line),
        };
        regular.map(step).collect()
    };
    ask([c"slurm_get_job_steps", c"slurm_free_job_step_info_response_msg"], request, read)
}

/// The records that an id stands for: a job, the tasks of an array, or the components of a
/// heterogeneous job. A non-zero `sluid` is used in place of `job`.
pub fn jobs(job: u32, sluid: u64) -> Result<Vec<JobRecord>, Error> {
    // SAFETY: the function is the one that the shim expects.
    let request = |call, out| unsafe { ffi::shim_load_job(call, job, sluid, false, out) };
    // SAFETY: the array and its strings are as Slurm unpacked them.
    let read = |answer: &ffi::job_info_msg_t| unsafe {
        let record = |info: &ffi::slurm_job_info_t| {
            let (id, state) = (ffi::shim_job_id(info), info.job_state & ffi::JOB_STATE_BASE as u32);
            JobRecord {
                id,
                leader: if info.het_job_id == 0 { id } else { info.het_job_id },
                owner: info.user_id,
                array: (info.array_job_id != 0).then_some(info.array_job_id),
                task: (i64::from(info.array_task_id) != ffi::NO_VAL).then_some(info.array_task_id),
                pending_tasks: string(info.array_task_str),
                pending: state == ffi::JOB_PENDING,
                suspended: state == ffi::JOB_SUSPENDED,
                ending: why_ending(state, info.preempt_time != 0),
                ends: info.end_time.try_into().ok().filter(|&time| time > 0),
                finished: state > ffi::JOB_SUSPENDED,
            }
        };
        array(answer.job_array, answer.record_count).iter().map(record).collect()
    };
    ask([c"slurm_load_job", c"slurm_free_job_info_msg"], request, read)
}

/// The GRES of a job, or of each of its components.
pub fn generic_resources(job: u32) -> Result<Vec<Gres>, Error> {
    // SAFETY: the function is the one that the shim expects.
    let request = |call, out| unsafe { ffi::shim_load_job(call, job, 0, true, out) };
    // SAFETY: the arrays and their strings are as Slurm unpacked them, one for each node.
    let read = |answer: &ffi::job_info_msg_t| unsafe {
        let records = array(answer.job_array, answer.record_count).iter();
        // The id of an array's last task also gives the other tasks.
        let own = records.filter(|&info| ffi::shim_job_id(info) == job || info.het_job_id == job);
        let gres = |info: &ffi::slurm_job_info_t| {
            let lists = array(info.gres_detail_str, info.gres_detail_cnt).iter();
            let hosts = expand_hosts(&string(info.nodes)).into_iter().flatten();
            let of_hosts = hosts.zip(lists.map(|&list| string(list))).collect();
            Gres { totals: string(info.tres_per_job), of_hosts }
        };
        own.map(gres).collect()
    };
    ask([c"slurm_load_job", c"slurm_free_job_info_msg"], request, read)
}

/// Whether Slurm confines each task to its devices, by cgroup.conf's `ConstrainDevices`.
pub fn confines_devices() -> Result<bool, Error> {
    if !super::has_task_plugin("cgroup") {
        return Ok(false);
    }
    let find = required(c"slurm_list_find_first")?.as_ptr();
    // SAFETY: the functions are those that the shim expects.
    let request = |call, out| unsafe { ffi::shim_load_conf(call, out) };
    // SAFETY: as above, and the answer is whole.
    let read = |answer: &ffi::slurm_conf_t| unsafe { ffi::shim_confines_devices(find, answer) };
    ask([c"slurm_load_ctl_conf", c"slurm_free_ctl_conf"], request, read)
}

fn why_ending(state: u32, preempted: bool) -> Option<&'static str> {
    Some(match state {
        ffi::JOB_SUSPENDED => return None,
        _ if preempted => "was preempted",
        ffi::JOB_PREEMPTED => "was preempted",
        ffi::JOB_RUNNING => return None,
        ffi::JOB_CANCELLED => "was cancelled",
        ffi::JOB_TIMEOUT | ffi::JOB_DEADLINE => "reached its time limit",
        ffi::JOB_NODE_FAIL | ffi::JOB_BOOT_FAIL => "ended because a node failed",
        ffi::JOB_OOM => "ran out of memory",
        ffi::JOB_PENDING => "was requeued, after preemption, a node failure or scontrol requeue",
        _ => "has ended",
    })
}

/// The name and the number of CPUs of each node of a job.
pub fn nodes(job: u32) -> Result<Vec<(String, u32)>, Error> {
    // SAFETY: the function is the one that the shim expects.
    let request = |call, out| unsafe { ffi::shim_allocation(call, job, out) };
    // SAFETY: both arrays have one item for each group of like nodes.
    let read = |answer: &ffi::resource_allocation_response_msg_t| unsafe {
        let groups = array(answer.cpus_per_node, answer.num_cpu_groups).iter();
        let groups = groups.zip(array(answer.cpu_count_reps, answer.num_cpu_groups));
        let cpus = groups.flat_map(|(&cpus, &nodes)| (0..nodes).map(move |_| cpus.into()));
        expand_hosts(&string(answer.node_list)).into_iter().flatten().zip(cpus).collect()
    };
    ask([c"slurm_allocation_lookup", c"slurm_free_resource_allocation_response_msg"], request, read)
}

/// As `scancel JOB.STEP` does.
pub fn cancel(step: StepId) -> Result<(), Error> {
    let call = required(c"slurm_kill_job_step")?.as_ptr();
    // SAFETY: the function is the one that the shim expects.
    match unsafe { ffi::shim_kill_step(call, step.job, step.step, libc::SIGKILL as u16) } {
        0 => Ok(()),
        _ => Err(last_error()),
    }
}
