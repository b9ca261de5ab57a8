//! The fence, which keeps an attempt on a lost node from writing beside the attempt that replaces it.
//!
//! An attempt runs under a lease. The heads renew the lease through the agent. When they do not,
//! the init renews the lease itself, by looking in the attempt's shared directories and finding no
//! mark. A new attempt writes that mark, and then waits for longer than a lease. So by the time that
//! the new attempt starts, the old one has either seen the mark and ended, or is frozen.
//!
//! Every time here is an [uptime](crate::uptime).

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, ErrorKind},
    os::{
        fd::AsRawFd,
        unix::{ffi::OsStrExt, fs::OpenOptionsExt},
    },
    path::{Path, PathBuf},
    time::Duration,
};

/// The read-only directory in the container that holds the two files below.
pub const DIRECTORY: &str = "/.remuda/fence";
/// The file that holds the [`Plan`]. An attempt that can write to no shared directory has none.
pub const PLAN: &str = "plan";
/// The file that holds the [`Lease`]. The agent overwrites it at each renewal.
pub const LEASE: &str = "lease";

const MAX_TICK: Duration = Duration::from_secs(1);

// Linux's numbers for what the standard library has no name for.
const O_PATH: i32 = 0o10_000_000;
const ELOOP: i32 = 40;
const ENOKEY: i32 = 126;
const EKEYEXPIRED: i32 = 127;
const EKEYREVOKED: i32 = 128;
const EKEYREJECTED: i32 = 129;

/// What the heads last said about an attempt.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Lease {
    /// The latest time at which the heads are known to have wanted the attempt.
    pub confirmed_at: Option<Duration>,
    pub length: Duration,
}

impl Lease {
    pub const SIZE: usize = 32;

    /// The file is overwritten in place, which needs no disk space. So the content is there twice,
    /// and a reader can tell when it has met half a write.
    pub fn to_bytes(self) -> Vec<u8> {
        let millis = |time: Duration| (time.as_millis() as u64).to_be_bytes();
        [millis(self.confirmed_at.unwrap_or_default()), millis(self.length)].concat().repeat(2)
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let ([confirmed_at, length, copy @ ..], []) = bytes.as_chunks::<8>() else { return None };
        if copy != [*confirmed_at, *length] {
            return None;
        }
        let time = |bytes: &[u8; 8]| Duration::from_millis(u64::from_be_bytes(*bytes));
        let confirmed_at = Some(time(confirmed_at)).filter(|at| !at.is_zero());
        Some(Self { confirmed_at, length: time(length) })
    }
}

/// The result of looking for an attempt's mark.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Look {
    /// Every disk has answered, and none has the mark.
    Clear,
    Marked,
    /// A disk has failed to answer. The other disks cannot speak for it: they may be the node's own,
    /// or too full for a mark, so the silent disk may have the only one.
    Failed,
}

/// Where an attempt looks for its mark.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plan {
    /// The name of the file that says that the attempt is superseded. No other user can guess it.
    pub mark: String,
    pub directories: Vec<PathBuf>,
}

impl Plan {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut words = vec![self.mark.as_bytes()];
        words.extend(self.directories.iter().map(|directory| directory.as_os_str().as_bytes()));
        words.join(&0)
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let mut words = bytes.split(|byte| *byte == 0);
        let mark = str::from_utf8(words.next()?).ok().filter(|mark| !mark.is_empty())?.to_owned();
        let directories = words.map(|word| OsStr::from_bytes(word).into()).collect();
        Some(Self { mark, directories })
    }

    /// Looks in every directory. `refresh` must ask a directory's server for its attributes, which
    /// makes the kernel forget that it has found no mark there before. This blocks, perhaps for ever.
    pub fn look(&self, refresh: impl Fn(&Path) -> io::Result<()>) -> Look {
        let mut look = Look::Clear;
        for directory in &self.directories {
            match self.is_marked(directory, &refresh) {
                Ok(true) => return Look::Marked,
                Ok(false) => {}
                Err(_) => look = Look::Failed,
            }
        }
        look
    }

    fn is_marked(
        &self,
        directory: &Path,
        refresh: impl Fn(&Path) -> io::Result<()>,
    ) -> io::Result<bool> {
        // The absence of the directory may be cached too, and then its parent must be refreshed.
        for ancestor in directory.ancestors() {
            if is_there(refresh(ancestor))? {
                break;
            }
        }
        is_there(self.find_mark(directory))
    }

    fn find_mark(&self, directory: &Path) -> io::Result<()> {
        match directory.join(&self.mark).symlink_metadata() {
            // A mark is made through a handle on its directory, so its whole path can be too long to use.
            Err(error) if error.kind() == ErrorKind::InvalidFilename => {
                let handle = File::options().read(true).custom_flags(O_PATH).open(directory)?;
                let short_path = PathBuf::from(format!("/proc/self/fd/{}", handle.as_raw_fd()));
                short_path.join(&self.mark).symlink_metadata().map(drop)
            }
            found => found.map(drop),
        }
    }
}

/// Whether an error says that a path leads to nothing, as with a loop of links or too long a name.
pub fn leads_nowhere(error: &io::Error) -> bool {
    error.raw_os_error() == Some(ELOOP)
        || matches!(
            error.kind(),
            ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::InvalidFilename
        )
}

/// Tells a disk's answer that the user can reach no such path from the disk's failure to answer.
fn is_there(result: io::Result<()>) -> io::Result<bool> {
    let Err(error) = result else { return Ok(true) };
    // Without a valid Kerberos ticket, the job cannot write to that disk either.
    let lacks_ticket =
        matches!(error.raw_os_error(), Some(ENOKEY | EKEYEXPIRED | EKEYREVOKED | EKEYREJECTED));
    let is_refused =
        matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::StaleNetworkFileHandle);
    if leads_nowhere(&error) || lacks_ticket || is_refused { Ok(false) } else { Err(error) }
}

/// What the init must do with the attempt's processes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Run,
    /// Neither the heads nor the disks have answered for a whole lease.
    Freeze,
    /// The attempt is superseded.
    Kill,
}

/// Decides whether an attempt may run. No I/O, and no clock.
#[derive(Debug, Clone, Copy)]
pub struct Guard {
    length: Duration,
    confirmed_at: Option<Duration>,
    /// When the latest look began.
    looked_at: Option<Duration>,
    /// When the latest look that was clear began. A mark may have come while that look went on.
    clear_at: Option<Duration>,
    is_marked: bool,
}

fn is_recent(time: Option<Duration>, now: Duration, period: Duration) -> bool {
    time.is_some_and(|time| now < time + period)
}

impl Guard {
    pub fn new(now: Duration, lease: Lease) -> Self {
        let mut guard = Self {
            length: lease.length,
            confirmed_at: None,
            looked_at: None,
            clear_at: None,
            is_marked: false,
        };
        guard.on_lease(now, lease);
        guard
    }

    pub fn on_lease(&mut self, now: Duration, lease: Lease) {
        self.length = lease.length;
        // A time in the future comes from another clock, as under a runtime that fakes the uptime.
        if lease.confirmed_at <= Some(now) {
            self.confirmed_at = self.confirmed_at.max(lease.confirmed_at);
        }
    }

    /// How often to ask for the verdict, and whether a look is due.
    pub fn tick(&self) -> Duration {
        (self.length / 8).min(MAX_TICK)
    }

    /// No look is due while the heads answer. The first is due early enough to end within the lease.
    pub fn is_look_due(&self, now: Duration) -> bool {
        !is_recent(self.confirmed_at, now, self.length / 2)
            && !is_recent(self.looked_at, now, self.length / 4)
    }

    pub fn on_look(&mut self, began_at: Duration, look: Look) {
        self.looked_at = Some(began_at);
        match look {
            Look::Clear => self.clear_at = Some(began_at),
            Look::Marked => self.is_marked = true,
            Look::Failed => {}
        }
    }

    pub fn verdict(&self, now: Duration) -> Verdict {
        if self.is_marked {
            Verdict::Kill
        } else if is_recent(self.confirmed_at.max(self.clear_at), now, self.length) {
            Verdict::Run
        } else {
            Verdict::Freeze
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn confirmed(seconds: u64) -> Lease {
        Lease { confirmed_at: Some(at(seconds)), length: at(20) }
    }

    #[test]
    fn an_attempt_is_frozen_only_while_neither_the_heads_nor_the_disks_answer() {
        let mut guard = Guard::new(at(100), confirmed(100));
        assert!(!guard.is_look_due(at(109)) && guard.is_look_due(at(110)));
        guard.on_look(at(110), Look::Clear);
        guard.on_look(at(125), Look::Failed);
        assert_eq!(guard.verdict(at(129)), Verdict::Run);
        assert_eq!(guard.verdict(at(130)), Verdict::Freeze);
        guard.on_lease(at(140), confirmed(139));
        assert_eq!(guard.verdict(at(140)), Verdict::Run);
    }

    #[test]
    fn a_look_that_has_hung_for_a_lease_thaws_nothing() {
        let mut guard = Guard::new(at(100), confirmed(100));
        guard.on_look(at(110), Look::Clear);
        assert_eq!(guard.verdict(at(500)), Verdict::Freeze);
        assert!(guard.is_look_due(at(500)));
        guard.on_look(at(500), Look::Marked);
        guard.on_lease(at(501), confirmed(501));
        assert_eq!(guard.verdict(at(501)), Verdict::Kill);
    }

    #[test]
    fn a_lease_from_the_future_or_from_half_a_write_counts_for_nothing() {
        assert_eq!(Guard::new(at(5), confirmed(100)).verdict(at(5)), Verdict::Freeze);
        let old = confirmed(100).to_bytes();
        let new = confirmed(105).to_bytes();
        assert_eq!(Lease::from_bytes(&new), Some(confirmed(105)));
        assert_eq!(Lease::from_bytes(&[&new[..16], &old[16..]].concat()), None);
        assert_eq!(Lease::from_bytes(&new[..16]), None);
    }

    #[test]
    fn a_missing_directory_is_clear_and_a_failing_one_is_not() {
        let plan = |mark: &str| {
            let directories = vec!["/no/such/directory".into(), "/proc".into()];
            Plan::from_bytes(&Plan { mark: mark.to_owned(), directories }.to_bytes()).unwrap()
        };
        let refresh = |path: &Path| path.metadata().map(drop);
        assert_eq!(plan("no-such-mark").look(refresh), Look::Clear);
        assert_eq!(plan("uptime").look(refresh), Look::Marked);
        assert_eq!(plan("no-such-mark").look(|_| Err(ErrorKind::TimedOut.into())), Look::Failed);
    }

    #[test]
    fn a_path_that_the_job_cannot_use_either_freezes_nothing() {
        let plan = Plan { mark: "no-such-mark".to_owned(), directories: vec!["/proc".into()] };
        let look_with = |number| plan.look(|_| Err(io::Error::from_raw_os_error(number)));
        assert_eq!(look_with(EKEYEXPIRED), Look::Clear);
        assert_eq!(look_with(ELOOP), Look::Clear);
        const EIO: i32 = 5;
        assert_eq!(look_with(EIO), Look::Failed);
    }

    #[test]
    fn a_mark_is_found_even_if_its_whole_path_is_too_long() {
        // This names /proc in 4,093 bytes, and a path may have 4,095.
        let directory = PathBuf::from(format!("/proc{}", "/.".repeat(2044)));
        let look_for = |mark: &str| {
            let plan = Plan { mark: mark.to_owned(), directories: vec![directory.clone()] };
            plan.look(|_| Ok(()))
        };
        assert_eq!(look_for("uptime"), Look::Marked);
        assert_eq!(look_for("no-such-mark"), Look::Clear);
    }
}
