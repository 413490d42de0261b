//! The step that `srun` is about to launch.

use super::{expand_hosts, ffi};
use crate::model::Layout;
use crate::os::c::{array, string};
use crate::slurm::StepId;
use std::ffi::c_void;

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
    pub unsafe fn read(info: *const c_void) -> Result<Self, String> {
        let unreadable = "Slurm passed a step layout that cannot be read";
        // SAFETY: the caller's promise. The layout has a count and that many ranks for each node.
        unsafe {
            let step = ffi::shim_read_step(info);
            let layout = step.layout.as_ref().ok_or(unreadable)?;
            let mut names = expand_hosts(&string(layout.node_list)).ok_or(unreadable)?;
            // For an arbitrary layout, the list may name a node once for each of its ranks.
            if names.len() > layout.node_cnt as usize {
                let mut seen = std::collections::HashSet::new();
                names.retain(|name| seen.insert(name.clone()));
            }
            let mut node_of_rank = vec![u32::MAX; layout.task_cnt as usize];
            let nodes = array(layout.tids, layout.node_cnt)
                .iter()
                .zip(array(layout.tasks, layout.node_cnt));
            for (node, (&ranks, &count)) in (0..).zip(nodes) {
                for &rank in array(ranks, count) {
                    *node_of_rank.get_mut(rank as usize).ok_or(unreadable)? = node;
                }
            }
            if node_of_rank.iter().any(|&node| node as usize >= names.len()) {
                return Err(unreadable.into());
            }
            Ok(Self {
                id: StepId { job: step.job, step: step.step },
                layout: Layout::new(&names, &node_of_rank),
                component: step.heterogeneous.then_some(step.first_rank),
            })
        }
    }
}
