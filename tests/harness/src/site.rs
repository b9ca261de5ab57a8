//! Machines that share only a network, and on which nothing of remuda's is set up. Each is the network
//! namespace and host name of a holder container, with a directory for its `/`.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs,
    os::unix::fs::{chown, symlink},
    path::PathBuf,
    process::Command,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use stand_in_nvml::{SCRIPT_VARIABLE, Script};
use tokio::runtime::Runtime;

use crate::{Cli, Image, Process, Sandbox, USER_ID, docker, proxy::Proxy, stand_in_nvml, until};

/// Unlike alice, he is not in the group `lab`.
pub const BOB_ID: u32 = USER_ID + 1;

/// Run with the sandbox's directory, the binary, and a command.
const WITH_OWN_USERS: &str = r#"for file in passwd group; do mount --bind "$0/$file" /etc/$file; done
mount --bind "$1" "$0/remuda"; shift; exec "$@""#;

pub struct Host {
    pub services: BTreeMap<String, Process>,
    pub address: String,
    /// Its `/`, for remuda's own files.
    pub root_directory: PathBuf,
    /// It sees the site's users, and can make no mount that Docker sees.
    pub root: Cli,
    /// The same, with this machine's own mounts and users.
    pub agent: Cli,
    pid: String,
    daemons: PathBuf,
    pub docker: Proxy,
}

/// Fields are dropped in order, so the holders end before their image is removed.
pub struct Site {
    pub hosts: BTreeMap<&'static str, Host>,
    runtime: Runtime,
    pub sandbox: Sandbox,
    image: Image,
}

#[track_caller]
fn ip(pid: &str, arguments: &str) {
    let ran = Command::new("nsenter")
        .args(["-t", pid, "-n", "ip"])
        .args(arguments.split(' '))
        .output()
        .unwrap();
    assert!(ran.status.success(), "ip {arguments}: {}", String::from_utf8_lossy(&ran.stderr));
}

fn words(text: &str) -> impl Iterator<Item = OsString> {
    text.split(' ').map(OsString::from)
}

impl Site {
    /// The first is at 10.77.0.1, and so on. Each has one GPU.
    pub fn new(sandbox: Sandbox, names: &[&'static str]) -> Self {
        let mut passwd = "root:x:0:0::/root:/bin/sh\n".to_owned();
        for (name, id) in [("alice", USER_ID), ("bob", BOB_ID)] {
            let home = sandbox.folder("homes").join(name);
            fs::create_dir(&home).unwrap();
            chown(&home, Some(id), Some(id)).unwrap();
            passwd += &format!("{name}:x:{id}:{id}::{}:/bin/sh\n", home.display());
        }
        sandbox.write("passwd", passwd);
        sandbox.write("group", "root:x:0:\nlab:x:4200:alice\n");
        sandbox.write("remuda", "");
        symlink(stand_in_nvml(), sandbox.folder("driver").join("libnvidia-ml.so.1")).unwrap();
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
        let root_directory = self.sandbox.folder(name);
        // The mount marks it as this test's.
        let mark = format!("--volume={}:/mark:ro", sandbox.folder("mark").display());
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
        let daemons = sandbox.folder("daemons");
        Host { services, address, root_directory, root, agent, pid, daemons, docker: proxy }
    }

    pub fn host(&mut self, name: &str) -> &mut Host {
        self.hosts.get_mut(name).unwrap()
    }

    /// At home, with no login.
    pub fn user_on(&self, host: &str, user: &str) -> Cli {
        let home = self.sandbox.path("homes").join(user);
        let id = if user == "alice" { USER_ID } else { BOB_ID };
        let mut cli = self.hosts[host].root.with_env("HOME", &home);
        cli.wrapper.extend(words(&format!("setpriv --reuid {id} --regid {id} --init-groups")));
        cli.folder = home;
        cli
    }

    /// Gives the token that it prints.
    #[track_caller]
    pub fn init(&mut self, head: &str, flags: &[&str]) -> String {
        let printed = self.host(head).set_up(&[&["init"], flags].concat());
        self.hosts[head].until_it_serves();
        printed.trim().strip_prefix("remuda join ").unwrap().to_owned()
    }

    #[track_caller]
    pub fn until_ready(&self, head: &str, nodes: usize) {
        until("the nodes are ready", || {
            let all = self.hosts[head].root.json(&["nodes"]);
            all.as_array()
                .unwrap()
                .iter()
                .filter(|node| node["state"] == "ready" && node["gpus_total"] == 1)
                .count()
                == nodes
        });
    }
}

impl Host {
    /// Runs a command as root, and then each service that it says to keep running. Gives its stdout.
    #[track_caller]
    pub fn set_up(&mut self, arguments: &[&str]) -> String {
        let ran = self.root.call(arguments);
        for service in ran.stderr.lines().filter_map(|line| line.strip_prefix("    remuda ")) {
            if !self.services.contains_key(service) {
                self.start(service);
            }
        }
        ran.ok()
    }

    pub fn start(&mut self, service: &str) {
        self.kill(service);
        let mut command =
            if service == "agent" { &self.agent } else { &self.root }.command(&[service]);
        self.services.insert(
            service.to_owned(),
            Process::spawn(
                &mut command,
                &self.daemons,
                &format!("{}-{service}", self.address.replace('.', "-")),
            ),
        );
    }

    #[track_caller]
    pub fn until_it_serves(&self) {
        until("the coordinator serves", || self.root.call(&["status"]).code == Some(0));
    }

    /// `kill -9`. A head's nats-server goes with the service that runs it.
    pub fn kill(&mut self, service: &str) {
        let server = (service == "nats").then(|| self.process_of(service)).flatten();
        self.services.remove(service);
        until("its server has gone", || {
            server.is_none_or(|pid| {
                fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default().is_empty()
            })
        });
    }

    fn process_of(&self, service: &str) -> Option<i32> {
        let own = self.services.get(service)?.id();
        match service {
            "nats" => fs::read_to_string(format!("/proc/{own}/task/{own}/children"))
                .ok()?
                .trim()
                .parse()
                .ok(),
            _ => Some(own.cast_signed()),
        }
    }

    /// For `nats`, it goes to the server itself.
    pub fn signal(&self, service: &str, signal: Signal) {
        if let Some(pid) = self.process_of(service) {
            kill(Pid::from_raw(pid), signal).unwrap();
        }
    }

    /// Drops whatever comes from these addresses or goes to them, in place of what it dropped before.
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
        let ran =
            Command::new("nsenter").args(["-t", &self.pid, "-n", "nft", &rules]).output().unwrap();
        assert!(ran.status.success(), "nft: {}", String::from_utf8_lossy(&ran.stderr));
    }

    /// Adds to the `[limits]` of `coordinator` or `agent`, and restarts that.
    pub fn set_limits(&mut self, service: &str, lines: &str) {
        let file = self.path(&format!("etc/remuda/{service}.toml"));
        fs::write(&file, format!("{}\n[limits]\n{lines}\n", fs::read_to_string(&file).unwrap()))
            .unwrap();
        self.start(service);
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root_directory.join(name)
    }

    /// Each of remuda's files, with its checksum, and each directory.
    pub fn files(&self) -> String {
        let list = "find . -type d -print -o -type f -exec cksum {} + | sort";
        String::from_utf8(
            Command::new("sh")
                .args(["-c", list])
                .current_dir(&self.root_directory)
                .output()
                .unwrap()
                .stdout,
        )
        .unwrap()
    }
}
