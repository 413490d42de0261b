//! In `srun`: starts the hub before the launch, and waits for the family after it.

use super::child::{self, Parent};
use super::family::{self, Invocation, Seat};
use super::labels;
use crate::engine::hub::FinalStatus;
use crate::hub;
use crate::launch::Policy;
use crate::model::{Proc, WorldId, variables};
use crate::os::{self, own};
use crate::slurm::environment::Environment;
use crate::slurm::options;
use crate::slurm::step::NewStep;
use crate::wire::local::{CONTACT_VARIABLE, HubContact, NO_CONTACT, Origin, Role};
use once_cell::sync::OnceCell;

use std::os::unix::ffi::OsStrExt;

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// How long the components of a heterogeneous step, each on a thread, wait for each other.
const COMPONENT_TIME: Duration = Duration::from_secs(60);

static POLICY: OnceCell<Policy> = OnceCell::new();
static STATE: Mutex<LaunchState> = Mutex::new(LaunchState::new());
static ALL_HERE: Condvar = Condvar::new();

struct LaunchState {
    /// The first rank of each component that is being launched.
    components: Vec<u32>,
    /// Set by the last to come. Its error has been reported.
    contact: Option<Option<HubContact>>,
    hub: Option<(hub::Handle, Option<Duration>)>,
    labels: Vec<labels::Relay>,
}

impl LaunchState {
    const fn new() -> Self {
        Self { components: Vec::new(), contact: None, hub: None, labels: Vec::new() }
    }
}

fn state() -> MutexGuard<'static, LaunchState> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Gives the site a say in this `srun`'s spawns.
pub fn set_policy(policy: Policy) {
    let _ = POLICY.set(policy);
}

/// For the SPANK hook of `srun`, `salloc` and `sbatch`: run from within a brood step, they must not
/// pass that step's variables on to tasks of another plugin.
///
/// # Safety
/// No other thread may be using the environment.
pub unsafe fn forget_outer_step() {
    let namespace = std::env::var_os("PMIX_NAMESPACE").unwrap_or_default();
    let Some(world) = WorldId::from_namespace(namespace.as_bytes()) else { return };
    let pmix = variables::for_pmix(Proc { world, rank: 0 }, 0, "");
    let pmi = ["PMI_FD", "PMI_PORT", "PMI_ID", "PMI_RANK", "PMI_SIZE", "PMI_SPAWNED"];
    let is_ours = |(name, value): &(&str, String)| std::env::var(name).as_ref() == Ok(value);
    let defaults = variables::defaults(world.job).into_iter().filter(is_ours).map(|(name, _)| name);
    let command =
        crate::model::mpi::all(|library| library.command_variables(&[], &Default::default()));
    let command = command.map(|(name, _)| name);
    for name in pmix.iter().map(|&(name, _)| name).chain(pmi).chain(defaults).chain(command) {
        // SAFETY: the caller's promise.
        unsafe { own::forget_variable(name) };
    }
}

/// A step that cannot be served is launched all the same, with tasks that exit at once: one that
/// never reaches its nodes would stay on the controller's books until the job ends.
pub(super) fn prelaunch(step: &NewStep, environment: &mut Environment) -> Result<(), String> {
    let mut state = state();
    state.components.push(step.component.unwrap_or(0));
    let expected = if step.component.is_some() { options::components() } else { 1 };
    if state.components.len() >= expected {
        let contact = begin(&mut state, step, environment);
        state.contact = Some(contact.inspect_err(|why| os::say(why)).ok());
        ALL_HERE.notify_all();
    }
    let waited =
        ALL_HERE.wait_timeout_while(state, COMPONENT_TIME, |state| state.contact.is_none());
    let contact = waited.unwrap_or_else(PoisonError::into_inner).0.contact;
    let contact = contact.ok_or("another component of the step did not start")?;
    environment.set(CONTACT_VARIABLE, contact.map_or(NO_CONTACT.into(), HubContact::to_text))
}

fn begin(
    state: &mut LaunchState,
    step: &NewStep,
    environment: &mut Environment,
) -> Result<HubContact, String> {
    let invocation = Invocation::read();
    let options = &invocation.options;
    // The node server is in a task's cgroup, and ends only once Slurm has reaped all tasks.
    if options.get("wait-for-children").is_some() {
        return Err("--wait-for-children would wait for ever for brood's node server: end the \
                    command with `wait`, or give --mpi=none"
            .into());
    }
    let mut lead = |seat| {
        state.components.sort_unstable();
        let policy = POLICY.get().cloned();
        let (hub, contact) = family::lead((step, &state.components), &invocation, seat, policy)?;
        state.hub = Some((hub, options.wait()));
        Ok(contact)
    };
    let Some(Parent { socket, role }) = child::meet_launcher(step, environment)? else {
        return lead(Seat::Srun);
    };
    match role {
        Role::Lead(spawned) => lead(Seat::SrunOfCaller(spawned, socket)),
        Role::Join { job, port, key, pmi, needs_topology } => {
            let world = WorldId { job, ..step.id.world() };
            if options.get("label").is_some() {
                state.labels = labels::prefix_with(world);
            }
            Ok(HubContact {
                world,
                port,
                key,
                spawned: true,
                needs_topology,
                pmi,
                origin: Origin::Stepd,
            })
        }
    }
}

/// The last component to end waits for the family. Gives `srun`'s status, or 0 to leave it alone.
pub(super) fn finish() -> u8 {
    let mut state = state();
    state.components.pop();
    if !state.components.is_empty() {
        return 0;
    }
    let LaunchState { hub, labels, .. } = std::mem::replace(&mut *state, LaunchState::new());
    drop(state);
    labels.into_iter().for_each(labels::Relay::finish);
    let Some(summary) = hub.map(|(hub, wait)| hub.finish(wait)) else { return 0 };
    if let Some(line) = summary.unless_killed {
        own::say_at_exit_unless(128 + libc::SIGKILL as u8, line);
    }
    match summary.status {
        FinalStatus::Own => 0,
        FinalStatus::Override(status) => status,
        FinalStatus::Fallback(status) => {
            own::exit_at_least_with(status);
            0
        }
    }
}
