//! Stands in front of the real Docker socket. It records requests, injects faults, and strips the
//! GPU requests that a machine without GPUs would refuse.

use std::{
    collections::BTreeMap,
    error::Error,
    path::PathBuf,
    sync::{self, Arc, Mutex},
    time::Instant,
};

use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    Request, Response,
    body::{Frame, Incoming},
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::{
    net::{UnixListener, UnixStream},
    runtime::Handle,
    sync::mpsc,
    task::{JoinHandle, JoinSet},
};

type Failure = Box<dyn Error + Send + Sync>;
type Body = UnsyncBoxBody<Bytes, Failure>;

pub enum Fault {
    /// Answer with this, and leave Docker out of it.
    Answer(u16, Value),
    /// Let Docker do it, and then claim to have failed with this status.
    Deny(u16),
    /// Answer 200, then send whatever the test feeds in.
    Feed(mpsc::Receiver<Value>),
    /// Never answer, and leave Docker out of it.
    Hang,
}

impl Fault {
    pub fn error(status: u16, message: &str) -> Self {
        Self::Answer(status, json!({ "message": message }))
    }
}

#[derive(Default)]
struct Shared {
    /// Each is used once, on the next request whose path ends so.
    faults: Vec<(&'static str, Fault)>,
    creates: Vec<Value>,
    calls: Option<sync::mpsc::Sender<(Instant, String)>>,
    keeps_memlock: bool,
    /// Docker's words for each start of a container that has asked a driver of this name for GPUs.
    refused_drivers: BTreeMap<&'static str, &'static str>,
    refused_images: BTreeMap<String, &'static str>,
    refuses_next_trial: Option<&'static str>,
    hides_oom_flag: bool,
    /// By container, the words that its start is refused with.
    doomed: BTreeMap<String, &'static str>,
    /// The container whose network stands for the host's.
    holder: Option<String>,
}

impl Shared {
    fn refusal_for(&mut self, name: &str, create: &Value) -> Option<&'static str> {
        let driver = create["HostConfig"]["DeviceRequests"][0]["Driver"].as_str();
        let of_driver = driver.and_then(|driver| self.refused_drivers.get(driver));
        let of_image = create["Image"].as_str().and_then(|image| self.refused_images.get(image));
        let of_trial = self.refuses_next_trial.take_if(|_| name.starts_with("remuda-trial-"));
        of_driver.or(of_image).copied().or(of_trial)
    }
}

pub struct Proxy {
    pub socket: PathBuf,
    shared: Arc<Mutex<Shared>>,
    runtime: Handle,
    server: Option<JoinHandle<()>>,
}

impl Proxy {
    pub(crate) fn start(runtime: &Handle, socket: PathBuf) -> Self {
        let mut proxy =
            Self { socket, shared: Arc::default(), runtime: runtime.clone(), server: None };
        proxy.open();
        proxy
    }

    pub fn open(&mut self) {
        let _inside = self.runtime.enter();
        let listener = UnixListener::bind(&self.socket).unwrap();
        let shared = self.shared.clone();
        self.server = Some(tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((connection, _)) = listener.accept().await {
                let shared = shared.clone();
                let service = service_fn(move |request| handle(shared.clone(), request));
                let server = hyper::server::conn::http1::Builder::new();
                connections.spawn(server.serve_connection(TokioIo::new(connection), service));
            }
        }));
    }

    /// Removes the socket and breaks every connection, as a Docker that stops does.
    pub fn close(&mut self) {
        std::fs::remove_file(&self.socket).unwrap();
        self.server.take().unwrap().abort();
    }

    pub fn inject(&self, path_end: &'static str, fault: Fault) {
        self.shared.lock().unwrap().faults.push((path_end, fault));
    }

    pub fn faults_left(&self) -> usize {
        self.shared.lock().unwrap().faults.len()
    }

    /// Answers the next pull with frames that the test sends.
    pub fn feed_pull(&self) -> mpsc::Sender<Value> {
        let (frames, fed) = mpsc::channel(16);
        self.inject("/images/create", Fault::Feed(fed));
        frames
    }

    /// By default it is stripped, so that no test depends on whether this engine allows it.
    pub fn keep_memlock(&self) {
        self.shared.lock().unwrap().keeps_memlock = true;
    }

    /// From now on, no container starts that asks this driver, `nvidia` or `cdi`, for GPUs.
    pub fn refuse_gpus(&self, driver: &'static str, words: &'static str) {
        self.shared.lock().unwrap().refused_drivers.insert(driver, words);
    }

    /// From now on, no container of this image starts.
    pub fn refuse_image(&self, image: &str, words: &'static str) {
        self.shared.lock().unwrap().refused_images.insert(image.to_owned(), words);
    }

    /// Refuses the next start, and then that of the known-good container, as a broken node would.
    pub fn break_next_start(&self, words: &'static str) {
        self.inject("/start", Fault::error(500, words));
        self.shared.lock().unwrap().refuses_next_trial = Some(words);
    }

    /// From now on `OOMKilled` is false, as it sometimes is on cgroup v2.
    pub fn hide_oom_flag(&self) {
        self.shared.lock().unwrap().hides_oom_flag = true;
    }

    pub fn give_gpus_again(&self) {
        self.shared.lock().unwrap().refused_drivers.clear();
    }

    pub(crate) fn use_network_of(&self, holder: &str) {
        self.shared.lock().unwrap().holder = Some(holder.to_owned());
    }

    /// The time and the target of each request from now on.
    pub fn calls(&self) -> sync::mpsc::Receiver<(Instant, String)> {
        let (sender, receiver) = sync::mpsc::channel();
        self.shared.lock().unwrap().calls = Some(sender);
        receiver
    }

    /// Each request for a container, as the agent sent it.
    pub fn creates(&self) -> Vec<Value> {
        self.shared.lock().unwrap().creates.clone()
    }
}

fn answer(status: u16, body: &Value) -> Response<Body> {
    let body = Full::new(Bytes::from(format!("{body}\n"))).map_err(Failure::from).boxed_unsync();
    Response::builder()
        .status(status)
        .header("content-type", "application/json")
        .body(body)
        .unwrap()
}

async fn handle(
    shared: Arc<Mutex<Shared>>,
    request: Request<Incoming>,
) -> Result<Response<Body>, Failure> {
    let (mut head, body) = request.into_parts();
    let mut body = body.collect().await?.to_bytes();
    let fault = {
        let mut shared = shared.lock().unwrap();
        let path = head.uri.path();
        shared.calls.take_if(|calls| calls.send((Instant::now(), head.uri.to_string())).is_err());
        if path.ends_with("/containers/create") {
            let asked: Value = serde_json::from_slice(&body)?;
            let mut create = runnable_here(asked.clone(), shared.keeps_memlock);
            if let Some(holder) =
                shared.holder.as_ref().filter(|_| create["HostConfig"]["NetworkMode"] == "host")
            {
                create["HostConfig"]["NetworkMode"] = format!("container:{holder}").into();
                create["Hostname"] = Value::Null;
            }
            body = create.to_string().into();
            head.headers.remove("content-length");
            let query = head.uri.query().unwrap_or_default();
            let name = query.split('&').find_map(|pair| pair.strip_prefix("name=")).unwrap();
            if let Some(words) = shared.refusal_for(name, &asked) {
                shared.doomed.insert(format!("/{name}/start"), words);
            }
            shared.creates.push(asked);
        }
        let doomed = shared.doomed.keys().find(|end| path.ends_with(*end)).cloned();
        let refusal = doomed.and_then(|end| shared.doomed.remove(&end));
        let position = shared.faults.iter().position(|(end, _)| path.ends_with(end));
        match refusal {
            Some(words) => Some(Fault::error(500, words)),
            None => position.map(|position| shared.faults.remove(position).1),
        }
    };
    let is_inspection =
        head.uri.path().contains("/containers/remuda-") && head.uri.path().ends_with("/json");
    let hides_oom_flag = is_inspection && shared.lock().unwrap().hides_oom_flag;
    let request = Request::from_parts(head, Full::new(body));
    Ok(match fault {
        None if hides_oom_flag => {
            let (head, body) = forward(request).await?.into_parts();
            let mut container: Value = serde_json::from_slice(&body.collect().await?.to_bytes())?;
            container["State"]["OOMKilled"] = false.into();
            answer(head.status.as_u16(), &container)
        }
        None => forward(request).await?.map(|body| body.map_err(Failure::from).boxed_unsync()),
        Some(Fault::Answer(status, body)) => answer(status, &body),
        Some(Fault::Hang) => std::future::pending().await,
        Some(Fault::Deny(status)) => {
            assert!(forward(request).await?.status().is_success());
            answer(status, &json!({ "message": "injected" }))
        }
        Some(Fault::Feed(mut fed)) => {
            let as_frame = |frame: Value| Ok(Frame::data(Bytes::from(format!("{frame}\r\n"))));
            let frames =
                stream::poll_fn(move |context| fed.poll_recv(context).map(|f| f.map(as_frame)));
            Response::new(StreamBody::new(frames).boxed_unsync())
        }
    })
}

fn runnable_here(mut create: Value, keeps_memlock: bool) -> Value {
    let host = &mut create["HostConfig"];
    host["DeviceRequests"] = Value::Null;
    if let Some(devices) = host["Devices"].as_array_mut() {
        devices.retain(|device| !device["PathOnHost"].to_string().contains("/dev/nvidia"));
    }
    if let Some(limits) = host["Ulimits"].as_array_mut() {
        limits.retain(|limit| keeps_memlock || limit["Name"] != "memlock");
        // As under Docker 29.
        limits.push(json!({ "Name": "nofile", "Soft": 1024, "Hard": 4096 }));
    }
    create
}

pub fn engine_socket() -> PathBuf {
    let host = std::env::var("DOCKER_HOST").unwrap_or_default();
    host.strip_prefix("unix://").unwrap_or("/var/run/docker.sock").into()
}

async fn forward(request: Request<Full<Bytes>>) -> Result<Response<Incoming>, Failure> {
    let socket = UnixStream::connect(engine_socket()).await?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
    tokio::spawn(connection);
    Ok(sender.send_request(request).await?)
}
