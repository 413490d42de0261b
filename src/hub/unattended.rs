//! Tells the hub of an unattended step when that step has ended, as `srun` otherwise does.
//!
//! The step has ended when slurmstepd has reaped this node's tasks, and the server of every other
//! node has come and gone.

use super::{Handle, LoopSetup};
use crate::engine::hub::{Event, FinalStatus, Summary};
use crate::launch::{Backend, Reporter};
use crate::model::Layout;
use crate::os::signal;
use crate::wire::link::{LinkId, Message, Up};
use crossbeam_channel::{Receiver, Sender};
use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// The hub runs on the step's first node.
const OWN_NODE: u32 = 0;

enum News {
    Joined(LinkId, u32),
    Left(LinkId),
    LocalTasksEnded,
    Doomed,
}

/// What is known of the step's end.
#[derive(Clone)]
pub struct Attendance {
    news: Sender<News>,
    inbox: Receiver<News>,
    /// Whether the hub has given up killing the step through its nodes.
    is_doomed: Arc<AtomicBool>,
    /// Whether a server has gone without saying that its ranks have.
    has_lost_node: Arc<AtomicBool>,
}

impl Default for Attendance {
    fn default() -> Self {
        let (news, inbox) = crossbeam_channel::unbounded();
        Self { news, inbox, is_doomed: Arc::default(), has_lost_node: Arc::default() }
    }
}

impl Attendance {
    pub fn local_tasks_ended(&self) {
        let _ = self.news.send(News::LocalTasksEnded);
    }

    /// Stands for cancelling the step. That would kill the hub too, so it comes last.
    pub fn doom(&self) {
        self.is_doomed.store(true, Ordering::Relaxed);
        let _ = self.news.send(News::Doomed);
    }

    /// Whether the family has failed, and may have left ranks that only Slurm can reach.
    pub fn needs_cancel(&self, summary: &Summary) -> bool {
        self.is_doomed.load(Ordering::Relaxed)
            || self.has_lost_node.load(Ordering::Relaxed) && summary.status != FinalStatus::Own
    }

    /// As [`super::start`]. `wait` is as for [`Handle::finish`].
    pub fn start_hub(
        &self,
        (setup, layout, wait): (LoopSetup, Layout, Option<Duration>),
        make_backend: impl FnOnce(Reporter) -> Backend,
    ) -> io::Result<Handle> {
        let root = setup.engine.id;
        let (patience, own) = (setup.engine.settings.start_timeout, self.clone());
        let mut members = HashSet::new();
        let observe = move |event: &Event| {
            let news = match *event {
                Event::Message(link, _, Message::Up(Up::Join { proc, .. }))
                    if proc.world == root && members.insert(link) =>
                {
                    News::Joined(link, proc.rank)
                }
                Event::Message(link, _, Message::Up(Up::Done)) if members.remove(&link) => {
                    News::Left(link)
                }
                Event::Closed(link, _) if members.remove(&link) => {
                    own.has_lost_node.store(true, Ordering::Relaxed);
                    News::Left(link)
                }
                _ => return,
            };
            let _ = own.news.send(news);
        };
        let hub = super::start_observed(setup, observe, make_backend)?;
        let (mailbox, inbox) = (hub.mailbox.clone(), self.inbox.clone());
        signal::spawn_thread("brood attendance", move || {
            await_end(&inbox, &layout, patience);
            mailbox.post(Event::RootEnded { wait });
        })?;
        Ok(hub)
    }
}

/// A node that has not come `patience` after all the others have gone never will.
fn await_end(inbox: &Receiver<News>, layout: &Layout, patience: Duration) {
    let mut missing: HashSet<_> = (0..layout.nodes()).filter(|&node| node != OWN_NODE).collect();
    let (mut present, mut local_tasks_run) = (HashSet::new(), true);
    loop {
        let is_empty = !local_tasks_run && present.is_empty();
        if is_empty && missing.is_empty() {
            return;
        }
        match inbox.recv_timeout(if is_empty { patience } else { Duration::MAX }) {
            Ok(News::Joined(link, rank)) => {
                present.insert(link);
                layout.node_of(rank).map(|node| missing.remove(&node));
            }
            Ok(News::Left(link)) => _ = present.remove(&link),
            Ok(News::LocalTasksEnded) => local_tasks_run = false,
            Ok(News::Doomed) | Err(_) => return,
        }
    }
}
