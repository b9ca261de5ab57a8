//! The time since the machine booted. It is the same in every process and container, it counts
//! the time that the machine is suspended, and no change of the date moves it.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    time::{Duration, Instant},
};

/// Reads the uptime, to a hundredth of a second.
pub struct Uptime {
    file: File,
    first_reading: Duration,
    opened: Instant,
}

fn read(file: &File) -> io::Result<Duration> {
    let mut buffer = [0; 64];
    let length = file.read_at(&mut buffer, 0)?;
    let text = String::from_utf8_lossy(&buffer[..length]);
    let seconds = text.split(' ').next().and_then(|word| word.parse().ok());
    let uptime = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    uptime.ok_or_else(|| io::Error::other("/proc/uptime holds no time"))
}

impl Uptime {
    pub fn open() -> io::Result<Self> {
        let file = File::open("/proc/uptime")?;
        Ok(Self { first_reading: read(&file)?, opened: Instant::now(), file })
    }

    /// If the kernel is too short of memory to answer, the monotonic clock stands in.
    pub fn now(&self) -> Duration {
        read(&self.file).unwrap_or_else(|_| self.first_reading + self.opened.elapsed())
    }
}
