//! How long scheduling stops when the leading head is killed. The time runs from `kill -9` until a
//! job that is submitted right afterwards has started in its container.

use std::{
    thread::sleep,
    time::{Duration, SystemTime},
};

use remuda_harness::{Sandbox, ThreeHeads, eventually};

const KILLS: usize = 10;

/// Kills these services of the leader, times one job, and then starts the services again.
fn seconds_to_fail_over(cluster: &mut ThreeHeads, services: &[&str], round: usize) -> f64 {
    let leader = cluster.until_standbys_are_ready();
    // The pause varies, so that the kills fall at different points of the leader's lease.
    sleep(Duration::from_millis(2000 + 100 * round as u64));
    let marker = format!("started-{}-{round}", services.len());
    let killed_at = SystemTime::now();
    for service in services {
        cluster.site.host(leader).kill(service);
    }
    let job = cluster.alice.submit(&cluster.flags("--gpus 1"), &format!("touch {marker}"));
    let started_at = eventually("the job has started", || {
        cluster.shared(&marker).metadata().ok()?.modified().ok()
    });
    cluster.alice.call(&["wait", &job]).ok();
    for service in services.iter().rev() {
        cluster.site.host(leader).start(service);
    }
    started_at.duration_since(killed_at).unwrap().as_secs_f64()
}

fn main() {
    let mut cluster = ThreeHeads::start(Sandbox::new(env!("CARGO_BIN_EXE_remuda")), &["gpu1"], "");
    println!("| Killed | Median | Minimum | Maximum |");
    for (killed, services) in [
        ("nothing", &[][..]),
        ("the coordinator", &["coordinator"]),
        ("the coordinator and nats-server", &["coordinator", "nats"]),
    ] {
        let mut times: Vec<f64> =
            (0..KILLS).map(|round| seconds_to_fail_over(&mut cluster, services, round)).collect();
        times.sort_by(f64::total_cmp);
        let median = f64::midpoint(times[KILLS / 2 - 1], times[KILLS / 2]);
        println!("| {killed} | {median:.1} s | {:.1} s | {:.1} s |", times[0], times[KILLS - 1]);
    }
}
