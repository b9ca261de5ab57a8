//! Compares what remuda reads from NVML with `nvidia-smi`. These tests need no containers.

use std::time::Duration;

use serde_json::{Value, json};

use crate::programs::{Process, json, nvidia_smi, remuda};

const QUERY: &str = "--query-gpu=uuid,name,driver_version,memory.total,memory.used,utilization.gpu,\
                     temperature.gpu,power.draw";

#[test]
#[ignore = "needs idle NVIDIA GPUs"]
fn the_probe_agrees_with_nvidia_smi() {
    let probe = json(remuda().arg("probe"));
    let listing = nvidia_smi(&[QUERY, "--format=csv,noheader,nounits"]);
    let gpus = probe["gpus"].as_array().unwrap();
    assert_eq!(probe["fault"], Value::Null);
    assert_eq!(gpus.len(), listing.lines().count());

    for line in listing.lines() {
        let theirs: Vec<&str> = line.split(", ").collect();
        let ours = gpus.iter().find(|gpu| gpu["uuid"] == theirs[0]).expect("the same UUIDs");
        assert_eq!([&ours["model"], &probe["driver_version"]], [theirs[1], theirs[2]]);
        // The two samples are moments apart, so each figure that changes has a tolerance.
        let mib = f64::from(1 << 20);
        for (key, unit, text, tolerance) in [
            ("memory_bytes", mib, theirs[3], 1.0),
            ("memory_used_bytes", mib, theirs[4], 64.0),
            ("utilization_percent", 1.0, theirs[5], 10.0),
            ("temperature_celsius", 1.0, theirs[6], 5.0),
            ("power_watts", 1.0, theirs[7], 40.0),
        ] {
            match (ours[key].as_f64(), text.parse::<f64>().ok()) {
                (Some(ours), Some(theirs)) => {
                    assert!((ours / unit - theirs).abs() <= tolerance, "{key}: {ours}, {theirs}")
                }
                (ours, theirs) => assert_eq!(ours, theirs, "{key}"),
            }
        }
        let details = nvidia_smi(&["--query", "--id", theirs[0]]);
        let minor = details.lines().find(|line| line.contains("Minor Number")).unwrap();
        assert_eq!(ours["minor"].as_u64(), minor.rsplit(' ').next().unwrap().parse().ok());
        let processes =
            nvidia_smi(&["--query-compute-apps=pid", "--format=csv,noheader", "--id", theirs[0]]);
        assert_eq!(ours["processes"].as_array().unwrap().len(), processes.lines().count());
    }
}

#[test]
#[ignore = "needs NVIDIA GPUs"]
fn every_gpu_can_be_registered_for_xid_events() {
    let mut watcher = Process::spawn(remuda().arg("watch-nvml"));
    watcher.wait_for_output("]}}");
    let message: Value =
        serde_json::from_str(watcher.stdout().trim().lines().last().unwrap()).unwrap();
    assert_eq!(message, json!({"watching": {"refused": []}}));
    // The watcher exits at once if it has no GPU to watch. The pause is long enough for several of
    // its waits for an event to time out.
    std::thread::sleep(Duration::from_secs(2));
    assert!(!watcher.has_ended(), "{}", watcher.stderr());
}

#[test]
#[ignore = "needs NVIDIA GPUs"]
fn the_topology_agrees_with_nvidia_smi() {
    let probe = json(remuda().arg("probe"));
    let gpus = probe["gpus"].as_array().unwrap();
    let matrix = nvidia_smi(&["topo", "--matrix"]);
    for gpu in gpus {
        let row = matrix
            .lines()
            .find(|line| line.starts_with(&format!("GPU{}\t", gpu["index"])))
            .unwrap();
        let cells: Vec<_> = row.split_whitespace().skip(1).collect();
        let ours = &gpu["topology"];
        for (peer, link) in cells.iter().enumerate().take(gpus.len()) {
            let has = |key: &str| ours[key].as_array().unwrap().contains(&peer.into());
            assert_eq!(has("nvlink_peers"), link.starts_with("NV"), "{row}");
            assert!(
                link.starts_with("NV") || has("switch_peers") == ["PIX", "PXB"].contains(link),
                "{row}"
            );
        }
        // The links are followed by the CPUs, and then by the NUMA node.
        let mut affinity =
            cells.iter().skip_while(|cell| !cell.starts_with(|c: char| c.is_ascii_digit()));
        let ranges = ours["near_cpus"].as_array().unwrap().iter().map(|range| {
            if range[0] == range[1] {
                range[0].to_string()
            } else {
                format!("{}-{}", range[0], range[1])
            }
        });
        assert_eq!(ranges.collect::<Vec<_>>().join(","), *affinity.next().unwrap_or(&""), "{row}");
        if let Some(node) = affinity.next().and_then(|node| node.parse::<u64>().ok()) {
            assert_eq!(ours["numa_node"], node, "{row}");
        }
    }
}
