//! The hub's work that could block, each on a thread of its own.

use super::Hub;
use crate::client;
use crate::engine::hub::{Event, Launch};
use crate::launch::prepare;
use crate::launch::step::plan::Plan;
use crate::launch::step::srun::Child;
use crate::model::{Exit, Proc, SpawnRequest, WorldId, shown};
use crate::os::events::Mailbox;
use crate::os::{self, signal};
use crate::slurm::{self, controller};
use crate::wire::link::{Edge, Note};
use crate::wire::local::{Orders, Role};
use std::os::unix::ffi::OsStrExt;

impl Hub {
    /// Posts what `work` gives. If it has no thread or panics, posts what `failed` makes of that.
    fn delegate(
        &self,
        failed: impl Fn(String) -> Event + Clone + Send + 'static,
        work: impl FnOnce(&Mailbox<Event>) -> Event + Send + 'static,
    ) {
        let (mailbox, crashed) = (self.mailbox.clone(), failed.clone());
        let run = move || {
            let event = os::guard(None, || Some(work(&mailbox)));
            mailbox.post(event.unwrap_or_else(|| crashed("internal error".into())));
        };
        if let Err(error) = signal::spawn_thread("brood worker", run) {
            self.mailbox.post(failed(format!("cannot start a thread: {error}")));
        }
    }

    pub(super) fn prepare(&self, spawn: u64, parent: Proc, mut request: SpawnRequest) {
        let policy = self.policy.clone();
        let inheritance =
            self.template.as_ref().ok().and_then(|template| template.inheritance.clone());
        let prepare = move || {
            policy.map_or(Ok(()), |policy| policy(&mut request, parent))?;
            let demands = prepare::demands(&request, &slurm::expand_hosts)?;
            inheritance.map_or(Ok(()), |inheritance| inheritance.learn())?;
            Ok((request, demands))
        };
        let failed = move |reason| Event::Prepared { spawn, outcome: Err(reason) };
        self.delegate(failed, move |_| Event::Prepared { spawn, outcome: prepare() });
    }

    pub(super) fn launch(&mut self, spawn: u64, parent: Proc, launch: Launch) {
        let failed = move |complaints| Event::SrunEnded { spawn, exit: Exit::Unknown, complaints };
        let started = self.template.as_ref().map_err(String::clone).and_then(|template| {
            let plan = Plan::new(template, &launch).map_err(|error| os::describe(&error))?;
            let words: Vec<_> = plan.argv.iter().map(|word| shown(word.as_bytes())).collect();
            let text = format!("runs {}", words.join(" "));
            self.tracer.write(&Note { micros: None, proc: parent, edge: Edge::Moment, text });
            Child::start(&plan)
        });
        let child = match started {
            Ok(child) => child,
            Err(reason) => return self.mailbox.post(failed(reason)),
        };
        self.sruns.insert(spawn, child.process.clone());
        let role = Role::Join {
            job: parent.world.job,
            port: self.key_server.port,
            key: self.key_server.key,
        };
        self.delegate(failed, move |mailbox| {
            let refusal = match child.created() {
                Ok(Some((id, layout))) => {
                    mailbox.post(Event::Created { spawn, step: id.number, layout });
                    child.give(&Orders { environment: launch.environment, role });
                    None
                }
                Ok(None) => None,
                Err(reason) => Some(reason).inspect(|_| child.dismiss()),
            };
            let (exit, complaints) = child.wait();
            Event::SrunEnded { spawn, exit, complaints: refusal.unwrap_or(complaints) }
        });
    }

    pub(super) fn cancel(&self, step: WorldId) {
        let cancel = move || {
            if let Err(why) = controller::cancel(slurm::StepId::of(step)) {
                log::info!("cannot cancel step {step}: {why}");
            }
        };
        let _ = signal::spawn_thread("brood worker", cancel);
    }

    pub(super) fn search(&self, known: Vec<WorldId>) {
        let (cluster, job) = (self.key_server.cluster.clone(), self.key_server.root.job);
        let search = move || {
            let steps = client::Job::by_id(job).and_then(|job| job.steps()).ok()?;
            let mut others = client::families(&steps);
            others.retain(|family| !known.contains(&family.root.world()));
            let find = |family: &client::Family| {
                family.find(&cluster).inspect_err(|why| log::info!("{why}")).ok().flatten()
            };
            Some(others.iter().filter_map(find).collect())
        };
        self.delegate(|_| Event::Found(None), move |_| Event::Found(search()));
    }

    pub(super) fn ask_fate(&self) {
        let id = self.key_server.root.job;
        let fate = move || controller::jobs(id, 0).ok()?.iter().find(|job| job.id == id)?.fate;
        self.delegate(|_| Event::Fate(None), move |_| Event::Fate(fate().map(Into::into)));
    }
}
