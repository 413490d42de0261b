//! How the hub of `brood run` reaches the executable's table of ranks for parallel debuggers.

pub use crate::engine::hub::Process;
use std::sync::OnceLock;

pub struct Debugger {
    /// Whether one has started this process, and so wants the ranks to wait for it.
    pub is_present: fn() -> bool,
    /// Takes the first world's processes, by rank. It returns once a debugger has seen them.
    pub publish: fn(Vec<Process>),
}

static DEBUGGER: OnceLock<Debugger> = OnceLock::new();

pub fn install(debugger: Debugger) {
    let _ = DEBUGGER.set(debugger);
}

pub fn is_present() -> bool {
    DEBUGGER.get().is_some_and(|debugger| (debugger.is_present)())
}

pub(super) fn publish(processes: Vec<Process>) {
    if let Some(debugger) = DEBUGGER.get() {
        (debugger.publish)(processes);
    }
}
