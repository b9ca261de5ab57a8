//! This machine as one of the cluster's heads, whether it leads or not.

mod membership;
pub(crate) mod migrate;
mod peer_heartbeat;
mod peers;
mod raft_watchdog;
mod readiness;
pub(crate) mod standby;
pub(crate) mod standby_cache;

use std::{net::SocketAddr, sync::Arc};

use remuda_client::{Endpoint, files};
use remuda_common::{
    VERSION,
    base::secrets::Secret,
    protocol::{
        agent::ApiEndpoint,
        heads::{HeadId, HeadReport, Roster},
    },
};
use tokio::sync::{Mutex, watch};

pub use self::{membership::Seat, raft_watchdog::is_mute};
pub(crate) use self::{peer_heartbeat::keep_in_touch, peers::Others};
use crate::{
    ADMIN_TOKEN, Config, Keys,
    api::{Arrivals, Relayed},
    auth::{
        accounts::{Mint, random_secret},
        tls, vault,
    },
    journal::high_water_mark::Mark,
    nats::connection::Login,
    util::clock::Clock,
};

/// What it is connected to, or what it holds, is about to change under the coordinator.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct StartAfresh(pub &'static str);

#[derive(Clone)]
pub(crate) enum Role {
    /// It knows no leader.
    Waiting,
    /// It passes its connections on.
    Following(HeadId, Endpoint),
    Leading(axum::Router),
}

pub(crate) struct ThisHead {
    pub config: Arc<Config>,
    pub keys: Keys,
    pub mint: Mint,
    pub login: Login,
    pub certificate: Option<watch::Sender<tls::Served>>,
    pub admin_token: Secret,
    pub vault_key: String,
    pub relayed: Relayed,
    pub role: watch::Sender<Role>,
    pub report: watch::Sender<HeadReport>,
    pub mark: watch::Sender<Option<Mark>>,
    seat: watch::Sender<Arc<Seat>>,
    saving_seat: Mutex<()>,
}

impl ThisHead {
    /// This blocks.
    pub fn open(config: Config, bound: SocketAddr) -> anyhow::Result<(Self, Arrivals)> {
        let keys = Keys::open(&config.state_dir)?;
        let directory = &config.state_dir;
        let secret = |name| files::kept(&directory.join(name), || Ok(random_secret()));
        let authority = tls::authority(&config)?;
        let of_nats =
            if keys.uses_site_nats() { keys.site_authority.clone() } else { authority.clone() };
        let seat = Seat::load(directory)?.unwrap_or_else(|| Seat::new(None));
        let report = HeadReport {
            id: seat.id.clone(),
            version: VERSION.to_owned(),
            settings: config.shared_settings(),
            trouble: Some("it is connecting to NATS".to_owned()),
            wants_snapshot: false,
        };
        let (relayed, arrivals) = Relayed::new();
        let this = Self {
            mint: Mint { issuer: keys.issuer(), url: config.public_url(bound), authority },
            login: Login {
                urls: config.nats.clone(),
                authority: of_nats,
                pass: keys.coordinator_pass()?,
            },
            certificate: tls::Served::open(&config, Clock::start().now())?,
            admin_token: Secret(secret(ADMIN_TOKEN)?),
            vault_key: secret(vault::KEY_FILE)?,
            relayed,
            role: watch::Sender::new(Role::Waiting),
            report: watch::Sender::new(report),
            mark: watch::Sender::new(Mark::load(directory)?),
            seat: watch::Sender::new(seat.into()),
            saving_seat: Mutex::default(),
            keys,
            config: config.into(),
        };
        Ok((this, arrivals))
    }

    pub fn seat(&self) -> Arc<Seat> {
        self.seat.borrow().clone()
    }

    pub fn link(&self, token: Secret) -> ApiEndpoint {
        let seat = self.seat();
        let heads = if seat.roster.is_shared() { seat.roster.urls() } else { Vec::new() };
        let mut link = ApiEndpoint {
            heads,
            ..ApiEndpoint::to(self.mint.url.clone(), self.mint.authority.clone(), Some(token))
        };
        link.heads.sort_by_key(|url| *url != self.mint.url);
        link
    }

    /// It is on disk before anything acts on it.
    pub async fn change_seat(&self, change: impl FnOnce(&mut Seat)) -> anyhow::Result<()> {
        let _alone = self.saving_seat.lock().await;
        let mut seat = Seat::clone(&self.seat());
        let config = self.config.clone();
        change(&mut seat);
        let seat = tokio::task::spawn_blocking(move || seat.save(&config.state_dir).map(|()| seat));
        self.seat.send_replace(seat.await??.into());
        Ok(())
    }

    /// From the journal or from the leader, whichever is the first to say.
    pub async fn hear_of(&self, roster: &Roster) -> anyhow::Result<()> {
        let before = self.seat();
        if roster.revision <= before.roster.revision {
            return Ok(());
        }
        self.change_seat(|seat| {
            seat.roster = std::cmp::max_by_key(roster, &seat.roster, |it| it.revision).clone()
        })
        .await?;
        self.seat().require_member()?;
        anyhow::ensure!(
            before.group() == self.seat().group(),
            StartAfresh("its nats-server has a new store")
        );
        Ok(())
    }

    pub fn follow(&self, leader: &HeadId) -> anyhow::Result<()> {
        let seat = self.seat();
        let Some(other) = seat.roster.head(leader).filter(|other| other.id != seat.id) else {
            return Ok(());
        };
        let is_news = |role: &Role| {
            matches!(role, Role::Waiting)
                || matches!(role, Role::Following(known, _) if known != leader)
        };
        if is_news(&self.role.borrow()) {
            let link = ApiEndpoint { url: other.url.clone(), ..self.link(self.keys.head_token()) };
            let following = Role::Following(leader.clone(), Endpoint::alone(link)?);
            self.role.send_if_modified(|role| is_news(role).then(|| *role = following).is_some());
            tracing::info!("{} leads, and this head stands by", other.name);
        }
        Ok(())
    }

    pub fn set_trouble(&self, trouble: Option<String>) {
        self.report.send_if_modified(|report| {
            if let Some(new) = trouble.as_ref().filter(|_| report.trouble.is_none()) {
                tracing::warn!("{new}");
            }
            std::mem::replace(&mut report.trouble, trouble) != report.trouble
        });
    }
}
