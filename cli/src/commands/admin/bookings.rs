//! `reserve`: books whole nodes for a period of time.

use std::path::PathBuf;

use remuda_client::{Client, routes};
use remuda_common::{
    api::{
        booking::{Booking, BookingRequest},
        submission::Submission,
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
    commands::jobs::{submit, upload::Uploads},
    job_args::JobArgs,
    output::{self, Format, joined},
    time_args,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Book whole nodes, and print the booking's id. To run a job in the booking, give the job `--booking ID`
    Create(Box<CreateArgs>),
    /// List the bookings that have not ended
    List(Format),
    /// Cancel a booking, and free its nodes
    Cancel {
        /// The id of the booking
        id: BookingId,
    },
}

#[derive(clap::Args)]
pub struct CreateArgs {
    /// A job file to run in the booking
    file: Option<PathBuf>,
    /// A command to run on each booked node with all its GPUs, written after `--`
    #[arg(last = true)]
    command: Vec<String>,
    /// When the booking starts: `2h` from now, or `2031-05-17 09:00` [default: now]
    #[arg(long, value_name = "WHEN")]
    start: Option<String>,
    /// How long the booking lasts [default: the class's default time limit]
    #[arg(long, value_name = "DURATION")]
    time: Option<Seconds>,
    /// How many nodes to book [default: all of --hosts, or else 1]
    #[arg(long, value_name = "N")]
    nodes: Option<u32>,
    /// Choose only among these nodes, such as `gpu[01-08]`
    #[arg(long, value_name = "NODES")]
    hosts: Option<String>,
    /// The GPUs that each node must have at least: `8`, or `h100:8`
    #[arg(long)]
    gpus: Option<String>,
    /// Choose only nodes with this label
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',')]
    label: Vec<String>,
    /// The class to book in, which must be a `reserve` class [default: the only one that you may use]
    #[arg(long)]
    class: Option<ClassName>,
    /// The pool to book in, which the class must permit [default: the class's own pool]
    #[arg(long)]
    pool: Option<PoolName>,
    /// The user who owns the booking. Only an operator may name someone else
    #[arg(long, conflicts_with_all = ["file", "command"])]
    user: Option<UserName>,
    /// Other users who may run jobs in the booking
    #[arg(long, value_name = "USERS", value_delimiter = ',')]
    guests: Vec<UserName>,
    #[command(flatten)]
    format: Format,
}

/// What `reserve create --json` prints.
#[derive(Serialize)]
struct Created {
    #[serde(flatten)]
    booking: Booking,
    job: Option<JobId>,
}

impl CreateArgs {
    fn request(&self) -> Result<BookingRequest, UserError> {
        let (gpu_model, gpus) = match &self.gpus {
            Some(text) => values::gpus(text).map_err(|error| error.at("--gpus"))?,
            None => Default::default(),
        };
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
    client.send(routes::cancel_booking(id)).await?;
    output::note(format_args!("booking {id} is cancelled"));
    Ok(())
}

/// Gives each task all the GPUs of the smallest booked node.
async fn take_all_gpus(
    client: &Client,
    booking: &Booking,
    submission: &mut Submission,
) -> anyhow::Result<()> {
    let nodes = client.call(routes::list_nodes()).await?;
    let booked = nodes.iter().filter(|node| booking.nodes.contains(&node.name));
    let gpus = booked.map(|node| node.gpus_total).min().unwrap_or(0);
    for role in &mut submission.job.roles {
        role.gpus = Gpus::whole(gpus.into());
    }
    Ok(())
}

/// Submits a job to run in a booking. A job from a file states its own GPUs, and a command takes all.
async fn submit_in_booking(
    client: &Client,
    booking: &Booking,
    mut submission: Submission,
    is_from_file: bool,
) -> anyhow::Result<JobId> {
    submission.job.booking = Some(booking.id);
    if !is_from_file {
        take_all_gpus(client, booking, &mut submission).await?;
    }
    let uploads = Uploads::plan(client, &mut submission, true).await?;
    let upload = uploads.send(client, &mut submission).await?;
    let outcome = submit::send(client, routes::submit_job(&submission)).await;
    upload.close_after(client, &outcome).await;
    Ok(outcome?.id)
}

async fn create(client: &Client, args: CreateArgs) -> anyhow::Result<()> {
    let request = args.request()?;
    // The job is read first, so that an error in it books nothing.
    let is_from_file = args.file.is_some();
    let mut submission = None;
    if is_from_file || !args.command.is_empty() {
        let node_count = request.nodes.unwrap_or(request.hosts.len().max(1) as u32);
        submission = Some(JobArgs::for_nodes(args.file, args.command, node_count).submission()?);
    }

    let booking = client.call(routes::create_booking(&request)).await?;
    let Booking { id, nodes, start, end, .. } = &booking;
    let mut job = None;
    if let Some(submission) = submission {
        let outcome = submit_in_booking(client, &booking, submission, is_from_file).await;
        if outcome.is_err()
            && let Err(cause) = cancel(client, *id).await
        {
            output::note(format_args!(
                "booking {id} stays, since it cannot be cancelled: {cause:#}"
            ));
        }
        job = Some(outcome?);
    }

    let mut message = format!("booked {} from {start:#} to {end:#}", joined(nodes, ","));
    if let Some(job) = job {
        message +=
            &format!(", for job {job}; `remuda reserve cancel {id}` frees it if that ends sooner");
    }
    output::note(message);
    args.format.print(&Created { booking, job }, |created| created.booking.id.to_string())
}

fn table(bookings: &[Booking]) -> String {
    let rows = bookings.iter().map(|booking| {
        [
            booking.id.to_string(),
            booking.user.to_string(),
            booking.class.to_string(),
            joined(&booking.nodes, ","),
            booking.charge.gpus.to_string(),
            format!("{:#}", booking.start),
            format!("{:#}", booking.end),
            joined(&booking.guests, ","),
        ]
    });
    output::table(["ID", "USER", "CLASS", "NODES", "GPUS", "START", "END", "GUESTS"], rows)
}

pub async fn run(client: &Client, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Create(args) => create(client, *args).await,
        Command::Cancel { id } => cancel(client, id).await,
        Command::List(format) => {
            let bookings = client.call(routes::list_bookings()).await?;
            format.print(bookings.as_slice(), table)
        }
    }
}
