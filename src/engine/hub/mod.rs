//! What a hub decides for one step and all that it spawns.
//!
//! | File | Job |
//! |---|---|
//! | `member`, `worlds`, `conclusion` | Nodes join, ranks end, worlds are concluded |
//! | `spawn` | From a request to a running child |
//! | `failure`, `ending` | What has gone wrong, the one line that says so, and who ends |
//! | `collectives` | The collectives that no one world's tree can finish |
//! | `directory` | Publish and lookup |
//! | `mesh` | The hubs of the job's other steps |
//! | `control`, `status` | What the command line asks |

mod collectives;
mod conclusion;
mod control;
mod directory;
mod ending;
mod failure;
mod member;
mod mesh;
mod spawn;
mod status;
mod worlds;

pub use member::Charter;

use super::names::Names;
use super::pending::Pending;
use super::placement::{Demand, Slots};
use super::stopwatch::Stopwatch;
use crate::model::{Allocation, Exit, Failure, Key, Layout, Proc, Reply, Request};
use crate::model::{Settings, SpawnRequest, Time, WorldId};
use crate::wire::link::{Down, LinkId, Message, NodeId, Note};
use bytes::Bytes;
use member::Member;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

/// The step that a family begins with.
pub struct Origin {
    pub id: WorldId,
    pub layout: Layout,
    pub charter: Charter,
    pub allocation: Allocation,
    pub settings: Settings,
    pub key: Key,
    /// Whether slurmstepd lets node servers say goodbye, as it does with the SPANK hooks.
    pub orderly: bool,
}

#[derive(Debug)]
pub enum Event {
    /// With the address that the link comes from.
    Message(LinkId, IpAddr, Message),
    Closed(LinkId),
    /// The outcome of [`Action::Prepare`].
    Prepared {
        spawn: u64,
        outcome: Result<(SpawnRequest, Vec<Demand>), String>,
    },
    /// The `srun` of [`Action::Launch`] has its step.
    Created {
        spawn: u64,
        step: u32,
        layout: Layout,
    },
    /// That `srun` has ended, or never ran. `complaints` is what it said itself.
    SrunEnded {
        spawn: u64,
        exit: Exit,
        complaints: String,
    },
    /// The first step has ended. Its descendants get `wait` more, or for ever.
    RootEnded {
        wait: Option<Duration>,
    },
    /// The family must end, for this reason and with this status.
    Interrupted(String, u8),
    /// A node, of a world that cannot be told, was turned away for this reason.
    Refused(String),
    /// The outcome of [`Action::Search`]; absent if the controller did not answer.
    Found(Option<Vec<(SocketAddr, Key)>>),
    /// The outcome of [`Action::AskFate`]: why the job is ending, if it is.
    Fate(Option<String>),
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Send(LinkId, Message),
    Dial {
        link: LinkId,
        address: SocketAddr,
        key: Key,
    },
    Close(LinkId),
    /// Apply the site's policy to a request and read its host lists.
    Prepare {
        spawn: u64,
        parent: Proc,
        request: Box<SpawnRequest>,
    },
    Launch {
        spawn: u64,
        parent: Proc,
        launch: Launch,
    },
    KillSrun {
        spawn: u64,
    },
    /// Have Slurm kill a step.
    Cancel(WorldId),
    /// Find the job's hubs, other than these.
    Search {
        known: Vec<WorldId>,
    },
    AskFate,
    /// One line for the user, without its `brood:`.
    Say(String),
    /// Another program's text for the user.
    Print {
        text: Bytes,
        stdout: bool,
    },
    Trace(Note),
    /// Tell the C program that launched the first step whether it runs.
    Started(Result<(), String>),
    /// Nothing is left to do.
    Finish(Verdict),
    /// The first step cannot be ended: leave `srun` at once, with this status.
    Abandon(u8),
}

/// A child step to start.
#[derive(Debug, PartialEq)]
pub struct Launch {
    pub name: String,
    /// The processes of each command.
    pub counts: Vec<u32>,
    /// The host of each rank; empty to let Slurm choose.
    pub hosts: Vec<String>,
    pub component: Option<u32>,
    pub environment: Vec<Bytes>,
}

/// What `srun` exits with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Whatever Slurm makes of the first step.
    Own,
    /// That, unless it is 0.
    Fallback(u8),
    Override(u8),
}

pub struct Family {
    root: WorldId,
    key: Key,
    orderly: bool,
    settings: Settings,
    slots: Slots,
    /// Every world that runs, and each that has ended but has descendants.
    worlds: BTreeMap<WorldId, Member>,
    nodes: HashMap<LinkId, NodeId>,
    spawns: spawn::Spawns,
    failures: failure::Failures,
    collectives: collectives::Collectives,
    names: Names,
    lookups: Pending<directory::Lookup>,
    mesh: mesh::Mesh,
    control: control::Control,
    watch: Stopwatch,
    now: Time,
    finished: bool,
    actions: VecDeque<Action>,
}

/// Where the answer to a rank's request goes.
#[derive(Clone, Copy)]
struct Asker {
    link: LinkId,
    sequence: u64,
    proc: Proc,
}

impl Family {
    pub fn new(origin: Origin) -> Self {
        let mut family = Self {
            root: origin.id,
            key: origin.key,
            orderly: origin.orderly,
            settings: origin.settings,
            slots: Slots::new(origin.allocation),
            worlds: BTreeMap::new(),
            nodes: HashMap::new(),
            spawns: spawn::Spawns::default(),
            failures: failure::Failures::default(),
            collectives: collectives::Collectives::default(),
            names: Names::default(),
            lookups: Pending::default(),
            mesh: mesh::Mesh::default(),
            control: control::Control::default(),
            watch: Stopwatch::default(),
            now: Time::ZERO,
            finished: false,
            actions: VecDeque::new(),
        };
        family.add_world(origin.id, origin.layout, origin.charter);
        family
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Takes a batch of events, which may be empty, and does all that is due at `now`.
    pub fn advance(&mut self, now: Time, events: impl IntoIterator<Item = Event>) {
        self.now = now;
        for event in events {
            self.handle(event);
        }
        self.update_pause();
        self.expire_spawns();
        self.expire_lookups();
        self.expire_search();
        self.expire_lingering();
        self.expire_joins();
        self.notice_cancellations();
        self.judge();
        self.conclude_worlds();
        self.advance_control();
        self.launch_ready();
        self.update_pause();
        if !self.finished && self.worlds.is_empty() && self.spawns.is_idle() {
            self.finished = true;
            self.actions.push_back(Action::Finish(self.failures.verdict()));
        }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        // Users' deadlines stand still during a suspension; those of ending a step do not.
        let starts = self.worlds.values().map(|world| world.join_by);
        let users = [self.spawns.next_deadline(), self.lookups.next_deadline()];
        let users = self.watch.reaches(starts.chain(users).chain([self.failures.wait_until]));
        let ends = self.worlds.values().flat_map(Member::end_deadlines);
        let others = [
            users,
            self.spawns.next_kill(),
            self.next_judgement(),
            self.mesh.next_deadline(),
            self.control.next_deadline(),
        ];
        ends.chain(others).flatten().min()
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Message(link, address, message) => self.message(link, address, message),
            Event::Closed(link) => {
                self.node_closed(link);
                self.peer_closed(link);
                self.control.link_closed(link);
            }
            Event::Prepared { spawn, outcome } => self.prepared(spawn, outcome),
            Event::Created { spawn, step, layout } => self.created(spawn, step, layout),
            Event::SrunEnded { spawn, exit, complaints } => {
                self.srun_ended(spawn, exit, complaints)
            }
            Event::RootEnded { wait } => {
                self.step_ended(self.root, Exit::Code(0), String::new());
                self.failures.wait_until = wait.map(|wait| self.active_time() + wait);
            }
            Event::Interrupted(reason, status) => self.end_family(reason, status),
            Event::Refused(reason) => {
                for id in self.worlds_where(|member| member.unjoined > 0) {
                    self.fail_world(id, reason.clone());
                }
            }
            Event::Found(hubs) => self.found(hubs),
            Event::Fate(reason) => self.fate(reason),
        }
    }

    fn message(&mut self, link: LinkId, address: IpAddr, message: Message) {
        match message {
            Message::Up(news) => self.news(link, address, news),
            Message::Gather { what, part, .. } => self.gathered(link, what, part),
            Message::Ask { sequence, rank, request } => {
                if let Some(&NodeId { world, .. }) = self.nodes.get(&link) {
                    self.asked(Asker { link, sequence, proc: Proc { world, rank } }, request);
                }
            }
            Message::Locate(node) => self.locate(link, node),
            Message::Located(node, place) => self.peer_located(address, node, place),
            Message::Mesh(message) => self.mesh_message(link, message),
            Message::Query(query) => self.query(link, query),
            other => log::warn!("ignored a message that is not for a hub: {other:?}"),
        }
    }

    fn asked(&mut self, asker: Asker, request: Request) {
        if self.needs_other_hubs(asker, &request) {
            self.defer(mesh::Deferred::Ask(asker, request));
        } else {
            self.serve(asker, request);
        }
    }

    /// Answers from what this hub knows now.
    fn serve(&mut self, asker: Asker, request: Request) {
        let reply = match request {
            Request::Spawn(request) => return self.spawn(asker, request),
            Request::Lookup { keys, wait_for, timeout } => {
                return self.lookup(asker, keys, wait_for, timeout);
            }
            Request::Publish { names, lifetime } => self.publish(asker.proc, names, lifetime),
            Request::Unpublish(keys) => self.unpublish(asker.proc, &keys),
            Request::Attach { world, connect } => {
                match WorldId::from_namespace(&world).filter(|&id| self.describe(id).is_some()) {
                    Some(other) => {
                        self.connect(asker.proc.world, other, connect);
                        Reply::Done
                    }
                    None if connect => Reply::Failed(Failure::UnknownWorld),
                    None => Reply::Done,
                }
            }
            Request::Log { text, stdout } => {
                // Ranks that are being killed only echo the reason.
                if self.worlds.get(&asker.proc.world).is_some_and(|world| !world.ending) {
                    self.actions.push_back(Action::Print { text, stdout });
                }
                Reply::Done
            }
            _ => Reply::Failed(Failure::Unsupported),
        };
        self.reply(asker, reply);
    }

    fn send(&mut self, link: LinkId, message: Message) {
        self.actions.push_back(Action::Send(link, message));
    }

    fn reply(&mut self, asker: Asker, reply: Reply) {
        self.send(asker.link, Message::Reply { sequence: asker.sequence, reply });
    }

    /// Sends to every node of a world that is still there.
    fn broadcast(&mut self, id: WorldId, message: &Down) {
        let links = self.worlds.get(&id).into_iter().flat_map(Member::links);
        self.actions.extend(links.map(|link| Action::Send(link, Message::Down(message.clone()))));
    }

    fn active_time(&self) -> Time {
        self.watch.read(self.now)
    }

    fn update_pause(&mut self) {
        let stopped = |world: &Member| world.is_live() && (world.suspended || world.frozen);
        let paused = self.worlds.values().any(stopped);
        if paused != self.watch.is_paused() {
            self.watch.set_paused(paused, self.now);
            let pause = |&link| Action::Send(link, Message::Down(Down::Pause(paused)));
            self.actions.extend(self.nodes.keys().map(pause));
        }
    }

    fn worlds_where(&self, wanted: impl Fn(&Member) -> bool) -> Vec<WorldId> {
        self.worlds.iter().filter(|(_, member)| wanted(member)).map(|(&id, _)| id).collect()
    }

    /// Whether `id` is `top` or descends from it.
    fn is_within(&self, id: WorldId, top: WorldId) -> bool {
        std::iter::successors(Some(id), |id| self.worlds.get(id)?.parent).any(|id| id == top)
    }

    /// `top` and its descendants, as far as they have not been concluded.
    fn subtree(&self, top: WorldId) -> Vec<WorldId> {
        self.worlds_where(|member| !member.concluded && self.is_within(member.world.id, top))
    }
}
