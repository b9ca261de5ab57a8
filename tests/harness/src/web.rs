//! A web server on loopback, to stand in for a download site, a webhook, a registry or S3.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, runtime::Runtime};

pub type Request = hyper::Request<Bytes>;
pub type Response = hyper::Response<Full<Bytes>>;

pub fn answer(status: u16, headers: &[(&str, &str)], body: impl Into<Bytes>) -> Response {
    let mut response = hyper::Response::builder();
    for (name, value) in headers {
        response = response.header(*name, *value);
    }
    response.status(status).body(Full::new(body.into())).unwrap()
}

/// An HTTP server that records every request.
pub struct Server {
    pub address: SocketAddr,
    received: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    /// Starts a server, which stops when the runtime does.
    pub fn start(
        runtime: &Runtime,
        respond: impl Fn(&Request) -> Response + Send + Sync + 'static,
    ) -> Self {
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let server = Self { address: listener.local_addr().unwrap(), received: Arc::default() };
        let received = server.received.clone();
        let respond = Arc::new(respond);
        let service = service_fn(move |request: hyper::Request<Incoming>| {
            let received = received.clone();
            let respond = respond.clone();
            let (head, body) = request.into_parts();
            async move {
                let request = Request::from_parts(head, body.collect().await.unwrap().to_bytes());
                let response = respond(&request);
                received.lock().unwrap().push(request);
                Ok::<_, Infallible>(response)
            }
        });
        runtime.spawn(async move {
            while let Ok((connection, _)) = listener.accept().await {
                tokio::spawn(
                    http1::Builder::new()
                        .serve_connection(TokioIo::new(connection), service.clone()),
                );
            }
        });
        server
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    /// The body of each request for this path.
    pub fn bodies_received(&self, path: &str) -> Vec<Bytes> {
        let received = self.received.lock().unwrap();
        received
            .iter()
            .filter(|request| request.uri().path() == path)
            .map(|request| request.body().clone())
            .collect()
    }
}
