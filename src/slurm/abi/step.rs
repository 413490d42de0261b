//! The step that is about to be launched.

use super::{controller, expand_hosts, ffi};
use crate::model::Layout;
use crate::os::c::{array, string};
use crate::slurm::{Error, StepId};
use std::ffi::c_void;

const UNREADABLE: &str = "Slurm gave a step layout that cannot be read";

pub struct NewStep {
    pub id: StepId,
    /// Of all components, in a heterogeneous step.
    pub layout: Layout,
    /// The first rank of this component of a heterogeneous step.
    pub component: Option<u32>,
}

impl NewStep {
    /// # Safety
    /// `info` must be what Slurm passed to `mpi_p_client_prelaunch`.
    pub unsafe fn read_id(info: *const c_void) -> StepId {
        // SAFETY: the caller's promise.
        let step = unsafe { ffi::shim_read_step(info) };
        StepId { job: step.job, step: step.step }
    }

    /// # Safety
    /// As for [`NewStep::read_id`].
    pub unsafe fn read(info: *const c_void) -> Result<Self, String> {
        // SAFETY: the caller's promise, by which the layout is Slurm's.
        unsafe {
            let step = ffi::shim_read_step(info);
            let layout = step.layout.as_ref().and_then(|layout| read_layout(layout));
            Ok(Self {
                id: Self::read_id(info),
                layout: layout.ok_or(UNREADABLE)?,
                component: step.heterogeneous.then_some(step.first_rank),
            })
        }
    }

    /// Asks the controller, or the job's step manager, for a step that another process has launched.
    pub fn look_up(id: StepId) -> Result<Self, Error> {
        // SAFETY: the function is the one that the shim expects, and `out` is a place for its result.
        let request = |call, out: *mut *mut ffi::slurm_step_layout_t| unsafe {
            *out = ffi::shim_get_layout(call, id.job, id.step);
            (*out).is_null().into()
        };
        // SAFETY: the layout is as Slurm unpacked it.
        let read = |layout: &_| unsafe { read_layout(layout) };
        let names = [c"slurm_job_step_layout_get", c"slurm_job_step_layout_free"];
        let layout = controller::ask(names, request, read)?.ok_or(UNREADABLE.to_owned())?;
        Ok(Self { id, layout, component: None })
    }
}

/// # Safety
/// The layout must have a count and that many ranks for each node, as Slurm's have.
unsafe fn read_layout(layout: &ffi::slurm_step_layout_t) -> Option<Layout> {
    // SAFETY: the caller's promise.
    unsafe {
        let mut names = expand_hosts(&string(layout.node_list))?;
        // For an arbitrary layout, the list may name a node once for each of its ranks.
        if names.len() > layout.node_cnt as usize {
            let mut seen = std::collections::HashSet::new();
            names.retain(|name| seen.insert(name.clone()));
        }
        let mut node_of_rank = vec![u32::MAX; layout.task_cnt as usize];
        let nodes =
            array(layout.tids, layout.node_cnt).iter().zip(array(layout.tasks, layout.node_cnt));
        for (node, (&ranks, &count)) in (0..).zip(nodes) {
            for &rank in array(ranks, count) {
                *node_of_rank.get_mut(rank as usize)? = node;
            }
        }
        let is_whole = node_of_rank.iter().all(|&node| (node as usize) < names.len());
        is_whole.then(|| Layout::new(&names, &node_of_rank))
    }
}
