//! Stand-ins for node servers. Each has a real link, and says what a server would, but has no ranks.

use super::Outcome;
use slurm_brood::model::{Exit, Layout, Proc, Protocol};
use slurm_brood::net::{LinkEvent, Links, session::Role};
use slurm_brood::wire::link::{Down, LinkId, Message, Phase, Up};
use slurm_brood::wire::local::HubContact;
use std::net::Ipv4Addr;
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(60);

struct StandIns {
    poll: mio::Poll,
    net: Links,
    /// The ranks of each.
    ranks: Vec<Vec<u32>>,
}

fn link(node: usize) -> LinkId {
    LinkId(2 * node as u64)
}

/// Takes each step at a line of the standard input, and prints a line when that is done.
pub fn run(layout: &Layout, ending: &str) -> Outcome {
    let (ranks, mut orders) = (layout.ranks_by_node(), std::io::stdin().lines());
    let contact = HubContact::from_text(&orders.next().ok_or("no hub")??).ok_or("no contact")?;
    let poll = mio::Poll::new()?;
    let mut all =
        StandIns { net: Links::new(poll.registry(), contact.key, Role::Node)?, poll, ranks };

    // None reads an answer before all have dialled.
    for node in 0..all.ranks.len() {
        all.net.dial(link(node), (Ipv4Addr::LOCALHOST, contact.port).into(), &contact.key);
        all.net.flush();
    }
    for (node, hostname) in layout.names().enumerate() {
        let proc = Proc { world: contact.world, rank: all.ranks[node][0] };
        all.tell(node, Up::Join { proc, port: 1, hostname, orderly: true, cpus: Vec::new() });
    }
    all.wait_for_each(|order| matches!(order, Down::Welcome(_)))?;
    (0..all.ranks.len()).for_each(|node| all.tell(node, Up::Speaks(Protocol::Pmi1)));
    all.net.flush();
    println!("started");

    orders.next();
    if ending == "abort" {
        all.tell(0, Up::Abort { rank: 0, code: Some(1), message: "as the benchmark asks".into() });
        all.wait_for_each(|order| matches!(order, Down::Kill { .. }))?;
        all.leave(Exit::KilledByBrood, Phase::Active);
    } else {
        all.leave(Exit::Code(0), Phase::Finalized);
    }
    println!("ended");
    // To close a link that has unread news would reset it.
    orders.next();
    Ok(())
}

impl StandIns {
    fn tell(&mut self, node: usize, news: Up) {
        self.net.send(link(node), &Message::Up(news));
    }

    /// Fails if the hub closes any link.
    fn wait_for_each(&mut self, is_awaited: impl Fn(&Down) -> bool) -> Outcome {
        let (mut events, mut missing) = (mio::Events::with_capacity(256), self.ranks.len());
        while missing > 0 {
            self.net.flush();
            self.poll.poll(&mut events, Some(PATIENCE))?;
            assert!(!events.is_empty(), "{missing} nodes have had no answer");
            events.iter().for_each(|event| self.net.ready(event));
            for news in self.net.take_news() {
                match news {
                    LinkEvent::Message(_, _, Message::Down(order)) => {
                        missing -= usize::from(is_awaited(&order))
                    }
                    other => return Err(format!("a node was evicted: {other:?}").into()),
                }
            }
        }
        Ok(())
    }

    fn leave(&mut self, exit: Exit, phase: Phase) {
        for (node, ranks) in std::mem::take(&mut self.ranks).into_iter().enumerate() {
            self.tell(node, Up::Settled { epoch: 1 });
            ranks
                .into_iter()
                .for_each(|rank| self.tell(node, Up::Gone { rank, exit, phase, epoch: 1 }));
            self.tell(node, Up::Done);
            self.net.flush();
        }
    }
}
