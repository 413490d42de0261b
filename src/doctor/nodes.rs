//! The checks on what [`super::probe`] has printed on the nodes.

use super::probe::{CHILD_DONE, PARENT_DONE, SERVED_WITH, identity};
use super::survey::Survey;
use super::{Finding, Problem, failure, warning};
use crate::pmix::HOW_TO_GET_LIBPMIX;
use std::collections::BTreeSet;
use std::path::Path;

/// What the probes have printed, or why they failed.
type Probed = Result<String, String>;

/// This step does without the plugin, so it also shows whether a step can run at all.
pub fn survey(probed: Probed, brood: &Path) -> Result<Survey, Problem> {
    let install = format!("install this build of brood on every node, as {}", brood.display());
    let text = probed.map_err(|why| {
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

pub fn spawn(probed: Probed, advice: &str) -> Finding {
    let fix = format!("{advice}. BROOD_TRACE=1 shows how far a step gets");
    let text = probed.map_err(|why| failure(why, &fix))?;
    if !(text.contains(PARENT_DONE) && text.contains(CHILD_DONE)) {
        return Err(failure(format!("the probe did not finish\n{text}"), fix));
    }
    Ok("a step exchanged values in a fence and spawned another, which did too".into())
}

/// Only a warning: MPICH needs no libpmix, and an Open MPI that has its own is served with that.
pub fn libpmix(probed: Probed) -> Finding {
    let fix = format!("for an Open MPI that brings none of its own, {HOW_TO_GET_LIBPMIX}");
    let text = probed.map_err(|why| warning(why, fix))?;
    let paths: BTreeSet<_> = text.lines().filter_map(|l| l.strip_prefix(SERVED_WITH)).collect();
    let with = if paths.is_empty() { "" } else { ", with " };
    Ok(format!("the nodes can serve PMIx{with}{}", Vec::from_iter(paths).join(" or ")))
}
