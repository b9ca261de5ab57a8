//! Makes room on a disk that is filling: images that remuda has pulled, and its own cache. Those
//! used longest ago go first. An image that the admin has put there is never touched.

use std::{
    fs,
    io::{self, Write},
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use remuda_client::files::if_present;
use remuda_common::base::units::Bytes;

use crate::{
    Node, off_thread,
    runtime::docker::{CONFLICT, image_directories, images::Image},
    state_dir::{PULLED_IMAGES, free_space},
};

const LOOK_EVERY: Duration = Duration::from_secs(60);

fn record(node: &Node, id: &str) -> PathBuf {
    node.store.root.join(PULLED_IMAGES).join(id)
}

/// The record lists the names that remuda has brought here. This blocks.
pub(crate) fn note_use(node: &Node, image: &Image, is_new_here: bool) -> io::Result<()> {
    let opened = fs::File::options().append(true).create(is_new_here).open(record(node, &image.id));
    match if_present(opened)? {
        Some(mut file) if is_new_here => writeln!(file, "{}", image.name),
        Some(file) => file.set_modified(SystemTime::now()),
        None => Ok(()),
    }
}

fn oldest_first(node: &Node) -> io::Result<Vec<(SystemTime, String)>> {
    let dated = |entry: io::Result<fs::DirEntry>| {
        entry.and_then(|entry| {
            Ok((entry.metadata()?.modified()?, entry.file_name().to_string_lossy().into_owned()))
        })
    };
    let mut all = fs::read_dir(record(node, ""))?.map(dated).collect::<io::Result<Vec<_>>>()?;
    all.sort();
    Ok(all)
}

/// Of the fullest, with its directory. An agent that is not root, or that runs in a container, may not see that.
pub(crate) async fn free_for_docker(
    node: &Node,
) -> Result<Option<(String, Bytes)>, crate::runtime::docker::Error> {
    let directories = image_directories(&node.engine.info().await?).into_iter();
    let each = directories
        .filter_map(|directory| free_space(directory.as_ref()).ok().map(|free| (directory, free)));
    Ok(off_thread(|| each.min_by_key(|(_, free)| *free)).await)
}

pub(crate) async fn remove_images(node: &Arc<Node>) -> anyhow::Result<()> {
    let own = node.clone();
    for (_, id) in off_thread(move || oldest_first(&own)).await? {
        if free_for_docker(node)
            .await?
            .is_none_or(|(_, free)| free >= node.config.limits.clean_below)
        {
            break;
        }
        // A task that is fetching its files has no container yet to keep its image.
        if node
            .images_in_hand
            .borrow()
            .iter()
            .any(|held| held.upgrade().is_some_and(|held| *held == id))
        {
            continue;
        }
        let record = record(node, &id);
        let names = if_present(tokio::fs::read_to_string(&record).await)?.unwrap_or_default();
        match node.engine.remove_image(&id, &names).await {
            Ok(true) => tracing::info!(
                "removed the image {}, for lack of room",
                names.lines().next().unwrap_or(&id)
            ),
            Err(error) if !error.is(CONFLICT) => return Err(error.into()),
            _ => continue,
        }
        if_present(tokio::fs::remove_file(record).await)?;
    }
    Ok(())
}

pub(crate) async fn run(node: &Arc<Node>) -> anyhow::Result<()> {
    loop {
        let own = node.clone();
        if let Err(error) =
            off_thread(move || own.cache.make_room(own.config.limits.clean_below)).await
        {
            tracing::warn!("cannot shrink the cache: {error}");
        }
        if let Err(error) = remove_images(node).await {
            tracing::warn!("cannot remove unused images: {error:#}");
        }
        tokio::time::sleep(LOOK_EVERY.min(4 * node.config.limits.usage_every.duration())).await;
    }
}
