//! How far each `remuda run` has read its job's logs.
//!
//! The store may drop a part of a log, so a node keeps whatever `run` has not read yet, and the task
//! waits when its buffer is full. This is in memory alone. After a restart, every `run` has
//! [`GRACE`] to come back.

use std::{collections::BTreeMap, future::pending, sync::Mutex, time::Duration};

use remuda_client::lock;
use remuda_common::{
    api::logs::TASKS_FOLLOWED_AT_ONCE,
    base::ids::{AttemptId, JobId},
};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

/// A `run` that has had no connection for this long is taken to be gone.
const GRACE: Duration = Duration::from_secs(60);

/// What is known of one job's reader.
struct Progress {
    connections: usize,
    last_connected: Instant,
    /// For each task, the number of the attempt that is being read and the offset in its log.
    positions: BTreeMap<u32, (u32, u64)>,
}

impl Progress {
    /// When the reader is taken to be gone, unless it connects.
    fn gone_at(&self) -> Option<Instant> {
        (self.connections == 0).then(|| self.last_connected + GRACE)
    }

    fn is_gone(&self) -> bool {
        self.gone_at().is_some_and(|at| at <= Instant::now())
    }
}

/// The readers of the jobs that are followed.
#[derive(Default)]
pub(crate) struct Followers(Mutex<BTreeMap<JobId, watch::Sender<Progress>>>);

impl Followers {
    fn of(&self, job: JobId) -> watch::Sender<Progress> {
        let mut jobs = lock(&self.0);
        if let Some(progress) = jobs.get(&job) {
            return progress.clone();
        }
        jobs.retain(|_, progress| progress.receiver_count() > 0 || !progress.borrow().is_gone());
        let progress = watch::Sender::new(Progress {
            connections: 0,
            last_connected: Instant::now(),
            positions: BTreeMap::new(),
        });
        jobs.insert(job, progress.clone());
        progress
    }

    pub fn connect(&self, job: JobId, task: u32) -> Connection {
        let progress = self.of(job);
        progress.send_modify(|progress| progress.connections += 1);
        Connection { progress, task }
    }

    pub fn watch(&self, attempt: AttemptId) -> Follower {
        Follower { progress: self.of(attempt.job).subscribe(), attempt }
    }
}

/// One open request of `run` for a task's log.
pub(crate) struct Connection {
    progress: watch::Sender<Progress>,
    task: u32,
}

impl Connection {
    /// Records that `run` has been sent everything before this offset in this attempt's log.
    pub fn advance(&self, attempt: u32, offset: u64) {
        self.progress.send_if_modified(|progress| {
            progress.positions.insert(self.task, (attempt, offset)) != Some((attempt, offset))
        });
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.progress.send_modify(|progress| {
            progress.connections -= 1;
            progress.last_connected = Instant::now();
        });
    }
}

/// Watches how far `run` has read one attempt's log.
#[derive(Clone)]
pub(crate) struct Follower {
    progress: watch::Receiver<Progress>,
    attempt: AttemptId,
}

impl Follower {
    /// The offset from which `run` still needs the log, or `None` if it needs no more of it.
    pub fn needs_from(&mut self) -> Option<u64> {
        let progress = self.progress.borrow_and_update();
        if progress.is_gone() {
            return None;
        }
        match progress.positions.get(&self.attempt.task) {
            Some(&(number, _)) if number > self.attempt.number => None,
            Some(&(number, offset)) if number == self.attempt.number => Some(offset),
            _ => Some(0),
        }
    }

    /// Like [`Self::needs_from`], but `None` for a task whose turn to be read has not come. Such a task
    /// must not wait for `run`: the tasks that `run` reads may be waiting for it, or for its GPUs.
    pub fn holds_back_from(&mut self) -> Option<u64> {
        let offset = self.needs_from()?;
        let positions = &self.progress.borrow().positions;
        // Until `run` has asked for as many logs as it reads at once, this one may be among them.
        let has_turn =
            positions.contains_key(&self.attempt.task) || positions.len() < TASKS_FOLLOWED_AT_ONCE;
        has_turn.then_some(offset)
    }

    pub fn is_connected(&self) -> bool {
        self.progress.borrow().connections > 0
    }

    /// Waits until [`Self::needs_from`] may have another answer.
    pub async fn changed(&mut self) {
        let gone_at = self.progress.borrow().gone_at().filter(|at| *at > Instant::now());
        tokio::select! {
            Ok(()) = self.progress.changed() => {}
            () = sleep_until(gone_at.unwrap_or_else(Instant::now)), if gone_at.is_some() => {}
            else => pending().await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_log_is_kept_for_a_slow_reader_and_not_for_one_that_has_gone() {
        let followers = Followers::default();
        let attempt = AttemptId { job: JobId(1), task: 3, number: 2 };
        let mut follower = followers.watch(attempt);
        assert_eq!(follower.needs_from(), Some(0));

        let connection = followers.connect(attempt.job, attempt.task);
        connection.advance(1, 500);
        assert_eq!(follower.needs_from(), Some(0), "it is still at an earlier attempt");
        connection.advance(2, 70);
        tokio::time::sleep(GRACE * 10).await;
        assert_eq!(follower.needs_from(), Some(70));

        drop(connection);
        assert_eq!(follower.needs_from(), Some(70));
        follower.changed().await;
        assert_eq!(follower.needs_from(), None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_task_waits_for_the_reader_only_once_it_has_its_turn() {
        let followers = Followers::default();
        let job = JobId(1);
        let mut follower = followers.watch(AttemptId { job, task: 200, number: 1 });
        assert_eq!(follower.holds_back_from(), Some(0), "the reader has yet to choose its tasks");

        let read = |task| {
            let connection = followers.connect(job, task);
            connection.advance(1, 0);
            connection
        };
        let _first_tasks: Vec<_> = (0..TASKS_FOLLOWED_AT_ONCE as u32).map(read).collect();
        assert_eq!(follower.holds_back_from(), None);
        assert_eq!(follower.needs_from(), Some(0), "the node keeps the finished log");

        let _its_turn = read(200);
        assert_eq!(follower.holds_back_from(), Some(0));
    }
}
