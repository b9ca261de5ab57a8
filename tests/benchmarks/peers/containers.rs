//! Short containers per second on one node, compared with a plain loop on Docker's API.
//! Each side is timed until its last container has been removed.

use std::time::Instant;

use futures_util::{StreamExt, stream};
use remuda_harness::{Dev, Image, figures::median, proxy::engine_socket, until};
use serde_json::{Value, json};

use crate::table;

/// Enough containers that an array's slow start counts for little.
const CONTAINERS: u32 = 150;
/// The containers of each trial that looks for the loop's best concurrency.
const TRIAL_CONTAINERS: u32 = 48;
const ROUNDS: usize = 3;

fn rate(count: u32, run_all: impl FnOnce()) -> f64 {
    let start = Instant::now();
    run_all();
    f64::from(count) / start.elapsed().as_secs_f64()
}

async fn bare_loop(image: &str, count: u32, concurrency: usize) {
    let http =
        reqwest::Client::builder().unix_socket(engine_socket()).tls_certs_only([]).build().unwrap();
    let call = async |request: reqwest::RequestBuilder| {
        request.send().await.unwrap().error_for_status().unwrap().bytes().await.unwrap()
    };
    let url = |path: &str| format!("http://docker/containers/{path}");
    let run_container = async |_| {
        let created =
            call(http.post(url("create")).json(&json!({ "Image": image, "Cmd": ["true"] }))).await;
        let created: Value = serde_json::from_slice(&created).unwrap();
        let id = created["Id"].as_str().unwrap();
        call(http.post(url(&format!("{id}/start")))).await;
        call(http.post(url(&format!("{id}/wait")))).await;
        call(http.delete(url(id))).await;
    };
    stream::iter(0..count).for_each_concurrent(concurrency, run_container).await;
}

pub fn measure() {
    let image = Image::with_shell(&[]);
    let sandbox = crate::sandbox();
    let dev = Dev::start(&sandbox, &[]);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let bare = |count, concurrency| {
        rate(count, || runtime.block_on(bare_loop(&image.name, count, concurrency)))
    };
    let tried = [2, 4, 8, 16].map(|concurrency| (bare(TRIAL_CONTAINERS, concurrency), concurrency));
    let (_, best) = tried.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
    let array = format!(
        "submit --array 1-{CONTAINERS} --cpus 0.125 --memory 128M --image {} -- true",
        image.name
    );
    let as_an_array = || {
        let job = dev.cli.call(&array.split(' ').collect::<Vec<_>>()).ok();
        dev.cli.call(&["wait", job.trim()]).ok();
        until("all are removed", || sandbox.containers().is_empty());
    };
    let mut ours = Vec::new();
    let mut theirs = Vec::new();
    for _ in 0..ROUNDS {
        ours.push(rate(CONTAINERS, as_an_array));
        theirs.push(bare(CONTAINERS, best));
    }
    let other = format!("a loop on Docker's API, {best} at once");
    let theirs = Some(median(theirs));
    table::compared("An array of short containers", "/s", median(ours), &other, theirs);
}
