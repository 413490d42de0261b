//! The checks that run [`super::probe`] as a step.

use super::probe::{CHILD_DONE, PARENT_DONE, SERVED_WITH, identity};
use super::survey::Survey;
use super::{Files, Finding, Problem, Srun, failure, warning};
use crate::pmix::HOW_TO_GET_LIBPMIX;
use std::collections::BTreeSet;

/// This step does without the plugin, so it also shows whether a step can run at all.
pub fn survey(srun: &Srun, files: &Files) -> Result<Survey, Problem> {
    let install =
        format!("install this build of brood on every node, as {}", files.brood.display());
    let text = srun.probe("none", files, "version").map_err(|why| {
        if why.contains(": task") {
            return failure(why, &install);
        }
        let fix = "no step could start. Run this inside a job, wait longer with --timeout, or \
                   give srun options, as in `brood doctor -- -p PARTITION -A ACCOUNT`";
        failure(why, fix)
    })?;
    let own = identity();
    for (host, theirs) in text.lines().filter_map(|line| line.split_once(" has ")) {
        if theirs != own {
            return Err(failure(format!("{host} has {theirs}, and this host {own}"), install));
        }
    }
    Ok(Survey::read(&text))
}

pub fn spawn(srun: &Srun, files: &Files) -> Finding {
    let fix = "restart slurmd on nodes that were running when brood was installed, and let the \
               nodes reach this host on the ports above. BROOD_TRACE=1 shows how far a step gets";
    let text = srun.probe("brood", files, "spawn").map_err(|why| failure(why, fix))?;
    if !(text.contains(PARENT_DONE) && text.contains(CHILD_DONE)) {
        return Err(failure(format!("the probe did not finish\n{text}"), fix));
    }
    Ok("a step exchanged values in a fence and spawned another, which did too".into())
}

/// Only a warning: MPICH needs no libpmix, and an Open MPI that has its own is served with that.
pub fn libpmix(srun: &Srun, files: &Files) -> Finding {
    let fix = format!("for an Open MPI that brings none of its own, {HOW_TO_GET_LIBPMIX}");
    let text = srun.probe("brood", files, "pmix").map_err(|why| warning(why, fix))?;
    let paths: BTreeSet<_> = text.lines().filter_map(|l| l.strip_prefix(SERVED_WITH)).collect();
    let with = if paths.is_empty() { "" } else { ", with " };
    Ok(format!("the nodes can serve PMIx{with}{}", Vec::from_iter(paths).join(" or ")))
}
