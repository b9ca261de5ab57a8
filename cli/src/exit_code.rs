//! The exit codes that have a meaning of their own. A command that follows a job may also exit with the
//! job's code.

pub const SUCCESS: u8 = 0;
pub const FAILURE: u8 = 1;
/// The command or its input was wrong, or not allowed.
pub const USER_ERROR: u8 = 2;
/// The job reached its time limit. `timeout` uses the same code.
pub const TIMED_OUT: u8 = 124;
/// The job failed, and has no exit code of its own.
pub const JOB_FAILED: u8 = 125;
/// As if SIGINT had ended the process.
pub const CANCELLED: u8 = 130;
/// As if SIGPIPE had ended the process.
pub const BROKEN_PIPE: u8 = 141;
/// As if SIGTERM had ended the process.
pub const TERMINATED: u8 = 143;
