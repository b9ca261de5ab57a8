//! What a job finds inside its container, and what it cannot reach.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::PathBuf,
};

use remuda_harness::{Cli, Image, USER_ID, assert_has, until};
use serde_json::json;

use crate::{cluster, nodes::mounts::is_mounted_anywhere};

#[test]
fn python_runs_from_an_activated_virtual_environment_as_an_ordinary_user() {
    let cluster = cluster(&[1]);
    let home = cluster.sandbox.path("home-alice");
    let remuda = cluster.sandbox.path("remuda");
    fs::set_permissions(cluster.sandbox.path("alice-login.toml"), Permissions::from_mode(0o644))
        .unwrap();
    // The build directory may be closed to other users.
    fs::copy(&cluster.sandbox.binary, &remuda).unwrap();
    let mut shell: Cli =
        cluster.alice.with_env("PATH", "/usr/bin:/bin").with_env("CUDA_VISIBLE_DEVICES", "7");
    shell.binary = PathBuf::from("/bin/bash");
    shell.directory = home.clone();
    shell.ids = Some((USER_ID, USER_ID));
    let program = "import getpass, os, sys, only_here\n\
                   print(sys.prefix, getpass.getuser(), os.getuid(), os.getcwd(), only_here.NAME)\n\
                   print(os.environ['HOME'], os.environ.get('CUDA_VISIBLE_DEVICES'), os.environ.get('REMUDA_CONFIG'))\n\
                   open('model.pt', 'w').close()";
    fs::write(home.join("train.py"), program).unwrap();
    let session = format!(
        "set -e; python3 -m venv --without-pip env; . env/bin/activate
         echo 'NAME = \"found\"' > $(echo env/lib/*/site-packages)/only_here.py
         {} run --gpus 1 -- python train.py",
        remuda.display()
    );

    let printed = shell.call(&["-c", &session]).ok();
    let home_text = home.display();
    assert_eq!(
        printed,
        format!("{home_text}/env alice {USER_ID} {home_text} found\n{home_text} None None\n")
    );
    assert_eq!(home.join("model.pt").metadata().unwrap().uid(), USER_ID);
}

#[test]
fn every_resource_and_setting_takes_effect() {
    let cluster = cluster(&[0]);
    let file = "name: filed\ncpus: 0.5\nmemory: 1G\ngrace: 7s\nenv: {A: file, B: 007}\nworkdir: /usr\n\
                command: echo $A $B $C $PWD; df -k --output=size /dev/shm | tail -1 | tr -d ' '";
    fs::write(cluster.shared("job.yaml"), file).unwrap();
    let alice = cluster.alice.with_env("C", "inherited");
    assert_eq!(
        alice.call(&["run", "job.yaml", "--env", "A=flag"]).ok(),
        "flag 007 inherited /usr\n524288\n"
    );
    assert_eq!(alice.call(&["run", "job.yaml", "--clean-env"]).ok(), "file 007 /usr\n524288\n");

    let create = &cluster.docker.creates()[0];
    let host = &create["HostConfig"];
    assert_eq!([&host["Memory"], &host["MemorySwap"]], [&json!(1 << 30); 2]);
    assert_eq!(host["NanoCpus"], 500_000_000);
    assert_eq!(create["StopTimeout"], 7);
    assert_eq!(alice.show("1")["name"], "filed");
}

#[test]
fn a_job_has_no_privileges_and_sees_nothing_of_remuda() {
    let cluster = cluster(&[0]);
    fs::set_permissions(cluster.agent_state("a"), Permissions::from_mode(0o755)).unwrap();
    let script = "grep -E 'CapBnd|NoNewPrivs' /proc/self/status | tr -d '\t'; id -un; id -G
        ls -A state-a 2>/dev/null; test -e /var/run/docker.sock && echo socket
        grep -E ' /(usr|etc) ' /proc/mounts | cut -d' ' -f4 | cut -d, -f1
        cp /bin/echo /tmp/echo && /tmp/echo executable; getent hosts localhost >/dev/null && echo resolves
        test -s /etc/resolv.conf && echo to stderr > /dev/stderr";
    let outcome = cluster.alice.run("", script);
    assert_eq!(outcome.stderr, "to stderr\n");
    let expected =
        "CapBnd:0000000000000000\nNoNewPrivs:1\nalice\n42420\nro\nro\nexecutable\nresolves\n";
    assert_eq!(outcome.ok(), expected);
    assert_has!(cluster.admin.run("", "true").fails_with(2), "no job runs as root");
}

#[test]
fn a_job_with_an_image_runs_that_image_here_as_its_user() {
    let cluster = cluster(&[0]);
    let image = Image::with_shell(&[
        "ENV FROM=image",
        "WORKDIR /bin",
        r#"CMD ["/bin/sh", "-c", "echo own $PWD"]"#,
    ]);
    fs::write(cluster.shared("input"), "data\n").unwrap();
    let alice = cluster.alice.with_env("FROM", "shell");
    let script =
        "cat input; id -un; echo $FROM; : > $HOME/a; : > /tmp/a; test -e /usr/bin/env || echo bare";
    assert_eq!(
        alice.run(&format!("--image {}", image.name), script).ok(),
        "data\nalice\nimage\nbare\n"
    );
    assert_eq!(alice.call(&["run", "--image", &image.name]).ok(), "own /bin\n");

    let wrapped = Image::with_shell(&[r#"ENTRYPOINT ["/bin/cat"]"#]);
    assert_eq!(alice.call(&["run", "--image", &wrapped.name, "--", "input"]).ok(), "data\n");
}

#[test]
fn mounts_come_from_the_allow_list_and_with_the_users_own_rights() {
    let cluster = cluster(&[0]);
    let data = cluster.sandbox.directory("shared/data");
    fs::write(data.join("set"), "rows\n").unwrap();
    let script = "cat /in/set /one; touch /out/made; touch /in/not 2>/dev/null || echo read-only";
    let flags = "--mount data:/in:ro --mount data:/out --mount data/set:/one";
    assert_eq!(cluster.alice.run(flags, script).ok(), "rows\nrows\nread-only\n");
    until("the pins are gone", || !is_mounted_anywhere(&data));
    assert_eq!(fs::read_dir(&data).unwrap().count(), 2, "the data is as the job left it");

    symlink(cluster.sandbox.directory("private"), cluster.shared("link")).unwrap();
    cluster.sandbox.directory("shared/closed/open");
    fs::set_permissions(cluster.shared("closed"), Permissions::from_mode(0o750)).unwrap();
    fs::set_permissions(cluster.agent_state("a"), Permissions::from_mode(0o755)).unwrap();
    let new_target = format!("data:{}", cluster.shared("made-by-root").display());
    for (mount, code, message) in [
        ("../private:/m", 2, "is not on the allow-list"),
        ("link:/m", 125, "private is not on the allow-list"),
        ("state-a:/m", 125, "state-a is not on the allow-list"),
        ("closed/open:/m", 125, "Permission denied"),
        (&new_target, 125, "so it must exist"),
        ("data:/.remuda/log", 2, "nothing can be mounted at"),
    ] {
        assert_has!(
            cluster.alice.run(&format!("--mount {mount}"), "true").fails_with(code),
            message
        );
    }
    assert!(!cluster.shared("made-by-root").exists());
}

#[test]
fn a_job_from_a_directory_off_the_allow_list_starts_at_home() {
    let cluster = cluster(&[0]);
    let mut alice = cluster.alice.clone();
    alice.directory = cluster.sandbox.directory("elsewhere");
    let outcome = alice.run("", "pwd");
    assert_has!(outcome.stderr, "elsewhere is not on the allow-list");
    assert_eq!(outcome.ok().trim(), cluster.sandbox.path("home-alice").to_str().unwrap());
}
