//! Digests of the scheduler's decisions on the public traces, for `tests/run --digests`.

use std::{
    hash::{DefaultHasher, Hasher},
    sync::Mutex,
};

use remuda_common::{
    base::units::Seconds,
    policy::{Placement, Policy},
};
use remuda_scheduler::Decision;

use crate::{
    Drill, Nodes, Packing, Sizing, Trial, read_trace, replay,
    tests::{on, public},
};

/// The digest of the simulation that is being recorded, if one is.
static RECORDING: Mutex<Option<DefaultHasher>> = Mutex::new(None);

pub(crate) fn record(decisions: &[Decision]) {
    if let Some(hasher) = RECORDING.lock().unwrap().as_mut() {
        for decision in decisions {
            hasher.write(&serde_json::to_vec(&decision.event).unwrap());
        }
    }
}

fn print_digest<T>(name: &str, simulate: impl FnOnce() -> T) {
    *RECORDING.lock().unwrap() = Some(DefaultHasher::new());
    simulate();
    let digest = RECORDING.lock().unwrap().take().unwrap().finish();
    assert_ne!(digest, DefaultHasher::new().finish(), "{name} made no decision");
    println!("digest {digest:016x} {name}");
}

#[test]
#[ignore = "it prints digests to compare between commits; tests/run --digests"]
fn print_digests_of_the_public_traces() {
    let file = |name| public(name).expect("the digests need every public trace");

    let kth = read_trace(&file("swf/KTH-SP2.swf.gz"), &Sizing::default(), None).unwrap();
    print_digest("KTH, default", || replay(&kth, &Trial::default(), &|| {}).unwrap());
    print_digest("KTH, EASY", || replay(&kth, &Trial::easy(), &|| {}).unwrap());

    let venus = file("helios-venus/venus_sept_jobs.csv.gz");
    let pooled = read_trace(&venus, &on(135), None).unwrap();
    print_digest("Venus as one pool", || replay(&pooled, &Trial::default(), &|| {}).unwrap());
    let nodes = Some(Nodes::List(file("helios-venus/vc_nodes.csv")));
    let separate = read_trace(&venus, &Sizing { nodes, ..Sizing::default() }, None).unwrap();
    print_digest("Venus, SJF", || replay(&separate, &Trial::sjf(), &|| {}).unwrap());
    let preempting = Trial::from(Policy::read("preempt = 'share'").unwrap().0);
    print_digest("Venus, preempting", || replay(&separate, &preempting, &|| {}).unwrap());

    let nodes = file("alibaba-gpu-2023/openb_node_list_gpu_node.csv");
    let pods = file("alibaba-gpu-2023/openb_pod_list_default.csv.gz");
    let packing = Packing::read(&nodes, &pods).unwrap();
    for placement in Placement::ALL {
        // One seed runs on one thread, so its decisions are recorded in order.
        let name = format!("Alibaba, {placement}");
        print_digest(&name, || packing.run(*placement, 1, &|| {}).unwrap());
    }

    let faulty_nodes = Drill {
        nodes: 100,
        faulty_percent: 5,
        failing_percent: 50,
        load_percent: 85,
        mean_run: Seconds::minutes(30),
        repair_after: Seconds::days(1),
        seed: 1,
    };
    print_digest("faulty nodes", || faulty_nodes.run(&Policy::default()).unwrap());
}
