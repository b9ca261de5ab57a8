//! Turns what the coordinator wants and what is observed into actions. No I/O, and no clock.

use std::collections::{BTreeMap, BTreeSet};

use remuda_common::{
    base::{
        ids::{AttemptId, JobId},
        time::Timestamp,
        units::Gpus,
    },
    protocol::agent::{Assignment, DesiredSet, Generation, Observed, Progress, StopOrder},
};

use crate::attempt::order::Order;

/// Results carry error texts, so a report takes only this many. The rest follow once the coordinator
/// has journalled these.
const MAX_ENDINGS_PER_REPORT: usize = 32;

/// What the agent must do next.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Action {
    /// Take charge of an attempt: adopt its container if there is one, and else start it.
    Supervise(Assignment),
    Order(AttemptId, Order),
}

/// An attempt that has a supervisor.
struct Tracked {
    assignment: Assignment,
    observed: Observed,
    order: Order,
}

impl Tracked {
    fn has_ended(&self) -> bool {
        matches!(self.observed, Observed::Ended(_))
    }

    fn holds_resources(&self) -> bool {
        !matches!(self.observed, Observed::Ended(_) | Observed::Saving { release: Some(_), .. })
    }
}

/// Compares the coordinator's latest desired set with the attempts on the node.
#[derive(Default)]
pub struct Reconciler {
    generation: Option<Generation>,
    desired: BTreeMap<AttemptId, Assignment>,
    tracked: BTreeMap<AttemptId, Tracked>,
    /// The attempts of the latest survey that have no supervisor yet.
    found: Vec<Assignment>,
    /// Until one survey has succeeded, any GPU may be in use.
    surveyed: bool,
    survey_has_failed: bool,
    /// The strays that the coordinator wants stopped.
    unwanted: Vec<AttemptId>,
}

impl Reconciler {
    pub fn generation(&self) -> Option<Generation> {
        self.generation
    }

    /// Takes in a desired set, unless a newer one has already come.
    pub fn desire(&mut self, set: DesiredSet) {
        if Some(set.generation) < self.generation {
            return;
        }
        let incarnation = set.generation.incarnation;
        self.generation = Some(set.generation);
        self.unwanted = set.unwanted;
        self.desired.clear();
        for wanted in set.attempts {
            if let Some(tracked) = self.tracked.get_mut(&wanted.id) {
                tracked.assignment.incarnation = incarnation;
            }
            self.desired.insert(wanted.id, Assignment { incarnation, ..wanted });
        }
    }

    /// Takes in what is on the node, according to the containers' labels and the attempts' directories.
    pub fn survey(&mut self, found: Vec<Assignment>) {
        self.found = found;
        self.surveyed = true;
    }

    /// Records a failed survey. Until one succeeds, new attempts get supervisors that only give them back.
    pub fn fail_survey(&mut self) {
        self.survey_has_failed = true;
    }

    pub fn observe(&mut self, id: AttemptId, observed: Observed) {
        if let Some(tracked) = self.tracked.get_mut(&id) {
            tracked.observed = observed;
        }
    }

    pub fn removed(&mut self, id: AttemptId) {
        self.tracked.remove(&id);
    }

    /// Whether both the desired set and the contents of the node are known.
    pub fn is_informed(&self) -> bool {
        self.surveyed && self.generation.is_some()
    }

    /// The live attempts that began after the backup from which the coordinator has been restored. It
    /// does not know them, but they may be weeks of work, so they run on.
    pub fn strays(&self) -> impl Iterator<Item = &Assignment> {
        let incarnation = self.generation.map_or(0, |generation| generation.incarnation);
        let live = self
            .tracked
            .values()
            .filter(|tracked| !tracked.has_ended())
            .map(|tracked| &tracked.assignment);
        live.filter(move |assignment| assignment.incarnation < incarnation)
    }

    /// Returns the actions that are due, and assumes that they are carried out.
    pub fn plan(&mut self) -> Vec<Action> {
        if self.generation.is_none() || !(self.surveyed || self.survey_has_failed) {
            return Vec::new();
        }
        let mut actions = self.adopt_found();
        actions.extend(self.supervise_desired());
        actions.extend(self.update_orders());
        actions
    }

    fn adopt_found(&mut self) -> Vec<Action> {
        let mut actions = Vec::new();
        for found in std::mem::take(&mut self.found) {
            // A wanted attempt that is found with no GPUs may be only a directory, so it waits its
            // turn like a new one.
            let wanted = self.desired.get(&found.id);
            if wanted.is_none() || !found.gpus.is_empty() {
                actions.extend(self.track(wanted.cloned().unwrap_or(found)));
            }
        }
        actions
    }

    fn supervise_desired(&mut self) -> Vec<Action> {
        let untracked = self.desired.values().filter(|new| !self.tracked.contains_key(&new.id));
        let untracked: Vec<_> = untracked.cloned().collect();
        let mut actions = Vec::new();
        for wanted in untracked {
            let is_due = if self.surveyed {
                wanted.started
                    || wanted.stop.is_some()
                    || (wanted.may_start && self.has_room_for(&wanted))
            } else {
                !wanted.started
            };
            if is_due {
                actions.extend(self.track(wanted));
            }
        }
        actions
    }

    fn update_orders(&mut self) -> Vec<Action> {
        let spared: BTreeSet<_> =
            self.strays().map(|stray| stray.id).filter(|id| !self.unwanted.contains(id)).collect();
        let mut actions = Vec::new();
        for (id, tracked) in &mut self.tracked {
            // An exited container stays until the coordinator has journalled its result.
            let order = match self.desired.get(id) {
                None if tracked.has_ended() => Order::Remove,
                None if spared.contains(id) => Order::Run,
                None => Order::Stop(StopOrder::PLAIN),
                Some(Assignment { stop: Some(stop), .. }) => Order::Stop(*stop),
                Some(wanted) if wanted.warn => Order::Warn,
                Some(_) => Order::Run,
            };
            if order.supersedes(tracked.order) {
                tracked.order = order;
                actions.push(Action::Order(*id, order));
            }
        }
        actions
    }

    fn track(&mut self, assignment: Assignment) -> Option<Action> {
        if self.tracked.contains_key(&assignment.id) {
            return None;
        }
        let observed = Observed::Preparing(Progress::Starting);
        let tracked = Tracked { assignment: assignment.clone(), observed, order: Order::Run };
        self.tracked.insert(assignment.id, tracked);
        Some(Action::Supervise(assignment))
    }

    /// Whether an attempt's GPUs have room for it. The attempt that it follows does not count, because
    /// its supervisor waits for that one once everything else is prepared.
    fn has_room_for(&self, wanted: &Assignment) -> bool {
        let followed = wanted.follows.map(|handover| handover.from);
        let others = self
            .tracked
            .values()
            .filter(|other| other.holds_resources())
            .map(|other| &other.assignment);
        wanted.gpus.iter().all(|gpu| {
            let holders = others
                .clone()
                .filter(|other| Some(other.id) != followed && other.gpus.contains(gpu));
            holders.map(|other| other.gpu_share).chain([wanted.gpu_share]).sum::<Gpus>()
                <= Gpus::whole(1)
        })
    }

    /// The running attempts, each with the time of its start.
    pub fn running(&self) -> impl Iterator<Item = (&Assignment, Timestamp)> {
        self.tracked.values().filter_map(|tracked| match tracked.observed {
            Observed::Running { since } => Some((&tracked.assignment, since)),
            _ => None,
        })
    }

    /// The attempts of the latest desired set.
    pub fn desired_attempts(&self) -> BTreeSet<AttemptId> {
        self.desired.keys().copied().collect()
    }

    /// The supervised attempts that have neither ended nor released their resources.
    pub fn live_attempts(&self) -> BTreeSet<AttemptId> {
        self.tracked
            .iter()
            .filter(|(_, tracked)| tracked.holds_resources())
            .map(|(id, _)| *id)
            .collect()
    }

    /// The jobs that have a task here, or are about to. None until that is known.
    pub fn jobs(&self) -> Option<BTreeSet<JobId>> {
        let attempts = self.desired.keys().copied().chain(self.live_attempts());
        self.is_informed().then(|| attempts.map(|id| id.job).collect())
    }

    /// The state of each desired attempt, with those that have ended first.
    pub fn report(&self) -> Vec<(AttemptId, Observed)> {
        let waiting =
            if self.surveyed { Progress::WaitingForGpus } else { Progress::WaitingForDocker };
        let all = self.desired.iter().map(|(id, wanted)| match self.tracked.get(id) {
            Some(tracked) => (*id, tracked.observed.clone()),
            None if !wanted.may_start => (*id, Observed::Preparing(Progress::Throttled)),
            None => (*id, Observed::Preparing(waiting.clone())),
        });
        let (mut ended, live): (Vec<_>, Vec<_>) =
            all.partition(|(_, observed)| matches!(observed, Observed::Ended(_)));
        ended.truncate(MAX_ENDINGS_PER_REPORT);
        [ended, live].concat()
    }
}

#[cfg(test)]
mod tests {
    use remuda_common::{
        base::units::Seconds,
        job::ending::Exit,
        protocol::{agent::Ended, telemetry::AgentId},
    };

    use super::*;

    fn attempt(job: u64, gpu: &str) -> Assignment {
        let id = format!("{job}-0-1").parse().unwrap();
        let gpus = vec![gpu.parse().unwrap()];
        Assignment {
            id,
            gpus,
            gpu_share: Gpus::whole(1),
            gpu_memory_limit: None,
            has_predicted_memory: false,
            is_colocated: false,
            user: None,
            may_start: true,
            follows: None,
            started: false,
            warn: false,
            stop: None,
            grace: Seconds(30),
            incarnation: 1,
        }
    }

    fn set(sequence: u64, attempts: &[&Assignment]) -> DesiredSet {
        DesiredSet {
            cluster: "c".parse().unwrap(),
            agent: AgentId { boot: String::new(), run: String::new() },
            generation: Generation { incarnation: 1, sequence, term: 1 },
            attempts: attempts.iter().copied().cloned().collect(),
            last_journaled_incident: 0,
            shared: Vec::new(),
            unwanted: Vec::new(),
            roster: 0,
        }
    }

    fn exited() -> Observed {
        Observed::Ended(Ended::without_running(Exit::SUCCESS))
    }

    #[test]
    fn repeated_and_late_sets_start_nothing_twice() {
        let mut node = Reconciler::default();
        let job = attempt(1, "g0");
        node.desire(set(5, &[&job]));
        assert_eq!(node.plan(), [], "nothing starts before Docker has been asked");
        node.survey(Vec::new());
        assert_eq!(node.plan(), [Action::Supervise(job.clone())]);

        node.observe(job.id, exited());
        node.desire(set(5, &[&job]));
        assert_eq!(node.plan(), [], "the result stays until it is acknowledged");
        node.desire(set(6, &[]));
        assert_eq!(node.plan(), [Action::Order(job.id, Order::Remove)]);
        node.removed(job.id);
        node.desire(set(5, &[&job]));
        assert_eq!(node.plan(), []);
    }

    #[test]
    fn what_a_restored_coordinator_does_not_know_runs_on_until_it_is_unwanted() {
        let mut node = Reconciler::default();
        let stray = attempt(1, "g0");
        let new = attempt(2, "g0");
        let restored = |sequence| DesiredSet {
            generation: Generation { incarnation: 2, sequence, term: 2 },
            ..set(0, &[&new])
        };
        node.desire(restored(1));
        node.survey(vec![stray.clone()]);
        assert_eq!(node.plan(), [Action::Supervise(stray.clone())]);
        assert_eq!(node.strays().collect::<Vec<_>>(), [&stray]);
        assert_eq!(node.report(), [(new.id, Observed::Preparing(Progress::WaitingForGpus))]);
        node.desire(DesiredSet { unwanted: vec![stray.id], ..restored(2) });
        assert_eq!(node.plan(), [Action::Order(stray.id, Order::Stop(StopOrder::PLAIN))]);
    }

    #[test]
    fn a_gpu_is_not_given_again_until_its_container_has_exited() {
        let mut node = Reconciler::default();
        let old = attempt(1, "g0");
        let new = attempt(2, "g0");
        node.desire(set(9, &[&new]));
        node.survey(vec![old.clone()]);
        assert_eq!(
            node.plan(),
            [Action::Supervise(old.clone()), Action::Order(old.id, Order::Stop(StopOrder::PLAIN))]
        );
        assert_eq!(node.report(), [(new.id, Observed::Preparing(Progress::WaitingForGpus))]);

        node.observe(old.id, exited());
        assert_eq!(node.plan(), [Action::Supervise(new), Action::Order(old.id, Order::Remove)]);
    }

    #[test]
    fn fractions_share_a_gpu_up_to_the_whole_of_it() {
        let mut node = Reconciler::default();
        let [a, b, c] = [(1, 600), (2, 500), (3, 400)]
            .map(|(job, share)| Assignment { gpu_share: Gpus(share), ..attempt(job, "g0") });
        node.desire(set(1, &[&a, &b, &c]));
        node.survey(Vec::new());
        assert_eq!(node.plan(), [Action::Supervise(a), Action::Supervise(c)]);
    }

    #[test]
    fn nothing_is_stopped_before_the_coordinator_has_spoken() {
        let mut node = Reconciler::default();
        let job = attempt(1, "g0");
        node.survey(vec![job.clone()]);
        assert_eq!(node.plan(), []);
        node.desire(set(1, &[&job]));
        assert_eq!(node.plan(), [Action::Supervise(job)]);
    }
}
