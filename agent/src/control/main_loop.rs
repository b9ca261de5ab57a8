//! The agent's main loop: hears the coordinator, runs the reconciler's actions, and reports.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::Context;
use futures_util::StreamExt;
use remuda_common::{
    VERSION,
    base::ids::AttemptId,
    node::inventory::Inventory,
    protocol::{
        agent::{Assignment, DesiredSet, Report},
        subjects,
        telemetry::{AgentId, Heartbeat, SCHEMA},
    },
};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::{MissedTickBehavior, interval, sleep},
};

use crate::{
    Node,
    attempt::{
        order::Order,
        supervisor::{News, Supervisor},
    },
    control::reconciler::{Action, Reconciler},
    failure::Failure,
    off_thread,
    runtime::docker::{self, Owner},
    telemetry::usage::{Running, Task},
};

/// Catches a container that Docker made late, after its attempt was given up.
const SURVEY_EVERY: Duration = Duration::from_secs(60);
const RETRY_SURVEY_AFTER: Duration = Duration::from_millis(500);

struct Dispatch {
    node: Arc<Node>,
    agent: AgentId,
    /// Known once a coordinator has spoken.
    owner: Option<Owner>,
    reconciler: Reconciler,
    orders: BTreeMap<AttemptId, watch::Sender<Order>>,
    tasks: JoinSet<()>,
    news: mpsc::Sender<News>,
    surveys: mpsc::Sender<Survey>,
    /// Why Docker has not listed the node's containers.
    survey_failure: String,
}

/// What is on the node, or why that is not known.
type Survey = Result<Vec<Assignment>, String>;

pub(crate) async fn run(node: &Arc<Node>) -> anyhow::Result<()> {
    let mut inventory = node.inventory.subscribe();
    let mut desired = node.bus.subscribe(subjects::DESIRED.of(&node.name)).await?;
    let mut roll_calls = node.bus.subscribe(subjects::ROLL_CALL.to_owned()).await?;
    let (news, mut all_news) = mpsc::channel(256);
    let (surveys, mut surveyed) = mpsc::channel(1);
    let mut this = Dispatch {
        node: node.clone(),
        agent: AgentId { boot: node.store.boot.clone(), run: node.run.clone() },
        owner: None,
        reconciler: Reconciler::default(),
        orders: BTreeMap::new(),
        tasks: JoinSet::new(),
        news,
        surveys,
        survey_failure: String::new(),
    };
    let mut beat = interval(node.config.limits.heartbeat_every.duration());
    beat.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut last_report = None;
    let mut incidents = node.incidents.subscribe();
    loop {
        let mut speak_up = false;
        tokio::select! {
            Some(message) = desired.next() => this.hear(&message.payload).await?,
            Some(news) = all_news.recv() => this.take(news),
            Some(survey) = surveyed.recv() => this.take_survey(survey),
            Some(ended) = this.tasks.join_next() => ended.context("a supervisor failed")?,
            Ok(()) = incidents.changed() => {}
            Some(_) = roll_calls.next() => speak_up = true,
            Ok(()) = inventory.changed() => speak_up = true,
            () = node.bus.reconnected.notified() => speak_up = true,
            _ = beat.tick() => speak_up = true,
        }
        while let Ok(news) = all_news.try_recv() {
            this.take(news);
        }
        let jobs = this.reconciler.jobs();
        node.shared_memory.jobs.send_if_modified(|known| std::mem::replace(known, jobs) != *known);
        this.act();
        node.running.send_replace(this.running());
        node.present.send_replace(this.reconciler.present());
        // What explains an ending goes out before it.
        speak_up |= inventory.has_changed()?;

        let Some(current) = inventory.borrow_and_update().clone() else { continue };
        let report = Some(this.report());
        let strays = |report: &Option<Report>| {
            report.as_ref().and_then(|report| report.strays.clone()).unwrap_or_default()
        };
        speak_up |= strays(&report) != strays(&last_report);
        if speak_up {
            node.bus.publish(subjects::HEARTBEAT, &this.heartbeat(current)).await;
        }
        if speak_up || report != last_report {
            node.bus.publish(subjects::REPORT, &report).await;
            last_report = report;
        }
    }
}

impl Dispatch {
    async fn hear(&mut self, payload: &[u8]) -> anyhow::Result<()> {
        let set: DesiredSet = match serde_json::from_slice(payload) {
            Ok(set) => set,
            Err(error) => {
                tracing::warn!("cannot read a desired set: {error}");
                return Ok(());
            }
        };
        if set.agent != self.agent || Some(set.generation) < self.reconciler.generation() {
            return Ok(());
        }
        if self.owner.as_ref().is_none_or(|owner| owner.cluster != set.cluster) {
            let node = self.node.clone();
            let cluster = set.cluster.clone();
            off_thread(move || node.store.belong_to(&cluster)).await?;
            let owner = Owner { cluster: set.cluster.clone(), node: self.node.name.clone() };
            self.tasks.spawn(survey(self.node.clone(), owner.clone(), self.surveys.clone()));
            self.owner = Some(owner);
        }
        self.node
            .incidents
            .send_if_modified(|incidents| incidents.forget_up_to(set.incidents_heard));
        self.node.disks.shared.send_replace(set.shared.clone());
        self.node.roster.store(set.roster, Ordering::Relaxed);
        self.reconciler.desire(set);
        Ok(())
    }

    fn take_survey(&mut self, survey: Survey) {
        match survey {
            Ok(found) => self.reconciler.survey(found),
            Err(why) => {
                self.survey_failure = why;
                self.reconciler.fail_survey();
            }
        }
    }

    fn take(&mut self, news: News) {
        match news {
            News::Observed(id, observed) => self.reconciler.observe(id, observed),
            News::Removed(id) => {
                self.reconciler.removed(id);
                self.orders.remove(&id);
            }
        }
    }

    fn act(&mut self) {
        let Some(owner) = &self.owner else { return };
        for action in self.reconciler.plan() {
            match action {
                Action::Supervise(assignment) => {
                    let (order, orders) = watch::channel(Order::Run);
                    self.orders.insert(assignment.id, order);
                    let node = self.node.clone();
                    let news = self.news.clone();
                    let mut supervisor =
                        Supervisor::new(node, owner.clone(), assignment, orders, news);
                    // Until Docker has listed what runs, any GPU may be in use.
                    if !self.reconciler.is_informed() {
                        supervisor = supervisor
                            .giving_back(Failure::Unreachable(self.survey_failure.clone()));
                    }
                    self.tasks.spawn(supervisor.run());
                }
                Action::Order(id, order) => {
                    if let Some(orders) = self.orders.get(&id) {
                        orders.send_replace(order);
                    }
                }
            }
        }
    }

    fn running(&self) -> Running {
        let task = |(assignment, since): (&Assignment, _)| {
            Some(Task {
                container: self.owner.as_ref()?.container_name(assignment.id),
                assignment: assignment.clone(),
                since,
            })
        };
        self.reconciler.running().filter_map(task).collect()
    }

    fn heartbeat(&self, mut inventory: Inventory) -> Heartbeat {
        for stray in self.reconciler.strays() {
            for gpu in inventory.gpus.iter_mut().filter(|gpu| stray.gpus.contains(&gpu.uuid)) {
                gpu.withheld =
                    Some(format!("in use by job {}, which began after the backup", stray.id.job));
            }
        }
        Heartbeat {
            protocol: self.node.config.protocol,
            schema: SCHEMA,
            node: self.node.name.clone(),
            time: crate::now(),
            version: VERSION.to_owned(),
            agent: self.agent.clone(),
            inventory,
        }
    }

    fn report(&self) -> Report {
        Report {
            agent: self.agent.clone(),
            generation: self.reconciler.generation(),
            attempts: self.reconciler.report(),
            incidents: self.node.incidents.borrow().to_report(),
            logs: self.node.logs.kept(),
            protocol: self.node.config.protocol,
            strays: self
                .reconciler
                .is_informed()
                .then(|| self.reconciler.strays().map(|stray| stray.id).collect()),
        }
    }
}

async fn survey(node: Arc<Node>, owner: Owner, surveys: mpsc::Sender<Survey>) {
    let look = async || -> anyhow::Result<Vec<Assignment>> {
        let mut found = node.engine.list(&owner).await?;
        let for_thread = node.clone();
        let directories = off_thread(move || for_thread.store.attempts()).await?;
        found.extend(
            directories.into_iter().filter(|id| !node.logs.is_kept(*id)).map(docker::leftover),
        );
        Ok(found)
    };
    loop {
        let survey = look().await.map_err(|error| format!("{error:#}"));
        let pause = if survey.is_ok() { SURVEY_EVERY } else { RETRY_SURVEY_AFTER };
        if surveys.send(survey).await.is_err() {
            return;
        }
        sleep(pause).await;
    }
}
