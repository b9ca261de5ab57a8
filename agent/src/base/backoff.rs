//! Delays between retries. Jitter keeps the agents of a cluster from retrying in step after an outage.

use std::time::Duration;

use backon::ExponentialBuilder;
use remuda_client::retry;

/// The longest delay of [`quick`].
pub const MAX_QUICK_DELAY: Duration = Duration::from_millis(500);

/// The delays of retries that a job is waiting for, such as those to the container runtime or the coordinator.
pub fn quick() -> ExponentialBuilder {
    retry::exponential(Duration::from_millis(125), MAX_QUICK_DELAY)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use backon::BackoffBuilder;

    use super::*;

    #[test]
    fn quick_delays_vary_and_never_exceed_their_max() {
        let delays: Vec<_> = quick().build().take(1000).collect();
        assert_eq!(delays.len(), 1000);
        assert!(delays.iter().all(|delay| *delay <= MAX_QUICK_DELAY));
        assert!(delays.iter().collect::<BTreeSet<_>>().len() > 100);
    }
}
