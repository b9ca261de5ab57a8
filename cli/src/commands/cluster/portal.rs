//! `portal`: a browser, logged in.

use std::{env, ffi::OsString, net::Ipv4Addr, process::Stdio, time::Duration};

use anyhow::Context;
use remuda_common::auth::users::PortalLink;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    process::Command,
    time::timeout,
};

use crate::{client::Client, local::loopback::require_own_account, output};

const BROWSER_WITHIN: Duration = Duration::from_secs(30);
/// Browsers open connections that they may never use.
const REQUEST_WITHIN: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// Only print the link, as on a machine with no browser
    #[arg(long)]
    print: bool,
}

/// At the address that this client uses, which may be the only one that it can reach.
pub async fn link(client: &Client) -> anyhow::Result<String> {
    let PortalLink { portal, path, .. } = client.call(client.post("portal/link")).await?;
    let own = Some(client.current_link().url).filter(|url| url.starts_with("http"));
    Ok(own.unwrap_or(portal) + &path)
}

fn browser() -> Option<OsString> {
    let stated = |name| env::var_os(name).filter(|value| !value.is_empty());
    let desktop = stated("DISPLAY").or(stated("WAYLAND_DISPLAY"));
    stated("BROWSER").or(desktop.map(|_| "xdg-open".into()))
}

async fn redirect(mut stream: TcpStream, link: &str) -> anyhow::Result<()> {
    require_own_account(&stream).await?;
    let mut lines = BufReader::new((&mut stream).take(64 * 1024)).lines();
    while !lines.next_line().await?.context("the request broke off")?.is_empty() {}
    let answer = format!("HTTP/1.1 303 See Other\r\nlocation: {link}\r\ncontent-length: 0\r\n\r\n");
    Ok(stream.write_all(answer.as_bytes()).await?)
}

/// Everyone on this machine can read a command line, so the browser is given a port here, which
/// sends only its own user on to the link.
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
            match timeout(REQUEST_WITHIN, redirect(listener.accept().await?.0, link)).await {
                Ok(Ok(())) => return Ok(()),
                Ok(Err(error)) => output::note(format_args!("{error:#}")),
                Err(_unused) => {}
            }
        }
    };
    let failure = async { opener.wait().await.ok().filter(|status| !status.success()) };
    tokio::select! {
        served = timeout(BROWSER_WITHIN, serve) => served.context("no browser has come")?,
        Some(status) = failure => anyhow::bail!("{} has failed ({status})", browser.display()),
    }
}

pub async fn run(client: &Client, args: Args) -> anyhow::Result<()> {
    let link = link(client).await?;
    if let Some(browser) = browser().filter(|_| !args.print) {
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
