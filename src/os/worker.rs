//! A thread that does, in order, what an event loop must not wait for.

use super::{guard, signal};
use crossbeam_channel::Sender;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

type Job = Box<dyn FnOnce() + Send>;

/// The thread starts with the first job, and ends when this is dropped and the jobs are done.
pub struct Worker {
    name: &'static str,
    queue: Option<Sender<(usize, Job)>>,
    load: Arc<AtomicUsize>,
    capacity: usize,
}

impl Worker {
    pub fn new(name: &'static str, capacity: usize) -> Self {
        Self { name, queue: None, load: Arc::default(), capacity }
    }

    /// The weight of the jobs that are not done.
    pub fn load(&self) -> usize {
        self.load.load(Ordering::Relaxed)
    }

    /// False if the worker is full, and the job is dropped. If no thread can be had, as near
    /// `ulimit -u`, the job is done here: late is better than lost.
    pub fn submit(&mut self, weight: usize, job: impl FnOnce() + Send + 'static) -> bool {
        if self.load() >= self.capacity {
            return false;
        }
        self.queue = self.queue.take().or_else(|| self.start());
        let Some(queue) = &self.queue else {
            job();
            return true;
        };
        self.load.fetch_add(weight, Ordering::Relaxed);
        queue.send((weight, Box::new(job))).is_ok()
    }

    /// Waits until the jobs so far are done. False if they are not by the deadline.
    pub fn drain(&self, deadline: Option<Instant>) -> bool {
        let Some(queue) = &self.queue else { return true };
        let (done, wait) = crossbeam_channel::bounded(1);
        let _ = queue.send((0, Box::new(move || _ = done.send(()))));
        match deadline {
            Some(deadline) => wait.recv_deadline(deadline).is_ok(),
            None => wait.recv().is_ok(),
        }
    }

    fn start(&self) -> Option<Sender<(usize, Job)>> {
        let (queue, jobs) = crossbeam_channel::unbounded::<(usize, Job)>();
        let load = self.load.clone();
        let work = move || {
            for (weight, job) in jobs {
                guard((), job);
                load.fetch_sub(weight, Ordering::Relaxed);
            }
        };
        signal::spawn_thread(self.name, work).ok().map(|_| queue)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stuck_worker_refuses_what_is_over_its_capacity_and_then_catches_up() {
        let mut worker = Worker::new("test", 3);
        let (release, stuck) = crossbeam_channel::bounded::<()>(0);
        let (record, done) = crossbeam_channel::unbounded();
        assert!(worker.submit(1, move || _ = stuck.recv()));
        let taken = [1, 2, 3].map(|number| {
            let record = record.clone();
            worker.submit(1, move || record.send(number).unwrap())
        });
        assert_eq!(taken, [true, true, false]);
        drop(release);
        assert!(worker.drain(None));
        assert_eq!(done.try_iter().collect::<Vec<_>>(), [1, 2]);
    }
}
