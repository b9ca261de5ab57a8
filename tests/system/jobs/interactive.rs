//! Shells, `exec`, forwarded ports and ssh.

use std::fs;

use nix::sys::signal::Signal;
use remuda_harness::{Cli, Image, Process, Terminal, assert_has, eventually, until};

use crate::{cluster, gate, noise};

/// A script that serves `/page` on port 8888 of its task's loopback.
const SERVER: &str = "echo a notebook > /tmp/page; cd /tmp; exec /usr/bin/python3 -m http.server --bind 127.0.0.1 8888";

/// Fetches `/page` as the CLI's user, or gives `None` if that fails.
fn fetch_page(cli: &Cli, address: &str) -> Option<String> {
    let script = format!(
        "import http.client as h; c = h.HTTPConnection('{address}'); c.request('GET', '/page'); print(c.getresponse().read().decode(), end='')"
    );
    let outcome = cli.other("/usr/bin/python3", &["-c", &script]).finish();
    if outcome.code == Some(0) { Some(outcome.stdout) } else { None }
}

/// Waits until `run` or `attach` has announced a forwarded port, and gives its address.
fn forwarded_address(process: &mut Process) -> String {
    process.until_output("is at http://");
    process.stderr().split("is at http://").nth(1).unwrap().lines().next().unwrap().to_owned()
}

#[test]
fn a_shell_has_a_real_terminal_and_outlasts_its_connections() {
    let mut cluster = cluster(&[1]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox).with_env("TERM", "vt100");
    let mut terminal = Terminal::start(alice.command(&["shell", "--gpus", "1"]));
    terminal.expect("for up to 8h");
    until("the terminal is raw", || terminal.is_raw());
    terminal.type_in("kept=$((6 * 7)); echo $TERM on $(tty)\r");
    terminal.expect("vt100 on /dev/pts/0");
    terminal.resize(31, 101);
    terminal.type_in("until stty size | grep 31; do sleep 0.05; done\r");
    terminal.expect("31 101");
    terminal.type_in("sh -c 'echo $((1 + 1))busy; exec sleep 600'\r");
    terminal.expect("2busy");
    terminal.type_in("\x03");
    terminal.expect("^C");
    terminal.type_in("echo code $?\r");
    terminal.expect("code 130");

    cluster.coordinator.kill();
    until("the connection has dropped", || !terminal.is_raw());
    cluster.start_coordinator();
    until("the shell has attached again", || terminal.is_raw());
    terminal.type_in("echo again $kept\r");
    terminal.expect("again 42");
    terminal.signal(Signal::SIGHUP);
    assert_eq!(terminal.finish(), Some(0));
    assert!(!terminal.is_raw());

    let mut terminal = Terminal::start(alice.command(&["attach", "1"]));
    terminal.expect("again 42");
    terminal.type_in("printf 'as vim:\\33[?1049h\\33[6n:'\r");
    terminal.expect("as vim:\x1b[?1049h\x1b[6n:");
    terminal.type_in("\x1d");
    terminal.expect("\x1b[?1049l");
    terminal.expect("`remuda attach 1` resumes it");
    assert_has!(
        cluster.add_user("bob", 42_421).call(&["attach", "1"]).fails_with(2),
        "only alice or an operator"
    );
    let mut terminal = Terminal::start(alice.command(&["attach", "1"]));
    terminal.expect("as vim:\x1b[?1049h\0\0\0\0:");
    terminal.type_in("exit $kept\r");
    assert_eq!(terminal.finish(), Some(42));
}

#[test]
fn a_shell_ends_at_its_time_limit_or_at_the_end_of_its_input() {
    let cluster = cluster(&[0]);
    let alice = &cluster.alice;
    let image = Image::with_shell(&[]);
    assert_has!(
        alice.call_with_input(&["shell", "--image", &image.name], "echo $((6 * 7))\n").ok(),
        "42"
    );
    assert_has!(alice.call(&["shell", "--", "echo", "brief"]).ok(), "brief");
    assert_has!(alice.call(&["shell", "--time", "3d"]).fails_with(2), "at most 2d");
    let mut terminal = Terminal::start(alice.command(&["shell", "--time", "1s", "--grace", "10m"]));
    terminal.expect("reached its time limit");
    assert_ne!(terminal.finish(), Some(0));
}

#[test]
fn exec_passes_arguments_streams_and_codes_unchanged() {
    let cluster = cluster(&[0]);
    let alice = &cluster.alice;
    let job = alice.submit("--replicas 2 --cpus 0.5 --memory 128M", &gate("go"));
    let awkward = ["a b", "", "'$HOME'", "\"é\"\n", "--task"];
    assert_eq!(
        alice.call(&[&["exec", &job, "--", "printf", "<%s>"][..], &awkward].concat()).ok(),
        format!("<{}>", awkward.join("><"))
    );
    let data = noise(3, 2_000_000);
    let run_outcome = alice.call_with_input(
        &[
            "exec",
            &job,
            "--task",
            "main.1",
            "--",
            "sh",
            "-c",
            "cat; echo $REMUDA_TASK_INDEX $(id -u) >&2; exit 5",
        ],
        &data,
    );
    assert!(run_outcome.stdout_bytes == data);
    assert_eq!(run_outcome.fails_with(5), "1 42420\n");
    let mut ignores_sigint =
        alice.spawn(&["exec", &job, "--", "sh", "-c", "trap '' INT; echo up; sleep 600"]);
    ignores_sigint.until_output("up");
    ignores_sigint.signal(Signal::SIGTERM);
    ignores_sigint.finish().fails_with(143);
    assert_has!(alice.call(&["exec", &job, "--", "no-such"]).fails_with(127), "command not found");

    let mut terminal =
        Terminal::start(alice.command(&["exec", &job, "--", "sh", "-c", "tty; exec sleep 600"]));
    terminal.expect("/dev/pts/0");
    terminal.type_in("\x03");
    assert_eq!(terminal.finish(), Some(130));

    assert_has!(
        cluster.add_user("bob", 42_421).call(&["exec", &job, "--", "true"]).fails_with(2),
        "only alice or an operator"
    );
    cluster
        .admin
        .call(&[
            "exec",
            &job,
            "--",
            "ln",
            "-sf",
            cluster.docker.socket.to_str().unwrap(),
            "/.remuda/run/socket",
        ])
        .ok();
    assert_has!(
        alice.call(&["exec", &job, "--", "true"]).fails_with(1),
        "its socket has been replaced"
    );
    cluster.open_gate("go");
    alice.call(&["wait", &job]).ok();
    assert_has!(alice.call(&["exec", &job, "--", "true"]).fails_with(2), "has ended");
}

#[test]
fn a_page_comes_through_a_forwarded_port_for_its_owner_only() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let mut run = alice.script("run", "--port 8888", SERVER);
    let address = forwarded_address(&mut run);
    assert_eq!(eventually("the page comes", || fetch_page(&alice, &address)), "a notebook\n");

    let mut neighbour = cluster.alice.clone();
    neighbour.ids = Some((42_421, 42_421));
    assert_eq!(fetch_page(&neighbour, &address), None);
    run.until_output("not from your own account");
    assert_has!(cluster.admin.call(&["attach", "1", "--port", "8888"]).fails_with(2), "only alice");

    // A hang-up ends `run` itself, and leaves the job running.
    run.signal(Signal::SIGHUP);
    assert_eq!(run.finish().code, None);
    let mut attached = alice.spawn(&["attach", "1"]);
    assert_eq!(fetch_page(&alice, &forwarded_address(&mut attached)).unwrap(), "a notebook\n");
    attached.signal(Signal::SIGINT);
    attached.finish().ok();
    assert_eq!(alice.show("1")["state"], "running");
}

#[test]
fn openssh_and_rsync_enter_their_owners_job() {
    let cluster = cluster(&[0]);
    let alice = cluster.alice.on_laptop(&cluster.sandbox);
    let job = alice.submit("--name Lab", SERVER);
    alice.until_log(&job, "Serving");
    alice.write("config", alice.call(&["ssh-config"]).ok());
    let ssh = |arguments: &[&str]| alice.other("ssh", &[&["-F", "config"], arguments].concat());
    let run_outcome =
        ssh(&["remuda-1", "echo $REMUDA_JOB_ID $(id -un); echo aside >&2; exit 6"]).finish();
    assert_eq!(run_outcome.stdout, "1 alice\n");
    assert_eq!(run_outcome.stderr, "aside\n");
    assert_eq!(run_outcome.code, Some(6));
    assert_has!(ssh(&["-tt", "remuda-lab", "tty"]).finish().ok(), "/dev/pts/");

    let data = noise(4, 20_000_000);
    alice.write("up/data.bin", &data);
    alice
        .other("sh", &["-c", "ssh -F config remuda-1 cat < up/data.bin | cmp - up/data.bin"])
        .finish()
        .ok();
    for (from, to) in [("up/", "remuda-1:/tmp/copy/"), ("remuda-1.main.0:/tmp/copy/", "down/")] {
        alice.other("rsync", &["-r", "-e", "ssh -F config", from, to]).finish().ok();
    }
    assert!(fs::read(alice.directory.join("down/data.bin")).unwrap() == data);

    // VS Code reaches its server in this way.
    let address = format!("{}:28888", cluster.rest_address().ip());
    let _tunnel = ssh(&["-N", "-L", &format!("{address}:localhost:8888"), "remuda-1"]);
    assert_eq!(eventually("the page comes", || fetch_page(&alice, &address)), "a notebook\n");

    alice.write("config", cluster.admin.call(&["ssh-config"]).ok());
    assert_has!(ssh(&["remuda-1", "true"]).finish().fails_with(255), "only alice");
}
