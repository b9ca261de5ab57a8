//! Nothing can connect to a task that has a private network, and the task can still connect out.

use std::{fs, process::Command};

use remuda_harness::{Cli, Cluster, Dev, Image, Process, assert_has, eventually, until};
use stand_in_nvml::SCRIPT_VARIABLE;

use crate::{SMALL, cluster, gate, nodes::disks::BOB, sandbox};

/// Echoes TCP and UDP on a port, over IPv4 and IPv6, and prints what it gets.
const SERVER: &str = r#"
import select, socket, sys
port = int(sys.argv[1])
tcp = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
udp = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
udp.bind(("", port))
print("listening", flush=True)
while True:
    if tcp in select.select([tcp, udp], [], [])[0]:
        with tcp.accept()[0] as connection:
            word = connection.recv(99)
            print("tcp", word.decode(), flush=True)
            connection.send(word)
    else:
        word, sender = udp.recvfrom(99)
        print("udp", word.decode(), flush=True)
        udp.sendto(word, sender)
"#;

/// Sends a word to that server over TCP and UDP. Its arguments are the word, the seconds to wait for
/// each echo, the address and the port.
const CLIENT: &str = r#"
import socket, sys
word, seconds, address, port = sys.argv[1:]
for kind in socket.SOCK_STREAM, socket.SOCK_DGRAM:
    client = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
    client.settimeout(float(seconds))
    try:
        client.connect((address, int(port)))
        client.send(word.encode())
        client.recv(99)
        print("echo", end=" ")
    except TimeoutError:
        print("silence", end=" ")
"#;

const ECHOES: &str = "echo echo ";
const SILENCE: &str = "silence silence ";

/// A job that runs the server on port 8000 of its private network.
struct Victim<'a> {
    cli: &'a Cli,
    job: String,
    address: String,
}

impl<'a> Victim<'a> {
    fn start(cli: &'a Cli) -> Self {
        cli.write("server.py", SERVER);
        cli.write("client.py", CLIENT);
        let job = cli.submit(SMALL, "hostname -I > address; /usr/bin/python3 server.py 8000");
        cli.until_log(&job, "listening");
        let address = cli.read("address").split(' ').next().unwrap().to_owned();
        Self { cli, job, address }
    }

    fn attack(&self, attacker: &Cli, flags: &str) -> String {
        let script = format!("/usr/bin/python3 client.py intruder 1 {} 8000", self.address);
        attacker.run(&format!("{SMALL} {flags}"), &script).ok()
    }

    fn connect_to(&self, address: &str, port: &str) -> String {
        let client = ["/usr/bin/python3", "client.py", "itself", "60", address, port];
        self.cli.call(&[&["exec", &self.job, "--"][..], &client].concat()).ok()
    }

    /// The server answers in order, so by its own echo it has printed whatever came earlier.
    fn assert_heard_only_itself(&self) {
        assert_eq!(self.connect_to(&self.address, "8000"), ECHOES);
        self.cli.until_log(&self.job, "udp itself");
        assert_eq!(self.cli.call(&["logs", &self.job]).ok(), "listening\ntcp itself\nudp itself\n");
    }
}

fn in_network_of(pid: u32, script: &str) -> Command {
    let mut command = Command::new("nsenter");
    command.args(["-t", &pid.to_string(), "-n", "sh", "-ec", script]);
    command
}

#[test]
fn no_other_job_reaches_a_private_network_even_after_the_agent_restarts() {
    let mut cluster = cluster(&[0]);
    let alice = cluster.alice.clone();
    let bob = cluster.add_user("bob", BOB);
    let victim = Victim::start(&alice);
    assert_eq!(victim.attack(&bob, ""), SILENCE);

    cluster.kill_agent("a");
    cluster.start_agent("a");
    let from_a_gang = victim.attack(&bob, "--replicas 2");
    assert_eq!(from_a_gang.matches(SILENCE).count(), 2, "{from_a_gang}");
    victim.assert_heard_only_itself();
}

/// Docker's bridge may have no IPv6, so the test gives the task a second link, to a network of its own.
#[test]
fn a_private_network_lets_connections_out_and_none_in_over_ipv4_and_ipv6() {
    let cluster = cluster(&[0]);
    let victim = Victim::start(&cluster.alice);
    let task = cluster.pid_of(&victim.job);
    let mut outside =
        cluster.alice.other("unshare", &["--net", "/usr/bin/python3", "server.py", "9000"]);
    outside.until_output("listening");
    let link = format!("ip link add wire type veth peer name wire netns {}", outside.id());
    assert!(in_network_of(task, &link).status().unwrap().success());
    for (pid, host) in [(task, 1), (outside.id(), 2)] {
        let script = format!(
            "echo 0 > /proc/sys/net/ipv6/conf/wire/disable_ipv6; ip link set wire up
             ip address add 192.0.2.{host}/24 dev wire; ip address add fd00::{host}/64 dev wire nodad"
        );
        assert!(in_network_of(pid, &script).status().unwrap().success());
    }

    for (of_outside, of_task) in [("192.0.2.2", "192.0.2.1"), ("fd00::2", "fd00::1")] {
        assert_eq!(victim.connect_to(of_outside, "9000"), ECHOES);
        let script = format!("/usr/bin/python3 client.py intruder 1 {of_task} 8000");
        let attack = in_network_of(outside.id(), &script).current_dir(cluster.shared("")).output();
        assert_eq!(String::from_utf8_lossy(&attack.unwrap().stdout), SILENCE, "{of_task}");
    }
    victim.assert_heard_only_itself();
}

#[test]
fn an_agent_that_is_not_root_closes_private_networks_too() {
    let mut sandbox = sandbox();
    let dev = Dev::start_unprivileged(&mut sandbox, &["--fake-gpus", "1"]);
    let victim = Victim::start(&dev.cli);
    assert_eq!(victim.attack(&dev.cli, ""), SILENCE);
    victim.assert_heard_only_itself();
}

/// Starts a command that cannot configure any network itself.
fn without_net_admin(cluster: &Cluster, cli: &Cli, arguments: &[&str]) -> Process {
    let setpriv = ["--bounding-set", "-net_admin", cluster.sandbox.binary.to_str().unwrap()];
    let cli = cli.with_env(SCRIPT_VARIABLE, cluster.sandbox.path("a.gpus"));
    cli.other("setpriv", &[&setpriv[..], arguments].concat())
}

#[test]
fn a_task_whose_firewall_cannot_be_put_up_never_runs_and_doctor_says_why() {
    let image = Image::with_shell(&[]);
    let mut cluster = cluster(&[0]);
    cluster.alice.run("", "true").ok();
    cluster.kill_agent("a");
    let config = cluster.sandbox.path("a.toml");
    let agent = without_net_admin(
        &cluster,
        &cluster.admin,
        &["agent", "--config", config.to_str().unwrap()],
    );
    cluster.agents.insert("a", agent);
    // The helper container runs in the image of the job above.
    let node_image = cluster.docker.creates()[0]["Image"].take();
    cluster.docker.refuse_image(node_image.as_str().unwrap(), "no nf_tables");

    let job = cluster.alice.submit(&format!("--image {}", image.name), ": > ran");
    until("the node is blamed", || {
        let events = cluster.alice.call(&["events", "--node", "a"]).ok();
        events.contains("cannot put up the task's firewall")
    });
    cluster.alice.until_job(&job, "tasks", r#""attempt":2"#);
    assert!(!cluster.shared("ran").exists());

    let on_machine = cluster
        .admin
        .with_env("REMUDA_ROOT", cluster.sandbox.directory("machine"))
        .with_env("DOCKER_HOST", format!("unix://{}", cluster.docker.socket.display()));
    let report = without_net_admin(&cluster, &on_machine, &["doctor"]).finish();
    assert_has!(report.stdout, "no task with a private network can start");
}

#[test]
fn a_job_can_ask_for_the_nodes_network_and_a_gang_cannot_refuse_it() {
    let cluster = cluster(&[0]);
    let alice = &cluster.alice;
    let of_node = format!("{}\n", fs::read_link("/proc/self/ns/net").unwrap().display());
    let script = "readlink /proc/self/ns/net";
    assert_eq!(alice.run("--network host", script).ok(), of_node);
    assert_ne!(alice.run("--network private", script).ok(), of_node);
    assert_eq!(alice.show("1")["spec"]["network"], "host");
    assert_has!(
        alice.run("--network private --replicas 2", "true").fails_with(2),
        "cannot reach each other"
    );

    // The tasks of an array get different ports, and are still no gang.
    let script = format!("echo $REMUDA_PORT $PET_NNODES > port$REMUDA_TASK_INDEX; {}", gate("go"));
    alice.submit(&format!("{SMALL} --network host --array 0-1"), &script);
    let [first, second] = ["port0", "port1"].map(|name| {
        let read = || fs::read_to_string(cluster.shared(name)).ok().filter(|text| !text.is_empty());
        eventually("the task has started", read)
    });
    assert_ne!(first, second);
    assert!(first.ends_with(" 1\n") && second.ends_with(" 1\n"), "{first}{second}");
}
