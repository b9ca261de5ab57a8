//! Machines that share only a network, and on which remuda is not set up yet.
//!
//! Each machine is the network namespace and host name of an idle container, its holder. A
//! directory in the sandbox stands in for the machine's `/`.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs,
    os::unix::fs::{chown, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use nix::{
    sched::{CloneFlags, setns},
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use stand_in_nvml::{SCRIPT_VARIABLE, Script};
use tokio::runtime::Runtime;

use crate::{Cli, Image, Process, Sandbox, USER_ID, docker, proxy::Proxy, stand_in_nvml, until};

/// The uid of `bob`. Unlike alice, bob is not in the group `lab`.
pub const BOB_ID: u32 = USER_ID + 1;

/// A shell script that runs a command with the site's users and groups. Its arguments are the
/// sandbox's directory, the remuda binary, and the command.
const WITH_OWN_USERS: &str = r#"for file in passwd group; do mount --bind "$0/$file" /etc/$file; done
mount --bind "$1" "$0/remuda"; shift; exec "$@""#;

/// One machine of a site. It may become a head, a node, or a user's desktop.
pub struct Host {
    pub services: BTreeMap<String, Process>,
    pub address: String,
    /// The directory that remuda uses as this machine's `/`.
    pub root_directory: PathBuf,
    /// Runs commands as root. They see the site's users, but Docker does not see their mounts.
    pub root: Cli,
    /// Runs commands as root with the real machine's mounts and users, as an agent needs.
    pub agent: Cli,
    /// The process id of the holder.
    pid: String,
    daemons: PathBuf,
    pub docker: Proxy,
}

/// Machines on one bridge. The fields are dropped in order, so the holders end before their image
/// is removed.
pub struct Site {
    pub hosts: BTreeMap<&'static str, Host>,
    runtime: Runtime,
    pub sandbox: Sandbox,
    image: Image,
}

#[track_caller]
fn ip(pid: &str, arguments: &str) {
    let output = Command::new("nsenter")
        .args(["-t", pid, "-n", "ip"])
        .args(arguments.split(' '))
        .output()
        .unwrap();
    assert!(output.status.success(), "ip {arguments}: {}", String::from_utf8_lossy(&output.stderr));
}

fn words(text: &str) -> impl Iterator<Item = OsString> {
    text.split(' ').map(OsString::from)
}

impl Site {
    /// Starts the machines, at 10.77.0.1 and the following addresses. Each has one GPU.
    pub fn new(sandbox: Sandbox, names: &[&'static str]) -> Self {
        let mut passwd = "root:x:0:0::/root:/bin/sh\n".to_owned();
        for (name, id) in [("alice", USER_ID), ("bob", BOB_ID)] {
            let home = sandbox.directory("homes").join(name);
            fs::create_dir(&home).unwrap();
            chown(&home, Some(id), Some(id)).unwrap();
            passwd += &format!("{name}:x:{id}:{id}::{}:/bin/sh\n", home.display());
        }
        sandbox.write("passwd", passwd);
        sandbox.write("group", "root:x:0:\nlab:x:4200:alice\n");
        sandbox.write("remuda", "");
        symlink(stand_in_nvml(), sandbox.directory("driver").join("libnvidia-ml.so.1")).unwrap();
        let runtime = Runtime::new().unwrap();
        let image = Image::of(&["/bin/sleep"], &[]);
        let mut site = Self { hosts: BTreeMap::new(), runtime, sandbox, image };
        for (name, number) in names.iter().zip(1..) {
            let host = site.boot(name, number);
            let link = if number == 1 {
                "link add eth0 type bridge".to_owned()
            } else {
                format!(
                    "link add to{number} master eth0 up type veth peer name eth0 netns {}",
                    host.pid
                )
            };
            ip(&site.hosts.get(names[0]).unwrap_or(&host).pid, &link);
            ip(&host.pid, &format!("address add {}/24 dev eth0", host.address));
            ip(&host.pid, "link set eth0 up");
            site.hosts.insert(name, host);
        }
        site
    }

    fn boot(&self, name: &str, number: u8) -> Host {
        let sandbox = &self.sandbox;
        let root_directory = self.sandbox.directory(name);
        // The mount marks the container as this test's, so that the sandbox removes it.
        let mark = format!("--volume={}:/mark:ro", sandbox.directory("mark").display());
        let holder = docker(&[
            "run",
            "--detach",
            "--network=none",
            "--hostname",
            name,
            &mark,
            &self.image.name,
            "/bin/sleep",
            "86400",
        ]);
        let pid =
            docker(&["inspect", "--format", "{{.State.Pid}}", holder.trim()]).trim().to_owned();
        let proxy = Proxy::start(self.runtime.handle(), sandbox.path(&format!("{name}.sock")));
        proxy.use_network_of(holder.trim());
        let gpus = sandbox.write(
            &format!("{name}.gpus"),
            serde_json::to_vec(&Script::with_gpus(name, 1)).unwrap(),
        );
        let mut agent = sandbox
            .cli(None)
            .with_env("REMUDA_ROOT", &root_directory)
            .with_env("DOCKER_HOST", format!("unix://{}", proxy.socket.display()))
            .with_env("LD_LIBRARY_PATH", sandbox.path("driver"))
            .with_env(SCRIPT_VARIABLE, gpus);
        agent.wrapper.extend(words(&format!("nsenter -t {pid} -n -u")));
        let mut root = agent.clone();
        root.wrapper.extend(words("unshare --mount sh -ec"));
        root.wrapper.extend([
            WITH_OWN_USERS.into(),
            sandbox.path("").into(),
            sandbox.binary.clone().into(),
        ]);
        root.binary = sandbox.path("remuda");
        let services = BTreeMap::new();
        let address = format!("10.77.0.{number}");
        let daemons = sandbox.directory("daemons");
        Host { services, address, root_directory, root, agent, pid, daemons, docker: proxy }
    }

    pub fn host(&mut self, name: &str) -> &mut Host {
        self.hosts.get_mut(name).unwrap()
    }

    /// A user's CLI on a machine. It runs in the user's home directory, and is not logged in.
    pub fn user_on(&self, host: &str, user: &str) -> Cli {
        let home = self.sandbox.path("homes").join(user);
        let id = if user == "alice" { USER_ID } else { BOB_ID };
        let mut cli = self.hosts[host].root.with_env("HOME", &home);
        cli.wrapper.extend(words(&format!("setpriv --reuid {id} --regid {id} --init-groups")));
        cli.directory = home;
        cli
    }

    /// Runs `remuda init`, and returns the join token that it prints.
    #[track_caller]
    pub fn init(&mut self, head: &str, flags: &[&str]) -> String {
        let printed = self.host(head).set_up(&[&["init"], flags].concat());
        self.hosts[head].until_serving();
        printed.trim().strip_prefix("remuda join ").unwrap().to_owned()
    }

    #[track_caller]
    pub fn until_ready(&self, head: &str, nodes: usize) {
        until("the nodes are ready", || {
            let listed = self.hosts[head].root.json(&["nodes"]);
            let is_ready =
                |node: &&serde_json::Value| node["state"] == "ready" && node["gpus_total"] == 1;
            listed.as_array().unwrap().iter().filter(is_ready).count() == nodes
        });
    }
}

impl Host {
    /// Runs a command as root, starts each service that the command tells the admin to run, and
    /// returns the command's stdout.
    #[track_caller]
    pub fn set_up(&mut self, arguments: &[&str]) -> String {
        let output = self.root.call(arguments);
        for service in output.stderr.lines().filter_map(|line| line.strip_prefix("    remuda ")) {
            if !self.services.contains_key(service) {
                self.start(service);
            }
        }
        output.ok()
    }

    /// Installs another `remuda`, and restarts the services that the package restarts. A user's [`Cli`]
    /// from before keeps the earlier binary.
    pub fn upgrade_to(&mut self, binary: &Path) {
        self.agent.binary = binary.to_owned();
        *self.root.wrapper.last_mut().unwrap() = binary.into();
        for service in ["coordinator", "agent", "relay"] {
            if self.services.contains_key(service) {
                self.start(service);
            }
        }
    }

    pub fn start(&mut self, service: &str) {
        self.kill(service);
        let cli = if service == "agent" { &self.agent } else { &self.root };
        let log_name = format!("{}-{service}", self.address.replace('.', "-"));
        let process = Process::spawn(&mut cli.command(&[service]), &self.daemons, &log_name);
        self.services.insert(service.to_owned(), process);
    }

    #[track_caller]
    pub fn until_serving(&self) {
        until("the coordinator serves", || self.root.call(&["status"]).code == Some(0));
    }

    /// Kills a service with SIGKILL. For `nats`, this also waits until its nats-server has ended.
    pub fn kill(&mut self, service: &str) {
        let server = if service == "nats" { self.process_of(service) } else { None };
        self.services.remove(service);
        until("its server has gone", || {
            server.is_none_or(|pid| {
                fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default().is_empty()
            })
        });
    }

    fn process_of(&self, service: &str) -> Option<i32> {
        let pid = self.services.get(service)?.id();
        match service {
            "nats" => fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"))
                .ok()?
                .trim()
                .parse()
                .ok(),
            _ => Some(pid.cast_signed()),
        }
    }

    /// Signals a service. For `nats`, the signal goes to nats-server, and not to its parent.
    pub fn signal(&self, service: &str, signal: Signal) {
        if let Some(pid) = self.process_of(service) {
            kill(Pid::from_raw(pid), signal).unwrap();
        }
    }

    /// Drops all packets from and to these addresses. This replaces any earlier list.
    #[track_caller]
    pub fn cut_off_from(&self, addresses: &[String]) {
        let chain = |hook, side| {
            let rule = (!addresses.is_empty())
                .then(|| format!("ip {side} {{ {} }} drop;", addresses.join(", ")));
            format!(
                "chain {hook} {{ type filter hook {hook} priority 0; {} }};",
                rule.unwrap_or_default()
            )
        };
        let rules = format!(
            "add table ip cut; delete table ip cut; add table ip cut {{ {} {} }}",
            chain("input", "saddr"),
            chain("output", "daddr")
        );
        let output =
            Command::new("nsenter").args(["-t", &self.pid, "-n", "nft", &rules]).output().unwrap();
        assert!(output.status.success(), "nft: {}", String::from_utf8_lossy(&output.stderr));
    }

    /// Runs a future in this machine's network.
    pub fn block_on<T: Send>(&self, future: impl Future<Output = T> + Send) -> T {
        let network = fs::File::open(format!("/proc/{}/ns/net", self.pid)).unwrap();
        let run = || {
            setns(network, CloneFlags::CLONE_NEWNET).unwrap();
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(future)
        };
        std::thread::scope(|scope| scope.spawn(run).join().unwrap())
    }

    /// Adds a `[limits]` table to the configuration of `coordinator` or `agent`, and restarts it.
    pub fn set_limits(&mut self, service: &str, lines: &str) {
        let file = self.path(&format!("etc/remuda/{service}.toml"));
        fs::write(&file, format!("{}\n[limits]\n{lines}\n", fs::read_to_string(&file).unwrap()))
            .unwrap();
        self.start(service);
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root_directory.join(name)
    }

    /// Lists the machine's directories, and its files with their checksums.
    pub fn files(&self) -> String {
        let list = "find . -type d -print -o -type f -exec cksum {} + | sort";
        let output =
            Command::new("sh").args(["-c", list]).current_dir(&self.root_directory).output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    }
}
