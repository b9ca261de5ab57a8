//! One Nomad server, with no clients and no access control.

use std::process::Command;

use remuda_harness::{Process, Sandbox, until};
use serde_json::json;
use tokio::runtime::Runtime;

const API: &str = "http://127.0.0.1:4646/v1";

pub struct Nomad {
    pub server: Process,
    http: reqwest::Client,
    _sandbox: Sandbox,
}

impl Nomad {
    /// Returns `None` if Nomad is not installed.
    pub fn start(runtime: &Runtime) -> Option<Self> {
        if !crate::is_installed("nomad") {
            return None;
        }
        let sandbox = crate::sandbox();
        let loopback = "127.0.0.1";
        let config = json!({
            "server": { "enabled": true, "bootstrap_expect": 1 },
            "data_dir": sandbox.path("data"),
            "bind_addr": loopback,
            "advertise": { "http": loopback, "rpc": loopback, "serf": loopback },
            "consul": { "auto_advertise": false, "client_auto_join": false, "server_auto_join": false },
            "disable_update_check": true,
            "log_level": "ERROR",
        });
        let mut command = Command::new("nomad");
        command.args(["agent", "-config"]).arg(sandbox.write("nomad.json", config.to_string()));
        let server = Process::spawn(&mut command, &sandbox.directory("daemons"), "nomad");
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let jobs = async || http.get(format!("{API}/jobs")).send().await?.error_for_status();
        until("Nomad has a leader", || runtime.block_on(jobs()).is_ok());
        Some(Self { server, http, _sandbox: sandbox })
    }

    pub async fn submit(&self, number: usize) {
        let task = json!({ "Name": "main", "Driver": "raw_exec", "Config": { "command": "true" } });
        let job = json!({ "ID": format!("work-{number}"), "Type": "batch", "TaskGroups": [{ "Name": "main", "Tasks": [task] }] });
        let answer =
            self.http.post(format!("{API}/jobs")).json(&json!({ "Job": job })).send().await;
        answer.unwrap().error_for_status().unwrap().bytes().await.unwrap();
    }
}
