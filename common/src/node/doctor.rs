//! What `remuda doctor` finds.

use serde::{Deserialize, Serialize};

words!(Verdict {
    Ok = "ok",
    Warning = "warning",
    Fault = "fault",
});

/// The result of one check.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Finding {
    pub check: String,
    pub verdict: Verdict,
    pub detail: String,
    /// How to fix the problem.
    pub remedy: Option<String>,
}

impl Finding {
    pub fn ok(check: &str, detail: impl Into<String>) -> Self {
        Self { check: check.to_owned(), verdict: Verdict::Ok, detail: detail.into(), remedy: None }
    }

    pub fn warning(check: &str, detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { verdict: Verdict::Warning, remedy: Some(remedy.into()), ..Self::ok(check, detail) }
    }

    pub fn fault(check: &str, detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { verdict: Verdict::Fault, ..Self::warning(check, detail, remedy) }
    }
}

/// What a nats-server reports about itself.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NatsServerFacts {
    pub server: String,
    pub version: String,
    pub syncs_always: bool,
}
