//! Makes room at intervals on disks that are filling up, by shrinking the cache and removing images.

use std::{sync::Arc, time::Duration};

use super::images::Images;
use crate::{base::off_thread, config::Limits, files::Cache};

const MAX_INTERVAL: Duration = Duration::from_secs(60);

pub async fn run(images: &Images, cache: &Arc<Cache>, limits: Limits) -> anyhow::Result<()> {
    let interval = MAX_INTERVAL.min(4 * limits.usage_every.duration());
    loop {
        let cache = cache.clone();
        if let Err(error) = off_thread(move || cache.make_room(limits.clean_below)).await {
            tracing::warn!("cannot shrink the cache: {error}");
        }
        images.make_room().await;
        tokio::time::sleep(interval).await;
    }
}
