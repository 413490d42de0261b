//! Checks an installation: first this host's files and settings, then real steps on the nodes.
//!
//! It learns what it can from Slurm's own commands, so it sees what a user's `srun` would. A check
//! that the later ones depend on ends the examination when it fails.
#![forbid(unsafe_code)]

mod command;
mod host;
mod nodes;
#[cfg(feature = "plugin")]
mod plugin;
#[cfg(feature = "plugin")]
mod plugstack;
#[cfg(not(feature = "plugin"))]
mod portable;
pub mod probe;
mod survey;

pub use command::Srun;

#[cfg(feature = "plugin")]
use plugin::run_checks;
#[cfg(not(feature = "plugin"))]
use portable::run_checks;
use std::io::Write;

/// What is wrong, and what to do about it.
struct Problem {
    fatal: bool,
    what: String,
    fix: String,
}

fn failure(what: impl Into<String>, fix: impl Into<String>) -> Problem {
    Problem { fatal: true, what: what.into(), fix: fix.into() }
}

fn warning(what: impl Into<String>, fix: impl Into<String>) -> Problem {
    Problem { fatal: false, ..failure(what, fix) }
}

/// What was found to be in order, or the problem.
type Finding = Result<String, Problem>;

#[derive(Default)]
struct Report {
    failed: bool,
}

impl Report {
    /// Prints a finding. `None` if it is a failure.
    fn note(&mut self, check: &str, finding: Finding) -> Option<()> {
        let fatal = finding.as_ref().is_err_and(|problem| problem.fatal);
        let (mark, text) = match finding {
            Ok(text) => ("ok", text),
            Err(Problem { what, fix, .. }) => {
                (if fatal { "FAIL" } else { "warn" }, format!("{what}\nfix: {fix}"))
            }
        };
        let text = text.replace('\n', &format!("\n{:16}", ""));
        let _ = writeln!(std::io::stdout(), "{mark:5}{check:11}{text}");
        self.failed |= fatal;
        (!fatal).then_some(())
    }

    /// Prints only a failure.
    fn need<T>(&mut self, check: &str, outcome: Result<T, Problem>) -> Option<T> {
        outcome.map_err(|problem| self.note(check, Err(problem))).ok()
    }
}

/// Prints each finding as it is made. True if none is a failure.
pub fn examine(srun: &Srun) -> bool {
    let mut report = Report::default();
    run_checks(srun, &mut report);
    !report.failed
}
