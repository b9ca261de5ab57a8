//! Describes an attempt's [fence](remuda_wire::fence) to its agent. No I/O.

use remuda_common::{base::secrets::Secret, protocol::agent::Fence};
use remuda_scheduler::{Attempt, FenceId, Job, State};
use ring::hmac;

use crate::config::Limits;

const MARK_PREFIX: &str = ".remuda-superseded";
const MARK_SIGNATURE_BYTES: usize = 12;

/// A mark's name is a secret of its attempt until the mark is written. So no other user can write
/// the mark, or take its name first. The file's owner would be no proof: some servers map owners, and
/// anyone who can write to a directory can rename the user's files in it.
fn mark(key: &hmac::Key, id: FenceId) -> Secret {
    let FenceId { attempt, placed_at } = id;
    let signature = hmac::sign(key, format!("{attempt} {placed_at}").as_bytes());
    let signature = hex::encode(&signature.as_ref()[..MARK_SIGNATURE_BYTES]);
    Secret(format!("{MARK_PREFIX}-{attempt}-{signature}"))
}

pub(crate) fn of_attempt(
    limits: &Limits,
    mark_key: u64,
    state: &State,
    job: &Job,
    attempt: &Attempt,
) -> Fence {
    let key = hmac::Key::new(hmac::HMAC_SHA256, &mark_key.to_be_bytes());
    let lease = limits.suspect_after;
    Fence {
        mark: mark(&key, attempt.fence_id()),
        supersedes: state
            .superseded_by(job, attempt)
            .into_iter()
            .map(|id| mark(&key, id))
            .collect(),
        lease,
        // Half a lease more is for an init that is slow to act. And a leader that has been replaced
        // renews leases until its next write, which comes within a third of its own lease.
        wait: lease + lease.share(1, 2) + limits.lease.share(1, 3),
    }
}
