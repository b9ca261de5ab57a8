//! Commands that submit and change jobs and bookings.

use remuda_common::{
    api::{
        booking::{Booking, BookingRequest},
        job_updates::JobUpdate,
    },
    base::{
        ids::{BookingId, JobId, UserName},
        time::Timestamp,
    },
    job::array::Array,
};
use remuda_scheduler::Input;

use super::CommandError;
use crate::{
    journal::record::Change,
    leader::{Handle, SubmitRequest},
    util::unavailable::Unavailable,
};

impl Handle {
    /// Admits a job. Returns its id, and notes for its submitter.
    pub async fn submit(
        &self,
        request: SubmitRequest,
    ) -> Result<(JobId, Vec<String>), CommandError> {
        Ok(self.change(|cluster, now| cluster.submit(now, request)).await??)
    }

    /// Cancels a job. With `kill`, its tasks get no grace period.
    pub async fn cancel_job(
        &self,
        job: JobId,
        by: UserName,
        kill: bool,
    ) -> Result<(), Unavailable> {
        self.change(move |cluster, now| {
            cluster.handle(now, Input::Cancel { job, by });
            if kill {
                cluster.handle(now, Input::Kill { job });
            }
        })
        .await
    }

    /// Cancels some of an array's tasks.
    pub async fn cancel_tasks(
        &self,
        job: JobId,
        tasks: Array,
        by: UserName,
    ) -> Result<(), CommandError> {
        let cancelled = self.change(move |cluster, now| {
            cluster.amend(now, job, |scheduler| scheduler.cancel_tasks(now, job, &tasks, &by))
        });
        Ok(cancelled.await??)
    }

    /// Stops a running job, or some tasks of an array, and puts them back in the queue.
    pub async fn requeue_job(&self, job: JobId, tasks: Option<Array>) -> Result<(), CommandError> {
        let requeued = self.change(move |cluster, now| {
            cluster.decide(now, |scheduler| scheduler.requeue(now, job, tasks.as_ref()))
        });
        Ok(requeued.await??)
    }

    /// Stops a job's stray attempts: those that began in the time that a restore or a repair has
    /// lost. Returns how many there are.
    pub async fn stop_strays(&self, job: JobId) -> Result<usize, Unavailable> {
        self.change(move |cluster, _| cluster.agents_mut().stop_strays(job)).await
    }

    pub async fn update_job(
        &self,
        job: JobId,
        update: JobUpdate,
        is_operator: bool,
    ) -> Result<(), CommandError> {
        let updated = self.change(move |cluster, now| {
            cluster.amend(now, job, |scheduler| scheduler.update(now, job, update, is_operator))
        });
        Ok(updated.await??)
    }

    pub async fn hold_job(&self, job: JobId, by: UserName) -> Result<(), CommandError> {
        let held = self.change(move |cluster, now| {
            cluster.amend(now, job, |scheduler| scheduler.hold(now, job, by))
        });
        Ok(held.await??)
    }

    pub async fn release_job(&self, job: JobId, is_operator: bool) -> Result<(), CommandError> {
        let released = self.change(move |cluster, now| {
            cluster.amend(now, job, |scheduler| scheduler.release(now, job, is_operator))
        });
        Ok(released.await??)
    }

    /// Marks a finished job's files as deleted. `until` is when they would have expired.
    pub async fn delete_files(&self, job: JobId, until: Timestamp) -> Result<(), Unavailable> {
        self.change(move |cluster, at| cluster.record(Change::FilesDeleted { at, job, until }))
            .await
    }

    /// Books whole nodes for `user`.
    pub async fn book(
        &self,
        user: UserName,
        request: BookingRequest,
        is_operator: bool,
    ) -> Result<Booking, CommandError> {
        let booked = self.change(move |cluster, now| {
            cluster.decide(now, |scheduler| scheduler.book(now, user, request, is_operator))
        });
        Ok(booked.await??)
    }

    pub async fn cancel_booking(&self, id: BookingId) -> Result<(), CommandError> {
        let cancelled = self.change(move |cluster, now| {
            cluster.decide(now, |scheduler| scheduler.cancel_booking(now, id))
        });
        Ok(cancelled.await??)
    }
}
