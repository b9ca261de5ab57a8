//! The form that sets the log level of the coordinator or of an agent. Two pages include it.

use maud::{Markup, html};
use remuda_client::routes;
use remuda_common::{
    base::{error::UserError, ids::NodeName},
    node::maintenance::{LogLevel, LogLevelRequest},
};

use crate::{rest::RestClient, ui::form::Form};

/// The value of the field `do` when this form is posted.
pub const ACTION: &str = "log-level";

pub fn form(form: &Form, label: &str) -> Markup {
    html! {
        form.filters #log-level method="post" {
            (form.field("level", label).choices(Some("choose a level"), LogLevel::ALL))
            button name="do" value=(ACTION) { "Set" }
        }
    }
}

/// Sets the level of a node's agent, or without a node the coordinator's. Returns the notice to
/// show, or `None` after it has added an error to the form.
pub async fn set(rest: &RestClient, form: &mut Form, node: Option<NodeName>) -> Option<String> {
    let Ok(level) = form.text("level").parse() else {
        form.add_error("level", UserError::new("choose a level"));
        return None;
    };
    let request = LogLevelRequest { level, node };
    let result = rest.execute(routes::set_log_level(&request)).await;
    form.check("level", result)?;
    Some(format!("It logs at {} until it restarts", request.level))
}
