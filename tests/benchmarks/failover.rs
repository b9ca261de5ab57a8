//! How long scheduling stops when the leading head is killed: from `kill -9` until a job that is submitted
//! right afterwards has started in its container.

use std::time::{Duration, SystemTime};

use remuda_harness::{Sandbox, ThreeHeads, eventually};

const KILLS: usize = 10;

fn main() {
    let mut cluster = ThreeHeads::start(Sandbox::new(env!("CARGO_BIN_EXE_remuda")), &["gpu1"], "");
    let mut number = 0;
    println!("| Killed | Median | Least | Most |");
    for (what, services) in [
        ("nothing", &[][..]),
        ("its coordinator", &["coordinator"]),
        ("its coordinator and its nats-server", &["coordinator", "nats"]),
    ] {
        let mut times: Vec<_> = (0..KILLS)
            .map(|round| {
                let leader = cluster.until_whole();
                // So that the kills fall at different points of the lease.
                std::thread::sleep(Duration::from_millis(2000 + 100 * round as u64));
                number += 1;
                let file = cluster.shared(&format!("started-{number}"));
                let killed_at = SystemTime::now();
                for service in services.iter() {
                    cluster.site.host(leader).kill(service);
                }
                let job = cluster
                    .alice
                    .submit(&cluster.flags("--gpus 1"), &format!("touch started-{number}"));
                let started_at =
                    eventually("it has started", || file.metadata().ok()?.modified().ok());
                cluster.alice.call(&["wait", &job]).ok();
                for service in services.iter().rev() {
                    cluster.site.host(leader).start(service);
                }
                started_at.duration_since(killed_at).unwrap().as_secs_f64()
            })
            .collect();
        times.sort_by(f64::total_cmp);
        let median = f64::midpoint(times[KILLS / 2 - 1], times[KILLS / 2]);
        println!("| {what} | {median:.1} s | {:.1} s | {:.1} s |", times[0], times[KILLS - 1]);
    }
}
