//! The portal's sessions, headers, searches and downloads, as plain HTTP.

use std::{fs, os::unix::fs::PermissionsExt};

use remuda_harness::{Cli, Cluster, assert_has, until};
use reqwest::{header::HeaderMap, redirect::Policy};

use crate::{SMALL, cluster, gate};

const SAME_ORIGIN: (&str, &str) = ("sec-fetch-site", "same-origin");

struct Response {
    status: u16,
    headers: HeaderMap,
    body: String,
}

impl Response {
    fn header(&self, name: &str) -> &str {
        self.headers[name].to_str().unwrap()
    }

    /// The ids in a list of jobs.
    fn jobs(&self) -> Vec<u64> {
        let links = self.body.split("class=\"name\" href=\"/jobs/").skip(1);
        links.map(|rest| rest.split('"').next().unwrap().parse().unwrap()).collect()
    }

    /// Where the pager's link to the next page leads.
    fn next_page(&self) -> Option<String> {
        let (_, rest) = self.body.split_once("rel=\"next\" href=\"")?;
        let (url, _) = rest.split_once('"')?;
        Some(url.replace("&amp;", "&"))
    }
}

/// A browser's cookie, without a browser.
#[derive(Clone)]
struct Session<'a> {
    cluster: &'a Cluster,
    cookie: String,
}

impl<'a> Session<'a> {
    fn anonymous(cluster: &'a Cluster) -> Self {
        Self { cluster, cookie: String::new() }
    }

    fn log_in(cluster: &'a Cluster, user: &Cli) -> Self {
        let link = user.call(&["portal", "--print"]).ok();
        let response = Self::anonymous(cluster).get(&link[link.find("/login/").unwrap()..]);
        Self {
            cluster,
            cookie: response.header("set-cookie").split(';').next().unwrap().to_owned(),
        }
    }

    /// Sends a GET, or with a form a POST.
    fn send(
        &self,
        path: &str,
        headers: &[(&str, &str)],
        form: Option<&[(&str, &str)]>,
    ) -> Response {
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
        let mut request = request.header("cookie", &self.cookie);
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        self.cluster.runtime.block_on(async {
            let response = request.send().await.unwrap();
            let status = response.status().as_u16();
            let headers = response.headers().clone();
            Response { status, headers, body: response.text().await.unwrap() }
        })
    }

    fn get(&self, path: &str) -> Response {
        self.send(path, &[], None)
    }

    /// Every page of a list, from `path` on.
    fn all_pages(&self, path: &str) -> impl Iterator<Item = Response> {
        std::iter::successors(Some(self.get(path)), |page| Some(self.get(&page.next_page()?)))
    }

    fn post(&self, path: &str, fields: &[(&str, &str)]) -> Response {
        self.send(path, &[SAME_ORIGIN], Some(fields))
    }
}

#[test]
fn a_link_works_once_and_no_other_site_or_stranger_gets_anything() {
    let cluster = cluster(&[]);
    let alice = &cluster.alice;
    let stranger = Session::anonymous(&cluster);
    let job = alice.submit("--wait-for-nodes --port 8888 --env KEY=hush", "true");

    // `remuda portal` opens the browser at a local port that redirects to the link, so the link never
    // appears in a command line. This stand-in for a browser records the redirect.
    let fetch = "#!/usr/bin/python3\nimport http.client, sys\nlink = http.client.HTTPConnection(sys.argv[1][7:-1])\n\
                 link.request('GET', '/')\nopen('link', 'w').write(link.getresponse().headers['location'])\n";
    let opener = alice.write("opener", fetch);
    fs::set_permissions(&opener, fs::Permissions::from_mode(0o755)).unwrap();
    assert_eq!(alice.with_env("BROWSER", opener).call(&["portal"]).ok(), "");
    until("the opener has written", || {
        fs::read_to_string(cluster.shared("link")).is_ok_and(|link| !link.is_empty())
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
        let response = stranger.get(page);
        assert_eq!(response.status, 401, "{page}");
        assert_has!(
            response.header("content-security-policy"),
            "default-src 'none'; script-src 'self';"
        );
    }
    assert_has!(
        stranger.send("/", &[("accept", "text/event-stream")], None).body,
        "event: logged-out"
    );

    let session = Session::log_in(&cluster, alice);
    let host = cluster.rest_address().ip();
    let cancel = [("do", "cancel")];
    let job_origin = format!("http://{host}:8888");
    for headers in [
        &[][..],
        &[("sec-fetch-site", "same-site")],
        &[("sec-fetch-site", "cross-site")],
        &[("origin", &job_origin)],
    ] {
        for page in ["/jobs/1", "/logout", "/login"] {
            assert_eq!(
                session.send(page, headers, Some(&cancel)).status,
                403,
                "{page} {headers:?}"
            );
        }
    }
    assert_eq!(session.get("/api/v1/jobs").status, 401, "REST takes no cookie");
    assert_eq!(alice.show(&job)["state"], "pending");
    assert_has!(session.get("/jobs/1").body, "KEY=hush");
    assert_has!(session.get("/jobs/1").body, "href=\"http://127.0.0.1:8888/\"");
    assert_has!(
        session.send("/jobs/1", &[("host", "127.0.0.1:7460")], None).body,
        "href=\"http://localhost:8888/\""
    );
    assert!(!session.get("/submit?command-0=planted").body.contains("planted"));
    assert_eq!(
        session.post("/submit", &[("as", "text"), ("text", &"#".repeat(5 << 20))]).status,
        413
    );

    let bob = Session::log_in(&cluster, &cluster.add_user("bob", 42_421));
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
        [
            session.get("/jobs/99").status,
            session.get("/jobs/x").status,
            session.get("/nope").status
        ],
        [404, 400, 404]
    );

    assert_eq!(session.post("/logout", &[]).status, 303);
    assert_eq!(session.get("/").status, 401);
}

#[test]
fn pasted_jobs_run_and_their_logs_outputs_and_usage_can_be_downloaded() {
    let cluster = cluster(&[1]);
    let session = Session::log_in(&cluster, &cluster.alice);
    let submit = |text: &str| {
        session.post("/submit", &[("as", "text"), ("do", "submit"), ("key", "k"), ("text", text)])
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
    let whole: String = (1..=100_000).map(|number| format!("{number}\n")).collect();
    let token = format!("Bearer {}", cluster.token("alice"));
    let tail = || cluster.rest("/api/v1/jobs/1/log?tail=13", &[("authorization", &token)], None).1;
    assert_eq!(tail(), "99999\n100000\n");
    cluster.open_gate("end");
    cluster.alice.call(&["wait", "1"]).ok();
    assert_eq!(tail(), "99999\n100000\n");
    assert!(session.get("/jobs/1/log.txt").body == whole);
    assert_has!(session.get("/jobs/1/log?find=7777").body, "19 lines with");
    let feed = session.get("/jobs/1/feed").body;
    assert!(feed.len() < whole.len() / 2 && feed.contains("The download has what came before"));
    assert_has!(
        session.get(&format!("/jobs/1/feed?offset={}", whole.len() - 7)).body,
        "data: \"100000\\n\""
    );
    assert_has!(feed, "event: end");
    let archive = session.get("/jobs/1/outputs/0").body;
    assert!(archive.starts_with("result\0") && archive.contains("kept\n"));
    assert_eq!(
        session.get("/usage.csv?by=job&since=1d").body,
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
    assert_eq!(session.post("/submit", &fields).header("location"), "/jobs/3");
    cluster.alice.call(&["wait", "3"]).ok();
    assert_has!(session.get("/jobs/3?task=2").body, "Log of task worker.1");
    let failing = "array: 0-2\ncpus: 0.1\nmemory: 128M\ncommand: test $REMUDA_TASK_INDEX != 1";
    assert_eq!(submit(failing).header("location"), "/jobs/4");
    cluster.alice.call(&["wait", "4"]).fails_with(1);
    assert_has!(session.get("/jobs/4").body, "Log of task 1");
    let again = session.post("/submit", &[("as", "text"), ("text", &file)]);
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
    let session = Session::log_in(&cluster, &cluster.alice);
    let found = |query: &str| {
        session
            .all_pages(&format!("/jobs?{query}"))
            .flat_map(|page| page.jobs())
            .collect::<Vec<_>>()
    };
    let ids_where =
        |is_wanted: fn(&u64) -> bool| (1..=121).rev().filter(is_wanted).collect::<Vec<_>>();
    assert_eq!(found(""), ids_where(|id| *id <= 120));
    assert_eq!(found("who=all&q=%C3%89P%C3%89"), ids_where(|id| id % 2 == 0 || *id == 121));
    assert_eq!(found("q=p%C3%A9&state=cancelled"), ids_where(|id| id % 6 == 0));
    assert_eq!(found("state=unfinished&class=default"), ids_where(|id| id % 3 != 0 && *id <= 120));
    assert_eq!(found("q=%229%25"), [9]);
    assert_eq!(found("who=all&user=bob"), [121]);
    assert_eq!(found("q=121"), [121]);
    assert_has!(session.get("/jobs?q=nothing").body, "Clear the filters");

    let admin = Session::log_in(&cluster, &cluster.admin);
    let pages = admin.all_pages("/audit?who=alice");
    assert_eq!(pages.map(|page| page.body.matches("submit a job").count()).sum::<usize>(), 120);
}
