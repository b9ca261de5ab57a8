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

use remuda_harness::{Cli, Cluster, Sandbox, Setup, until};
use tokio::net::{TcpListener, TcpStream};

const MIB: u64 = 1 << 20;
/// Half of it is in one file, and half in these.
const SMALL_FILES: u64 = 16_384;
const TARGET_MIB: f64 = 64.0;

fn mib(process: u32, field: &str) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(field))?;
    Some(line.trim().strip_suffix(" kB")?.parse::<f64>().ok()? / 1024.0)
}

/// The most that the command held.
fn peak_of(cli: &Cli, arguments: &[&str]) -> f64 {
    let mut process = cli.spawn(arguments);
    let mut peak = 0.0;
    while !process.has_ended() {
        peak = mib(process.id(), "VmHWM:").unwrap_or(peak);
        std::thread::sleep(Duration::from_millis(1));
    }
    process.finish().ok();
    peak
}

/// A login that leads through a relay, and the bytes that clients have sent over connections now closed.
fn counted(cluster: &Cluster, cli: &Cli) -> (Cli, Arc<AtomicU64>, Arc<()>) {
    let listener = cluster.runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let login = format!(
        "url = 'http://{}'\ntoken = '{}'",
        listener.local_addr().unwrap(),
        cluster.token("alice")
    );
    let sent = Arc::<AtomicU64>::default();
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
                let (up, _) =
                    tokio::io::copy_bidirectional(&mut client, &mut server).await.unwrap();
                total.fetch_add(up, Ordering::Relaxed);
                drop(open);
            });
        }
    });
    (cli.with_env("REMUDA_CONFIG", cluster.sandbox.write("counted.toml", login)), sent, open)
}

fn main() {
    let cluster =
        Cluster::start(Sandbox::new(env!("CARGO_BIN_EXE_remuda")), Setup::with_gpus(&[0]));
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let daemons = [cluster.coordinator.id(), cluster.agents["a"].id(), cluster.nats.id()];
    let run = |script| ["run", "--upload", ".", "--outputs", "out", "--", "sh", "-c", script];
    alice.write("first", "a small folder gives the baseline");
    let cli_at_rest = peak_of(&alice, &run("touch out"));
    let at_rest = daemons.map(|process| mib(process, "VmRSS:").unwrap());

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
        // This resets the peak.
        for process in daemons.iter() {
            fs::write(format!("/proc/{process}/clear_refs"), "5").unwrap();
        }
        let start = Instant::now();
        let cli = peak_of(&alice, arguments) - cli_at_rest;
        let [coordinator, agent, nats] =
            [0, 1, 2].map(|which| mib(daemons[which], "VmHWM:").unwrap() - at_rest[which]);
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
    println!("the highest rise is {:.2} of the {TARGET_MIB} MiB allowed", highest / TARGET_MIB);

    let (relayed, sent, open) = counted(&cluster, &alice);
    let used = || alice.json(&["files"])["used_bytes"].as_u64().unwrap();
    let before = used();
    relayed.call(&["submit", "--hold", "--upload", ".", "--", "true"]).ok();
    until("its connections have closed", || Arc::strong_count(&open) == 1);
    let sent = sent.load(Ordering::Relaxed);
    println!(
        "the same folder again: {sent} bytes of requests, {:.5} of its size, and {} new bytes in the store",
        sent as f64 / (1024 * MIB) as f64,
        used() - before
    );
}
