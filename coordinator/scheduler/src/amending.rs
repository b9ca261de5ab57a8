//! Changes that people make to an unfinished job. What its attempts hold never changes.

use std::sync::Arc;

use remuda_common::{
    api::job_updates::JobUpdate,
    base::{
        error::UserError,
        ids::{JobId, UserName},
        time::Timestamp,
        units::Seconds,
    },
    job::spec::{Accepted, JobSpec},
};

use crate::{
    Scheduler,
    event::Event,
    gang::{Gang, Shape},
    job::Job,
};

impl Scheduler {
    fn unfinished(&self, id: JobId) -> Result<&Job, UserError> {
        let job = self.state.job(id).filter(|job| job.finish.is_none() && !job.is_ending());
        job.ok_or_else(|| {
            UserError::new(format!("job {id} has ended, or is ending"))
                .hint(format!("`remuda retry {id}` runs it again"))
        })
    }

    /// Tasks that run go on. No other starts.
    pub fn hold(&mut self, now: Timestamp, job: JobId, by: UserName) -> Result<(), UserError> {
        let record = self.unfinished(job)?;
        // An operator's hold takes the place of the user's own, and never the other way round.
        if record.held_by.is_none() || by != record.accepted.user.name {
            self.decide(now, Event::JobHeld { job, by });
        }
        Ok(())
    }

    pub fn release(
        &mut self,
        now: Timestamp,
        job: JobId,
        is_operator: bool,
    ) -> Result<(), UserError> {
        let record = self.unfinished(job)?;
        match &record.held_by {
            Some(by) if *by != record.accepted.user.name && !is_operator => {
                return Err(UserError::new(format!(
                    "{by} holds job {job}, so only an operator may release it"
                )));
            }
            Some(_) => self.decide(now, Event::JobReleased { at: now, job }),
            None => {}
        }
        Ok(())
    }

    pub fn update(
        &mut self,
        now: Timestamp,
        id: JobId,
        update: JobUpdate,
        is_operator: bool,
    ) -> Result<(), UserError> {
        update.check()?;
        let old = self.unfinished(id)?.accepted.clone();
        let mut new = Accepted::clone(&old);
        new.spec.priority = update.priority.unwrap_or(old.spec.priority);
        new.spec.time_limit = update.time_limit.or(old.spec.time_limit);
        new.spec.class = update.class.clone().or(new.spec.class);
        if update.time_limit.is_some() || update.class.is_some() {
            self.apply_terms(&mut new)?;
        }
        if new.spec.class != old.spec.class {
            self.check_move(id, &new)?;
        }
        self.check_limit(now, self.unfinished(id)?, &new.spec, is_operator)?;
        let predicted = if new.spec.time_limit == old.spec.time_limit {
            self.unfinished(id)?.predicted
        } else {
            self.predict(&new)
        };
        self.reservations.retain(|held| held.entry.job() != id);
        self.verdicts.holds.retain(|hold| hold.job != id);
        self.decide(now, Event::JobAmended { job: id, accepted: Arc::new(new), predicted });
        Ok(())
    }

    /// The new class must be able to hold it, and to have given it what it already holds.
    fn check_move(&mut self, id: JobId, new: &Accepted) -> Result<(), UserError> {
        let payer = self.payer_of(&new.user.name, &new.spec);
        let job = self.unfinished(id)?;
        if self.admit(&job.accepted.spec, false).is_ok() {
            self.admit(&new.spec, false).map_err(|error| UserError::new(error.message))?;
        }
        let shape = Shape::of_stage(&new.spec, job.stage, &self.rules);
        let gang = Gang::new(&shape, &self.fleet.kinds);
        let machines =
            job.live_attempts().filter_map(|attempt| self.fleet.position(&attempt.grant.node));
        let is_alike =
            shape.scope.whole_machines == self.rules.scope_of(&job.accepted.spec).whole_machines;
        if let Some(machine) = machines
            .map(|node| &self.fleet.machines[node])
            .find(|machine| !is_alike || !gang.wants[0].is_in_scope(machine))
        {
            return Err(UserError::new(format!(
                "it runs on {}, where that class would not have put it",
                machine.name
            )));
        }
        let mut headroom = self.headroom(payer);
        if let Some((old, tally)) = self.books.of_job(id) {
            headroom.release(old, tally.charged);
        }
        self.restraint_of(&headroom, job.live.granted).map_or(Ok(()), |restraint| {
            Err(UserError::new(format!("in that class it would be {restraint}")))
        })
    }

    /// Others have been promised its nodes by its old limit.
    fn check_limit(
        &self,
        now: Timestamp,
        job: &Job,
        new: &JobSpec,
        is_operator: bool,
    ) -> Result<(), UserError> {
        for attempt in job.live_attempts().filter(|attempt| attempt.is_staying()) {
            if let Some((limit, at)) = new
                .time_limit
                .zip(job.limit_of(attempt, new.time_limit))
                .filter(|(_, at)| *at <= now)
            {
                return Err(UserError::new(format!(
                    "it has already run for {}",
                    Seconds::from(now.since(at - limit))
                ))
                .hint("the limit counts from its start; `remuda cancel` stops it now"));
            }
            let Some(node) = self.fleet.position(&attempt.grant.node) else { continue };
            let from =
                |limit| job.limit_of(attempt, Some(limit)).unwrap_or(attempt.placed_at + limit);
            let end = new.time_limit.map(|limit| from(limit) + new.grace);
            let runs_past = |at: Timestamp| end.is_none_or(|end| end > at);
            let was_gone_by = |at: Timestamp| job.latest_end(attempt).is_some_and(|end| end <= at);
            let yields =
                |spec: &JobSpec, to: i32| self.rules.yields_above(spec).is_some_and(|own| own < to);
            let booked = self.fleet.machines[node].windows.iter().find(|window| {
                let was_clear =
                    was_gone_by(window.start) || yields(&job.accepted.spec, window.priority);
                new.booking.is_none()
                    && was_clear
                    && runs_past(window.start)
                    && !yields(new, window.priority)
            });
            let reserved = self.reservations.iter().filter(|held| {
                !is_operator && held.entry.job() != job.id && held.plan.spare.contains_key(&node)
            });
            let mut promises = reserved.filter_map(|held| Some((held.entry.job(), held.plan.at?)));
            let name = &attempt.grant.node;
            let machine = &self.fleet.machines[node];
            let of_gpus = machine.closings.iter().filter(|closing| {
                attempt.grant.gpus.contains(&machine.inventory.gpus[closing.gpu].uuid)
            });
            let mut drains = machine.drain.iter().chain(of_gpus.map(|closing| &closing.drain));
            if let Some(drain) =
                drains.find(|drain| !is_operator && was_gone_by(drain.at) && runs_past(drain.at))
            {
                return Err(UserError::new(format!("it would still run when {name} is {drain}"))
                    .hint("an operator may still extend it"));
            }
            if let Some(window) = booked {
                return Err(UserError::new(format!(
                    "it would run into booking {}, which has {name} from {:#}",
                    window.booking, window.start
                )));
            }
            if let Some((other, at)) = promises.find(|(_, at)| was_gone_by(*at) && runs_past(*at)) {
                return Err(UserError::new(format!(
                    "that would delay job {other}, which has been promised {name} by {at:#}"
                ))
                .hint("an operator may still extend it"));
            }
        }
        Ok(())
    }
}
