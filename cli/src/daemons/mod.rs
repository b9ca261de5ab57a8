//! The entry points of the services: `nats`, `coordinator`, `agent` and `relay`. The coordinator and the
//! agent are crates of their own, so this only reads their configuration and runs them until a signal.

mod nats;
mod relay;

use std::{env, path::PathBuf, time::Duration};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use remuda_common::protocol::enrollment::ProtocolVersion;
use remuda_coordinator::{Coordinator, End, bootstrap};

use crate::{
    client::login,
    local::{
        files,
        logging::{set_log_level, start_logging},
        paths::Paths,
        signals::Interrupts,
    },
};

#[derive(clap::Args)]
pub struct Args {
    /// The configuration file [default: the one in /etc/remuda]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

/// Raises the limit on open files. The usual limit is less than one user's share of connections.
fn allow_many_connections() -> nix::Result<()> {
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)
}

/// Runs a service until it fails, or until Ctrl-C or SIGTERM.
async fn until_stopped(service: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let mut interrupts = Interrupts::catch()?;
    tokio::select! {
        stopped = service => stopped,
        () = interrupts.next() => Ok(()),
    }
}

pub async fn nats() -> anyhow::Result<()> {
    start_logging();
    nats::run(&Paths::find()).await
}

/// Runs the coordinator, and starts it again in the same process whenever it asks for that. The
/// listener stays open throughout, so clients wait and are not refused.
pub async fn coordinator(args: Args) -> anyhow::Result<()> {
    let file = args.config.unwrap_or(Paths::find().coordinator_file);
    let text = files::read_text(&file, files::MAX_CONFIG)?;
    let mut config: remuda_coordinator::Config = files::parse_toml(&text, &file)?;
    config.check().map_err(|error| error.at(file.display()))?;
    config.text = Some(text);
    config.set_log_level = Some(set_log_level);
    start_logging();
    allow_many_connections()?;
    let listener = remuda_coordinator::listen(config.listen).await?.into_std()?;
    until_stopped(async {
        loop {
            let config = config.clone();
            let listener = listener.try_clone()?;
            // Each run has a runtime of its own, so that no task of a leader that has stood down survives.
            let run = tokio::task::spawn_blocking(move || {
                let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
                let end = runtime.block_on(run_coordinator_once(config, listener));
                runtime.shutdown_timeout(Duration::from_secs(5));
                end
            });
            match run.await?? {
                End::Again(why) => tracing::warn!("starting afresh: {why:#}"),
                End::ForGood(error) => return Err(error),
            }
        }
    })
    .await
}

/// Runs the coordinator until it stands down or fails.
async fn run_coordinator_once(
    config: remuda_coordinator::Config,
    listener: std::net::TcpListener,
) -> anyhow::Result<End> {
    let login_file = config.state_dir.join(login::FILE);
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let mut coordinator =
        Coordinator::start(config, listener, bootstrap::root(), remuda_portal::router).await?;
    // systemd is told now, and not once this head serves: that may wait for NATS or for other heads,
    // which an admin may start only after `systemctl start` has returned.
    notify_systemd();
    if let Err(end) = coordinator.until_it_serves().await {
        return Ok(end);
    }
    // On a full disk the coordinator must still come up, to look after the jobs that it has.
    if let Err(error) = login::save(&login_file, &coordinator.admin) {
        tracing::warn!("{error:#}");
    }
    tracing::info!(
        "serving {}; an admin's login is in {}",
        coordinator.admin.url,
        login_file.display()
    );
    Ok(coordinator.end().await)
}

pub async fn agent(args: Args) -> anyhow::Result<()> {
    let paths = Paths::find();
    let file = args.config.unwrap_or(paths.agent_file);
    let mut config: remuda_agent::Config = files::read_toml(&file)?;
    config.check().map_err(|error| error.at(file.display()))?;
    // Jobs must not see these paths. If this machine is also a head, they hold the cluster's keys.
    config.hidden.extend([paths.etc, paths.state, file]);
    config.set_log_level = Some(set_log_level);
    // In a debug build, tests can make the agent pretend to be another release.
    if cfg!(debug_assertions)
        && let Ok(number) = env::var("REMUDA_PROTOCOL")
    {
        config.protocol = ProtocolVersion(number.parse()?);
    }
    start_logging();
    until_stopped(remuda_agent::run(config)).await
}

pub async fn relay() -> anyhow::Result<()> {
    start_logging();
    allow_many_connections()?;
    until_stopped(relay::serve(&Paths::find())).await
}

/// Tells systemd, if that has started this process, that the service is ready.
fn notify_systemd() {
    if let Err(error) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}
