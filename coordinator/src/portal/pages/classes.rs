//! What each class and its users are entitled to, against what they hold.

use std::cmp::Reverse;

use axum::Extension;
use maud::{Markup, html};
use remuda_common::{
    api::shares::ClassView,
    base::text::{counted, joined},
    node::resources::Resource,
    policy::share::Share,
};

use crate::portal::{
    Answer, Page, Visit,
    parts::{self, amount, or_dash, row},
};

const USERS_SHOWN: usize = 12;

fn line(name: Markup, share: &Share, scale: f64) -> Vec<Markup> {
    let held = share.held.gpus.count();
    let entitled = share.entitled_gpus.count();
    row![
        name,
        html! { div.stretch { (parts::bar(held, scale, Some(entitled))) } },
        amount(held),
        amount(entitled),
        amount(share.waiting_gpus.count()),
        share.running_jobs,
        share.waiting_jobs,
    ]
}

fn table<'a>(first: &str, rows: impl Iterator<Item = (Markup, &'a Share)> + Clone) -> Markup {
    let sizes = rows.clone().map(|(_, share)| share.held.gpus.max(share.entitled_gpus).count());
    let scale = sizes.fold(0.0, f64::max) * 1.02;
    let headings =
        [first, "GPUs", "#Held", "#Entitled", "#Wanted?", "#Jobs running?", "#Jobs waiting?"];
    parts::table(&headings, rows.map(|(name, share)| line(name, share, scale)))
}

fn detail(class: &ClassView) -> Markup {
    let quotas = Resource::ALL.iter().filter(|resource| class.quota.amount(**resource) > 0);
    let quotas: Vec<_> = quotas.map(|resource| class.quota.describe(*resource)).collect();
    let terms = [
        ("Policy", class.policy.to_string()),
        ("Pool", class.pool.to_string()),
        ("Priority", class.priority.to_string()),
        ("Weight", class.weight.to_string()),
        ("Longest run", or_dash(class.max_time_s)),
        ("Quota", or_dash((!quotas.is_empty()).then(|| quotas.join(", ")))),
        (
            "Open to",
            class.authorised_users.as_ref().map_or("everyone".to_owned(), |it| joined(it, ", ")),
        ),
        ("Opportunistic GPUs", class.opportunistic_gpus.to_string()),
    ];
    let mut users = Vec::from_iter(&class.users);
    users.sort_by_key(|it| Reverse(it.share.held.gpus));
    let rows = users.iter().take(USERS_SHOWN).map(|it| {
        let query = [("who", "all"), ("class", class.name.as_str()), ("user", it.user.as_str())];
        (html! { a href=(parts::link("/jobs", &query)) { (it.user) } }, &it.share)
    });
    let body = html! {
        dl.figures { @for (label, value) in terms { div { dt { (label) } dd { (value) } } } }
        @if !users.is_empty() { (table("User", rows)) }
        @if users.len() > USERS_SHOWN {
            p.muted { code { "remuda classes" } " lists " (counted(users.len() - USERS_SHOWN, "more user")) "." }
        }
    };
    parts::card(&format!("class-{}", class.name), class.name.as_str(), html! {}, body)
}

pub async fn page(Extension(visitor): Visit) -> Answer {
    visitor.require("GET", "/classes")?;
    let api = visitor.api.clone();
    let classes = visitor.portal.classes.get((), async move { api.get("classes").await }).await?;
    let rows = classes
        .iter()
        .map(|it| (html! { a href={ "#class-" (it.name) } { (it.name) } }, &it.share));
    let all = html! {
        (table("Class", rows))
        p.muted { "The bar is what is held. The mark is the entitlement: what would be given if the cluster were divided afresh among those who want it now." }
    };
    let body = html! {
        (parts::heading("Classes", html! { a.button href="/policy" { "See the policy" } }))
        (parts::card("classes", "Entitlement against use", html! {}, all))
        @for class in classes.iter() { (detail(class)) }
    };
    Ok(Page::new("Classes", body).live())
}
