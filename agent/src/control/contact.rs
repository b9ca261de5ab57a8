//! When the heads last confirmed the node's desired set. No I/O, and no clock.

use std::time::Duration;

use remuda_common::{
    base::time::Timestamp,
    protocol::agent::{Generation, LeaseRenewal},
};
use remuda_wire::fence::Lease;

/// Turns the leader's renewals into a lease for the attempts of the desired set.
#[derive(Default)]
pub struct Contact {
    accepted: Option<LeaseRenewal>,
    /// A renewal that may have overtaken its desired set.
    pending: Option<LeaseRenewal>,
}

impl Contact {
    pub fn on_renewal(&mut self, renewal: LeaseRenewal) {
        self.pending = Some(renewal);
    }

    /// Returns the lease of the attempts in the desired set of this generation.
    ///
    /// A renewal counts only once the agent has the set that it names. An older set may hold an
    /// attempt that has been given up, and a renewal of another term may be a replaced leader's.
    pub fn lease(&mut self, desired: Option<Generation>) -> Option<Lease> {
        let is_usable = |renewal: &mut LeaseRenewal| {
            desired.is_some_and(|desired| {
                desired.term == renewal.generation.term && desired >= renewal.generation
            })
        };
        if let Some(mut renewal) = self.pending.take_if(is_usable)
            && self.accepted.as_ref().is_none_or(|known| known.asked_at_ms <= renewal.asked_at_ms)
        {
            // A leader that is unsure of the time sends none, and is about to ask the nodes for it.
            let asked_at = Duration::from_millis(renewal.asked_at_ms);
            renewal.time = renewal.time.or(self.cluster_time(asked_at));
            self.accepted = Some(renewal);
        }
        let accepted = self.accepted.as_ref()?;
        let confirmed_at = Some(Duration::from_millis(accepted.asked_at_ms));
        Some(Lease { confirmed_at, length: accepted.lease.duration() })
    }

    /// The latest time that a leader has sent, advanced to this uptime.
    pub fn cluster_time(&self, uptime: Duration) -> Option<Timestamp> {
        let accepted = self.accepted.as_ref()?;
        Some(accepted.time? + uptime.saturating_sub(Duration::from_millis(accepted.asked_at_ms)))
    }
}

#[cfg(test)]
mod tests {
    use remuda_common::{base::units::Seconds, protocol::telemetry::AgentId};

    use super::*;

    #[test]
    fn a_renewal_counts_only_with_its_own_desired_set() {
        let generation = |sequence, term| Generation { incarnation: 1, sequence, term };
        let renewal = |generation, asked_at_ms| LeaseRenewal {
            agent: AgentId { boot: String::new(), run: String::new() },
            generation,
            asked_at_ms,
            lease: Seconds(20),
            time: None,
        };
        let confirmed_at = |contact: &mut Contact, desired| {
            Some(contact.lease(Some(desired))?.confirmed_at?.as_millis())
        };
        let mut contact = Contact::default();
        contact.on_renewal(renewal(generation(7, 1), 100));
        assert_eq!(confirmed_at(&mut contact, generation(6, 1)), None);
        assert_eq!(confirmed_at(&mut contact, generation(7, 1)), Some(100));

        contact.on_renewal(renewal(generation(7, 1), 200));
        assert_eq!(confirmed_at(&mut contact, generation(9, 2)), Some(100), "a replaced leader's");
        contact.on_renewal(renewal(generation(9, 2), 50));
        assert_eq!(confirmed_at(&mut contact, generation(9, 2)), Some(100), "a late one");

        let time = Timestamp::from_millis(5000);
        contact.on_renewal(LeaseRenewal { time: Some(time), ..renewal(generation(9, 2), 1000) });
        assert_eq!(confirmed_at(&mut contact, generation(9, 2)), Some(1000));
        contact.on_renewal(renewal(generation(10, 3), 2000));
        assert_eq!(confirmed_at(&mut contact, generation(10, 3)), Some(2000));
        assert_eq!(contact.cluster_time(Duration::from_secs(4)), Some(time + Seconds(3)));
    }
}
