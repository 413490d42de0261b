//! The pool's fork servers, one on each node, and the keepers that they fork for runs.
//!
//! A **start** is one `srun` of fork servers. The first covers every node of the job, or of one of
//! its components. Another is made only for nodes that have lost theirs.

use super::{Action, Context};
use crate::model::node_names;
use crate::wire::link::LinkId;
use crate::wire::pool::{Assignment, Circumstances, FromPool, OrderId, ServerHello};
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// What Slurm calls a step that is not the first run's alone.
pub const STEP_NAME: &str = "brood-pool";

pub struct Servers {
    origin: Circumstances,
    /// Every node that has had a server.
    nodes: BTreeMap<String, Node>,
    hosts: HashMap<LinkId, String>,
    starts: BTreeMap<u32, Start>,
    last_start: u32,
    orders: BTreeMap<OrderId, Order>,
}

struct Node {
    component: Option<u32>,
    hello: ServerHello,
    link: Option<LinkId>,
}

struct Start {
    component: Option<u32>,
    /// The hosts whose servers are still to come; absent until the first has told them.
    expected: Option<BTreeSet<String>>,
    step: Option<u32>,
}

/// The keepers of one start of one run.
struct Order {
    component: Option<u32>,
    assignment: Assignment,
    /// The hosts that wait for their servers, and those whose keepers run.
    unsent: BTreeSet<String>,
    running: BTreeSet<String>,
}

impl Servers {
    pub fn new(origin: Circumstances) -> Self {
        let (nodes, hosts, starts, orders) = Default::default();
        Self { origin, nodes, hosts, starts, last_start: 0, orders }
    }

    pub fn steps(&self) -> impl Iterator<Item = u32> {
        self.starts.values().filter_map(|start| start.step)
    }

    pub fn nodes(&self, components: &[Option<u32>]) -> Vec<ServerHello> {
        let wanted = self.nodes.values().filter(|node| components.contains(&node.component));
        wanted.map(|node| node.hello.clone()).collect()
    }

    pub fn has_keepers_of(&self, member: LinkId) -> bool {
        self.orders.range((member.0, 0)..=(member.0, u32::MAX)).next().is_some()
    }

    /// Starts a component's servers if it has none. Gives their step once the first has come, or
    /// `all` have.
    pub fn gather(
        &mut self,
        cx: &mut Context,
        name: &str,
        component: Option<u32>,
        all: bool,
    ) -> Option<u32> {
        let is_awaited = self.starts_of(component).any(Start::is_incomplete);
        let step = self.live(component).and_then(|node| node.hello.keeper.step.as_ref());
        let step = step.map(|&(number, _)| number);
        if step.is_none() && !is_awaited {
            self.launch(cx, name, component, None);
        }
        step.filter(|_| !(all && is_awaited))
    }

    fn live(&self, component: Option<u32>) -> Option<&Node> {
        self.nodes.values().find(|node| node.component == component && node.link.is_some())
    }

    fn starts_of(&self, component: Option<u32>) -> impl Iterator<Item = &Start> {
        self.starts.values().filter(move |start| start.component == component)
    }

    fn launch(
        &mut self,
        cx: &mut Context,
        name: &str,
        component: Option<u32>,
        hosts: Option<Vec<String>>,
    ) {
        self.last_start += 1;
        let expected = hosts.clone().map(BTreeSet::from_iter);
        self.starts.insert(self.last_start, Start { component, expected, step: None });
        cx.act(Action::Launch { start: self.last_start, name: name.into(), component, hosts });
    }

    pub fn join(&mut self, cx: &mut Context, link: LinkId, hello: ServerHello) {
        let host = hello.keeper.host.clone();
        let is_served = self.nodes.get(&host).is_some_and(|node| node.link.is_some());
        let Some(start) = self.starts.get_mut(&hello.keeper.start) else {
            return cx.act(Action::Close(link));
        };
        let (step, list) = hello.keeper.step.clone().unzip();
        let listed = || list.iter().flat_map(|list| node_names(list)).flatten().collect();
        start.expected.get_or_insert_with(listed).remove(&host);
        start.step = step;
        if is_served {
            return cx.act(Action::Close(link));
        }
        cx.tell(link, FromPool::Origin(Box::new(self.origin.clone())));
        for (&id, order) in &mut self.orders {
            order.send(cx, id, &host, link);
        }
        self.hosts.insert(link, host.clone());
        self.nodes.insert(host, Node { component: start.component, hello, link: Some(link) });
    }

    pub fn order(
        &mut self,
        cx: &mut Context,
        member: LinkId,
        (component, hosts): (Option<u32>, Vec<String>),
        assignment: Assignment,
    ) {
        let id = (member.0, assignment.invitation.start);
        let unsent = hosts.iter().cloned().collect();
        let mut order = Order { component, assignment, unsent, running: BTreeSet::new() };
        for host in &hosts {
            if let Some(link) = self.nodes.get(host).and_then(|node| node.link) {
                order.send(cx, id, host, link);
            }
        }
        let is_missing = |host: &&String| !self.starts_of(component).any(|of| of.expects(host));
        let missing: Vec<_> = order.unsent.iter().filter(is_missing).cloned().collect();
        if !missing.is_empty() {
            let has_some = self.live(component).is_some()
                || self.starts_of(component).any(Start::is_incomplete);
            self.launch(cx, STEP_NAME, component, has_some.then_some(missing));
        }
        self.orders.insert(id, order);
    }

    /// A member has gone, so no more keepers are forked for it.
    pub fn withdraw(&mut self, member: LinkId) {
        self.orders.retain(|&(of, _), order| {
            order.unsent.retain(|_| of != member.0);
            !order.is_over()
        });
    }

    pub fn keeper_ended(&mut self, cx: &mut Context, link: LinkId, id: OrderId, complaint: String) {
        if let Some(host) = self.hosts.get(&link).cloned() {
            self.end(cx, id, vec![host], complaint);
        }
    }

    /// A link has closed. If it was a server's, its keepers have died with it.
    pub fn lose(&mut self, cx: &mut Context, link: LinkId) {
        let Some(host) = self.hosts.remove(&link) else { return };
        self.nodes.entry(host.clone()).and_modify(|node| node.link = None);
        let affected = self.orders.iter().filter(|(_, order)| order.running.contains(&host));
        for id in affected.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.end(
                cx,
                id,
                vec![host.clone()],
                format!("the keeper on {host} was killed, or its step was cancelled"),
            );
        }
    }

    /// Fails the orders that wait for servers which will never come. Gives the start's component,
    /// if there are such servers.
    pub fn exited(
        &mut self,
        cx: &mut Context,
        number: u32,
        hosts: Option<Vec<String>>,
        reason: &str,
    ) -> Option<Option<u32>> {
        let mut start = self.starts.remove(&number)?;
        let is_gone = |host: &&String| {
            start.expects(host) && hosts.as_ref().is_none_or(|hosts| hosts.contains(host))
        };
        let own = self.orders.iter().filter(|(_, order)| order.component == start.component);
        let lacking = own.map(|(&id, order)| (id, order.unsent.iter().filter(is_gone).cloned()));
        let lacking: Vec<(_, Vec<_>)> = lacking.map(|(id, hosts)| (id, hosts.collect())).collect();
        let has_failed = match &hosts {
            Some(hosts) => hosts.iter().any(|host| start.expects(host)),
            None => start.is_incomplete(),
        };
        for (id, hosts) in lacking.into_iter().filter(|(_, hosts)| !hosts.is_empty()) {
            self.end(cx, id, hosts, reason.into());
        }
        let component = start.component;
        if let Some(hosts) = hosts {
            start.expected.get_or_insert_default().retain(|host| !hosts.contains(host));
            self.starts.insert(number, start);
        }
        has_failed.then_some(component)
    }

    fn end(&mut self, cx: &mut Context, id: OrderId, hosts: Vec<String>, complaints: String) {
        let Some(order) = self.orders.get_mut(&id) else { return };
        for host in &hosts {
            order.unsent.remove(host);
            order.running.remove(host);
        }
        let is_over = order.is_over();
        if is_over {
            self.orders.remove(&id);
        }
        if is_over || !complaints.is_empty() {
            let (start, hosts) = (id.1, (!is_over).then_some(hosts));
            cx.tell(LinkId(id.0), FromPool::KeepersEnded { start, hosts, complaints });
        }
    }

    /// Ends all servers. Each leaves once its link has closed and its keepers have ended.
    pub fn dismiss(&mut self, cx: &mut Context) {
        self.hosts.drain().for_each(|(link, _)| cx.act(Action::Close(link)));
        self.nodes.clear();
        let starts = std::mem::take(&mut self.starts).into_iter();
        let stepless = starts.filter(|(_, start)| start.step.is_none());
        stepless.for_each(|(number, _)| cx.act(Action::Withdraw(number)));
    }
}

impl Start {
    fn expects(&self, host: &str) -> bool {
        self.expected.as_ref().is_none_or(|hosts| hosts.contains(host))
    }

    fn is_incomplete(&self) -> bool {
        self.expected.as_ref().is_none_or(|hosts| !hosts.is_empty())
    }
}

impl Order {
    fn send(&mut self, cx: &mut Context, id: OrderId, host: &str, server: LinkId) {
        if let Some(host) = self.unsent.take(host) {
            self.running.insert(host);
            cx.tell(server, FromPool::Fork(id, Box::new(self.assignment.clone())));
        }
    }

    fn is_over(&self) -> bool {
        self.unsent.is_empty() && self.running.is_empty()
    }
}
