//! The portal's sessions, headers, searches and downloads, as plain HTTP.

use std::{fs, os::unix::fs::PermissionsExt};

use remuda_harness::{Cli, Cluster, assert_has, until};
use reqwest::{header::HeaderMap, redirect::Policy};

use crate::{SMALL, cluster, gate};

const OWN: (&str, &str) = ("sec-fetch-site", "same-origin");

struct Answer {
    status: u16,
    headers: HeaderMap,
    body: String,
}

impl Answer {
    fn header(&self, name: &str) -> &str {
        self.headers[name].to_str().unwrap()
    }

    /// The ids in a list of jobs.
    fn jobs(&self) -> Vec<u64> {
        let links = self.body.split("class=\"name\" href=\"/jobs/").skip(1);
        links.map(|rest| rest.split('"').next().unwrap().parse().unwrap()).collect()
    }

    fn next_page(&self) -> Option<String> {
        Some(
            self.body
                .split("rel=\"next\" href=\"")
                .nth(1)?
                .split('"')
                .next()?
                .replace("&amp;", "&"),
        )
    }
}

#[derive(Clone)]
struct Session<'a> {
    cluster: &'a Cluster,
    cookie: String,
}

impl<'a> Session<'a> {
    fn none(cluster: &'a Cluster) -> Self {
        Self { cluster, cookie: String::new() }
    }

    fn of(cluster: &'a Cluster, user: &Cli) -> Self {
        let link = user.call(&["portal", "--print"]).ok();
        let answer = Self::none(cluster).get(&link[link.find("/login/").unwrap()..]);
        Self { cluster, cookie: answer.header("set-cookie").split(';').next().unwrap().to_owned() }
    }

    fn send(&self, path: &str, headers: &[(&str, &str)], form: Option<&[(&str, &str)]>) -> Answer {
        let http =
            reqwest::Client::builder().no_proxy().tls_certs_only([]).redirect(Policy::none());
        let url = format!("http://{}{}", self.cluster.rest_address(), path.trim());
        let http = http.build().unwrap();
        let request = match form {
            Some(fields) => {
                let encoded = reqwest::Url::parse_with_params("http://form", fields).unwrap();
                http.post(url).body(encoded.query().unwrap().to_owned())
            }
            None => http.get(url),
        };
        let request =
            headers.iter().fold(request.header("cookie", &self.cookie), |all, (name, value)| {
                all.header(*name, *value)
            });
        self.cluster.runtime.block_on(async {
            let response = request.send().await.unwrap();
            let status = response.status().as_u16();
            let headers = response.headers().clone();
            Answer { status, headers, body: response.text().await.unwrap() }
        })
    }

    fn get(&self, path: &str) -> Answer {
        self.send(path, &[], None)
    }

    fn post(&self, path: &str, fields: &[(&str, &str)]) -> Answer {
        self.send(path, &[OWN], Some(fields))
    }
}

#[test]
fn a_link_works_once_and_no_other_site_or_stranger_gets_anything() {
    let cluster = cluster(&[]);
    let alice = &cluster.alice;
    let stranger = Session::none(&cluster);
    let job = alice.submit("--wait-for-nodes --port 8888 --env KEY=hush", "true");

    // The browser is given a port of the command's own, and not the link.
    let fetch = "#!/usr/bin/python3\nimport http.client, sys\nlink = http.client.HTTPConnection(sys.argv[1][7:-1])\n\
                 link.request('GET', '/')\nopen('link', 'w').write(link.getresponse().headers['location'])\n";
    let opener = alice.write("opener", fetch);
    fs::set_permissions(&opener, fs::Permissions::from_mode(0o755)).unwrap();
    assert_eq!(alice.with_env("BROWSER", opener).call(&["portal"]).ok(), "");
    until("the opener has written", || {
        fs::read_to_string(cluster.shared("link")).is_ok_and(|it| !it.is_empty())
    });
    let link = alice.read("link");
    let path = link.strip_prefix(&format!("http://{}", cluster.rest_address())).unwrap();
    let first = stranger.get(path);
    assert_eq!((first.status, first.header("location")), (303, "/"));
    assert_has!(first.header("set-cookie"), "; HttpOnly; SameSite=Lax");
    let again = stranger.get(path);
    assert_eq!((again.status, again.headers.get("set-cookie")), (401, None));
    assert_has!(again.body, "has been used");

    let pages = "/ /jobs /jobs/1 /jobs/1/feed /jobs/1/log /jobs/1/log.txt /jobs/1/outputs/0 /timeline /submit \
                 /nodes /nodes/a /classes /usage /usage.csv /policy /users /tokens /audit";
    for page in pages.split(' ') {
        let answer = stranger.get(page);
        assert_eq!(answer.status, 401, "{page}");
        assert_has!(
            answer.header("content-security-policy"),
            "default-src 'none'; script-src 'self';"
        );
    }
    assert_has!(
        stranger.send("/", &[("accept", "text/event-stream")], None).body,
        "event: logged-out"
    );

    let own = Session::of(&cluster, alice);
    let host = cluster.rest_address().ip();
    let cancel = [("do", "cancel")];
    let of_a_job = format!("http://{host}:8888");
    for headers in [
        &[][..],
        &[("sec-fetch-site", "same-site")],
        &[("sec-fetch-site", "cross-site")],
        &[("origin", &of_a_job)],
    ] {
        for page in ["/jobs/1", "/logout", "/login"] {
            assert_eq!(own.send(page, headers, Some(&cancel)).status, 403, "{page} {headers:?}");
        }
    }
    assert_eq!(own.get("/api/v1/jobs").status, 401, "REST takes no cookie");
    assert_eq!(alice.show(&job)["state"], "pending");
    assert_has!(own.get("/jobs/1").body, "KEY=hush");
    assert_has!(own.get("/jobs/1").body, "href=\"http://127.0.0.1:8888/\"");
    assert_has!(
        own.send("/jobs/1", &[("host", "127.0.0.1:7460")], None).body,
        "href=\"http://localhost:8888/\""
    );
    assert!(!own.get("/submit?command-0=planted").body.contains("planted"));
    assert_eq!(own.post("/submit", &[("as", "text"), ("text", &"#".repeat(5 << 20))]).status, 413);

    let bob = Session::of(&cluster, &cluster.add_user("bob", 42_421));
    assert!(!bob.get("/jobs/1").body.contains("hush"));
    for page in [
        "/jobs/1/log.txt",
        "/jobs/1/log?find=a",
        "/jobs/1/outputs/0",
        "/submit?clone=1",
        "/users",
        "/audit",
    ] {
        assert_eq!(bob.get(page).status, 403, "{page}");
    }
    assert_has!(bob.get("/jobs/1/feed").body, "Only alice or an operator");
    assert_eq!(bob.post("/jobs/1", &cancel).status, 403);
    assert_has!(cluster.admin.call(&["audit", "--refused"]).ok(), "cancel a job");
    assert_eq!(
        [own.get("/jobs/99").status, own.get("/jobs/x").status, own.get("/nope").status],
        [404, 400, 404]
    );

    assert_eq!(own.post("/logout", &[]).status, 303);
    assert_eq!(own.get("/").status, 401);
}

#[test]
fn pasted_jobs_run_and_their_logs_outputs_and_usage_can_be_taken_away() {
    let cluster = cluster(&[1]);
    let own = Session::of(&cluster, &cluster.alice);
    let submit = |text: &str| {
        own.post("/submit", &[("as", "text"), ("do", "submit"), ("key", "k"), ("text", text)])
    };
    let refused = submit("command: true\r\ngpsu: 1\r\n");
    assert_eq!(refused.status, 400);
    assert_has!(refused.body, "aria-invalid=\"true\"");
    assert_has!(refused.body, "command: true\ngpsu: 1\n</textarea>");

    let end = cluster.shared("end");
    let file = format!(
        "name: =1+1\r\ngpus: 1\r\ncpus: 0.1\r\nmemory: 128M\r\noutputs: [result]\r\ncommand: seq 100000; echo kept > result; {}\r\n",
        gate(end.to_str().unwrap())
    );
    assert_eq!(
        [submit(&file).header("location"), submit(&file).header("location")],
        ["/jobs/1"; 2]
    );
    cluster.alice.until_log("1", "100000");
    let whole: String = (1..=100_000).map(|it| format!("{it}\n")).collect();
    let token = format!("Bearer {}", cluster.token("alice"));
    let tail = || cluster.rest("/api/v1/jobs/1/log?tail=13", &[("authorization", &token)], None).1;
    assert_eq!(tail(), "99999\n100000\n");
    cluster.open_gate("end");
    cluster.alice.call(&["wait", "1"]).ok();
    assert_eq!(tail(), "99999\n100000\n");
    assert!(own.get("/jobs/1/log.txt").body == whole);
    assert_has!(own.get("/jobs/1/log?find=7777").body, "19 lines with");
    let feed = own.get("/jobs/1/feed").body;
    assert!(feed.len() < whole.len() / 2 && feed.contains("The download has what came before"));
    assert_has!(
        own.get(&format!("/jobs/1/feed?offset={}", whole.len() - 7)).body,
        "data: \"100000\\n\""
    );
    assert_has!(feed, "event: end");
    let archive = own.get("/jobs/1/outputs/0").body;
    assert!(archive.starts_with("result\0") && archive.contains("kept\n"));
    assert_eq!(
        own.get("/usage.csv?by=job&since=1d").body,
        cluster.alice.call(&["usage", "--by", "job", "--csv"]).ok()
    );

    let script =
        "#!/bin/sh\r\n#SBATCH --job-name=old --mem=128M\r\necho $SLURM_JOB_NAME >named\r\n";
    assert_eq!(submit(script).header("location"), "/jobs/2");
    cluster.alice.call(&["wait", "2"]).ok();
    assert_eq!(cluster.alice.read("../home-alice/named"), "old\n");

    let role = |number: u8, name: &'static str| {
        [("role", name), ("command", "true"), ("cpus", "0.1"), ("memory", "128M")]
            .map(|(key, value)| (format!("{key}-{number}"), value))
    };
    let roles = [role(0, "ps"), role(2, "worker")].concat();
    let mut fields: Vec<_> = roles.iter().map(|(key, value)| (key.as_str(), *value)).collect();
    fields.extend([("roles", "0,2"), ("replicas-2", "2"), ("do", "submit")]);
    assert_eq!(own.post("/submit", &fields).header("location"), "/jobs/3");
    cluster.alice.call(&["wait", "3"]).ok();
    assert_has!(own.get("/jobs/3?task=2").body, "Log of task worker.1");
    let failing = "array: 0-2\ncpus: 0.1\nmemory: 128M\ncommand: test $REMUDA_TASK_INDEX != 1";
    assert_eq!(submit(failing).header("location"), "/jobs/4");
    cluster.alice.call(&["wait", "4"]).fails_with(1);
    assert_has!(own.get("/jobs/4").body, "Log of task 1");
    let again = own.post("/submit", &[("as", "text"), ("text", &file)]);
    assert_has!(again.body, "From earlier runs named");
}

#[test]
fn jobs_are_found_and_paged_alike_in_the_queue_and_in_history() {
    let cluster = cluster(&[]);
    let bob = cluster.add_user("bob", 42_421);
    let token = format!("Bearer {}", cluster.token("alice"));
    for number in 1..=120 {
        let name = format!("{} \"{number}%", ["Épée", "other"][number % 2]);
        let body = serde_json::json!({ "job": { "name": name, "roles": [{ "command": ["true"] }] }, "wait_for_nodes": true });
        let call = |path: &str| {
            assert_eq!(cluster.rest(path, &[("authorization", &token)], Some(&body)).0, 200)
        };
        call("/api/v1/jobs");
        if number % 3 == 0 {
            call(&format!("/api/v1/jobs/{number}/cancel"));
        }
    }
    bob.submit(&format!("--wait-for-nodes --name épée {SMALL}"), "true");
    let own = Session::of(&cluster, &cluster.alice);
    let found = |query: &str| {
        let pages = std::iter::successors(Some(own.get(&format!("/jobs?{query}"))), |page| {
            Some(own.get(&page.next_page()?))
        });
        pages.flat_map(|page| page.jobs()).collect::<Vec<_>>()
    };
    let those = |is_wanted: fn(&u64) -> bool| (1..=121).rev().filter(is_wanted).collect::<Vec<_>>();
    assert_eq!(found(""), those(|id| *id <= 120));
    assert_eq!(found("who=all&q=%C3%89P%C3%89"), those(|id| id % 2 == 0 || *id == 121));
    assert_eq!(found("q=p%C3%A9&state=cancelled"), those(|id| id % 6 == 0));
    assert_eq!(found("state=unfinished&class=default"), those(|id| id % 3 != 0 && *id <= 120));
    assert_eq!(found("q=%229%25"), [9]);
    assert_eq!(found("who=all&user=bob"), [121]);
    assert_eq!(found("q=121"), [121]);
    assert_has!(own.get("/jobs?q=nothing").body, "Clear the filters");

    let admin = Session::of(&cluster, &cluster.admin);
    let pages = std::iter::successors(Some(admin.get("/audit?who=alice")), |page| {
        Some(admin.get(&page.next_page()?))
    });
    assert_eq!(pages.map(|page| page.body.matches("submit a job").count()).sum::<usize>(), 120);
}
