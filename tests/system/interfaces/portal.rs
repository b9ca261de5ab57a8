//! The portal, in a real browser.

use remuda_harness::{Browser, Dev, assert_has, until};
use serde_json::json;

use crate::{SMALL, cluster, gate, sandbox};

/// Text that would run a script if a page failed to escape it.
const HOSTILE: &str = "<script>window.pwned=1</script><img src=x onerror=window.pwned=1>";
/// A mark on the page is lost if the browser loads a new one, and survives a live update.
const MARK_THE_PAGE: &str = "window.isTheSamePage = true";
const IS_THE_SAME_PAGE: &str = "return window.isTheSamePage === true";

#[track_caller]
fn assert_nothing_was_injected(browser: &Browser) {
    assert_eq!(browser.count("main script, main img"), 0);
    assert_eq!(browser.run("return window.pwned"), json!(null));
}

#[test]
fn a_user_logs_in_submits_watches_and_cancels() {
    let cluster = cluster(&[1]);
    let browser = Browser::start(&cluster.sandbox);
    let alice = &cluster.alice;
    let blocker = alice.submit(&format!("--gpus 1 --time 1h {SMALL}"), &gate("free"));
    browser.open(&format!("http://{}/submit", cluster.rest_address()));
    browser.fill("#field-token", "remuda_wrong");
    browser.press(Browser::ENTER);
    browser.until_text("#note-token", "token");
    browser.fill("#field-token", &cluster.token("alice"));
    browser.press(Browser::ENTER);
    browser.until_text("h1", "Submit a job");
    assert_eq!(browser.run("return document.cookie"), "");

    // The form is checked as it is typed, by remuda's parsers and then by the cluster.
    let more = cluster.shared("more");
    let command = format!(
        "echo '{HOSTILE}'; {}; printf 'a\\rsecond é\\n'; sleep 1000",
        gate(more.to_str().unwrap())
    );
    browser.run(MARK_THE_PAGE);
    for (field, text) in
        [("command-0", &*command), ("name", HOSTILE), ("cpus-0", "0.1"), ("memory-0", "128")]
    {
        browser.fill(&format!("#field-{field}"), text);
    }
    browser.until_text("#note-memory-0", "has no unit");
    browser.fill("#field-memory-0", "128M");
    browser.fill("#field-gpus-0", "64");
    browser.until_text("#note-gpus-0", "of 64 wanted");
    assert_eq!(browser.count("#field-wait-for-nodes"), 1);
    assert_eq!(browser.run(IS_THE_SAME_PAGE), true);

    browser.click("#submit");
    browser.until_text("#errors", "of 64 wanted");
    assert_eq!(browser.run("return document.activeElement.id"), "field-gpus-0");
    assert_eq!(
        [browser.value("#field-command-0"), browser.value("#field-name")],
        [&*command, HOSTILE]
    );
    browser.fill("#field-gpus-0", "1");
    browser.until_text("#answer", "The cluster can take it");
    // The blocker's hour has begun, so fifty-odd minutes of it are left.
    let answer = browser.text("#answer");
    assert!((50..60).any(|minutes| answer.contains(&format!("in {minutes}m"))), "{answer}");
    assert_nothing_was_injected(&browser);
    browser.click("#submit");

    browser.until_text("#state", "pending");
    browser.run(MARK_THE_PAGE);
    browser.until_text("#why", "1 job in its way");
    assert_has!(browser.text("#why tbody"), format!("{blocker}\talice"));
    cluster.open_gate("free");
    browser.until_text("#state", "running");
    browser.until_text(".log", HOSTILE);
    cluster.open_gate("more");
    browser.until_text(".log", "second");
    assert_eq!(browser.text(".log"), format!("{HOSTILE}\nsecond é\n"));
    browser.until_text("#usage figcaption", "given 128 MiB");
    assert_eq!(browser.run(IS_THE_SAME_PAGE), true);
    assert_has!(browser.text("h1"), HOSTILE);
    assert_nothing_was_injected(&browser);

    for page in [
        "/jobs",
        "/timeline",
        "/nodes/a",
        "/usage?by=job",
        "/jobs/2/log?find=PWNED",
        "/submit?clone=2",
    ] {
        browser.open(page);
        browser.until_text("main", HOSTILE);
        assert_nothing_was_injected(&browser);
    }
    assert_eq!(browser.value("#field-command-0"), command);

    // The job can be cancelled with the keyboard alone.
    browser.open("/jobs/2");
    browser.press(
        &[Browser::TAB, Browser::ENTER, Browser::TAB, Browser::TAB, Browser::ENTER].concat(),
    );
    assert_eq!(browser.confirm(), "Cancel job 2 of alice?");
    browser.until_text("#state", "cancelled");
    assert_eq!(alice.show("2")["state"], "cancelled");
    browser.click("#retry");
    browser.until_text("h1", "Job 3");
    browser.until_text(".log", "second");

    // What was typed survives a visit to another page, and the end of the session.
    browser.open("/submit");
    browser.fill("#field-command-0", "true");
    browser.fill("#field-gpus-0", "1");
    browser.open("/jobs");
    browser.run("history.back()");
    browser.until_text("#answer", "The cluster can take it");
    assert_eq!(browser.value("#field-gpus-0"), "1");
    assert_eq!(browser.errors(), [json!(null); 0]);
    browser.run("return fetch('/logout', { method: 'POST', redirect: 'manual' }).then(() => 0)");
    browser.click("#submit");
    browser.until_text("#connection", "Your session has ended");
    assert_eq!(browser.value("#field-command-0"), "true");

    browser.log_in(alice);
    browser.click(".account button");
    browser.until_text("h1", "Log in");
    assert_eq!(alice.json(&["token", "list"]).as_array().unwrap().len(), 1);
    assert_eq!(browser.errors(), [json!(null); 0]);
}

#[test]
fn an_admin_drains_and_changes_the_policy_and_a_viewer_can_do_none_of_it() {
    let mut cluster = cluster(&[2]);
    let browser = Browser::start(&cluster.sandbox);
    let job = cluster.alice.submit(&format!("--gpus 1 {SMALL}"), "echo private; sleep 1000");
    cluster.alice.until_job(&job, "state", "running");
    browser.log_in(&cluster.admin);
    browser.until_text("#map .legend", "alice\n1");
    browser.click(".node > a");
    browser.fill("#field-reason", HOSTILE);
    browser.fill("#field-at", "teatime");
    browser.click("[value=drain]");
    browser.until_text("#note-at", "neither a time nor a duration");
    assert_eq!(browser.value("#field-reason"), HOSTILE);
    browser.fill("#field-at", "");
    browser.click("[value=drain]");
    browser.until_text("#state", "draining");
    assert_has!(browser.text("#summary"), HOSTILE);
    assert_nothing_was_injected(&browser);
    browser.click("#resume");
    browser.until_text("#state", "ready");

    let weight = || cluster.admin.json(&["policy", "show"])["classes"]["vision"]["weight"].clone();
    browser.open("/policy");
    browser.fill("#field-text", "[classes.default]\n[classes.vision]\nwieght = 3");
    browser.click("#preview");
    browser.until_text("#note-text", "Line 3");
    browser.fill("#field-text", "[classes.default]\n[classes.vision]\nweight = 3");
    browser.click("#preview");
    browser.until_text("#effect", "classes.vision: added");
    browser.fill("#field-text", "[classes.default]\n[classes.vision]\nweight = 4");
    browser.click("#apply");
    browser.until_text("#effect", "Nothing is applied yet");
    assert_eq!(weight(), json!(null));
    browser.click("#apply");
    browser.until_text("#notice", "The policy is changed");
    assert_eq!(weight(), 4);

    browser.open("/users");
    browser.fill("#field-name", "vera");
    browser.click("#field-role [value=viewer]");
    browser.click("[value=add]");
    browser.until_text("#notice", "vera has the access role viewer");
    browser.fill("#field-name", "vera");
    browser.click("[value=add]");
    browser.until_text("#note-name", "such a user already");
    browser.open("/tokens");
    browser.fill("#field-user", "nobody-here");
    browser.fill("#field-ttl", "1h");
    browser.click("#create");
    browser.until_text("#note-user", "no user nobody-here");
    browser.fill("#field-user", "vera");
    browser.click("#create");
    browser.until_text("#new-token", "only this once");
    let vera = cluster.log_in("vera", &browser.text("#new-token pre"));
    browser.open("/audit");
    browser.until_text("#entries", HOSTILE);
    assert_nothing_was_injected(&browser);

    // A viewer sees no forms, and a request that is made by hand changes nothing.
    browser.log_in(&vera);
    let state = || {
        [
            &["policy", "show"][..],
            &["jobs", "--all", "--json"],
            &["node", "list"],
            &["user", "list"],
        ]
        .map(|command| cluster.admin.call(command).ok())
    };
    let before = (state(), cluster.get("nodes")[0]["state"].take());
    for (page, body) in [
        ("/jobs/1", "do=cancel"),
        ("/jobs/1", "do=hold"),
        ("/jobs/1", "do=retry"),
        ("/nodes/a", "do=drain"),
        ("/nodes/a", "do=resume"),
        ("/policy", "do=apply&text="),
        ("/policy", "do=log-level&level=debug"),
        ("/submit", "do=submit&command-0=true"),
        ("/users", "do=change&who=vera&new-role=admin"),
        ("/users", "do=remove&who=alice"),
    ] {
        browser.open(page);
        assert_eq!(browser.count("main form[method=post]"), 0, "{page}");
        assert!(!browser.text("main").contains("private\n"), "{page}");
        let forged = format!(
            "return fetch({page:?}, {{ method: 'POST', body: new URLSearchParams({body:?}) }}).then(response => response.status)"
        );
        assert_eq!(browser.run(&forged), 403, "{page} {body}");
    }
    assert_has!(browser.text("main"), "ask one of the cluster's admins");
    assert_eq!((state(), cluster.get("nodes")[0]["state"].take()), before);

    // An open page survives a restart of the coordinator, and notices when its session ends.
    browser.open("/jobs");
    browser.run(MARK_THE_PAGE);
    cluster.coordinator.kill();
    browser.until_text("#connection", "Disconnected");
    cluster.start_coordinator();
    cluster.alice.submit("--name later --hold", "true");
    browser.until_text("#jobs", "later");
    until("the warning has gone", || browser.count("#connection[hidden]") == 1);
    cluster.admin.call(&["user", "remove", "vera"]).ok();
    browser.until_text("#connection", "Your session has ended");
    assert_eq!(browser.run(IS_THE_SAME_PAGE), true);
    assert_eq!(browser.errors(), [json!(null); 0]);
}

#[test]
fn the_demo_runs_at_the_link_that_dev_prints_and_no_page_is_wider_than_a_phone() {
    let sandbox = sandbox();
    let mut dev = Dev::start(&sandbox, &["--demo", "--fake-nodes", "1", "--fake-gpus", "2"]);
    dev.process.until_output("works once");
    let stderr = dev.process.stderr();
    let browser = Browser::start(&sandbox);
    browser.open(stderr.split("the portal is at ").nth(1).unwrap().lines().next().unwrap());
    browser.until_text("#map .legend", "language");
    browser.click("#map a[href*=utilisation]");
    browser.until_text("#map .legend", "80% or more");
    browser.open("/timeline?who=all");
    browser.until_text("#timeline", "starts in");

    browser.resize(360);
    let pages = "/ /jobs?who=all /jobs/1 /jobs/5 /timeline?who=all /submit /submit?clone=1 /nodes /nodes/fake-1 \
                 /classes /usage /policy /users /tokens /audit";
    for page in pages.split(' ') {
        browser.open(page);
        assert_eq!(browser.count(".empty.whole"), 0, "{page}");
        let unnamed = "return Array.from(document.querySelectorAll('input:not([type=hidden]), select, textarea'))
            .filter(input => !input.labels.length && !input.ariaLabel).length";
        assert_eq!(browser.run(unnamed), 0, "{page}");
        assert_eq!(browser.run("return document.documentElement.scrollWidth"), 360, "{page}");
    }
    assert_eq!(browser.errors(), [json!(null); 0]);
}
