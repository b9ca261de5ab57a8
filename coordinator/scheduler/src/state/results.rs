//! How events change the record of what a job has in the store.

use remuda_common::{
    base::ids::AttemptId,
    job::bundle::{Bundle, Saved},
};

use crate::state::job::Job;

impl Job {
    pub(super) fn save_checkpoint(&mut self, parts: &[(AttemptId, Bundle)]) {
        for &(id, bundle) in parts {
            self.results.checkpoints.insert(id.task, (id, bundle));
            self.results.has_checkpoint |= !bundle.is_empty();
            if let Some(attempt) = self.attempt_mut(id) {
                attempt.checkpoint_problem = None;
            }
        }
    }

    pub(super) fn block_checkpoint(&mut self, id: AttemptId, reason: &str) {
        if let Some(attempt) = self.attempt_mut(id) {
            attempt.checkpoint_problem = Some(reason.to_owned());
        }
    }

    /// Notes what an attempt has saved at its end, and returns that for the attempt's own record.
    pub(super) fn take_in_results(
        &mut self,
        id: AttemptId,
        mut saved: Option<Box<Saved>>,
    ) -> Option<Box<Saved>> {
        let has_last_save = saved.as_ref().is_some_and(|saved| saved.checkpoint.is_some());
        let earlier = self.results.checkpoints.get(&id.task).filter(|(from, _)| *from == id);
        // An array's record keeps nothing for each task, so its attempts take their saves along.
        if let Some(&(_, bundle)) = earlier
            && (has_last_save || self.is_array())
        {
            self.results.checkpoints.remove(&id.task);
            saved.get_or_insert_default().checkpoint.get_or_insert(bundle);
        }

        let saved = saved?;
        let is_only_task = !self.is_array() && self.accepted.spec.max_tasks() == 1;
        let note = |has_files: &mut bool, bundle: Option<Bundle>| {
            if let Some(bundle) = bundle {
                // An empty bundle replaces only what its own task has stored before.
                *has_files = !bundle.is_empty() || (*has_files && !is_only_task);
            }
        };
        note(&mut self.results.has_outputs, saved.outputs);
        note(&mut self.results.has_checkpoint, saved.checkpoint);
        Some(saved)
    }
}
