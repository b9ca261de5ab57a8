//! `classes` and `usage`: how the cluster is shared now, and who has used it.

use std::io::{self, Write};

use remuda_client::{Client, routes};
use remuda_common::{
    api::{
        shares::{ClassView, Usage, UsageBy, UsageQuery},
        usage_table,
    },
    node::resources::Resource,
    policy::share::Share,
};

use crate::{
    output::{self, Format, joined, or_dash},
    time_args,
};

fn limits_row(class: &ClassView) -> [String; 9] {
    let quotas = Resource::ALL.iter().filter(|resource| class.quota.amount(**resource) > 0);
    [
        class.name.to_string(),
        class.policy.to_string(),
        class.pool.to_string(),
        class.priority.to_string(),
        class.weight.to_string(),
        or_dash(class.default_time_s),
        or_dash(class.max_time_s),
        joined(quotas.map(|resource| class.quota.describe(*resource)), ", "),
        class.authorised_users.as_ref().map_or("everyone".to_owned(), |users| joined(users, ",")),
    ]
}

fn limits_table(classes: &[ClassView]) -> String {
    let header = [
        "CLASS",
        "POLICY",
        "POOL",
        "PRIORITY",
        "WEIGHT",
        "DEFAULT TIME",
        "MAX TIME",
        "QUOTA",
        "USERS",
    ];
    output::table(header, classes.iter().map(limits_row))
}

fn share_row(name: String, share: &Share, opportunistic_gpus: String) -> [String; 7] {
    let entitled_gpus = (share.entitled_gpus.count() * 10.0).round() / 10.0;
    [
        name,
        entitled_gpus.to_string(),
        share.held.gpus.to_string(),
        share.held.cpus.to_string(),
        share.running_jobs.to_string(),
        share.waiting_jobs.to_string(),
        opportunistic_gpus,
    ]
}

fn share_table(classes: &[ClassView]) -> String {
    let mut rows = Vec::new();
    for class in classes {
        rows.push(share_row(
            class.name.to_string(),
            &class.share,
            class.opportunistic_gpus.to_string(),
        ));
        for user in &class.users {
            rows.push(share_row(
                format!("{}/{}", class.name, user.user),
                &user.share,
                String::new(),
            ));
        }
    }
    let header = [
        "CLASS/USER",
        "ENTITLED GPUS",
        "HELD GPUS",
        "HELD CPUS",
        "RUNNING",
        "WAITING",
        "OPPORTUNISTIC GPUS",
    ];
    output::table(header, rows)
}

pub async fn classes(client: &Client, format: Format) -> anyhow::Result<()> {
    let classes = client.call(routes::list_classes()).await?;
    format
        .print(&classes, |classes| format!("{}\n\n{}", limits_table(classes), share_table(classes)))
}

#[derive(clap::Args)]
pub struct UsageArgs {
    /// Group the usage by `user`, `class` or `job`
    #[arg(long, default_value = "user")]
    by: UsageBy,
    /// Count usage from this time on: `7d` ago, or a date [default: the beginning]
    #[arg(long, value_name = "WHEN")]
    since: Option<String>,
    /// Count usage up to this time, in the same forms as --since [default: now]
    #[arg(long, value_name = "WHEN")]
    until: Option<String>,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    format: Format,
}

pub async fn usage(client: &Client, args: UsageArgs) -> anyhow::Result<()> {
    let query = UsageQuery {
        by: args.by,
        since: time_args::past("--since", args.since.as_deref())?,
        until: time_args::past("--until", args.until.as_deref())?,
    };
    let rows = client.call(routes::usage(&query)).await?;
    if args.csv {
        let csv = usage_table::csv(args.by, &rows)?;
        return Ok(io::stdout().write_all(&csv)?);
    }
    args.format.print(&rows, |rows| describe_usage(args.by, rows))
}

fn describe_usage(by: UsageBy, rows: &[Usage]) -> String {
    // The CSV's `gpu_hours` becomes `GPU-HOURS`.
    let to_title = |name: &str| name.to_uppercase().replace("_HOURS", "-HOURS").replace('_', " ");
    let mut lines = vec![usage_table::header(by).map(to_title).collect()];
    for usage in rows {
        lines.push(usage_table::cells(by, usage, |name| name, 2, "-"));
    }
    output::columns(lines)
}
