//! Helpers for benchmarks: quantiles, fair comparisons, and a process's use of resources.

use std::{fs, time::Duration};

/// The unit of the CPU times in `/proc`.
const TICKS_PER_SECOND: f64 = 100.0;

/// The value that `fraction` of the values are below. `fraction` is at least 0 and less than 1.
pub fn quantile(mut values: Vec<f64>, fraction: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() as f64 * fraction) as usize]
}

pub fn median(values: Vec<f64>) -> f64 {
    quantile(values, 0.5)
}

pub fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

/// Measures each of two sides `turns` times. The sides take turns to go first, so that neither
/// gains from its position, or from a change in the machine's speed.
pub fn interleave<T>(
    sides: &[T; 2],
    turns: usize,
    mut measure: impl FnMut(&T) -> f64,
) -> [Vec<f64>; 2] {
    let mut results = [Vec::new(), Vec::new()];
    for turn in 0..turns {
        for side in [turn % 2, 1 - turn % 2] {
            results[side].push(measure(&sides[side]));
        }
    }
    results
}

/// A size from a process's status file, or `None` if the process has ended.
fn status_mib(pid: u32, key: &str) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(key))?;
    Some(value.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0)
}

/// A process's resident memory, which is 0 if it has ended.
pub fn resident_mib(pid: u32) -> f64 {
    status_mib(pid, "VmRSS:").unwrap_or(0.0)
}

/// A process's peak resident memory, or `None` if it has ended.
pub fn peak_mib(pid: u32) -> Option<f64> {
    status_mib(pid, "VmHWM:")
}

pub fn open_files(pid: u32) -> f64 {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count() as f64
}

/// The CPU time of a process, and of the children that it has reaped.
pub fn cpu_seconds(pid: u32) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let (_, after_name) = stat.rsplit_once(") ").unwrap();
    // These are the fields utime, stime, cutime and cstime.
    let times = after_name.split(' ').skip(11).take(4);
    times.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / TICKS_PER_SECOND
}

/// The ids of a process and of its direct children.
pub fn with_children(pid: u32) -> Vec<u32> {
    let mut pids = vec![pid];
    for thread in fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten() {
        let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
        pids.extend(children.split_whitespace().map(|child| child.parse::<u32>().unwrap()));
    }
    pids
}
