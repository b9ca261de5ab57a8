//! Finds a nats-server that has stopped storing because its disk was full. It never resumes by itself.

use std::{path::Path, time::Duration};

use remuda_common::base::units::Bytes;
use serde_json::Value;
use tokio::time::sleep;

use crate::{
    Keys,
    auth::tls,
    config::Config,
    nats::connection::{Bus, Login, Traffic},
    util::disk::free_space,
};

const INTERVAL: Duration = Duration::from_secs(1);
/// With less than this free, a write may have failed. Some versions then close only that one stream.
const NO_SPACE: Bytes = Bytes::mib(1);
/// A server is started again only once it has this much to write to.
const ENOUGH_SPACE: Bytes = Bytes::mib(8);

/// Returns once a head's own server has run out of space in `store`, and there is space again.
pub async fn until_store_can_resume(
    config: &Config,
    keys: &Keys,
    store: &Path,
) -> anyhow::Result<()> {
    let authority = tls::authority(config)?;
    let credentials = keys.system_credentials()?;
    let login = Login { urls: config.nats.clone(), authority, credentials };
    let bus = Bus::connect(&login, Traffic::System).await?;
    while free_space(store).await? >= NO_SPACE && !is_jetstream_disabled(&bus).await {
        sleep(INTERVAL).await;
    }
    while free_space(store).await? < ENOUGH_SPACE {
        sleep(INTERVAL).await;
    }
    Ok(())
}

/// A server that does not answer has not said so.
async fn is_jetstream_disabled(bus: &Bus) -> bool {
    let subject = format!("$SYS.REQ.SERVER.{}.JSZ", bus.client.server_info().server_id);
    let Ok(reply) = bus.client.request(subject, "".into()).await else { return false };
    serde_json::from_slice::<Value>(&reply.payload)
        .is_ok_and(|answer| answer["data"]["disabled"] == true)
}
