//! Errors that people read: what is wrong, where, and what to try. REST adds a code for programs.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

/// What kind of error a REST request met. Later releases may add codes.
// docs/reference/api.md lists these. A code never changes its spelling or its meaning.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorCode {
    /// The request is malformed or breaks a rule, and no other code applies.
    InvalidInput,
    /// The request has no valid token.
    Unauthenticated,
    /// The caller may not do this.
    Forbidden,
    /// A job, node, user or other thing that the request names does not exist.
    NotFound,
    /// The request does not fit the current state of what it names.
    Conflict,
    /// The data was lost with a node.
    Gone,
    /// The request, or the job in it, is over a size limit.
    TooLarge,
    /// The request's body arrived too slowly.
    Timeout,
    /// The caller has sent too many requests, or has too many open.
    RateLimited,
    /// The cluster, the class or the user has too many unfinished jobs.
    QueueFull,
    /// A store, a disk, a storage quota or a limit on stored items is full.
    StoreFull,
    /// No node or set of nodes could run the job, even if all were free.
    NeverFits,
    /// The job's class is not open to the user, or does not allow what the job asks for.
    ClassForbids,
    /// The head knows of no leader. The request has had no effect.
    NoLeader,
    /// Something that the request needs did not answer. The request may have had its effect.
    Unavailable,
    /// The coordinator failed.
    Internal,
}

/// An error: what is wrong, what to try, and what kind of error it is.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Error)]
pub struct UserError {
    /// What is wrong, and where.
    pub message: String,
    /// What to try.
    pub hint: Option<String>,
    // Every REST response has a code: if none is set here, the server derives one from the status.
    // A client reads `None` from an older server, and for a code that only a newer one knows.
    #[serde(default, deserialize_with = "known_code", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = ErrorCode, required = true)]
    pub code: Option<ErrorCode>,
}

/// Reads a code that this release does not know as `None`.
fn known_code<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<ErrorCode>, D::Error> {
    let value = serde_json::Value::deserialize(deserializer)?;
    Ok(serde_json::from_value(value).ok())
}

impl UserError {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), hint: None, code: None }
    }

    #[must_use]
    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(hint.into());
        self
    }

    /// Sets the code that REST reports. Needed only where the status would imply another code.
    #[must_use]
    pub fn code(mut self, code: ErrorCode) -> Self {
        self.code = Some(code);
        self
    }

    /// Puts the place of the error, such as a file and a line, before the message.
    #[must_use]
    pub fn at(mut self, place: impl fmt::Display) -> Self {
        self.message = format!("{place}: {}", self.message);
        self
    }
}

impl fmt::Display for UserError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        if let Some(hint) = &self.hint {
            write!(f, "\nhint: {hint}")?;
        }
        Ok(())
    }
}

impl std::error::Error for UserError {}

/// Makes untrusted text safe to print on one line, and cuts it to `max_chars` characters.
pub fn excerpt(text: &str, max_chars: usize) -> String {
    let mut characters = text.trim().chars().map(|c| if c.is_control() { ' ' } else { c });
    let mut kept: String = characters.by_ref().take(max_chars).collect();
    if characters.next().is_some() {
        kept.push('…');
    }
    kept
}

/// Puts an untrusted value in backticks, for use in a message.
pub fn quoted(text: &str) -> String {
    format!("`{}`", excerpt(text, 80))
}

/// The known word that `word` is most likely a misspelling of.
pub fn closest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = excerpt(word, 80);
    known
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&word, candidate), candidate))
        .filter(|(similarity, _)| *similarity > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use utoipa::PartialSchema;

    use super::*;

    #[test]
    fn a_missing_or_unknown_code_is_read_as_none() {
        for (body, code) in [
            (json!({ "message": "m", "hint": null }), None),
            (json!({ "message": "m", "code": "from_a_later_release" }), None),
            (json!({ "message": "m", "code": "queue_full" }), Some(ErrorCode::QueueFull)),
        ] {
            let error: UserError = serde_json::from_value(body).unwrap();
            assert_eq!(error, UserError { message: "m".to_owned(), hint: None, code });
        }
    }

    #[test]
    fn an_error_without_a_code_is_written_without_the_key() {
        assert_eq!(json!(UserError::new("m")), json!({ "message": "m", "hint": null }));
    }

    #[test]
    fn the_schema_is_called_error_and_requires_a_code() {
        assert_eq!(UserError::name(), "Error");
        assert_eq!(json!(UserError::schema())["required"], json!(["message", "code"]));
    }
}
