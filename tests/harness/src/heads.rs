//! A site with three heads, some nodes, and a desk from which alice and an admin reach them over the network.

use serde_json::Value;

use crate::{Cli, Sandbox, Site, eventually};

pub const HEADS: [&str; 3] = ["head1", "head2", "head3"];

pub struct ThreeHeads {
    pub alice: Cli,
    pub admin: Cli,
    pub site: Site,
}

impl ThreeHeads {
    /// Only the first head is set up. `spares` are machines with nothing on them.
    pub fn with_one(
        sandbox: Sandbox,
        nodes: &[&'static str],
        spares: &[&'static str],
        limits: &str,
    ) -> Self {
        let mut site = Site::new(sandbox, &[&["desk"], &HEADS[..], nodes, spares].concat());
        let shared = site.sandbox.folder("shared");
        let token = site.init(HEADS[0], &["--shared", shared.to_str().unwrap()]);
        if !limits.is_empty() {
            site.host(HEADS[0]).set_limits("coordinator", limits);
            site.hosts[HEADS[0]].until_it_serves();
        }
        for node in nodes {
            site.host(node).set_up(&["join", &token]);
            // Tests run side by side, and each is outside use to the others.
            site.host(node).set_limits(
                "agent",
                "heartbeat_every = '2s'\nsubtract_outside_use = false\nclean_below = '1M'",
            );
        }
        site.until_ready(HEADS[0], nodes.len());
        let [alice, admin] = [("alice", "user"), ("bob", "admin")].map(|(name, role)| {
            let (user, token) = (
                site.user_on("desk", name),
                site.hosts[HEADS[0]].root.call(&["user", "add", name, "--role", role]).ok(),
            );
            user.call(&["login", &token]).ok();
            user
        });
        Self { alice, admin, site }
    }

    pub fn start(sandbox: Sandbox, nodes: &[&'static str], limits: &str) -> Self {
        let mut this = Self::with_one(sandbox, nodes, &[], limits);
        for head in HEADS[1..].iter() {
            this.join(head);
        }
        this.until_whole();
        this.alice.call(&["status"]).ok();
        this
    }

    #[track_caller]
    pub fn join(&mut self, head: &str) {
        let token = self.admin.call(&["token", "create", "--head"]).ok();
        self.site.host(head).set_up(&["join", "--head", token.trim()]);
    }

    /// None while no leader answers.
    pub fn heads(&self) -> Option<Vec<Value>> {
        serde_json::from_str(&self.admin.call(&["head", "list", "--json"]).stdout).ok()
    }

    fn leader_among(&self, heads: &[Value]) -> Option<&'static str> {
        let leader = heads.iter().find(|head| head["state"] == "leading")?;
        self.site.hosts.keys().copied().find(|name| leader["name"] == *name)
    }

    #[track_caller]
    pub fn leader(&self) -> &'static str {
        eventually("a head leads", || self.leader_among(&self.heads()?))
    }

    /// Until either other head could take over. Gives the leader.
    #[track_caller]
    pub fn until_whole(&self) -> &'static str {
        let mut shown = Vec::new();
        eventually("two heads stand by", || {
            std::thread::sleep(std::time::Duration::from_millis(200));
            let heads = self.heads()?;
            let reasons: Vec<_> = heads
                .iter()
                .filter_map(|it| Some(format!("{}: {}", it["name"], it["reason"].as_str()?)))
                .collect();
            if std::mem::replace(&mut shown, reasons) != shown {
                eprintln!("heads that lack something: {shown:?}");
            }
            let is_whole = heads.len() == 3 && heads.iter().all(|head| head["reason"].is_null());
            self.leader_among(&heads).filter(|_| is_whole)
        })
    }

    pub fn kill(&mut self, head: &str) {
        for service in ["coordinator", "nats"] {
            self.site.host(head).kill(service);
        }
    }

    pub fn revive(&mut self, head: &str) {
        for service in ["nats", "coordinator"] {
            self.site.host(head).start(service);
        }
    }

    /// `remuda submit`, for a job that works in the shared directory. The desk is no cluster machine.
    pub fn flags(&self, more: &str) -> String {
        format!(
            "--cpus 0.1 --memory 64M --workdir {} {more}",
            self.site.sandbox.path("shared").display()
        )
    }

    pub fn shared(&self, name: &str) -> std::path::PathBuf {
        self.site.sandbox.path("shared").join(name)
    }
}
