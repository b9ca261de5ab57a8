//! A site with three heads and some nodes. Alice and an admin reach it over the network, from a
//! machine called `desk` that is not part of the cluster.

use serde_json::Value;

use crate::{Cli, Sandbox, Site, eventually};

pub const HEADS: [&str; 3] = ["head1", "head2", "head3"];

/// A cluster with high availability, set up with the same commands that an admin uses.
pub struct ThreeHeads {
    pub alice: Cli,
    pub admin: Cli,
    pub site: Site,
}

impl ThreeHeads {
    /// Sets up only the first head. `spares` are extra machines with nothing on them, and `limits`
    /// are lines for the coordinator's `[limits]` table.
    pub fn with_one(
        sandbox: Sandbox,
        nodes: &[&'static str],
        spares: &[&'static str],
        limits: &str,
    ) -> Self {
        let mut site = Site::new(sandbox, &[&["desk"], &HEADS[..], nodes, spares].concat());
        let shared = site.sandbox.directory("shared");
        let token = site.init(HEADS[0], &["--shared", shared.to_str().unwrap()]);
        if !limits.is_empty() {
            site.host(HEADS[0]).set_limits("coordinator", limits);
            site.hosts[HEADS[0]].until_serving();
        }
        for node in nodes {
            site.host(node).set_up(&["join", &token]);
            // Tests run side by side, and would count each other as outside use.
            site.host(node).set_limits(
                "agent",
                "heartbeat_every = '2s'\nsubtract_outside_use = false\nclean_below = '1M'",
            );
        }
        site.until_ready(HEADS[0], nodes.len());
        let [alice, admin] = [("alice", "user"), ("bob", "admin")].map(|(name, role)| {
            let user = site.user_on("desk", name);
            let token = site.hosts[HEADS[0]].root.call(&["user", "add", name, "--role", role]).ok();
            user.call(&["login", &token]).ok();
            user
        });
        Self { alice, admin, site }
    }

    pub fn start(sandbox: Sandbox, nodes: &[&'static str], limits: &str) -> Self {
        let mut cluster = Self::with_one(sandbox, nodes, &[], limits);
        for head in &HEADS[1..] {
            cluster.join(head);
        }
        cluster.until_standbys_are_ready();
        cluster.alice.call(&["status"]).ok();
        cluster
    }

    #[track_caller]
    pub fn join(&mut self, head: &str) {
        let token = self.admin.call(&["token", "create", "--head"]).ok();
        self.site.host(head).set_up(&["join", "--head", token.trim()]);
    }

    /// The output of `remuda head list`, or `None` while no leader answers.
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

    /// Waits until both standbys could take over, and returns the leader.
    #[track_caller]
    pub fn until_standbys_are_ready(&self) -> &'static str {
        let mut shown = Vec::new();
        eventually("two heads stand by", || {
            std::thread::sleep(std::time::Duration::from_millis(200));
            let heads = self.heads()?;
            let reasons: Vec<_> = heads
                .iter()
                .filter_map(|head| Some(format!("{}: {}", head["name"], head["reason"].as_str()?)))
                .collect();
            if reasons != shown {
                eprintln!("heads that are not ready: {reasons:?}");
                shown = reasons;
            }
            let are_ready = heads.len() == 3 && heads.iter().all(|head| head["reason"].is_null());
            if are_ready { self.leader_among(&heads) } else { None }
        })
    }

    pub fn kill(&mut self, head: &str) {
        for service in ["coordinator", "nats"] {
            self.site.host(head).kill(service);
        }
    }

    pub fn restart(&mut self, head: &str) {
        for service in ["nats", "coordinator"] {
            self.site.host(head).start(service);
        }
    }

    /// Flags for a small job that works in the shared directory. The working directory must be
    /// given, because `desk` is not part of the cluster.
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
