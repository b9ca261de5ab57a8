//! How much each process's memory rises while 1 GiB is uploaded, staged, saved and fetched, and how
//! much is sent when the same directory is submitted again.

use std::{
    fs::{self, File},
    io::{self, Read},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use remuda_harness::{
    Cli, Cluster, Sandbox, Setup,
    figures::{peak_mib, resident_mib},
    until,
};
use tokio::net::{TcpListener, TcpStream};

const MIB: u64 = 1 << 20;
/// Half of the data is in one large file, and half in this many small ones.
const SMALL_FILES: u64 = 16_384;

/// Runs a command, and returns its peak resident memory in MiB.
fn peak_of(cli: &Cli, arguments: &[&str]) -> f64 {
    let mut process = cli.spawn(arguments);
    let mut peak = 0.0;
    while !process.has_ended() {
        peak = peak_mib(process.id()).unwrap_or(peak);
        std::thread::sleep(Duration::from_millis(1));
    }
    process.finish().ok();
    peak
}

/// Runs a command through a TCP relay, and returns how many bytes it has sent to the coordinator.
fn bytes_sent_by(cluster: &Cluster, cli: &Cli, arguments: &[&str]) -> u64 {
    let listener = cluster.runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let login = format!(
        "url = 'http://{}'\ntoken = '{}'",
        listener.local_addr().unwrap(),
        cluster.token("alice")
    );
    let sent = Arc::<AtomicU64>::default();
    // Each open connection holds a reference to this.
    let open = Arc::new(());
    let coordinator = cluster.rest_address();
    let total = sent.clone();
    let while_open = Arc::downgrade(&open);
    cluster.runtime.spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let total = total.clone();
            let open = while_open.upgrade();
            tokio::spawn(async move {
                let mut server = TcpStream::connect(coordinator).await.unwrap();
                let (uploaded, _) =
                    tokio::io::copy_bidirectional(&mut client, &mut server).await.unwrap();
                total.fetch_add(uploaded, Ordering::Relaxed);
                drop(open);
            });
        }
    });
    let relayed = cli.with_env("REMUDA_CONFIG", cluster.sandbox.write("relayed.toml", login));
    relayed.call(arguments).ok();
    until("the command's connections have closed", || Arc::strong_count(&open) == 1);
    sent.load(Ordering::Relaxed)
}

fn main() {
    let cluster =
        Cluster::start(Sandbox::new(env!("CARGO_BIN_EXE_remuda")), Setup::with_gpus(&[0]));
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let daemons = [cluster.coordinator.id(), cluster.agents["a"].id(), cluster.nats.id()];
    let run = |script| ["run", "--upload", ".", "--outputs", "out", "--", "sh", "-c", script];
    alice.write("first", "a small directory gives the baseline");
    let cli_at_rest = peak_of(&alice, &run("touch out"));
    let at_rest = daemons.map(resident_mib);

    let mut random = File::open("/dev/urandom").unwrap();
    let sizes = (0..SMALL_FILES).map(|_| 512 * MIB / SMALL_FILES).chain([512 * MIB]);
    for (number, size) in sizes.enumerate() {
        let path = alice.write(&format!("data/{}/{number}", number / 256), "");
        io::copy(&mut (&mut random).take(size), &mut File::create(path).unwrap()).unwrap();
    }

    println!(
        "{:<18}{:>8}{:>13}{:>8}{:>13}{:>9}",
        "rise in MiB", "CLI", "coordinator", "agent", "nats-server", "seconds"
    );
    let mut highest = 0f64;
    let mut measure = |what: &str, arguments: &[&str]| {
        // Writing 5 resets a process's peak.
        for process in daemons {
            fs::write(format!("/proc/{process}/clear_refs"), "5").unwrap();
        }
        let start = Instant::now();
        let cli = peak_of(&alice, arguments) - cli_at_rest;
        let [coordinator, agent, nats] =
            [0, 1, 2].map(|which| peak_mib(daemons[which]).unwrap() - at_rest[which]);
        println!(
            "{what:<18}{cli:>8.1}{coordinator:>13.1}{agent:>8.1}{nats:>13.1}{:>9.1}",
            start.elapsed().as_secs_f64()
        );
        highest = [cli, coordinator, agent, nats].into_iter().fold(highest, f64::max);
    };
    measure("upload and stage", &run("test $(cat data/*/* | wc -c) = 1073741824"));
    measure(
        "save 1 GiB",
        &["run", "--outputs", "out", "--", "sh", "-c", "head -c 1073741824 /dev/urandom > out"],
    );
    measure("fetch it", &["fetch", "3", cluster.sandbox.path("fetched").to_str().unwrap()]);
    println!("the highest rise is {highest:.1} MiB");

    let used = || alice.json(&["files"])["used_bytes"].as_u64().unwrap();
    let before = used();
    let sent =
        bytes_sent_by(&cluster, &alice, &["submit", "--hold", "--upload", ".", "--", "true"]);
    println!(
        "the same directory again: {sent} bytes of requests, {:.5} of its size, and {} new bytes in the store",
        sent as f64 / (1024 * MIB) as f64,
        used() - before
    );
}
