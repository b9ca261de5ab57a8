//! `reserve`.

use std::path::PathBuf;

use remuda_common::{
    api::{
        booking::{Booking, BookingRequest},
        nodes::NodeView,
    },
    base::{
        error::UserError,
        hostlist,
        ids::{BookingId, ClassName, JobId, PoolName, UserName},
        units::{Gpus, Seconds},
    },
    node::inventory::read_labels,
};
use remuda_submit::values;
use serde::Serialize;

use crate::{
    client::Client,
    commands::jobs::{submit, upload::Uploads},
    job_args::JobArgs,
    output::{self, Format, joined},
    time_args,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Book whole machines, and print the booking's id. Jobs run in it with `--booking ID`
    Create(Box<CreateArgs>),
    /// List the bookings that have not ended
    List(Format),
    /// Give a booking's machines back
    Cancel { id: BookingId },
}

#[derive(clap::Args)]
pub struct CreateArgs {
    /// A job file to run in it
    file: Option<PathBuf>,
    /// A command to run on each of its nodes, with their GPUs, after `--`
    #[arg(last = true)]
    command: Vec<String>,
    /// `2h` from now, or `2031-05-17 09:00`. By default, now
    #[arg(long, value_name = "WHEN")]
    start: Option<String>,
    /// How long it lasts. By default, the class's default time limit
    #[arg(long, value_name = "DURATION")]
    time: Option<Seconds>,
    /// By default, all of --hosts, or else one
    #[arg(long, value_name = "N")]
    nodes: Option<u32>,
    /// Only these nodes, such as `gpu[01-08]`
    #[arg(long, value_name = "NODES")]
    hosts: Option<String>,
    /// The least that each node must have: `8`, or `h100:8`
    #[arg(long)]
    gpus: Option<String>,
    /// Only nodes with this label
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',')]
    label: Vec<String>,
    /// A `reserve` class. By default, the only one that you may use
    #[arg(long)]
    class: Option<ClassName>,
    /// A pool that the class permits. By default, its own
    #[arg(long)]
    pool: Option<PoolName>,
    /// Whose it is. Only an operator may name someone else
    #[arg(long, conflicts_with_all = ["file", "command"])]
    user: Option<UserName>,
    /// Others who may run jobs in it
    #[arg(long, value_name = "USERS", value_delimiter = ',')]
    guests: Vec<UserName>,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Created {
    #[serde(flatten)]
    booking: Booking,
    job: Option<JobId>,
}

impl CreateArgs {
    fn request(&self) -> Result<BookingRequest, UserError> {
        let (gpu_model, gpus) = self
            .gpus
            .as_deref()
            .map(values::gpus)
            .transpose()
            .map_err(|error| error.at("--gpus"))?
            .unwrap_or_default();
        Ok(BookingRequest {
            user: self.user.clone(),
            guests: self.guests.iter().cloned().collect(),
            class: self.class.clone(),
            pool: self.pool.clone(),
            nodes: self.nodes,
            hosts: hostlist::expand(self.hosts.as_deref().unwrap_or_default())?
                .into_iter()
                .collect(),
            labels: read_labels(&self.label.join(","))?,
            gpus,
            gpu_model,
            start: time_args::future("--start", self.start.as_deref())?,
            length: self.time,
        })
    }
}

async fn cancel(client: &Client, id: BookingId) -> anyhow::Result<()> {
    client.call::<Booking>(client.post(&format!("bookings/{id}/cancel"))).await?;
    output::note(format_args!("booking {id} is cancelled"));
    Ok(())
}

async fn create(client: &Client, args: CreateArgs) -> anyhow::Result<()> {
    let request = args.request()?;
    let has_file = args.file.is_some();
    let nodes = request.nodes.unwrap_or(request.hosts.len().max(1) as u32);
    let has_job = has_file || !args.command.is_empty();
    let submission = has_job
        .then(|| JobArgs::for_nodes(args.file, args.command, nodes).submission())
        .transpose()?;
    let booking: Booking = client.call(client.post("bookings").json(&request)).await?;
    let Booking { id, nodes, start, end, .. } = &booking;
    let mut job = None;
    if let Some(mut submission) = submission {
        submission.job.booking = Some(*id);
        let queue = async {
            let all: Vec<NodeView> = client.call(client.get("nodes")).await?;
            let gpus = all
                .iter()
                .filter(|node| nodes.contains(&node.name))
                .map(|node| node.gpus_total)
                .min();
            for role in submission.job.roles.iter_mut().filter(|_| !has_file) {
                role.gpus = Gpus::whole(gpus.unwrap_or(0).into());
            }
            let uploads = Uploads::plan(client, &mut submission, true).await?;
            uploads
                .send_for(client, &mut submission, async |whole| {
                    submit::send(client, "jobs", whole).await
                })
                .await
        };
        match queue.await {
            Ok(submitted) => job = Some(submitted.id),
            Err(error) => {
                if let Err(cause) = cancel(client, *id).await {
                    output::note(format_args!(
                        "booking {id} stays, since it cannot be cancelled: {cause:#}"
                    ));
                }
                return Err(error);
            }
        }
    }
    let with_job = job
        .map(|job| {
            format!(", for job {job}; `remuda reserve cancel {id}` frees it if that ends sooner")
        })
        .unwrap_or_default();
    output::note(format_args!("booked {} from {start:#} to {end:#}{with_job}", joined(nodes, ",")));
    args.format.print(&Created { booking, job }, |created| created.booking.id.to_string())
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    let format = match command {
        Command::Create(args) => return create(client, *args).await,
        Command::Cancel { id } => return cancel(client, id).await,
        Command::List(format) => format,
    };
    let bookings: Vec<Booking> = client.call(client.get("bookings")).await?;
    format.print(&bookings, |bookings| {
        let rows = bookings.iter().map(
            |Booking { id, user, guests, class, nodes, start, end, charge }| {
                [
                    id.to_string(),
                    user.to_string(),
                    class.to_string(),
                    joined(nodes, ","),
                    charge.gpus.to_string(),
                    format!("{start:#}"),
                    format!("{end:#}"),
                    joined(guests, ","),
                ]
            },
        );
        output::table(["ID", "USER", "CLASS", "NODES", "GPUS", "START", "END", "GUESTS"], rows)
    })
}
