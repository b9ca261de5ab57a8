//! GPU-hours, held and used.

use axum::{
    Extension,
    response::{IntoResponse, Response},
};
use maud::{Markup, html};
use remuda_common::{
    api::{
        shares::{Usage, UsageBy, UsageQuery},
        usage_table,
    },
    base::{error::UserError, time::Timestamp, units::Seconds},
};

use crate::{
    api::{self, ApiError},
    portal::{
        Answer, Page, Visit, Visitor,
        api::with_query,
        parts::{self, amount, row},
    },
};

const ROWS_SHOWN: usize = 50;
const DEFAULT_PERIOD: Seconds = Seconds::days(7);

/// With the period as it was typed, since `7d` moves on.
pub type UsageKey = (UsageBy, [String; 3]);

pub struct UsageSums {
    /// The largest first.
    largest: Vec<Usage>,
    rows: usize,
    total: Usage,
    period: [Timestamp; 2],
}

impl UsageSums {
    fn new(mut rows: Vec<Usage>, period: [Timestamp; 2]) -> Self {
        let sum = |part: fn(&Usage) -> f64| rows.iter().map(part).sum();
        let total = Usage {
            gpu_hours: sum(|it| it.gpu_hours),
            preempted_gpu_hours: sum(|it| it.preempted_gpu_hours),
            measured_gpu_hours: sum(|it| it.measured_gpu_hours),
            used_gpu_hours: sum(|it| it.used_gpu_hours),
            cpu_hours: sum(|it| it.cpu_hours),
            ..Usage::default()
        };
        rows.sort_by(|a, b| {
            b.gpu_hours.total_cmp(&a.gpu_hours).then(b.cpu_hours.total_cmp(&a.cpu_hours))
        });
        Self {
            rows: rows.len(),
            largest: rows.into_iter().take(ROWS_SHOWN).collect(),
            total,
            period,
        }
    }
}

fn query(Visitor { form, now, .. }: &mut Visitor) -> Option<(UsageBy, [Timestamp; 2])> {
    let by = form.read("by").unwrap_or(UsageBy::User);
    let zone = form.zone.clone();
    let mut moment = |name| form.read_with(name, |text| Timestamp::typed_past(text, *now, &zone));
    let period =
        [moment("since").unwrap_or(*now - DEFAULT_PERIOD), moment("until").unwrap_or(*now)];
    if period[0] > period[1] {
        form.refuse("since", UserError::new("the period starts after its end"));
    }
    form.if_sound().map(|()| (by, period))
}

fn line(name: Markup, usage: &Usage, scale: Option<f64>) -> Vec<Markup> {
    let is_measured = usage.measured_gpu_hours > 0.0;
    let part = 100.0 * usage.used_gpu_hours / usage.measured_gpu_hours;
    row![
        name,
        html! { @if let Some(scale) = scale { div.stretch { (parts::bar(usage.used_gpu_hours, scale, Some(usage.gpu_hours))) } } },
        amount(usage.gpu_hours),
        parts::or_dash(is_measured.then(|| amount(usage.used_gpu_hours))),
        parts::or_dash(is_measured.then(|| format!("{part:.0}%"))),
        amount(usage.preempted_gpu_hours),
        amount(usage.cpu_hours),
    ]
}

fn table(by: UsageBy, sums: &UsageSums) -> Markup {
    let scale = sums.largest.first().map(|largest| largest.gpu_hours * 1.02);
    let rows = sums.largest.iter().map(|usage| {
        let it = &usage.consumer;
        let name = html! {
            @match (by, it.job, it.booking) {
                (UsageBy::User, ..) => (parts::or_dash(it.user.as_ref())),
                (UsageBy::Class, ..) => (parts::or_dash(it.class.as_ref())),
                (_, Some(job), _) => {
                    a.name href={ "/jobs/" (job) } { (it.name.as_deref().unwrap_or_default()) }
                    small { (job) " · " (parts::or_dash(it.user.as_ref())) }
                }
                (_, None, booking) => { "Booking " (parts::or_dash(booking)) }
            }
        };
        line(name, usage, scale)
    });
    let first = match by {
        UsageBy::User => "User",
        UsageBy::Class => "Class",
        UsageBy::Job => "Job",
    };
    let headings =
        [first, "Used of held?", "#Held", "#Used", "#Busy", "#Preempted?", "#CPU-hours?"];
    html! {
        (parts::table(&headings, rows.chain([line(html! { strong { "Total" } }, &sums.total, None)])))
        p.muted {
            "From " (parts::clock(sums.period[0])) " to " (parts::clock(sums.period[1])) ". "
            "Used hours are weighted by utilisation, where that was measured."
            span.extra { " The bar is what was used, and the mark what was held." }
            @if sums.rows > ROWS_SHOWN { " These are the largest " (ROWS_SHOWN) " of " (parts::count(sums.rows as u64)) ". The CSV has them all." }
        }
    }
}

pub async fn page(Extension(mut visitor): Visit) -> Answer {
    visitor.require("GET", "/usage")?;
    let mut found = html! {};
    if let Some((by, period)) = query(&mut visitor) {
        let key = (by, ["since", "until", "zone"].map(|name| visitor.form.text(name).to_owned()));
        let services = visitor.portal.services.clone();
        let sum = async move {
            let rows = api::usage_in(&services, by, period).await?;
            tokio::task::spawn_blocking(move || UsageSums::new(rows, period))
                .await
                .map_err(ApiError::unavailable)
        };
        let sums = visitor.portal.usage.get(key, sum).await;
        found = match visitor.form.check("since", sums) {
            Some(sums) if sums.rows > 0 => table(by, &sums),
            Some(_) => parts::empty(
                "Nothing ran in this period",
                html! { "Try an earlier start, such as " code { "90d" } "." },
            ),
            None => found,
        };
    }
    let form = &visitor.form;
    let tabs =
        form.tabs("/usage", "by", &[("user", "By user"), ("class", "By class"), ("job", "By job")]);
    let body = html! {
        (parts::heading("Usage", html! { a.button download href=(form.link("/usage.csv", &[])) { "Download CSV" } }))
        form.filters #filters action="/usage" {
            (form.hidden("by")) input type="hidden" name="zone";
            (form.field("since", "Since").example("7d, or 2031-05-01"))
            (form.field("until", "Until").example("now"))
            button { "Show" }
        }
        (parts::card("usage", "GPU-hours", tabs, found))
    };
    Ok(Page::new("Usage", body).live().with(form))
}

pub async fn csv(Extension(mut visitor): Visit) -> Answer<Response> {
    let Some((by, [since, until])) = query(&mut visitor) else {
        return Ok(page(Extension(visitor)).await.into_response());
    };
    let query = UsageQuery { by, since: Some(since), until: Some(until) };
    let rows: Vec<Usage> = visitor.api.get(&with_query("usage", &query)?).await?;
    let write = tokio::task::spawn_blocking(move || usage_table::csv(by, &rows));
    let text = write.await.map_err(anyhow::Error::from)?.map_err(anyhow::Error::from)?;
    Ok(super::download("text/csv; charset=utf-8", &format!("usage-by-{by}.csv"), text))
}
