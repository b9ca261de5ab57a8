//! First come, first served: no job takes a node that an earlier job is waiting for.

use std::collections::BTreeMap;

use remuda_common::{
    ids::{JobId, NodeName},
    refusal::{Refusal, Remedy, Wait},
    spec::Demand,
    time::Timestamp,
};

use crate::{
    Scheduler,
    event::{Event, Grant},
    placement::Host,
};

/// Keeps one pass short, so that heartbeats and requests are not held up behind it.
const STARTS_PER_PASS: usize = 256;

#[derive(PartialEq, Eq)]
pub(crate) enum Pass {
    Complete,
    OutOfBudget,
}

/// For each node, the earliest job that waits for room on it.
#[derive(Default)]
pub(crate) struct Claims(BTreeMap<NodeName, JobId>);

impl Claims {
    fn offer(&self, host: Host<'_>, job: JobId, demand: &Demand) -> Result<Grant, Refusal> {
        let grant = host.offer(demand)?;
        match self.0.get(host.name) {
            Some(&earlier) if earlier < job => Err(Refusal::Behind { job: earlier }),
            _ => Ok(grant),
        }
    }

    /// A job claims no node that is too small or broken for it, so it holds up nobody there.
    fn stake(&mut self, scheduler: &Scheduler, job: JobId, demand: &Demand) {
        for host in scheduler.hosts() {
            if host.offer(demand).is_err_and(|refusal| refusal.remedy() == Remedy::Waiting) {
                self.0.entry(host.name.clone()).or_insert(job);
            }
        }
    }
}

impl Scheduler {
    /// The first waiting job of each shape. The rest of a shape can start no sooner.
    fn heads(&self) -> BTreeMap<JobId, Demand> {
        let shapes = self.state.index().queue.iter();
        shapes.filter_map(|(demand, jobs)| Some((*jobs.first()?, demand.clone()))).collect()
    }

    pub(crate) fn best_offer(&self, claims: &Claims, job: JobId, demand: &Demand) -> Option<Grant> {
        let offers = self.hosts().filter_map(|h| Some((h, claims.offer(h, job, demand).ok()?)));
        offers.max_by_key(|(host, grant)| host.rank(grant)).map(|(_, grant)| grant)
    }

    pub(crate) fn start_waiting_jobs(&mut self, now: Timestamp) -> Pass {
        let mut heads = self.heads();
        let mut claims = Claims::default();
        let mut starts = 0;
        while let Some((job, demand)) = heads.pop_first() {
            if starts == STARTS_PER_PASS {
                return Pass::OutOfBudget;
            }
            let Some(grant) = self.best_offer(&claims, job, &demand) else {
                claims.stake(self, job, &demand);
                continue;
            };
            self.decide(Event::JobPlaced { at: now, job, grants: vec![grant] });
            starts += 1;
            if let Some(&next) = self.state.index().queue.get(&demand).and_then(|jobs| jobs.first())
            {
                heads.insert(next, demand);
            }
        }
        Pass::Complete
    }

    /// The claims that a pass would end with.
    pub(crate) fn claims(&self) -> Claims {
        let mut claims = Claims::default();
        for (job, demand) in self.heads() {
            claims.stake(self, job, &demand);
        }
        claims
    }

    /// The refusal of the node that is nearest to taking the job.
    pub(crate) fn wait(&self, claims: &Claims, job: JobId, demand: &Demand) -> Option<Wait> {
        let refusals = self.hosts().filter_map(|h| Some((h, claims.offer(h, job, demand).err()?)));
        let (host, refusal) = refusals.max_by_key(|(host, refusal)| {
            let free = host.matching_gpus(demand).filter(|gpu| host.is_free(gpu)).count();
            (refusal.remedy(), free, std::cmp::Reverse(host.name))
        })?;
        Some(Wait { node: host.name.clone(), refusal })
    }
}
