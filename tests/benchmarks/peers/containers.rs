//! Short containers a second on one node, each side until its last has been removed.

use std::time::Instant;

use futures_util::{StreamExt, stream};
use remuda_harness::{Dev, Image, figures::median, proxy::engine_socket, until};
use serde_json::{Value, json};

use crate::table::{self, Target};

/// So many that an array's slow start counts for little.
const CONTAINERS: u32 = 150;
/// For finding the loop's best concurrency.
const FEW: u32 = 48;
const ROUNDS: usize = 3;

fn rate(count: u32, run_all: impl FnOnce()) -> f64 {
    let began = Instant::now();
    run_all();
    f64::from(count) / began.elapsed().as_secs_f64()
}

async fn bare_loop(image: &str, count: u32, at_once: usize) {
    let http =
        reqwest::Client::builder().unix_socket(engine_socket()).tls_certs_only([]).build().unwrap();
    let call = async |request: reqwest::RequestBuilder| {
        request.send().await.unwrap().error_for_status().unwrap().bytes().await.unwrap()
    };
    let url = |path: &str| format!("http://docker/containers/{path}");
    let one = async |_| {
        let made =
            call(http.post(url("create")).json(&json!({ "Image": image, "Cmd": ["true"] }))).await;
        let made: Value = serde_json::from_slice(&made).unwrap();
        let id = made["Id"].as_str().unwrap();
        call(http.post(url(&format!("{id}/start")))).await;
        call(http.post(url(&format!("{id}/wait")))).await;
        call(http.delete(url(id))).await;
    };
    stream::iter(0..count).for_each_concurrent(at_once, one).await;
}

pub fn measure() {
    let image = Image::with_shell(&[]);
    let sandbox = crate::sandbox();
    let dev = Dev::start(&sandbox, &[]);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let bare =
        |count, at_once| rate(count, || runtime.block_on(bare_loop(&image.name, count, at_once)));
    let tried = [2, 4, 8, 16].map(|at_once| (bare(FEW, at_once), at_once));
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
    let braked = rate(CONTAINERS, as_an_array);
    // By default an array that should end within a minute does not grow.
    dev.cli.call(&["policy", "set", "classes.default.brakes.predict", "false"]).ok();
    let (ours, theirs) =
        (0..ROUNDS).map(|_| (rate(CONTAINERS, as_an_array), bare(CONTAINERS, best))).unzip();
    let other = format!("a loop on Docker's API, {best} at once");
    let beside = (other.as_str(), Some(median(theirs)));
    table::ratio("Short containers", "/s", median(ours), beside, Target::AtLeast(0.9));
    table::ratio("The same, with the default brakes", "/s", braked, beside, Target::AtLeast(0.9));
}
