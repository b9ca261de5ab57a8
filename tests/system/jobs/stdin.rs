//! The standard input of `remuda run`.

use std::{io::Write, process::Stdio};

use remuda_harness::{Process, until};

use crate::{SMALL, cluster, jobs::shell::in_bash, noise};

#[test]
fn piped_and_redirected_input_reaches_the_first_task_alone() {
    let cluster = cluster(&[0]);
    let alice = &cluster.alice;
    assert_eq!(in_bash(alice, r"printf 'one\ntwo\n' | remuda run -- wc -l").ok(), "2\n");

    alice.write("data", noise(1, 5 << 20));
    in_bash(alice, "remuda run -- cmp - data < data").ok();
    assert_eq!(in_bash(alice, "yes | remuda run -- head -n 1").ok(), "y\n");

    let gang = format!("echo one | remuda run {SMALL} --replicas 2 -- wc -l | sort");
    assert_eq!(in_bash(alice, &gang).ok(), "[main.0] 1\n[main.1] 0\n");
    let array = format!("echo one | remuda run {SMALL} --array 3-4 -- wc -l | sort");
    assert_eq!(in_bash(alice, &array).ok(), "[main.3] 1\n[main.4] 0\n");
    in_bash(alice, "remuda run -- true < /tmp").ok();
    assert_eq!(in_bash(alice, "echo 'command: wc -c' | remuda run -").ok(), "0\n");
}

#[test]
fn a_while_read_loop_keeps_its_input_with_no_stdin_and_with_submit() {
    let cluster = cluster(&[0]);
    let for_each_line = |command: &str| {
        in_bash(&cluster.alice, &format!(r"printf 'a\nb\n' | while read x; do {command}; done"))
            .ok()
    };
    assert_eq!(for_each_line("remuda run --no-stdin -- sh -c \"cat; echo $x\""), "a\nb\n");
    assert_eq!(for_each_line("remuda submit -- true"), "3\n4\n");
}

#[test]
fn a_new_attempt_gets_the_input_from_its_start() {
    let cluster = cluster(&[0]);
    let line = "echo whole | remuda run --retries 1 --retry-delay 0s -- sh -c 'cat; [ $REMUDA_ATTEMPT = 2 ]'";
    assert_eq!(in_bash(&cluster.alice, line).ok(), "whole\nwhole\n");
}

#[test]
fn input_goes_on_where_it_was_after_the_agent_and_the_coordinator_restart() {
    let mut cluster = cluster(&[0]);
    let (reader, mut writer) = std::io::pipe().unwrap();
    let mut command = cluster.alice.command(&["run", "--", "cat"]);
    let outputs = cluster.sandbox.directory("outputs");
    let mut run = Process::spawn_reading(&mut command, Stdio::from(reader), &outputs, "run");
    writer.write_all(b"before\n").unwrap();
    run.until_output("before");

    cluster.kill_agent("a");
    cluster.coordinator.kill();
    writer.write_all(b"during\n").unwrap();
    cluster.start_coordinator();
    cluster.start_agent("a");
    writer.write_all(b"after\n").unwrap();
    drop(writer);
    assert_eq!(run.finish().ok(), "before\nduring\nafter\n");
}

/// A Python program that runs bash with a controlling terminal and job control, and types its own
/// standard input there.
const ON_A_TERMINAL: &str = "import pty, sys; pty.spawn(['bash', '-mc', sys.argv[1]])";

#[test]
fn a_terminal_is_read_in_the_foreground_and_never_from_the_background() {
    let cluster = cluster(&[0]);
    let remuda = cluster.alice.binary.display();
    let line = format!(
        "{remuda} run -- wc -c > background & wait $!; echo $? >> background
         {remuda} run -- wc -c | cat > paged
         {remuda} run -- head -n 1 > foreground"
    );
    let mut python = cluster.alice.clone();
    python.binary = "/usr/bin/python3".into();
    let (reader, mut keyboard) = std::io::pipe().unwrap();
    let mut command = python.command(&["-c", ON_A_TERMINAL, &line]);
    let outputs = cluster.sandbox.directory("outputs");
    let _terminal = Process::spawn_reading(&mut command, Stdio::from(reader), &outputs, "bash");
    keyboard.write_all(b"typed\n").unwrap();
    let read = |name| std::fs::read_to_string(cluster.shared(name)).unwrap_or_default();
    until("the job in the foreground has its line", || read("foreground") == "typed\n");
    assert_eq!([read("background"), read("paged")], ["0\n0\n", "0\n"]);
}

#[test]
fn a_terminal_that_hangs_up_ends_the_input_and_not_the_job() {
    let cluster = cluster(&[0]);
    let terminal = nix::pty::openpty(None, None).unwrap();
    // Unlike the originals, these copies are closed on `exec`, so only this test keeps the terminal open.
    let [keyboard, input] = [terminal.master, terminal.slave].map(|end| end.try_clone().unwrap());
    let mut command = cluster.alice.command(&["run", "--", "sh", "-c", "cat; echo went on"]);
    let outputs = cluster.sandbox.directory("outputs");
    let mut run = Process::spawn_reading(&mut command, input.into(), &outputs, "run");
    let mut keyboard = std::fs::File::from(keyboard);
    keyboard.write_all(b"typed\n").unwrap();
    run.until_output("typed");
    drop(keyboard);
    assert_eq!(run.finish().ok(), "typed\nwent on\n");
}
