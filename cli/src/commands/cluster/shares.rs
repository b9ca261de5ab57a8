//! `classes` and `usage`.

use std::io;

use remuda_common::{
    api::{
        shares::{ClassView, Usage, UsageBy, UsageQuery},
        usage_table,
    },
    node::resources::Resource,
    policy::share::Share,
};

use crate::{
    client::Client,
    output::{self, Format, joined, or_dash},
    time_args,
};

const SHARE_HEADER: [&str; 5] = ["ENTITLED GPUS", "HELD GPUS", "HELD CPUS", "RUNNING", "WAITING"];

fn share_cells(share: &Share) -> [String; 5] {
    let entitled = (share.entitled_gpus.count() * 10.0).round() / 10.0;
    [
        entitled.to_string(),
        share.held.gpus.to_string(),
        share.held.cpus.to_string(),
        share.running_jobs.to_string(),
        share.waiting_jobs.to_string(),
    ]
}

fn terms(class: &ClassView) -> [String; 9] {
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

pub async fn classes(client: &Client, format: Format) -> anyhow::Result<()> {
    let classes: Vec<ClassView> = client.call(client.get("classes")).await?;
    format.print(&classes, |classes| {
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
        let shares = classes.iter().flat_map(|class| {
            let row = |name: String, share, last: String| {
                [name].into_iter().chain(share_cells(share)).chain([last]).collect()
            };
            let users = class.users.iter().map(move |own| {
                row(format!("{}/{}", class.name, own.user), &own.share, String::new())
            });
            [row(class.name.to_string(), &class.share, class.opportunistic_gpus.to_string())]
                .into_iter()
                .chain(users)
        });
        let share_header = ["CLASS/USER"]
            .into_iter()
            .chain(SHARE_HEADER)
            .chain(["OPPORTUNISTIC GPUS"])
            .map(str::to_owned)
            .collect();
        format!(
            "{}\n\n{}",
            output::table(header, classes.iter().map(terms)),
            output::columns([share_header].into_iter().chain(shares))
        )
    })
}

#[derive(clap::Args)]
pub struct UsageArgs {
    /// `user`, `class` or `job`
    #[arg(long, default_value = "user")]
    by: UsageBy,
    /// So long ago, such as `7d`, or a date. By default, from the beginning
    #[arg(long, value_name = "WHEN")]
    since: Option<String>,
    /// Likewise. By default, now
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
    let rows: Vec<Usage> = client.call(client.get("usage").query(&query)).await?;
    if args.csv {
        return Ok(io::Write::write_all(
            &mut io::stdout().lock(),
            &usage_table::csv(args.by, &rows)?,
        )?);
    }
    args.format.print(&rows, |rows| {
        let header = usage_table::header(args.by)
            .map(|name| name.to_uppercase().replace("_HOURS", "-HOURS").replace('_', " "))
            .collect();
        let rows = rows.iter().map(|usage| usage_table::cells(args.by, usage, |name| name, 2));
        output::columns([header].into_iter().chain(rows))
    })
}
