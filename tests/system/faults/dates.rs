//! Machines whose dates are wrong. Nothing ends or is deleted on a date that the evidence contradicts.

use std::{fs, path::PathBuf, time::SystemTime};

use remuda_client::files::if_present;
use remuda_common::base::{time::Timestamp, units::Seconds};
use remuda_harness::{Cli, Cluster, assert_has, until};
use stand_in_nvml::SCRIPT_VARIABLE;

use crate::{SMALL, admin::install::with_clock, cluster, gate};

/// A cluster with one of everything that the date can end. The node `a` has the jobs.
struct Dated {
    cluster: Cluster,
    /// A login whose token lasts for a day.
    alice: Cli,
    with_outputs: String,
    /// It runs until the file `go` exists, with a limit of an hour.
    running: String,
}

impl Dated {
    fn start() -> Self {
        let cluster = cluster(&[0]);
        cluster.apply_policy("[classes.default]\n[classes.booked]\npolicy = 'reserve'");
        let token = cluster.alice.call(&["token", "create", "--ttl", "1d", "--user", "alice"]).ok();
        let alice = cluster.log_in("for-a-day", token.trim());
        let on_laptop = cluster.alice.on_laptop(&cluster.sandbox);
        let with_outputs = on_laptop.submit(&format!("{SMALL} --outputs out"), "echo kept > out");
        on_laptop.call(&["wait", &with_outputs]).ok();
        let running = cluster.alice.submit(&format!("{SMALL} --time 1h"), &gate("go"));
        alice.until_job(&running, "state", "running");
        alice.call(&["reserve", "create", "--start", "2d", "--time", "1h"]).ok();
        Self { cluster, alice, with_outputs, running }
    }

    /// Sets how far a machine's date is off. It counts for a daemon that this test has restarted.
    fn set_date(&self, machine: &str, error: &str) -> PathBuf {
        self.cluster.sandbox.write(&format!("{machine}.date"), error)
    }

    fn restart_head(&mut self, error: &str) {
        self.cluster.coordinator.kill();
        let config = self.cluster.sandbox.path("coordinator.toml");
        let cli = with_clock(&self.cluster.sandbox.cli(None), &self.set_date("head", error));
        self.cluster.coordinator =
            cli.spawn(&["coordinator", "--config", config.to_str().unwrap()]);
        self.cluster.coordinator.until_output("serving");
    }

    /// Stops the head, and leaves it no way to count the time that it is down, as a reboot does.
    fn switch_head_off(&mut self) {
        self.cluster.coordinator.kill();
        if_present(fs::remove_file(self.cluster.sandbox.path("coordinator/clock"))).unwrap();
    }

    fn restart_agent(&mut self, error: &str) {
        self.cluster.kill_agent("a");
        let sandbox = &self.cluster.sandbox;
        let cli = with_clock(&sandbox.cli(None), &self.set_date("a", error));
        let cli = cli.with_env(SCRIPT_VARIABLE, sandbox.path("a.gpus"));
        let agent = cli.spawn(&["agent", "--config", sandbox.path("a.toml").to_str().unwrap()]);
        self.cluster.agents.insert("a", agent);
    }

    /// Waits until jobs run again, and the cluster's time is this many days from the real date.
    fn until_days_ahead(&self, days: u64) {
        let expected = Timestamp::from(SystemTime::now()) + Seconds::days(days);
        let expected = expected - Seconds(600)..expected + Seconds(600);
        let alice = &self.cluster.alice;
        until("the cluster's time is as expected", || {
            let job = alice.submit(&format!("{SMALL} --time 1m"), "true");
            alice.call(&["wait", &job]).ok();
            expected.contains(&alice.show(&job)["finished_at"].as_str().unwrap().parse().unwrap())
        });
    }

    #[track_caller]
    fn assert_outputs_are_kept(&self) {
        let on_laptop = self.cluster.alice.on_laptop(&self.cluster.sandbox);
        if_present(fs::remove_dir_all(on_laptop.directory.join("fetched"))).unwrap();
        on_laptop.call(&["fetch", &self.with_outputs, "fetched"]).ok();
        assert_eq!(on_laptop.read("fetched/out"), "kept\n");
    }

    #[track_caller]
    fn assert_nothing_has_ended(&self) {
        self.assert_outputs_are_kept();
        assert_eq!(self.alice.show(&self.running)["state"], "running");
        assert_eq!(self.alice.json(&["reserve", "list"]).as_array().unwrap().len(), 1);
    }

    fn finish(self) {
        self.cluster.open_gate("go");
        self.alice.call(&["wait", &self.running]).ok();
    }
}

#[test]
fn a_head_that_starts_with_a_wrong_date_ends_nothing_and_deletes_nothing() {
    let mut dated = Dated::start();
    for error in ["+40d", "-40d"] {
        dated.restart_head(error);
        dated.assert_nothing_has_ended();
        dated.until_days_ahead(0);
        assert_has!(dated.alice.call(&["status"]).ok(), "the head's date has jumped");
    }
    // Now the only evidence is the node's date.
    dated.switch_head_off();
    dated.restart_agent("+0");
    dated.restart_head("+40d");
    dated.until_days_ahead(0);
    dated.assert_nothing_has_ended();
    dated.finish();
}

#[test]
fn when_every_date_jumps_the_clusters_time_follows_and_nothing_ends() {
    let mut dated = Dated::start();
    dated.restart_agent("+0");
    dated.restart_head("+0");
    dated.until_days_ahead(0);
    let booking = dated.alice.json(&["reserve", "list"]);

    // Only the node's uptime shows that no time has passed.
    dated.switch_head_off();
    dated.set_date("a", "+40d");
    dated.restart_head("+40d");
    dated.until_days_ahead(40);
    dated.assert_nothing_has_ended();

    dated.set_date("a", "+0");
    dated.set_date("head", "+0");
    dated.until_days_ahead(0);
    dated.assert_nothing_has_ended();
    let start = |bookings: &serde_json::Value| -> Timestamp {
        bookings[0]["start"].as_str().unwrap().parse().unwrap()
    };
    let moved_by =
        start(&dated.alice.json(&["reserve", "list"])).millis() - start(&booking).millis();
    assert!(moved_by.abs() < 60_000, "the booking has moved by {moved_by} ms");
    dated.finish();
}

#[test]
fn a_real_outage_counts_against_limits_and_tokens_but_not_against_files() {
    let mut dated = Dated::start();
    dated.switch_head_off();
    dated.restart_agent("+40d");
    dated.restart_head("+40d");
    // The admin's token never expires.
    let admin = dated.cluster.admin.clone();
    until("the job has ended", || !admin.show(&dated.running)["finished_at"].is_null());
    assert_has!(admin.show(&dated.running)["reason"], "time limit");
    assert_eq!(admin.json(&["reserve", "list"]), serde_json::json!([]));
    assert_has!(dated.alice.call(&["jobs"]).stderr, "expired");
    let fetched = dated.cluster.sandbox.path("fetched");
    admin.call(&["fetch", &dated.with_outputs, fetched.to_str().unwrap()]).ok();
    assert_eq!(fs::read_to_string(fetched.join("out")).unwrap(), "kept\n");
}
