//! GPUs, read through nvml-wrapper from the stand-in library.

use std::{fs, path::Path};

use remuda_harness::{Image, Sandbox, assert_has, proxy::Fault, stand_in_nvml, until};
use serde_json::{Value, json};
use stand_in_nvml::{self as nvml, Script};

use crate::{NO_SUCH_PID, cluster, gate, node_with, sandbox};

fn probe(sandbox: &Sandbox, library: &Path, script: &Script) -> Value {
    let script = sandbox.write("gpus", serde_json::to_vec(script).unwrap());
    // The probe must find this as it finds the real library: by its versioned name, on the loader's path.
    fs::copy(library, sandbox.directory("lib").join("libnvidia-ml.so.1")).unwrap();
    let cli = sandbox.cli(None).with_env("LD_LIBRARY_PATH", sandbox.path("lib"));
    cli.with_env(nvml::SCRIPT_VARIABLE, script).json(&["probe"])
}

fn busy_gpu() -> Script {
    let mut script = Script::with_gpus("a", 1);
    script.gpus[0].minor = 5;
    script.gpus[0].processes = vec![(NO_SUCH_PID, 1 << 30)];
    script
}

fn full_reading() -> Value {
    json!({
        "uuid": "GPU-a0", "index": 0, "minor": 5, "model": "NVIDIA H100 80GB HBM3", "fault": null,
        "memory_bytes": 85_899_345_920u64, "memory_used_bytes": 3_145_728, "utilization_percent": 2,
        "temperature_celsius": 41, "power_watts": 68.5,
        "unread": [], "withheld": null, "slice_of": null, "instance": null, "is_unified": false,
        "has_hard_limit": false, "memory_reserved_bytes": 0,
        "processes": [{
            "pid": NO_SUCH_PID, "memory_bytes": 1_073_741_824, "utilization_percent": 0,
            "owner": "unknown", "attempt": null, "user": null, "command": null,
        }],
        "topology": { "nvlink_peers": [], "switch_peers": [], "numa_node": null, "near_cpus": [] },
        "pci_bus_id": null, "memory_busy_percent": 0, "encoder_percent": null,
        "decoder_percent": null, "sm_clock_mhz": null, "memory_clock_mhz": null,
        "memory_temperature_celsius": null, "energy_millijoules": null, "throttled_by": [],
        "corrected_ecc_errors": 0, "uncorrected_ecc_errors": 0,
        "remapped_rows": { "correctable": 0, "uncorrectable": 0, "is_pending": false, "has_failed": false },

    })
}

#[test]
fn any_one_reading_may_be_missing() {
    let sandbox = sandbox();
    let expected = json!({ "driver_version": "570.86.15", "cuda_version": "12.8", "gpus": [full_reading()], "fault": null, "is_complete": true, "symptoms": [] });
    assert_eq!(probe(&sandbox, &stand_in_nvml(), &busy_gpu()), expected);

    for (call, keys) in [
        ("nvmlDeviceGetName", &["model"][..]),
        ("nvmlDeviceGetMinorNumber", &["minor"]),
        (
            "nvmlDeviceGetMemoryInfo_v2",
            &["memory_bytes", "memory_used_bytes", "memory_reserved_bytes"],
        ),
        ("nvmlDeviceGetUtilizationRates", &["utilization_percent", "memory_busy_percent"]),
        ("nvmlDeviceGetTemperature", &["temperature_celsius"]),
        ("nvmlDeviceGetPowerUsage", &["power_watts"]),
        ("nvmlDeviceGetComputeRunningProcesses_v3", &["processes"]),
    ] {
        let mut script = busy_gpu();
        script.gpus[0].failing.insert(call.into(), nvml::NOT_SUPPORTED);
        let mut read = probe(&sandbox, &stand_in_nvml(), &script)["gpus"][0].take();
        assert_has!(std::mem::replace(&mut read["unread"], json!([])), "not available");
        let mut expected = full_reading();
        for key in keys {
            expected[key] = Value::Null;
        }
        if call.contains("Utilization") {
            expected["processes"][0]["utilization_percent"] = Value::Null;
        }
        expected["is_unified"] = call.contains("Memory").into();
        assert_eq!(read, expected, "{call}");
    }
}

#[test]
fn an_old_driver_without_a_symbol_loses_at_most_that_reading() {
    let sandbox = sandbox();
    // Changing a symbol's name in the library makes that symbol missing.
    let mut library = fs::read(stand_in_nvml()).unwrap();
    for symbol in
        ["GetPowerUsage", "GetMemoryInfo_v2", "GetComputeRunningProcesses_v3", "GetMigMode"]
    {
        let name = format!("nvmlDevice{symbol}\0");
        let at = library.windows(name.len()).position(|bytes| bytes == name.as_bytes()).unwrap();
        library[at] = b'x';
    }
    let mut read =
        probe(&sandbox, &sandbox.write("old.so", library), &busy_gpu())["gpus"][0].take();
    assert_has!(std::mem::replace(&mut read["unread"], json!([])), "power: ");
    let mut expected = full_reading();
    expected["power_watts"] = Value::Null;
    expected["memory_reserved_bytes"] = Value::Null;
    assert_eq!(read, expected);
}

#[test]
fn a_machine_with_no_driver_says_so() {
    let printed =
        sandbox().cli(None).call(&["probe", "--nvml-library", "/nowhere/libnvidia-ml.so.1"]).ok();
    assert_has!(printed, "no GPUs: no NVIDIA driver is installed (/nowhere/libnvidia-ml.so.1");
}

#[test]
fn a_lost_gpu_does_not_take_its_neighbours_with_it() {
    let cluster = cluster(&[4]);
    let mut script = Script::with_gpus("a", 4);
    script.gpus[0].failing.insert("nvmlDeviceGetHandleByIndex_v2".into(), nvml::GPU_IS_LOST);
    script.gpus[2].failing.insert("nvmlDeviceGetTemperature".into(), nvml::GPU_IS_LOST);
    cluster.script_gpus("a", &script);
    let node = cluster.alice.until_node("reason", "GPU 0 cannot be read");
    assert_eq!(node["state"], "ready");
    assert_eq!(node["gpus_total"], 4);
    assert_eq!(node["gpus_free"], 2);
    assert_eq!(cluster.alice.run("--gpus 2", "echo $REMUDA_GPUS").ok(), "GPU-a1,GPU-a3\n");

    let wide = cluster.alice.submit("--gpus 3", "true");
    assert_has!(cluster.alice.show(&wide)["reason"], "has 2 GPUs working, of 3 wanted");
    assert_eq!(cluster.docker.creates().len(), 1, "no start is even tried on a lost GPU");
}

#[test]
fn a_gpu_whose_handle_gives_an_unknown_error_has_vanished() {
    let cluster = cluster(&[2]);
    let mut script = Script::with_gpus("a", 2);
    script.gpus[0].failing.insert("nvmlDeviceGetHandleByIndex_v2".into(), nvml::UNKNOWN);
    cluster.script_gpus("a", &script);
    cluster.alice.until_node("reason", "GPU 0 cannot be read");
    until("the GPU is quarantined", || {
        cluster.alice.call(&["events"]).ok().contains("it has vanished [GPU-a0]")
    });
}

#[test]
fn a_gpu_in_mig_mode_is_not_offered_whole() {
    let mut script = Script::with_gpus("a", 2);
    script.gpus[0].slices = Some(0);
    let cluster = node_with(script, "");
    assert_eq!(cluster.alice.json(&["gpus"])[0]["reason"], "MIG mode is on, and it has no slices");
    assert_eq!(cluster.alice.run("--gpus 1", "echo $REMUDA_GPUS").ok(), "GPU-a1\n");
}

/// Breaks the whole driver under a running job, expects `words` as the reason, and then repairs it.
fn driver_fault_spares_running_jobs(broken: Script, agent_limits: &'static str, words: &str) {
    let cluster = node_with(Script::with_gpus("a", 2), agent_limits);
    let running = cluster.alice.submit("--gpus 1", &gate("go"));
    cluster.alice.until_job(&running, "state", "running");
    cluster.script_gpus("a", &broken);
    assert_eq!(cluster.alice.until_node("reason", words)["state"], "ready");
    cluster.alice.run("", "true").ok();
    let waiting = cluster.alice.submit("--gpus 1", "true");
    assert_has!(cluster.alice.show(&waiting)["reason"], words);

    cluster.script_gpus("a", &Script::with_gpus("a", 2));
    cluster.alice.call(&["wait", &waiting]).ok();
    cluster.open_gate("go");
    cluster.alice.call(&["wait", &running]).ok();
}

#[test]
fn a_version_mismatch_stops_placements_and_advises_a_reboot() {
    let broken = Script::default().failing("nvmlInit_v2", nvml::VERSION_MISMATCH);
    driver_fault_spares_running_jobs(broken, "", "reboot this machine");
}

#[test]
fn a_hung_driver_hangs_only_the_probe() {
    let mut broken = Script::with_gpus("a", 2);
    broken.gpus[1].failing.insert("nvmlDeviceGetPowerUsage".into(), nvml::HANG);
    driver_fault_spares_running_jobs(broken, "probe_deadline = '4s'", "did not answer within 4s");
}

#[test]
fn a_failed_listing_shows_in_the_nodes_status() {
    let cluster =
        node_with(Script::with_gpus("a", 2).failing("nvmlDeviceGetCount_v2", nvml::UNKNOWN), "");
    assert_has!(cluster.alice.call(&["nodes"]).ok(), "NVML cannot list the GPUs");
    assert_has!(cluster.alice.run("--gpus 1", "true").fails_with(2), "NVML cannot list the GPUs");
}

#[test]
fn a_driver_that_comes_later_is_found() {
    let cluster = node_with(Script::default().failing("nvmlInit_v2", nvml::DRIVER_NOT_LOADED), "");
    cluster.alice.until_node("reason", "installed but not loaded");
    assert_eq!(cluster.alice.run("", "echo cpu").ok(), "cpu\n");
    let mut run = cluster.alice.script("run", "--gpus 1 --wait-for-nodes", "echo $REMUDA_GPUS");
    run.until_output("waiting for a node that can hold it");
    cluster.script_gpus("a", &Script::with_gpus("a", 1));
    assert_eq!(run.finish().ok(), "GPU-a0\n");
}

#[test]
fn a_gpu_is_its_uuid_whatever_its_index_and_minor_number() {
    let mut cluster = cluster(&[2]);
    let first = cluster.alice.submit("--gpus 1", &gate("go"));
    assert_eq!(
        cluster.alice.until_job(&first, "state", "running")["tasks"][0]["gpus"],
        json!(["GPU-a0"])
    );
    cluster.kill_agent("a");
    let mut shuffled = Script::with_gpus("a", 2);
    shuffled.gpus.reverse();
    shuffled.gpus[0].minor = 6;
    shuffled.gpus[1].minor = 3;
    cluster.script_gpus("a", &shuffled);
    cluster.start_agent("a");
    until("the new order is known", || cluster.alice.json(&["gpus"])[0]["uuid"] == "GPU-a1");

    assert_eq!(cluster.alice.run("--gpus 1", "echo $REMUDA_GPUS").ok(), "GPU-a1\n");
    let devices = cluster.docker.creates()[1]["HostConfig"]["Devices"].take();
    let files =
        devices.as_array().unwrap().iter().map(|device| device["PathOnHost"].as_str().unwrap());
    assert_eq!(
        files.filter(|file| !file.contains("uvm")).collect::<Vec<_>>(),
        ["/dev/nvidiactl", "/dev/nvidia6"]
    );
}

#[test]
fn a_job_that_asks_for_no_gpu_sees_none() {
    let cluster = cluster(&[2]);
    let image = Image::with_shell(&["ENV NVIDIA_VISIBLE_DEVICES=all"]);
    let alice = cluster.alice.with_env("NVIDIA_VISIBLE_DEVICES", "all");
    for flags in [format!("--image {}", image.name), String::new()] {
        assert_eq!(
            alice.run(&flags, "echo $NVIDIA_VISIBLE_DEVICES /dev/nvidia*").ok(),
            "void /dev/nvidia*\n"
        );
        let host = cluster.docker.creates().pop().unwrap()["HostConfig"].take();
        assert_eq!([&host["Devices"], &host["DeviceRequests"]], [&Value::Null; 2]);
    }
    assert_has!(alice.run("--env NVIDIA_VISIBLE_DEVICES=all", "true").fails_with(2), "cannot set");
}

#[test]
fn a_job_with_an_image_gets_its_gpus_by_uuid_through_cdi_or_the_runtime() {
    let cluster = cluster(&[1]);
    let image = Image::with_shell(&[]);
    cluster.alice.run("", "true").ok();
    let cdi = json!([{ "Source": "cdi", "ID": "nvidia.com/gpu=GPU-a0" }]);
    for (discovered, visible, request) in [
        (
            json!([]),
            "GPU-a0\n",
            json!({ "Driver": "nvidia", "DeviceIDs": ["GPU-a0"], "Capabilities": [["gpu"]] }),
        ),
        (cdi, "void\n", json!({ "Driver": "cdi", "DeviceIDs": ["nvidia.com/gpu=GPU-a0"] })),
    ] {
        cluster
            .docker
            .inject("/info", Fault::Answer(200, json!({ "DiscoveredDevices": discovered })));
        let flags = format!("--gpus 1 --image {}", image.name);
        assert_eq!(cluster.alice.run(&flags, "echo $NVIDIA_VISIBLE_DEVICES").ok(), visible);
        let host = cluster.docker.creates().pop().unwrap()["HostConfig"].take();
        assert_eq!(host["DeviceRequests"], json!([request]));
        // At its next reload, systemd revokes devices that only the runtime's hook has granted.
        // So the request must list them too.
        assert_eq!(
            host["Devices"].to_string().contains("/dev/nvidia0"),
            request["Driver"] == "nvidia"
        );
    }
}

#[test]
fn unified_memory_is_one_pool() {
    let mut script = Script::with_gpus("a", 1);
    script.gpus[0].failing.insert("nvmlDeviceGetMemoryInfo_v2".into(), nvml::NOT_SUPPORTED);
    let cluster = node_with(script, "");
    let all = cluster.alice.json(&["nodes"])[0]["memory_total_bytes"].as_u64().unwrap();
    assert_eq!(cluster.alice.json(&["gpus"])[0]["memory_bytes"], all);
    let job = cluster.alice.submit("--gpus 0.5 --memory 128M --cpus 0.1", &gate("go"));
    cluster.alice.until_job(&job, "state", "running");
    let free = cluster.alice.json(&["nodes"])[0]["memory_free_bytes"].as_u64().unwrap();
    assert!(free <= all / 2 + (1 << 20), "its half of the GPU is half of the host's {all}: {free}");
}

#[test]
fn several_gpus_are_the_best_connected_and_come_with_the_cpus_near_them() {
    let mut script = Script::with_gpus("a", 6);
    for (index, gpu) in script.gpus.iter_mut().enumerate() {
        gpu.numa_nodes = 1 << (index % 2);
        gpu.near_cpus = 1 << (index % 2);
    }
    script.gpus[3].nvlink_peers = vec![5];
    script.gpus[5].nvlink_peers = vec![3];
    script.gpus[2].switch_peers = vec![4];
    script.gpus[4].switch_peers = vec![2];
    let cluster = node_with(script, "");
    for (gpus, cpus) in [(["GPU-a3", "GPU-a5"], json!("1")), (["GPU-a2", "GPU-a4"], json!("0"))] {
        let job = cluster.alice.submit(&format!("--gpus 2 {}", crate::SMALL), &gate("go"));
        assert_eq!(
            cluster.alice.until_job(&job, "state", "running")["tasks"][0]["gpus"],
            json!(gpus)
        );
        assert_eq!(cluster.docker.creates().pop().unwrap()["HostConfig"]["CpusetCpus"], cpus);
    }
}

#[test]
fn a_task_runs_on_any_cpus_where_docker_lacks_the_near_ones() {
    let mut script = Script::with_gpus("a", 2);
    script.gpus[0].near_cpus = 1 << 62;
    script.gpus[1].near_cpus = 1 << 63;
    let cluster = node_with(script, "");
    cluster
        .docker
        .inject("/containers/create", Fault::error(400, "Requested CPUs are not available"));
    cluster.alice.run(&format!("--gpus 1 {}", crate::SMALL), "true").ok();
    let pinned: Vec<_> = cluster
        .docker
        .creates()
        .iter()
        .map(|create| create["HostConfig"]["CpusetCpus"].is_string())
        .collect();
    assert_eq!(pinned, [true, false]);
    assert_eq!(cluster.alice.show("1")["tasks"][0]["attempt"], 1);
}
