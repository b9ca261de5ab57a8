//! When a state of a checkpoint directory counts as complete. No I/O, and no clock.
//!
//! A state is complete if no file in it is open for writing, and nothing has changed it for
//! [`CHECKPOINT_SETTLE_TIME`]. This file has the two cases that cannot wait so long: a job that writes
//! more often, and an attempt that has ended. docs/guides/files.md states the rules for users.

use std::{path::PathBuf, time::Duration};

use remuda_common::{job::ending::Exit, protocol::agent::CHECKPOINT_SETTLE_TIME};

use super::{
    CheckpointState,
    evidence::{self, Entry},
};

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
    /// Whether the state `left`, which consists of `entries`, is complete. The attempt has started
    /// with `restored`.
    pub fn is_complete_at_end(
        &self,
        exit: &Exit,
        restored: &CheckpointState,
        left: &CheckpointState,
        entries: &[Entry],
    ) -> bool {
        let last_complete = self.complete.as_ref().unwrap_or(restored);
        if left == last_complete {
            return true;
        }
        match *exit {
            Exit::Finished { code: 0, .. }
            | Exit::AskedToRequeue
            | Exit::Interrupted { code: Some(0) } => true,
            Exit::Finished { code, .. } if !KILLED_BY_SIGNAL.contains(&code) => {
                evidence::is_whole(last_complete, left, entries)
            }
            Exit::Interrupted { code: Some(code) } if code != KILLED_BY_SIGKILL => {
                let Some(before) = &self.before_stop else { return false };
                // A launcher may kill a worker that is slow to save, well within the grace period.
                if evidence::has_truncated_file(last_complete, entries) {
                    return false;
                }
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

    const LARGE: u64 = 1_000_000;

    /// An entry that was written at one millisecond, and renamed at a later one, if any. The name of a
    /// directory ends with a slash.
    fn entry(name: &str, size: u64, written_at: u64, changed_at: u64) -> Entry {
        let status = Status {
            is_directory: name.ends_with('/'),
            size,
            on_disk: Bytes(size),
            inode: 0,
            modified: Duration::from_millis(written_at),
            changed: Duration::from_millis(changed_at),
        };
        Entry {
            path: name.into(),
            status,
            renamed_at: (changed_at > written_at).then_some(status.changed),
        }
    }

    fn written(files: Files<'_>) -> Vec<Entry> {
        files.iter().map(|&(name, size, at)| entry(name, size, at, at)).collect()
    }

    fn state(entries: &[Entry]) -> CheckpointState {
        let mut state = CheckpointState::default();
        for entry in entries {
            state.insert(&entry.path, &entry.status);
        }
        state
    }

    fn counts(seen: &Observations, exit: &Exit, restored: &[Entry], left: &[Entry]) -> bool {
        seen.is_complete_at_end(exit, &state(restored), &state(left), left)
    }

    fn counts_after_failure(restored: Files<'_>, left: &[Entry]) -> bool {
        counts(&Observations::default(), &Exit::with_code(1), &written(restored), left)
    }

    /// Whether `left` counts after a stop signal, which has found the checkpoint as `before`.
    fn counts_after_signal(restored: &[Entry], before: &[Entry], left: &[Entry]) -> bool {
        let was_complete = state(before) == state(restored);
        let before_stop = BeforeStop { state: state(before), was_complete };
        let seen = Observations { complete: None, before_stop: Some(before_stop) };
        counts(&seen, &Exit::Interrupted { code: Some(143) }, restored, left)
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
        let old = written(&[("a", 5, 1), ("b", 5, 1)]);
        let half = written(&[("a", 5, 2), ("b", 5, 1)]);
        let new = written(&[("a", 5, 2), ("b", 5, 2)]);
        let unseen = Observations::default();
        for exit in [
            Exit::Finished { code: 137, signal: Some(9) },
            Exit::with_code(139),
            Exit::OutOfMemory { code: 1 },
            Exit::Interrupted { code: Some(137) },
            Exit::Interrupted { code: Some(143) },
            Exit::Interrupted { code: None },
        ] {
            assert!(!counts(&unseen, &exit, &old, &new), "{exit:?}");
            let seen = Observations { complete: Some(state(&new)), before_stop: None };
            assert!(counts(&seen, &exit, &old, &new), "{exit:?}");
        }
        for exit in [Exit::SUCCESS, Exit::Interrupted { code: Some(0) }] {
            assert!(counts(&unseen, &exit, &old, &half), "{exit:?}");
        }

        assert!(counts_after_signal(&old, &old, &new), "the handler has saved it");
        assert!(counts_after_signal(&old, &new, &new));
        assert!(!counts_after_signal(&old, &half, &half));
        assert!(!counts_after_signal(&old, &half, &new));
    }

    #[test]
    fn a_save_that_was_cut_short_after_a_stop_signal_does_not_count() {
        let old = written(&[("model", LARGE, 1)]);
        assert!(counts_after_signal(&old, &old, &written(&[("model", LARGE - 64, 2)])));
        assert!(counts_after_signal(&old, &old, &[entry("model", LARGE / 2, 2, 3)]));
        assert!(!counts_after_signal(&old, &old, &written(&[("model", LARGE / 2, 2)])));
    }

    #[test]
    fn a_torn_save_of_a_command_that_has_failed_does_not_count() {
        let old: Files<'_> = &[("model", LARGE, 1), ("step", 2, 1)];
        let cases: [(&str, Files<'_>, Files<'_>); 7] = [
            ("a file is short", old, &[("model", LARGE / 2, 2), ("step", 2, 2)]),
            ("a file is barely begun", old, &[("model", 100, 2), ("step", 2, 2)]),
            ("a file is still old", old, &[("model", LARGE, 2), ("step", 2, 1)]),
            ("a file is missing", old, &[("model", LARGE, 2)]),
            ("a file is added", old, &[("model", LARGE, 1), ("step", 2, 1), ("next", 9, 2)]),
            ("nothing shows the first save's size", &[], &[("model", LARGE, 2)]),
            ("the disk was full", &[], &[("step", 0, 2)]),
        ];
        for (case, restored, left) in cases {
            assert!(!counts_after_failure(restored, &written(left)), "{case}");
        }
        let one_of_two_renamed = [entry("model", LARGE, 2, 3), entry("step", 2, 1, 1)];
        assert!(!counts_after_failure(old, &one_of_two_renamed));
        let written_after_rename = [entry("2/", 0, 2, 3), entry("2/model", LARGE, 4, 4)];
        assert!(!counts_after_failure(&[], &written_after_rename));
    }

    #[test]
    fn a_whole_save_of_a_command_that_has_failed_counts() {
        let old: Files<'_> = &[("model-9", LARGE, 1), ("step", 1, 1)];
        assert!(counts_after_failure(old, &written(&[("model-10", LARGE, 2), ("step", 2, 2)])));
        assert!(counts_after_failure(&[], &written(&[("step", 1, 2)])));
        assert!(counts_after_failure(&[], &[entry("model", LARGE, 2, 3)]));

        let mut with_renamed_directory = written(old);
        with_renamed_directory.push(entry("10/", 0, 2, 3));
        with_renamed_directory.extend(written(&[("10/a", LARGE * 2, 2), ("10/b", 0, 2)]));
        assert!(counts_after_failure(old, &with_renamed_directory));
    }
}
