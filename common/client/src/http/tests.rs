//! Runs the client against a stand-in coordinator on loopback, which gives scripted responses.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    thread::{self, JoinHandle},
};

use remuda_common::{
    api::job_updates::CancelQuery,
    base::{error::ErrorCode, ids::JobId, secrets::Secret},
    protocol::agent::ApiEndpoint,
};

use crate::{Client, Error, bus, routes};

fn response(status_and_headers: &str, body: &str) -> String {
    let length = body.len();
    format!(
        "HTTP/1.1 {status_and_headers}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}"
    )
}

/// Answers one request with each response. The thread gives the heads of the requests.
fn serve(responses: Vec<String>) -> (Client, JoinHandle<Vec<String>>) {
    // This fails only if another test has installed the provider already.
    drop(bus::provider().as_ref().clone().install_default());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let server = thread::spawn(move || {
        let mut requests = Vec::new();
        for response in responses {
            let (mut stream, _) = listener.accept().unwrap();
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            requests.push(head.join("\n"));
            stream.write_all(response.as_bytes()).unwrap();
        }
        requests
    });
    let token = Secret("t0ken".to_owned());
    (Client::new(ApiEndpoint::new(url, None, Some(token))).unwrap(), server)
}

#[tokio::test]
async fn an_error_has_its_kind_and_the_coordinators_code() {
    let (client, _server) = serve(vec![
        response("400 Bad Request", r#"{"message":"full","hint":null,"code":"queue_full"}"#),
        response("503 Service Unavailable", r#"{"message":"wait","hint":null,"code":"no_leader"}"#),
        response("502 Bad Gateway", "<html>"),
    ]);
    let error = client.call(routes::list_nodes()).await.unwrap_err();
    assert!(matches!(error, Error::Refused(_)), "{error:?}");
    assert_eq!(error.code(), Some(ErrorCode::QueueFull));

    let error = client.call(routes::list_nodes()).await.unwrap_err();
    assert!(error.is_transient(), "{error:?}");
    assert_eq!(error.code(), Some(ErrorCode::NoLeader));

    let error = client.call(routes::list_nodes()).await.unwrap_err();
    assert!(error.is_transient(), "{error:?}");
    assert_eq!(error.code(), None);
}

#[tokio::test]
async fn a_request_over_the_rate_limit_is_sent_again_unchanged() {
    let (client, server) = serve(vec![
        response("429 Too Many Requests\r\nretry-after: 1", ""),
        response("204 No Content", ""),
    ]);
    let request = routes::cancel_job(JobId(7), &CancelQuery::default()).idempotency_key("k");
    assert!(client.call(request).await.unwrap().is_none());

    let requests = server.join().unwrap();
    assert_eq!(requests[0], requests[1]);
    for line in
        ["POST /api/v1/jobs/7/cancel HTTP/1.1", "authorization: Bearer t0ken", "idempotency-key: k"]
    {
        assert!(requests[0].contains(line), "{}", requests[0]);
    }
}

#[tokio::test]
async fn a_request_that_may_have_had_its_effect_is_not_repeated() {
    let hang_up = String::new();
    let (client, server) = serve(vec![hang_up]);
    let error = client.send(routes::hold_job(JobId(7))).await.unwrap_err();
    assert!(matches!(error, Error::Interrupted(_)), "{error:?}");

    server.join().unwrap();
    let error = client.send(routes::hold_job(JobId(7))).await.unwrap_err();
    assert!(matches!(error, Error::Unreachable(_)), "{error:?}");
}
