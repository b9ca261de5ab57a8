//! How long a token lives, how it is renewed, and when its user is warned. No I/O.

use remuda_common::{
    auth::users::{TokenKind, TokenView},
    base::{error::UserError, limits, time::Timestamp, units::Seconds},
};

use crate::config::Limits;

/// A user is warned for this long before their token expires, or for the last quarter of its life
/// if that is shorter.
const WARNING_PERIOD: Seconds = Seconds::days(14);

/// When a token ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Expiry {
    pub expires_at: Option<Timestamp>,
    pub renewable_until: Option<Timestamp>,
}

fn check_ttl(ttl: Seconds, max: Seconds, whose: &str) -> Result<(), UserError> {
    if (Seconds(1)..=max).contains(&ttl) {
        return Ok(());
    }
    Err(UserError::new(format!("{whose} token lives from 1s to {max}")))
}

fn earlier(time: Option<Timestamp>, limit: Timestamp) -> Timestamp {
    time.map_or(limit, |time| time.min(limit))
}

impl Expiry {
    /// The expiry of a person's token. A stated `ttl` is final, so that token cannot be renewed.
    pub fn for_person(
        now: Timestamp,
        ttl: Option<Seconds>,
        limits: &Limits,
    ) -> Result<Self, UserError> {
        let Some(ttl) = ttl else { return Ok(Self::renewable(now, limits)) };
        check_ttl(ttl, limits.max_token_life, "a person's").map_err(|error| {
            error.hint(
                "a program that needs longer gets an account from `remuda user add --service`",
            )
        })?;
        Ok(Self { expires_at: Some(now + ttl), renewable_until: None })
    }

    fn renewable(now: Timestamp, limits: &Limits) -> Self {
        Self {
            expires_at: Some(now + limits.token_life),
            renewable_until: Some(now + limits.max_token_life),
        }
    }

    /// The expiry of a token for a service account, a machine or a monitor.
    pub fn for_program(
        now: Timestamp,
        ttl: Option<Seconds>,
        kind: TokenKind,
    ) -> Result<Self, UserError> {
        let ttl = ttl.or(kind.default_ttl());
        if let Some(ttl) = ttl {
            check_ttl(ttl, limits::TIME, "a")?;
        }
        Ok(Self { expires_at: ttl.map(|ttl| now + ttl), renewable_until: None })
    }

    /// Keeps a token within the life of the token that its user has made it with. Users could
    /// otherwise prolong their own access.
    pub fn within(self, parent: &TokenView) -> Self {
        let Some(parent_expiry) = parent.expires_at else { return self };
        Self {
            expires_at: Some(earlier(self.expires_at, parent_expiry)),
            renewable_until: self
                .renewable_until
                .zip(parent.renewable_until)
                .map(|(own, limit)| own.min(limit)),
        }
    }

    /// The expiry that a person's stored token has under today's limits. A token that was stored
    /// with no expiry starts its life now.
    pub fn of_stored(token: &TokenView, now: Timestamp, limits: &Limits) -> Self {
        let Some(expires_at) = token.expires_at else { return Self::renewable(now, limits) };
        let latest = now.max(token.created_at) + limits.max_token_life;
        Self {
            expires_at: Some(expires_at.min(latest)),
            renewable_until: token.renewable_until.map(|until| until.min(latest)),
        }
    }
}

/// When a token expires if it is renewed now.
pub(crate) fn renewed_expiry(
    token: &TokenView,
    now: Timestamp,
    limits: &Limits,
) -> Result<Timestamp, UserError> {
    let id = &token.id;
    let Some(expires_at) = token.expires_at else {
        return Err(UserError::new(format!("token {id} does not expire")));
    };
    match token.renewable_until {
        Some(until) if until > expires_at => Ok(until.min(now + limits.token_life).max(expires_at)),
        _ => Err(UserError::new(format!("token {id} cannot be renewed past {expires_at:#}")).hint(
            "get a new one from `remuda token create --user` on a login host, or from an admin",
        )),
    }
}

/// What to tell the user of a token that will soon expire.
pub(crate) fn expiry_warning(token: &TokenView, now: Timestamp) -> Option<String> {
    let expires_at = token.expires_at?;
    let life = expires_at.since(token.created_at);
    if expires_at.since(now) > WARNING_PERIOD.duration().min(life / 4) {
        return None;
    }
    let advice = if token.renewable_until > Some(expires_at) {
        "`remuda token renew` extends it"
    } else {
        "get a new one from `remuda token create --user` on a login host, or from an admin"
    };
    Some(format!("your token expires at {expires_at:#}; {advice}"))
}

#[cfg(test)]
mod tests {
    use remuda_common::base::ids::UserName;

    use super::*;

    fn day(number: u64) -> Timestamp {
        Timestamp::from_millis(0) + Seconds::days(number)
    }

    fn token(Expiry { expires_at, renewable_until }: Expiry) -> TokenView {
        TokenView {
            id: "0".to_owned(),
            kind: TokenKind::User,
            user: None,
            note: None,
            created_by: UserName::root(),
            created_at: day(0),
            expires_at,
            renewable_until,
        }
    }

    #[test]
    fn neither_renewing_nor_a_new_token_passes_the_maximum() {
        let limits = Limits::default();
        let mut first = token(Expiry::for_person(day(0), None, &limits).unwrap());
        assert_eq!(expiry_warning(&first, day(75)), None);
        assert!(expiry_warning(&first, day(77)).unwrap().contains("token renew"));
        for (now, expires) in [(80, 170), (160, 250), (240, 330), (320, 365)] {
            first.expires_at = renewed_expiry(&first, day(now), &limits).ok();
            assert_eq!(first.expires_at, Some(day(expires)));
        }
        assert!(renewed_expiry(&first, day(360), &limits).is_err());
        let second = Expiry::for_person(day(360), None, &limits).unwrap().within(&first);
        assert_eq!([second.expires_at, second.renewable_until], [Some(day(365)); 2]);
    }

    #[test]
    fn a_stated_life_is_final_and_a_stored_token_gets_one() {
        let limits = Limits::default();
        let visitor = token(Expiry::for_person(day(0), Some(Seconds::days(2)), &limits).unwrap());
        assert!(renewed_expiry(&visitor, day(1), &limits).is_err());
        let child = Expiry::for_person(day(1), None, &limits).unwrap().within(&visitor);
        assert_eq!(child, Expiry { expires_at: Some(day(2)), renewable_until: None });

        let endless = token(Expiry { expires_at: None, renewable_until: None });
        let limited = Expiry::of_stored(&endless, day(500), &limits);
        assert_eq!([limited.expires_at, limited.renewable_until], [Some(day(590)), Some(day(865))]);
        assert_eq!(Expiry::of_stored(&token(limited), day(510), &limits), limited);
    }
}
