//! Headless Chromium, driven through chromedriver.

use std::{os::unix::process::CommandExt, process::Command};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use reqwest::{Client, Method};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::{Cli, Process, Sandbox, eventually, until};

/// The key under which WebDriver returns an element's id.
const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";

/// One browser window. It can reach only loopback addresses.
pub struct Browser {
    driver: Process,
    session: String,
    http: Client,
    runtime: Runtime,
}

impl Browser {
    pub const TAB: &str = "\u{e004}";
    pub const ENTER: &str = "\u{e007}";

    pub fn start(sandbox: &Sandbox) -> Self {
        let directory = sandbox.directory("browser");
        let mut command = Command::new("chromedriver");
        command.arg("--port=0").env("HOME", &directory).env("TMPDIR", &directory).process_group(0);
        let mut driver =
            Process::spawn(&mut command, &sandbox.directory("daemons"), "chromedriver");
        driver.until_output("started successfully on port");
        let stdout = driver.stdout();
        let port = stdout.rsplit("on port ").next().unwrap().trim().trim_end_matches('.');
        let mut browser = Self {
            session: format!("http://127.0.0.1:{port}/session"),
            http: Client::builder().no_proxy().tls_certs_only([]).build().unwrap(),
            runtime: Runtime::new().unwrap(),
            driver,
        };
        let flags = [
            "--headless",
            // The tests run as root.
            "--no-sandbox",
            "--disable-gpu",
            "--window-size=1400,1000",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*",
        ];
        let capabilities = json!({
            "goog:chromeOptions": { "args": flags },
            "goog:loggingPrefs": { "browser": "ALL" },
            "unhandledPromptBehavior": "ignore",
        });
        let session = browser.post("", json!({ "capabilities": { "alwaysMatch": capabilities } }));
        browser.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    fn call(&self, method: Method, path: &str, body: Value) -> Result<Value, Value> {
        let request = self.http.request(method.clone(), format!("{}{path}", self.session));
        let request = if method == Method::POST { request.json(&body) } else { request };
        self.runtime.block_on(async {
            let response = request.send().await.unwrap();
            let is_success = response.status().is_success();
            let value = response.json::<Value>().await.unwrap()["value"].take();
            if is_success { Ok(value) } else { Err(value["message"].clone()) }
        })
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        self.call(Method::POST, path, body).unwrap()
    }

    /// Opens a URL, or a path on the current site.
    #[track_caller]
    pub fn open(&self, target: &str) {
        let origin =
            if target.starts_with('/') { self.run("return location.origin") } else { json!("") };
        self.post("/url", json!({ "url": format!("{}{target}", origin.as_str().unwrap()) }));
    }

    #[track_caller]
    pub fn log_in(&self, user: &Cli) {
        self.open(user.call(&["portal", "--print"]).ok().trim());
    }

    /// Emulates a phone of this width.
    #[track_caller]
    pub fn resize(&self, width: u32) {
        let screen =
            json!({ "width": width, "height": 800, "deviceScaleFactor": 1, "mobile": true });
        self.post(
            "/goog/cdp/execute",
            json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": screen }),
        );
    }

    /// Runs the body of a JavaScript function. If that returns a promise, the promise is awaited.
    #[track_caller]
    pub fn run(&self, script: &str) -> Value {
        self.post("/execute/sync", json!({ "script": script, "args": [] }))
    }

    /// The visible text of entries matching elements. It is empty while a page is loading.
    pub fn text(&self, selector: &str) -> String {
        let script = "return Array.from(document.querySelectorAll(arguments[0]), element => element.innerText).join('\\n')";
        let found = self.call(
            Method::POST,
            "/execute/sync",
            json!({ "script": script, "args": [selector] }),
        );
        found.unwrap_or_default().as_str().unwrap_or_default().to_owned()
    }

    #[track_caller]
    pub fn until_text(&self, selector: &str, words: &str) {
        until(&format!("{selector} has {words:?}"), || self.text(selector).contains(words));
    }

    #[track_caller]
    pub fn count(&self, selector: &str) -> u64 {
        self.run(&format!("return document.querySelectorAll({selector:?}).length"))
            .as_u64()
            .unwrap()
    }

    #[track_caller]
    pub fn value(&self, selector: &str) -> String {
        self.run(&format!("return document.querySelector({selector:?}).value"))
            .as_str()
            .unwrap()
            .to_owned()
    }

    #[track_caller]
    fn element(&self, selector: &str) -> String {
        let query = json!({ "using": "css selector", "value": selector });
        let found = eventually(&format!("there is a {selector}"), || {
            self.call(Method::POST, "/element", query.clone()).ok()
        });
        format!("/element/{}", found[ELEMENT].as_str().unwrap())
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.post(&(self.element(selector) + "/click"), json!({}));
    }

    /// Replaces the content of a field.
    #[track_caller]
    pub fn fill(&self, selector: &str, text: &str) {
        let element = self.element(selector);
        self.post(&format!("{element}/clear"), json!({}));
        self.post(&format!("{element}/value"), json!({ "text": text }));
    }

    /// Types keys into the element that has the focus.
    #[track_caller]
    pub fn press(&self, keys: &str) {
        let strokes = keys.chars().flat_map(|key| {
            ["keyDown", "keyUp"].map(|action| json!({ "type": action, "value": key }))
        });
        let keyboard =
            json!({ "type": "key", "id": "keyboard", "actions": strokes.collect::<Vec<_>>() });
        self.post("/actions", json!({ "actions": [keyboard] }));
    }

    /// Accepts a confirmation dialog, and returns its question.
    #[track_caller]
    pub fn confirm(&self) -> String {
        let question = eventually("a dialog opens", || {
            self.call(Method::GET, "/alert/text", Value::Null).ok()
        });
        self.post("/alert/accept", json!({}));
        question.as_str().unwrap().to_owned()
    }

    /// Script errors and violations of the content security policy, since the last call.
    #[track_caller]
    pub fn errors(&self) -> Vec<Value> {
        let mut entries =
            self.post("/se/log", json!({ "type": "browser" })).as_array().unwrap().clone();
        entries.retain(|entry| entry["source"] != "network" && entry["level"] == "SEVERE");
        entries
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the browser shows\n{}", self.text("body"));
        }
        killpg(Pid::from_raw(self.driver.id().cast_signed()), Signal::SIGKILL).unwrap();
    }
}
