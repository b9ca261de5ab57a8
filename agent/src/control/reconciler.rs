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

/// Results carry error texts, so a report takes only so many. The rest follow as these are taken.
const ENDINGS_PER_REPORT: usize = 32;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Action {
    /// Take charge of an attempt: adopt its container if there is one, and else start it.
    Supervise(Assignment),
    Order(AttemptId, Order),
}

struct Tracked {
    assignment: Assignment,
    observed: Observed,
    order: Order,
}

impl Tracked {
    fn has_ended(&self) -> bool {
        matches!(self.observed, Observed::Ended(_))
    }
}

#[derive(Default)]
pub struct Reconciler {
    generation: Option<Generation>,
    desired: BTreeMap<AttemptId, Assignment>,
    tracked: BTreeMap<AttemptId, Tracked>,
    /// Containers that Docker has listed and nobody supervises yet.
    found: Vec<Assignment>,
    /// Until Docker has been asked once, any GPU may be in use.
    surveyed: bool,
    survey_has_failed: bool,
    unwanted: Vec<AttemptId>,
}

impl Reconciler {
    pub fn generation(&self) -> Option<Generation> {
        self.generation
    }

    pub fn desire(&mut self, set: DesiredSet) {
        if Some(set.generation) >= self.generation {
            self.generation = Some(set.generation);
            let incarnation = set.generation.incarnation;
            self.desired = set
                .attempts
                .into_iter()
                .map(|wanted| (wanted.id, Assignment { incarnation, ..wanted }))
                .collect();
            for tracked in self
                .tracked
                .values_mut()
                .filter(|own| self.desired.contains_key(&own.assignment.id))
            {
                tracked.assignment.incarnation = incarnation;
            }
            self.unwanted = set.unwanted;
        }
    }

    /// What is on the node, by the containers' labels and the attempts' directories.
    pub fn survey(&mut self, found: Vec<Assignment>) {
        self.found = found;
        self.surveyed = true;
    }

    /// Until a survey succeeds, new attempts are then handed to supervisors that only give them back.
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

    pub fn is_informed(&self) -> bool {
        self.surveyed && self.generation.is_some()
    }

    /// A coordinator that has been restored from a backup knows nothing of what began since. That may
    /// be weeks of work, so it runs on.
    pub fn strays(&self) -> impl Iterator<Item = &Assignment> {
        let incarnation = self.generation.map_or(0, |generation| generation.incarnation);
        let live = self
            .tracked
            .values()
            .filter(|tracked| !tracked.has_ended())
            .map(|tracked| &tracked.assignment);
        live.filter(move |own| own.incarnation < incarnation)
    }

    pub fn plan(&mut self) -> Vec<Action> {
        let mut actions = Vec::new();
        if self.generation.is_none() || !(self.surveyed || self.survey_has_failed) {
            return actions;
        }
        for found in std::mem::take(&mut self.found) {
            // Found with no GPUs, it is at most a directory, and must wait its turn like a new one.
            let wanted = self.desired.get(&found.id);
            if wanted.is_none() || !found.gpus.is_empty() {
                actions.extend(self.track(wanted.cloned().unwrap_or(found)));
            }
        }
        let untracked = self.desired.values().filter(|new| !self.tracked.contains_key(&new.id));
        for wanted in untracked.cloned().collect::<Vec<_>>() {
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
        let spared: BTreeSet<_> =
            self.strays().map(|own| own.id).filter(|id| !self.unwanted.contains(id)).collect();
        for (id, tracked) in &mut self.tracked {
            // An exited container stays until the coordinator has journalled its result.
            let order = match self.desired.get(id) {
                None if tracked.has_ended() => Order::Remove,
                None if spared.contains(id) => Order::Run,
                None => Order::Stop(StopOrder::PLAIN),
                Some(wanted) => wanted
                    .stop
                    .map_or(if wanted.warn { Order::Warn } else { Order::Run }, Order::Stop),
            };
            if order.stage() > tracked.order.stage()
                || (tracked.order.stage() == 0 && order != tracked.order)
            {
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

    /// Its supervisor waits for the attempt that it follows, once all else is prepared.
    fn has_room_for(&self, wanted: &Assignment) -> bool {
        let followed = wanted.follows.map(|handover| handover.from);
        let others =
            self.tracked.values().filter(|other| !other.has_ended()).map(|other| &other.assignment);
        wanted.gpus.iter().all(|gpu| {
            let holders = others
                .clone()
                .filter(|other| Some(other.id) != followed && other.gpus.contains(gpu));
            holders.map(|other| other.gpu_share).chain([wanted.gpu_share]).sum::<Gpus>()
                <= Gpus::whole(1)
        })
    }

    /// Each with its start.
    pub fn running(&self) -> impl Iterator<Item = (&Assignment, Timestamp)> {
        self.tracked.values().filter_map(|tracked| match tracked.observed {
            Observed::Running { since } => Some((&tracked.assignment, since)),
            _ => None,
        })
    }

    pub fn present(&self) -> BTreeSet<AttemptId> {
        self.tracked.iter().filter(|(_, tracked)| !tracked.has_ended()).map(|(id, _)| *id).collect()
    }

    /// The jobs that have a task here, or are about to. None until that is known.
    pub fn jobs(&self) -> Option<BTreeSet<JobId>> {
        let attempts = self.desired.keys().copied().chain(self.present());
        self.is_informed().then(|| attempts.map(|id| id.job).collect())
    }

    pub fn report(&self) -> Vec<(AttemptId, Observed)> {
        let waiting =
            if self.surveyed { Progress::WaitingForGpus } else { Progress::WaitingForDocker };
        let all = self.desired.iter().map(|(id, wanted)| match self.tracked.get(id) {
            Some(tracked) => (*id, tracked.observed.clone()),
            None if !wanted.may_start => (*id, Observed::Preparing(Progress::WaitingItsTurn)),
            None => (*id, Observed::Preparing(waiting.clone())),
        });
        let (mut ended, live): (Vec<_>, Vec<_>) =
            all.partition(|(_, observed)| matches!(observed, Observed::Ended(_)));
        ended.truncate(ENDINGS_PER_REPORT);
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
            has_guessed_memory: false,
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
            incidents_heard: 0,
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
        assert_eq!(Vec::from_iter(node.strays()), [&stray]);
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
