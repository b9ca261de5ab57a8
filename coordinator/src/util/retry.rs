//! The backoff of the coordinator's retries.
//!
//! The journal and the standby keep fixed delays of their own, because the fault simulation runs
//! them and must be repeatable.

use std::time::Duration;

use backon::ExponentialBuilder;

/// Endless delays with jitter. They double from an eighth of `max_delay`, and never exceed it.
pub(crate) fn backoff(max_delay: Duration) -> ExponentialBuilder {
    remuda_client::retry::exponential(max_delay / 8, max_delay)
}

#[cfg(test)]
mod tests {
    use backon::BackoffBuilder;

    use super::*;

    #[test]
    fn delays_grow_and_never_end_or_exceed_the_maximum() {
        let max_delay = Duration::from_millis(500);
        let delays: Vec<_> = backoff(max_delay).build().take(1000).collect();
        assert_eq!(delays.len(), 1000);
        assert!(delays[0] <= max_delay / 4);
        assert!(delays[2..].iter().all(|delay| (max_delay / 2..=max_delay).contains(delay)));
    }
}
