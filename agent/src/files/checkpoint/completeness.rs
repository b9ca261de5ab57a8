//! When a state of a checkpoint directory counts as complete. No I/O, and no clock.
//!
//! A state is complete if no file in it is open for writing, and nothing has changed it for
//! [`CHECKPOINT_SETTLE_TIME`]. This file has the two cases that cannot wait so long: a job that writes
//! more often, and an attempt that has ended. docs/guides/files.md states the rules for users.

use std::{path::PathBuf, time::Duration};

use remuda_common::{job::ending::Exit, protocol::agent::CHECKPOINT_SETTLE_TIME};

use super::CheckpointState;

/// A pause must be this many times as long as the writing before it took.
const PAUSE_FACTOR: u32 = 10;
const MIN_PAUSE: Duration = Duration::from_millis(50);
/// A job has a rhythm once it has repeated a burst this often, and for this long.
const RHYTHM_BURSTS: u32 = 3;
const RHYTHM_TIME: Duration = Duration::from_secs(20);
/// The exit codes by which a shell, or the init, says that a signal has killed a process.
const KILLED_BY_SIGNAL: std::ops::RangeInclusive<i32> = 129..=192;
const KILLED_BY_SIGKILL: i32 = 137;

pub(super) struct WrittenFile {
    pub path: PathBuf,
    pub size: u64,
    pub changed: Duration,
    pub inode: u64,
}

/// Which files a burst has written.
#[derive(Debug, Clone, PartialEq, Eq)]
enum Written {
    /// All the files of the checkpoint, of which there are so many. Their names may differ each time.
    All(usize),
    Only(Vec<PathBuf>),
}

/// Files that were written in one go.
#[derive(Debug, Clone)]
pub(super) struct Burst {
    written: Written,
    size: u64,
    ended_at: Duration,
}

impl Burst {
    /// The latest writes, if they were made in one go and the job has clearly paused since.
    pub fn before_pause(files: &[WrittenFile], now: Duration) -> Option<Self> {
        let ended_at = files.iter().map(|file| file.changed).max()?;
        let is_recent = |file: &&WrittenFile| ended_at - file.changed < CHECKPOINT_SETTLE_TIME;
        let recent: Vec<_> = files.iter().filter(is_recent).collect();
        let began_at = recent.iter().map(|file| file.changed).min()?;
        if now.saturating_sub(ended_at) < MIN_PAUSE.max((ended_at - began_at) * PAUSE_FACTOR) {
            return None;
        }
        let written = if recent.len() == files.len() {
            Written::All(files.len())
        } else {
            Written::Only(recent.iter().map(|file| file.path.clone()).collect())
        };
        Some(Self { written, size: recent.iter().map(|file| file.size).sum(), ended_at })
    }
}

/// Recognises a job that rewrites its checkpoint every few seconds, and so never lets it settle. It
/// must not be mistaken for one long write, which goes on to other files or makes a file grow.
#[derive(Default)]
pub(super) struct Rhythm {
    /// The latest burst, and when the first of its kind ended.
    last: Option<(Burst, Duration)>,
    bursts: u32,
}

impl Rhythm {
    /// Takes the burst that a scan has found. Returns whether it is one more of a rhythm.
    pub fn follows(&mut self, burst: &Burst) -> bool {
        let mut began_at = burst.ended_at;
        match &self.last {
            Some((last, first_at)) if last.written == burst.written && burst.size <= last.size => {
                began_at = *first_at;
                self.bursts += u32::from(burst.ended_at != last.ended_at);
            }
            // A counter in a text file grows by a digit now and then, which ends no rhythm.
            Some((last, first_at)) if last.written == burst.written => {
                began_at = *first_at;
                self.bursts = 1;
            }
            _ => self.bursts = 1,
        }
        self.last = Some((burst.clone(), began_at));
        self.bursts >= RHYTHM_BURSTS && burst.ended_at.saturating_sub(began_at) >= RHYTHM_TIME
    }
}

/// What the agent has seen of a checkpoint while its attempt ran. It is kept in memory alone, because
/// after a power cut a file may have its old size and time, and yet not its content.
#[derive(Default, Clone)]
pub(in crate::files) struct Observations {
    /// The last state that was found to be complete.
    pub(super) complete: Option<CheckpointState>,
    /// The state just before the attempt got its stop signal, if no file was open for writing.
    pub(super) before_stop: Option<BeforeStop>,
}

#[derive(Clone)]
pub(super) struct BeforeStop {
    pub state: CheckpointState,
    pub was_complete: bool,
}

impl Observations {
    /// Whether the state that an attempt has left is complete. It has started with `restored`.
    pub fn is_complete_at_end(
        &self,
        exit: &Exit,
        restored: &CheckpointState,
        left: &CheckpointState,
    ) -> bool {
        let last_complete = self.complete.as_ref().unwrap_or(restored);
        if left == last_complete {
            return true;
        }
        match *exit {
            Exit::Finished { code, .. } => !KILLED_BY_SIGNAL.contains(&code),
            Exit::AskedToRequeue | Exit::Interrupted { code: Some(0) } => true,
            Exit::Interrupted { code: Some(code) } if code != KILLED_BY_SIGKILL => {
                let Some(before) = &self.before_stop else { return false };
                // If the checkpoint was at rest when the signal came, the job's handler has written it.
                if before.was_complete {
                    return true;
                }
                // The signal came soon after a write, which may have been one of several.
                let died_writing = *left != before.state && KILLED_BY_SIGNAL.contains(&code);
                !died_writing && left.files.replaces_all_of(&last_complete.files)
            }
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use remuda_common::base::units::Bytes;

    use super::*;
    use crate::files::snapshot::Status;

    /// Files, each with its size and the millisecond at which it was written.
    type Files<'a> = &'a [(&'a str, u64, u64)];

    fn state(files: Files<'_>) -> CheckpointState {
        let mut state = CheckpointState::default();
        for &(name, size, at) in files {
            let at = Duration::from_millis(at);
            let status = Status {
                is_directory: false,
                size,
                on_disk: Bytes(size),
                inode: 0,
                modified: at,
                changed: at,
            };
            state.files.insert(name.as_ref(), &status);
        }
        state
    }

    /// Whether a job has a rhythm after a minute. It is looked at half a second after each second.
    fn has_rhythm(files_at: impl Fn(u64) -> Vec<(String, u64, u64)>) -> bool {
        let mut rhythm = Rhythm::default();
        (100..160).any(|second| {
            let files = files_at(second * 1000).into_iter().map(|(name, size, at)| WrittenFile {
                path: name.into(),
                size,
                changed: Duration::from_millis(at),
                inode: 0,
            });
            let now = Duration::from_millis(second * 1000 + 500);
            Burst::before_pause(&files.collect::<Vec<_>>(), now)
                .is_some_and(|burst| rhythm.follows(&burst))
        })
    }

    #[test]
    fn only_files_that_are_rewritten_in_one_go_are_a_rhythm() {
        let file = |name: &str, size, at| (name.to_owned(), size, at);
        assert!(has_rhythm(|at| vec![file("a", 5, at), file("b", 9, at + 5), file("old", 1, 0)]));
        assert!(has_rhythm(|at| vec![file(&format!("step-{at}"), 5, at)]));

        let grows = |at| vec![file("a", at, at)];
        let is_staggered = |at| vec![file("a", 5, at - 400), file("b", 5, at)];
        let slow_shards = |at: u64| {
            (0..=at / 11_000)
                .map(|shard| file(&format!("shard-{shard}"), 5, shard * 11_000))
                .collect()
        };
        assert!(!has_rhythm(grows));
        assert!(!has_rhythm(is_staggered));
        assert!(!has_rhythm(slow_shards));
    }

    #[test]
    fn what_a_killed_attempt_leaves_counts_only_if_it_was_seen_complete() {
        let old = state(&[("a", 5, 1), ("b", 5, 1)]);
        let half = state(&[("a", 5, 2), ("b", 5, 1)]);
        let new = state(&[("a", 5, 2), ("b", 5, 2)]);
        let unseen = Observations::default();
        for exit in [
            Exit::Finished { code: 137, signal: Some(9) },
            Exit::with_code(139),
            Exit::OutOfMemory { code: 1 },
            Exit::Interrupted { code: Some(137) },
            Exit::Interrupted { code: Some(143) },
            Exit::Interrupted { code: None },
        ] {
            assert!(!unseen.is_complete_at_end(&exit, &old, &new), "{exit:?}");
            let seen = Observations { complete: Some(new.clone()), before_stop: None };
            assert!(seen.is_complete_at_end(&exit, &old, &new), "{exit:?}");
        }
        for exit in [Exit::SUCCESS, Exit::with_code(1), Exit::Interrupted { code: Some(0) }] {
            assert!(unseen.is_complete_at_end(&exit, &old, &new), "{exit:?}");
        }

        let after_signal = |before: &CheckpointState, left| {
            let before_stop = BeforeStop { state: before.clone(), was_complete: *before == old };
            let seen = Observations { complete: None, before_stop: Some(before_stop) };
            seen.is_complete_at_end(&Exit::Interrupted { code: Some(143) }, &old, left)
        };
        assert!(after_signal(&old, &new), "the handler has saved it");
        assert!(after_signal(&new, &new));
        assert!(!after_signal(&half, &half));
        assert!(!after_signal(&half, &new));
    }
}
