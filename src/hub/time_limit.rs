//! Telling the hub that its job's time is nearly up, for `BROOD_STACKS`.
//!
//! At the limit Slurm signals the ranks itself. Most end at once, and the others need their grace
//! period. So the stacks are read just before.

use crate::engine::hub::Event;
use crate::launch::job::Job;
use crate::os::events::Mailbox;
use crate::os::{self, signal};
use std::io;
use std::time::Duration;

/// How long before the limit the stacks are read, in seconds.
const LEAD: u64 = 5;

/// How often the controller is asked, in seconds, as a limit may be changed. It checks its jobs'
/// limits no more often itself.
const INTERVAL: u64 = 30;

/// Starts a thread, which lasts as long as the process.
pub fn watch(job: u32, hub: Mailbox<Event>) -> io::Result<()> {
    let serve = move || {
        let mut told = None;
        loop {
            let record = Job::by_id(job).map(|job| job.record).ok();
            // A suspension moves the end, and so does a cancel.
            let running = record.filter(|job| !job.suspended && job.ending.is_none());
            let end = running.and_then(|job| job.ends);
            let now = os::micros_since_epoch() / 1_000_000;
            let left = end.filter(|_| end != told).map(|end| end.saturating_sub(now + LEAD));
            if left == Some(0) {
                told = end;
                hub.post(Event::TimeIsShort);
            } else {
                std::thread::sleep(Duration::from_secs(left.unwrap_or(INTERVAL).min(INTERVAL)));
            }
        }
    };
    signal::spawn_thread("brood time", serve).map(drop)
}
