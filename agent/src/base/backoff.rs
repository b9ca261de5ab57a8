//! Delays between retries. Jitter keeps the agents of a cluster from retrying in step after an outage.

use std::time::Duration;

use backon::ExponentialBuilder;

/// The longest delay of [`quick`].
pub const MAX_QUICK_DELAY: Duration = Duration::from_millis(500);

/// Endless delays that double from about `first`, and never exceed `max`.
pub fn endless(first: Duration, max: Duration) -> ExponentialBuilder {
    // backon adds up to 100% of jitter after it has applied its cap.
    ExponentialBuilder::new()
        .with_min_delay(first)
        .with_max_delay(max / 2)
        .with_jitter()
        .without_max_times()
}

/// For retries that a job is waiting for, such as those to the container runtime or the coordinator.
pub fn quick() -> ExponentialBuilder {
    endless(Duration::from_millis(125), MAX_QUICK_DELAY)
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
