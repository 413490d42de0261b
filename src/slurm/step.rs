//! The id of a step, and the step that `srun` is about to launch.

use super::{expand_hosts, ffi};
use crate::model::{Layout, WorldId};
use crate::os::c::{array, string};
use std::ffi::c_void;
use std::fmt;

/// A step of a job. The steps of a heterogeneous job go by its first component's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StepId {
    pub job: u32,
    pub step: u32,
}

impl StepId {
    /// The world that a step's tasks make up has the step's number.
    pub fn world(self) -> WorldId {
        WorldId { job: self.job, number: self.step }
    }

    /// The reverse of [`StepId::world`].
    pub fn of(world: WorldId) -> Self {
        Self { job: world.job, step: world.number }
    }
}

impl fmt::Display for StepId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.job, self.step)
    }
}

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
