//! Digests of the scheduler's decisions on the public traces, for `tests/run --digests`.

use remuda_common::{
    base::units::Seconds,
    policy::{Placement, Policy},
};

use crate::{
    FaultInjection, Nodes, Packing, ReplayOptions, Sizing, read_trace, replay,
    tests::{node_count, public_trace},
};

fn print_digest<T>(name: &str, simulate: impl FnOnce() -> T) {
    println!("digest {:016x} {name}", crate::replay::digest::digest_of(simulate));
}

#[test]
#[ignore = "it prints digests to compare between commits; tests/run --digests"]
fn print_digests_of_the_public_traces() {
    let file = |name| public_trace(name).expect("the digests need every public trace");

    let kth = read_trace(&file("swf/KTH-SP2.swf.gz"), &Sizing::default(), None).unwrap();
    print_digest("KTH, default", || replay(&kth, &ReplayOptions::default(), &|| {}).unwrap());
    print_digest("KTH, EASY", || replay(&kth, &ReplayOptions::easy(), &|| {}).unwrap());

    let venus = file("helios-venus/venus_sept_jobs.csv.gz");
    let pooled = read_trace(&venus, &node_count(135), None).unwrap();
    print_digest("Venus as one pool", || {
        replay(&pooled, &ReplayOptions::default(), &|| {}).unwrap()
    });
    let nodes = Some(Nodes::List(file("helios-venus/vc_nodes.csv")));
    let separate = read_trace(&venus, &Sizing { nodes, ..Sizing::default() }, None).unwrap();
    print_digest("Venus, SJF", || replay(&separate, &ReplayOptions::sjf(), &|| {}).unwrap());
    let preempting = ReplayOptions::from(Policy::read("preempt = 'share'").unwrap().0);
    print_digest("Venus, preempting", || replay(&separate, &preempting, &|| {}).unwrap());

    let nodes = file("alibaba-gpu-2023/openb_node_list_gpu_node.csv");
    let pods = file("alibaba-gpu-2023/openb_pod_list_default.csv.gz");
    let packing = Packing::read(&nodes, &pods).unwrap();
    for placement in Placement::ALL {
        // One seed runs on one thread, so its decisions are recorded in order.
        let name = format!("Alibaba, {placement}");
        print_digest(&name, || packing.run(*placement, 1, &|| {}).unwrap());
    }

    let faulty_nodes = FaultInjection {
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
