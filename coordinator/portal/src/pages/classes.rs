//! What each class and its users are entitled to, against what they hold.

use std::cmp::Reverse;

use axum::Extension;
use maud::{Markup, html};
use remuda_client::routes;
use remuda_common::{
    api::shares::ClassView,
    base::text::{counted, joined},
    node::resources::Resource,
    policy::share::Share,
};

use crate::{
    layout::Page,
    rest::ApiResult,
    session::Visitor,
    ui::{
        components::{bar, card, figures, heading},
        format::{self, amount, or_dash},
        table::{Column, row, table},
    },
};

const MAX_USERS_SHOWN: usize = 12;

/// A table of shares, each with the name of its class or user. All bars have the same scale.
fn share_table(name_heading: &str, shares: &[(Markup, &Share)]) -> Markup {
    let sizes = shares.iter().map(|(_, share)| share.held.gpus.max(share.entitled_gpus).count());
    // A little over the largest, so that a mark at the end stays inside its bar.
    let scale = sizes.fold(0.0, f64::max) * 1.02;
    let rows = shares.iter().map(|(name, share)| {
        let held = share.held.gpus.count();
        let entitled = share.entitled_gpus.count();
        row![
            name,
            html! { div.stretch { (bar(held, scale, Some(entitled))) } },
            amount(held),
            amount(entitled),
            amount(share.waiting_gpus.count()),
            share.running_jobs,
            share.waiting_jobs,
        ]
    });
    let columns = [
        Column::text(name_heading),
        Column::text("GPUs"),
        Column::number("Held"),
        Column::number("Entitled"),
        Column::number("Wanted").hide_on_phones(),
        Column::number("Jobs running").hide_on_phones(),
        Column::number("Jobs waiting").hide_on_phones(),
    ];
    table(&columns, rows)
}

fn class_terms(class: &ClassView) -> Markup {
    let limited = Resource::ALL.iter().filter(|resource| class.quota.amount(**resource) > 0);
    let quotas: Vec<_> = limited.map(|resource| class.quota.describe(*resource)).collect();
    let open_to = match &class.authorised_users {
        Some(users) => joined(users, ", "),
        None => "everyone".to_owned(),
    };
    figures([
        ("Policy", class.policy.to_string()),
        ("Pool", class.pool.to_string()),
        ("Priority", class.priority.to_string()),
        ("Weight", class.weight.to_string()),
        ("Longest run", or_dash(class.max_time_s)),
        ("Quota", or_dash((!quotas.is_empty()).then(|| quotas.join(", ")))),
        ("Open to", open_to),
        ("Opportunistic GPUs", class.opportunistic_gpus.to_string()),
    ])
}

fn class_card(class: &ClassView) -> Markup {
    let mut users: Vec<_> = class.users.iter().collect();
    users.sort_by_key(|member| Reverse(member.share.held.gpus));
    let mut shares = Vec::new();
    for member in users.iter().take(MAX_USERS_SHOWN) {
        let query =
            [("who", "all"), ("class", class.name.as_str()), ("user", member.user.as_str())];
        let link = html! { a href=(format::url("/jobs", &query)) { (member.user) } };
        shares.push((link, &member.share));
    }
    let left_out = users.len() - shares.len();
    let body = html! {
        (class_terms(class))
        @if !shares.is_empty() { (share_table("User", &shares)) }
        @if left_out > 0 {
            p.muted { code { "remuda classes" } " lists " (counted(left_out, "more user")) "." }
        }
    };
    card(&format!("class-{}", class.name), class.name.as_str(), html! {}, body)
}

pub async fn page(Extension(visitor): Extension<Visitor>) -> ApiResult<Page> {
    visitor.require("GET", "/classes")?;
    let rest = visitor.rest.clone();
    let load = async move { rest.call(routes::list_classes()).await };
    let classes = visitor.portal.caches.classes.get((), load).await?;

    let shares: Vec<_> = classes
        .iter()
        .map(|class| (html! { a href={ "#class-" (class.name) } { (class.name) } }, &class.share))
        .collect();
    let comparison = html! {
        (share_table("Class", &shares))
        p.muted {
            "The bar is what is held. The mark is the entitlement: what would be given if the cluster "
            "were divided afresh among those who want it now."
        }
    };
    let body = html! {
        (heading("Classes", html! { a.button href="/policy" { "See the policy" } }))
        (card("classes", "Entitlement against use", html! {}, comparison))
        @for class in classes.iter() { (class_card(class)) }
    };
    Ok(Page::new("Classes", body).live())
}
