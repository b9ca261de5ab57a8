//! For a machine with NVIDIA GPUs: `tests/run --hardware`.

use std::process::Command;

use remuda_harness::Dev;
use serde_json::Value;

use crate::sandbox;

const QUERY: &str = "--query-gpu=uuid,name,driver_version,memory.total,memory.used,utilization.gpu,\
                     temperature.gpu,power.draw";

fn nvidia_smi(arguments: &[&str]) -> String {
    let output =
        Command::new("nvidia-smi").args(arguments).output().expect("nvidia-smi is installed");
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "needs idle NVIDIA GPUs"]
fn the_probe_agrees_with_nvidia_smi() {
    let sandbox = sandbox();
    let loader_path = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let probe = sandbox.cli(None).with_env("LD_LIBRARY_PATH", loader_path).json(&["probe"]);
    let listing = nvidia_smi(&[QUERY, "--format=csv,noheader,nounits"]);
    let gpus = probe["gpus"].as_array().unwrap();
    assert_eq!(probe["fault"], Value::Null);
    assert_eq!(gpus.len(), listing.lines().count());

    for line in listing.lines() {
        let theirs: Vec<&str> = line.split(", ").collect();
        let ours = gpus.iter().find(|gpu| gpu["uuid"] == theirs[0]).expect("the same UUIDs");
        assert_eq!([&ours["model"], &probe["driver_version"]], [theirs[1], theirs[2]]);
        // The two samples are moments apart, so what moves is given some room.
        let mib = f64::from(1 << 20);
        for (key, unit, text, room) in [
            ("memory_bytes", mib, theirs[3], 1.0),
            ("memory_used_bytes", mib, theirs[4], 64.0),
            ("utilization_percent", 1.0, theirs[5], 10.0),
            ("temperature_celsius", 1.0, theirs[6], 5.0),
            ("power_watts", 1.0, theirs[7], 40.0),
        ] {
            match (ours[key].as_f64(), text.parse::<f64>().ok()) {
                (Some(ours), Some(theirs)) => {
                    assert!((ours / unit - theirs).abs() <= room, "{key}: {ours}, {theirs}")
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
fn a_job_sees_its_own_gpu_and_no_other() {
    let sandbox = sandbox();
    let dev = Dev::start(&sandbox, &[]);
    let script = "echo $REMUDA_GPUS; nvidia-smi --query-gpu=uuid --format=csv,noheader";
    let printed = dev.cli.run("--gpus 1", script).ok();
    let (given, seen) = printed.split_once('\n').unwrap();
    assert_eq!(seen.trim(), given);
    assert!(!dev.cli.run("", "nvidia-smi -L").stdout.contains("GPU-"));
}
