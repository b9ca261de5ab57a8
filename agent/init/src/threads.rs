//! Helpers for threads. The init must not panic, because that would end the job.

use std::{
    io,
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
};

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts a detached thread. Unlike `thread::spawn`, it returns an error if the job has used up
/// its limit on processes.
pub fn in_background(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().spawn(work).map(drop)
}
