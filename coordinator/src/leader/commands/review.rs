//! The command that ends the suspension after a restore or a repair.

use remuda_common::{
    api::review::{ReviewConfirmation, ReviewConfirmed},
    base::error::UserError,
};

use super::CommandError;
use crate::{auth::accounts::AccountChange, leader::Handle};

/// The error for a cluster that has not been restored or repaired since its last review.
pub(crate) fn nothing_to_review() -> UserError {
    UserError::new("no restore or repair is waiting for a review")
}

impl Handle {
    /// Gives the restored users and tokens their access back, and lets jobs start.
    pub async fn confirm_review(
        &self,
        confirmation: ReviewConfirmation,
    ) -> Result<ReviewConfirmed, CommandError> {
        self.change(move |cluster, now| {
            if cluster.registry().accounts.suspension().is_none() {
                return Err(CommandError::NotFound(nothing_to_review()));
            }
            // The suspension goes last. If a crash cuts the round short, the review is still open.
            let confirmed =
                cluster.decide(now, |scheduler| scheduler.confirm_review(now, confirmation));
            cluster.change_accounts(AccountChange::SuspensionLifted);
            Ok(confirmed)
        })
        .await?
    }
}
