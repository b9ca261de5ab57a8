//! The pauses between the tries of a request. They have jitter, so that the clients which one
//! outage has cut off do not all come back at the same moment.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Pauses that double from about `min` until they reach `max`, without end.
///
/// For an overall time limit, check a deadline in backon's `when`. That also counts the time that
/// the tries themselves take, which backon's own limits do not.
pub fn exponential(min: Duration, max: Duration) -> ExponentialBuilder {
    // backon's jitter lengthens a pause by up to its own length.
    ExponentialBuilder::new()
        .with_min_delay(min)
        .with_max_delay(min.max(max / 2))
        .with_jitter()
        .without_max_times()
}

/// Pauses for waiting out a restart of the coordinator or a change of leader. They stay short,
/// because a person is waiting.
pub fn during_outage() -> ExponentialBuilder {
    exponential(Duration::from_millis(100), Duration::from_secs(1))
}

/// The pauses of a loop that keeps state between its tries, and so cannot be one call of `retry`.
pub struct Backoff {
    policy: ExponentialBuilder,
    pauses: ExponentialBackoff,
}

impl Backoff {
    pub fn new(policy: ExponentialBuilder) -> Self {
        Self { policy, pauses: policy.build() }
    }

    /// Sleeps for the next pause.
    pub async fn wait(&mut self) {
        if let Some(pause) = self.pauses.next() {
            tokio::time::sleep(pause).await;
        }
    }

    /// Goes back to the shortest pause, after a try that has made progress.
    pub fn reset(&mut self) {
        self.pauses = self.policy.build();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_vary_and_stay_within_their_bounds() {
        let min = Duration::from_millis(100);
        let max = Duration::from_secs(4);
        let pauses: Vec<Duration> = exponential(min, max).build().take(1000).collect();
        assert_eq!(pauses.len(), 1000);
        assert!(pauses.iter().all(|pause| (min..=max).contains(pause)));
        assert!(pauses[0] < pauses[10]);
        assert!(pauses[10..].iter().any(|pause| *pause != pauses[10]));
    }
}
