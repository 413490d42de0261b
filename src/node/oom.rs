//! Which of a world's SIGKILLs were the OOM killer's. The kernel only counts those, for a whole step.

use std::collections::BTreeSet;

pub struct OomKills {
    /// Those in its step before this world began, as a keeper's step holds many worlds.
    earlier: u64,
    /// The slots whose deaths have been put down to one.
    victims: BTreeSet<Option<usize>>,
}

impl OomKills {
    pub fn after(earlier: u64) -> Self {
        Self { earlier, victims: BTreeSet::new() }
    }

    /// Whether the step's `count` explains a SIGKILL in this slot. Each kill explains one slot, whose
    /// death may be heard of more than once.
    pub fn explain(&mut self, slot: Option<usize>, count: u64) -> bool {
        if count > self.earlier + self.victims.len() as u64 {
            self.victims.insert(slot);
        }
        self.victims.contains(&slot)
    }
}

#[test]
fn one_kill_is_not_blamed_for_later_ones() {
    let mut kills = OomKills::after(3);
    assert!(!kills.explain(Some(0), 3));
    assert!(kills.explain(Some(1), 4) && kills.explain(Some(1), 4));
    assert!(!kills.explain(Some(2), 4));
    assert!(kills.explain(Some(3), 5));
}
