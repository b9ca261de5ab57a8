//! The form for how much the coordinator or an agent logs.

use axum::http::Method;
use maud::{Markup, html};
use remuda_common::{
    base::{error::UserError, ids::NodeName},
    node::maintenance::{LogLevel, LogLevelRequest},
};

use crate::portal::{api::Api, form::Form};

pub const ACTION: &str = "log-level";

pub fn form(form: &Form, label: &str) -> Markup {
    html! {
        form.filters #log-level method="post" {
            (form.field("level", label).choices(Some("choose a level"), LogLevel::ALL))
            button name="do" value=(ACTION) { "Set" }
        }
    }
}

pub async fn set(api: &Api, form: &mut Form, node: Option<NodeName>) -> Option<String> {
    let level = form.text("level").parse().map_err(|_| UserError::new("choose a level").into());
    let request = LogLevelRequest { level: form.check("level", level)?, node };
    form.check("level", api.change(Method::POST, "log-level", &request).await)?;
    Some(format!("It logs at {} until it restarts", request.level))
}
