//! `portal`: opens the web portal in a browser that is logged in.

use std::{env, ffi::OsString, net::Ipv4Addr, process::Stdio, time::Duration};

use anyhow::Context;
use remuda_client::{Client, routes};
use remuda_common::auth::users::PortalLink;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    process::Command,
    time::timeout,
};

use crate::{local::loopback::require_own_account, output};

/// How long the browser has to start and ask for the link.
const BROWSER_TIMEOUT: Duration = Duration::from_secs(30);
/// Browsers open connections that they may never use.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// Print the login link instead of opening a browser
    #[arg(long)]
    print: bool,
}

/// Makes a link that logs a browser in once. The link has the address that this client uses, which may
/// be the only one that this machine can reach. A client of a socket uses the portal's own address.
pub async fn login_link(client: &Client) -> anyhow::Result<String> {
    let PortalLink { portal, path, .. } = client.call(routes::portal::create_login_link()).await?;
    let url = client.current_endpoint().url;
    let origin = if url.starts_with("http") { url } else { portal };
    Ok(origin + &path)
}

/// The program that opens a URL, if the user has named one or has a desktop.
fn browser() -> Option<OsString> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
    let has_desktop = variable("DISPLAY").is_some() || variable("WAYLAND_DISPLAY").is_some();
    variable("BROWSER").or_else(|| has_desktop.then(|| "xdg-open".into()))
}

/// Reads one HTTP request, and answers it with a redirect.
async fn redirect(mut stream: TcpStream, link: &str) -> anyhow::Result<()> {
    require_own_account(&stream).await?;
    let mut lines = BufReader::new((&mut stream).take(64 * 1024)).lines();
    while !lines.next_line().await?.context("the request broke off")?.is_empty() {}
    let answer = format!("HTTP/1.1 303 See Other\r\nlocation: {link}\r\ncontent-length: 0\r\n\r\n");
    Ok(stream.write_all(answer.as_bytes()).await?)
}

/// Opens a login link in a browser. Every user of this machine can read a command line, so the browser
/// is given a local port instead, which redirects only this user to the link.
async fn open(browser: OsString, link: &str) -> anyhow::Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let mut opener = Command::new(&browser)
        .arg(format!("http://{}/", listener.local_addr()?))
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .with_context(|| format!("cannot run {}", browser.display()))?;
    let serve = async {
        loop {
            let (stream, _) = listener.accept().await?;
            match timeout(REQUEST_TIMEOUT, redirect(stream, link)).await {
                Ok(Ok(())) => return Ok(()),
                Ok(Err(error)) => output::note(format_args!("{error:#}")),
                // The browser has opened this connection in advance, and not used it.
                Err(_elapsed) => {}
            }
        }
    };
    let failure = async { opener.wait().await.ok().filter(|status| !status.success()) };
    tokio::select! {
        served = timeout(BROWSER_TIMEOUT, serve) => served.context("no browser has come")?,
        Some(status) = failure => anyhow::bail!("{} has failed ({status})", browser.display()),
    }
}

pub async fn run(client: &Client, args: Args) -> anyhow::Result<()> {
    let link = login_link(client).await?;
    if !args.print
        && let Some(browser) = browser()
    {
        match open(browser, &link).await {
            Ok(()) => {
                output::note("the portal is open in your browser");
                return Ok(());
            }
            Err(error) => output::note(format_args!("{error:#}")),
        }
    }
    output::note("this link logs a browser in as you; it works once, within 15 minutes");
    output::print(link)
}
