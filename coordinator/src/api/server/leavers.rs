//! Checks every account against the head's name service, again and again. So someone who leaves
//! loses their sessions, and has their jobs held, without making another request.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use remuda_common::{
    api::audit::{AuditEntry, AuditOutcome},
    auth::users::{AccessLoss, AccessRole, TokenKind, User},
    base::{ids::UserName, text::counted},
};
use tokio::time::{Instant, sleep};

use super::identity::check_account;
use crate::{
    api::Services,
    auth::{
        absences::{Absences, Census},
        listing::{Subject, Verdict, this_head},
        nss::{Freshness, has_all_groups},
    },
    leader::AccountCheck,
    util::unavailable::Unavailable,
};

const MIN_PAUSE: Duration = Duration::from_secs(3);
const MAX_PAUSE: Duration = Duration::from_secs(60);
/// The pause after a check is this many times as long as the check, to spare the name service.
const PAUSE_FACTOR: u32 = 10;
/// A check is given up after this many look-ups in a row have failed.
const MAX_FAILURES_IN_A_ROW: usize = 3;

/// What one pass over the accounts has found.
#[derive(Default)]
struct Findings {
    /// Changes that rest on an answer which a name service that is down does not give.
    certain: Vec<AccountCheck>,
    /// Losses of access that an outage would explain too.
    doubtful: Vec<AccountCheck>,
    /// The number of accounts that have access, and that depend on the name service for it.
    listed: usize,
    /// For each account that is still deleted, the change that would make its user gone for good.
    deleted: BTreeMap<UserName, AccountCheck>,
}

/// Runs for as long as this coordinator leads.
pub(crate) async fn watch_for_leavers(services: Arc<Services>) -> anyhow::Result<()> {
    let mut has_checked_stored_state = false;
    let mut absences = Absences::default();
    loop {
        if !has_checked_stored_state {
            match check_stored_state(&services).await {
                Ok(()) => has_checked_stored_state = true,
                Err(error) => tracing::warn!("stored tokens and jobs are checked later: {error:#}"),
            }
        }
        let started = Instant::now();
        if let Err(error) = check_accounts(&services, &mut absences).await {
            tracing::debug!("the accounts are checked again later: {error}");
        }
        sleep((started.elapsed() * PAUSE_FACTOR).clamp(MIN_PAUSE, MAX_PAUSE)).await;
    }
}

async fn check_stored_state(services: &Services) -> anyhow::Result<()> {
    // A clock that is held back after a long stop would give old tokens a life that is over already.
    let today = services.clock.latest();
    services.leader.enforce_access_rules(services.config.limits, today).await?;
    services.leader.seal_stored_variables(&services.vault).await
}

async fn check_accounts(services: &Services, absences: &mut Absences) -> Result<(), Unavailable> {
    let mut surveyed = survey(services).await;
    // An outage that began during the pass has hit only the last accounts, who look like leavers.
    if surveyed.as_ref().is_ok_and(|found| !found.doubtful.is_empty()) {
        surveyed = survey(services).await;
    }
    let Findings { mut certain, doubtful, listed, mut deleted } =
        surveyed.inspect_err(|error| services.name_service.set_trouble(Some(error.to_string())))?;
    let census = Census {
        listed,
        newly_missing: doubtful.len(),
        deleted: deleted.keys().cloned().collect(),
    };
    let conclusion = absences.conclude(census, std::time::Instant::now());
    certain.extend(conclusion.gone_for_good.iter().filter_map(|name| deleted.remove(name)));
    if conclusion.is_outage {
        services.name_service.set_trouble(Some(format!(
            "the head's name service has lost {} of {}, so it is taken to be down; if they have left, run `remuda user remove` for each",
            doubtful.len(),
            counted(listed, "user")
        )));
    } else {
        services.name_service.set_trouble(None);
        certain.extend(doubtful);
    }
    apply(services, certain).await
}

/// The users who have added a recovery key, or to whom a monitor owes its credential.
async fn grantors(services: &Services) -> Result<BTreeSet<UserName>, Unavailable> {
    let keys = services.leader.recovery_keys().await?;
    let mut grantors: BTreeSet<_> = keys.into_iter().map(|key| key.added_by).collect();
    for (_, token) in services.leader.accounts().issued_tokens() {
        if token.view.kind == TokenKind::Monitor {
            grantors.extend(token.sponsors().cloned());
        }
    }
    Ok(grantors)
}

async fn survey(services: &Services) -> Result<Findings, Unavailable> {
    let accounts = services.leader.accounts();
    let policy = services.leader.policy();
    let head = this_head();
    // With its directory down, a local user merely seems to be in none of the directory's groups.
    let are_groups_reliable = has_all_groups(policy.access.groups().cloned().collect()).await?;
    let grantors = grantors(services).await?;
    let mut findings = Findings::default();
    let mut failures_in_a_row = 0;
    for user in accounts.users().filter(|user| user.identity.name != services.founder.name) {
        let sighting = match services.name_service.sight(&user.identity, Freshness::Fresh).await {
            Ok(sighting) => sighting,
            Err(error) => {
                failures_in_a_row += 1;
                if failures_in_a_row == MAX_FAILURES_IN_A_ROW {
                    return Err(error);
                }
                continue;
            }
        };
        failures_in_a_row = 0;
        let subject = Subject { user, listing: accounts.listing(&user.identity.name), head: &head };
        let has_access = user.lost_access.is_none();
        findings.listed += usize::from(has_access && subject.is_listed());
        let mut verdict = subject.judge(&sighting, &policy.access);
        if check_account(services, &verdict.user.identity).is_err() {
            verdict.user.identity.clone_from(&user.identity);
        }
        // An admin who lost their role while the groups were in doubt has kept what they had granted.
        let is_loss_confirmed = are_groups_reliable
            && grantors.contains(&user.identity.name)
            && !user.has_role(AccessRole::Admin)
            && user.lost_access != Some(AccessLoss::Deleted);
        if verdict.user == *user && verdict.listing.is_none() && !is_loss_confirmed {
            if user.lost_access == Some(AccessLoss::Deleted)
                && let Some(listing) = subject.listing
                && !listing.is_gone_for_good()
            {
                let verdict = Verdict { listing: Some(listing.gone_for_good()), ..verdict };
                let check = AccountCheck { before: user.clone(), verdict, is_doubtful: false };
                findings.deleted.insert(user.identity.name.clone(), check);
            }
            continue;
        }
        let is_doubtful = match verdict.user.lost_access {
            Some(AccessLoss::Deleted) => true,
            Some(AccessLoss::LeftGroup) => !are_groups_reliable,
            Some(AccessLoss::Replaced) => false,
            None => verdict.user.role < user.role && !are_groups_reliable,
        };
        let check = AccountCheck { before: user.clone(), verdict, is_doubtful };
        if has_access && is_doubtful {
            findings.doubtful.push(check);
        } else {
            findings.certain.push(check);
        }
    }
    Ok(findings)
}

/// Changes the accounts, and writes each change to the audit log.
pub(super) async fn apply(
    services: &Services,
    checks: Vec<AccountCheck>,
) -> Result<(), Unavailable> {
    if checks.is_empty() {
        return Ok(());
    }
    for user in services.leader.apply_checks(checks).await? {
        services.audit.add(audit_entry(services, &user)).await;
    }
    Ok(())
}

fn audit_entry(services: &Services, user: &User) -> AuditEntry {
    let name = &user.identity.name;
    let (action, detail) = match user.lost_access {
        Some(loss) => ("take access from an account", loss.describe(name)),
        None => ("update an account", format!("{name} has access, as {}", user.role)),
    };
    AuditEntry {
        time: services.clock.now(),
        who: Some(UserName::scheduler().to_string()),
        from: "the head's name service".to_owned(),
        action: action.to_owned(),
        request: String::new(),
        outcome: AuditOutcome::Done,
        detail: Some(detail),
    }
}
