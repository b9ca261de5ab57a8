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

type BoxError = Box<dyn Error + Send + Sync>;
type Body = UnsyncBoxBody<Bytes, BoxError>;

/// What the proxy does with one request, instead of passing it on.
pub enum Fault {
    /// Answer with this status and body, without calling Docker.
    Answer(u16, Value),
    /// Let Docker carry out the request, and then answer with this error status.
    Deny(u16),
    /// Answer 200, then send whatever the test feeds in.
    Feed(mpsc::Receiver<Value>),
    /// Never answer, and do not call Docker.
    Hang,
}

impl Fault {
    pub fn error(status: u16, message: &str) -> Self {
        Self::Answer(status, json!({ "message": message }))
    }
}

#[derive(Default)]
struct State {
    /// Each fault is used once, on the next request whose path ends with the given text.
    faults: Vec<(&'static str, Fault)>,
    creates: Vec<Value>,
    calls: Option<sync::mpsc::Sender<(Instant, String)>>,
    keeps_memlock: bool,
    /// For each GPU driver, the error with which containers that request it fail to start.
    refused_drivers: BTreeMap<&'static str, &'static str>,
    /// The same for each GPU, by its UUID.
    refused_gpus: BTreeMap<&'static str, &'static str>,
    refused_images: BTreeMap<String, &'static str>,
    refuses_next_trial: Option<&'static str>,
    hides_oom_flag: bool,
    /// The error for each start that will be refused, by the end of that request's path.
    refused_starts: BTreeMap<String, &'static str>,
    /// The container whose network stands in for the host's network.
    network_container: Option<String>,
}

impl State {
    /// Records a request to create a container, and returns the body to pass on to Docker.
    fn on_create(&mut self, uri: &hyper::Uri, original: Value) -> Value {
        let mut create = strip_unsupported(original.clone(), self.keeps_memlock);
        if let Some(container) = &self.network_container
            && create["HostConfig"]["NetworkMode"] == "host"
        {
            create["HostConfig"]["NetworkMode"] = format!("container:{container}").into();
            create["Hostname"] = Value::Null;
        }
        let query = uri.query().unwrap_or_default();
        let name = query.split('&').find_map(|pair| pair.strip_prefix("name=")).unwrap();
        if let Some(message) = self.refusal_for(name, &original) {
            self.refused_starts.insert(format!("/{name}/start"), message);
        }
        self.creates.push(original);
        create
    }

    /// Removes and returns the fault for a request, if there is one.
    fn take_fault(&mut self, path: &str) -> Option<Fault> {
        if let Some(end) = self.refused_starts.keys().find(|end| path.ends_with(*end)).cloned() {
            return self.refused_starts.remove(&end).map(|message| Fault::error(500, message));
        }
        let position = self.faults.iter().position(|(end, _)| path.ends_with(end))?;
        Some(self.faults.remove(position).1)
    }

    fn refusal_for(&mut self, name: &str, create: &Value) -> Option<&'static str> {
        let driver = create["HostConfig"]["DeviceRequests"][0]["Driver"].as_str();
        let of_driver = driver.and_then(|driver| self.refused_drivers.get(driver));
        let ids = create["HostConfig"]["DeviceRequests"][0]["DeviceIDs"].as_array();
        let of_gpu = ids.into_iter().flatten().find_map(|id| self.refused_gpus.get(id.as_str()?));
        let of_image = create["Image"].as_str().and_then(|image| self.refused_images.get(image));
        let of_trial = self.refuses_next_trial.take_if(|_| name.starts_with("remuda-trial-"));
        of_driver.or(of_gpu).or(of_image).copied().or(of_trial)
    }
}

/// A Unix socket that agents use as Docker's.
pub struct Proxy {
    pub socket: PathBuf,
    state: Arc<Mutex<State>>,
    runtime: Handle,
    server: Option<JoinHandle<()>>,
}

impl Proxy {
    pub(crate) fn start(runtime: &Handle, socket: PathBuf) -> Self {
        let mut proxy =
            Self { socket, state: Arc::default(), runtime: runtime.clone(), server: None };
        proxy.open();
        proxy
    }

    pub fn open(&mut self) {
        let _inside = self.runtime.enter();
        let listener = UnixListener::bind(&self.socket).unwrap();
        let state = self.state.clone();
        self.server = Some(tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((connection, _)) = listener.accept().await {
                let state = state.clone();
                let service = service_fn(move |request| handle(state.clone(), request));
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

    /// Applies a fault to the next request whose path ends with `path_end`.
    pub fn inject(&self, path_end: &'static str, fault: Fault) {
        self.state.lock().unwrap().faults.push((path_end, fault));
    }

    pub fn faults_left(&self) -> usize {
        self.state.lock().unwrap().faults.len()
    }

    /// Answers the next pull with frames that the test sends.
    pub fn feed_pull(&self) -> mpsc::Sender<Value> {
        let (frames, receiver) = mpsc::channel(16);
        self.inject("/images/create", Fault::Feed(receiver));
        frames
    }

    /// Passes the memlock limit on to Docker. By default that limit is stripped, so that no test
    /// depends on whether this machine's Docker allows it.
    pub fn keep_memlock(&self) {
        self.state.lock().unwrap().keeps_memlock = true;
    }

    /// From now on, a container fails to start if it asks this driver, `nvidia` or `cdi`, for GPUs.
    pub fn refuse_gpus(&self, driver: &'static str, message: &'static str) {
        self.state.lock().unwrap().refused_drivers.insert(driver, message);
    }

    /// From now on, a container fails to start if it asks the toolkit's hook for this GPU.
    pub fn refuse_gpu(&self, uuid: &'static str, message: &'static str) {
        self.state.lock().unwrap().refused_gpus.insert(uuid, message);
    }

    /// From now on, no container of this image starts.
    pub fn refuse_image(&self, image: &str, message: &'static str) {
        self.state.lock().unwrap().refused_images.insert(image.to_owned(), message);
    }

    /// Refuses the next start, and then that of the known-good container, as a broken node would.
    pub fn break_next_start(&self, message: &'static str) {
        self.inject("/start", Fault::error(500, message));
        self.state.lock().unwrap().refuses_next_trial = Some(message);
    }

    /// From now on `OOMKilled` is false, as it sometimes is on cgroup v2.
    pub fn hide_oom_flag(&self) {
        self.state.lock().unwrap().hides_oom_flag = true;
    }

    /// Undoes `refuse_gpus` and `refuse_gpu`.
    pub fn give_gpus_again(&self) {
        let mut state = self.state.lock().unwrap();
        state.refused_drivers.clear();
        state.refused_gpus.clear();
    }

    pub(crate) fn use_network_of(&self, network_container: &str) {
        self.state.lock().unwrap().network_container = Some(network_container.to_owned());
    }

    /// The time and the target of each request from now on.
    pub fn calls(&self) -> sync::mpsc::Receiver<(Instant, String)> {
        let (sender, receiver) = sync::mpsc::channel();
        self.state.lock().unwrap().calls = Some(sender);
        receiver
    }

    /// The body of each request to create a container, as the agent sent it.
    pub fn creates(&self) -> Vec<Value> {
        self.state.lock().unwrap().creates.clone()
    }
}

fn answer(status: u16, body: &Value) -> Response<Body> {
    let body = Full::new(Bytes::from(format!("{body}\n"))).map_err(BoxError::from).boxed_unsync();
    Response::builder()
        .status(status)
        .header("content-type", "application/json")
        .body(body)
        .unwrap()
}

async fn handle(
    state: Arc<Mutex<State>>,
    request: Request<Incoming>,
) -> Result<Response<Body>, BoxError> {
    let (mut head, body) = request.into_parts();
    let mut body = body.collect().await?.to_bytes();
    let fault = {
        let mut state = state.lock().unwrap();
        let path = head.uri.path();
        state.calls.take_if(|calls| calls.send((Instant::now(), head.uri.to_string())).is_err());
        if path.ends_with("/containers/create") {
            body = state.on_create(&head.uri, serde_json::from_slice(&body)?).to_string().into();
            head.headers.remove("content-length");
        }
        state.take_fault(path)
    };
    let is_inspection =
        head.uri.path().contains("/containers/remuda-") && head.uri.path().ends_with("/json");
    let hides_oom_flag = is_inspection && state.lock().unwrap().hides_oom_flag;
    let request = Request::from_parts(head, Full::new(body));
    Ok(match fault {
        None if hides_oom_flag => {
            let (head, body) = forward(request).await?.into_parts();
            let mut container: Value = serde_json::from_slice(&body.collect().await?.to_bytes())?;
            container["State"]["OOMKilled"] = false.into();
            answer(head.status.as_u16(), &container)
        }
        None => forward(request).await?.map(|body| body.map_err(BoxError::from).boxed_unsync()),
        Some(Fault::Answer(status, body)) => answer(status, &body),
        Some(Fault::Hang) => std::future::pending().await,
        Some(Fault::Deny(status)) => {
            assert!(forward(request).await?.status().is_success());
            answer(status, &json!({ "message": "injected" }))
        }
        Some(Fault::Feed(mut receiver)) => {
            let as_frame = |frame: Value| Ok(Frame::data(Bytes::from(format!("{frame}\r\n"))));
            let frames = stream::poll_fn(move |context| {
                receiver.poll_recv(context).map(|frame| frame.map(as_frame))
            });
            Response::new(StreamBody::new(frames).boxed_unsync())
        }
    })
}

/// Removes what a machine without GPUs or privileges would refuse from a request for a container.
fn strip_unsupported(mut create: Value, keeps_memlock: bool) -> Value {
    let host = &mut create["HostConfig"];
    host["DeviceRequests"] = Value::Null;
    if let Some(devices) = host["Devices"].as_array_mut() {
        devices.retain(|device| !device["PathOnHost"].to_string().contains("/dev/nvidia"));
    }
    if let Some(limits) = host["Ulimits"].as_array_mut() {
        limits.retain(|limit| keeps_memlock || limit["Name"] != "memlock");
        // This is the low default of Docker 29.
        limits.push(json!({ "Name": "nofile", "Soft": 1024, "Hard": 4096 }));
    }
    create
}

/// The socket of the real Docker.
pub fn engine_socket() -> PathBuf {
    let host = std::env::var("DOCKER_HOST").unwrap_or_default();
    host.strip_prefix("unix://").unwrap_or("/var/run/docker.sock").into()
}

async fn forward(request: Request<Full<Bytes>>) -> Result<Response<Incoming>, BoxError> {
    let socket = UnixStream::connect(engine_socket()).await?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
    tokio::spawn(connection);
    Ok(sender.send_request(request).await?)
}
