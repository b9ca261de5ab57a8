"""A Docker engine for the jobs: the machine's own if that answers, or else the kit's."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from docker_api import Docker
from programs import KIT, Runner
from report import Failed, NotTested

CGROUPS = Path("/sys/fs/cgroup")
CGROUP_PARENT = "remuda-hardware-kit"
# The engine makes these directories whatever its settings are. Inner ones come first.
FIXED_DIRECTORIES = [
    "/run/containerd/s",
    "/run/containerd",
    "/run/docker/plugins",
    "/run/docker",
    "/etc/docker",
]

CONTAINERD_SETTINGS = """\
version = 2
root = "{directory}/containerd"
state = "{directory}/containerd-state"
# `cri` serves Kubernetes, and `opt` would make /opt/containerd.
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
grpc.address = "{directory}/containerd.sock"
"""


def docker_settings(directory: Path) -> dict[str, object]:
    return {
        "hosts": [f"unix://{directory}/docker.sock"],
        "group": "root",
        "containerd": f"{directory}/containerd.sock",
        "data-root": f"{directory}/data",
        "exec-root": f"{directory}/exec",
        "pidfile": f"{directory}/docker.pid",
        "deprecated-key-path": f"{directory}/key.json",
        # It works on every filesystem, and the jobs' image is a few empty directories.
        "storage-driver": "vfs",
        "exec-opts": ["native.cgroupdriver=cgroupfs"],
        "cgroup-parent": f"/{CGROUP_PARENT}",
        "bridge": "none",
        "iptables": False,
        "ip-forward": False,
        "ip-masq": False,
        "userland-proxy": False,
    }


def remove_empty_directories(directories: list[Path]) -> None:
    for directory in directories:
        with contextlib.suppress(OSError):
            directory.rmdir()


def remove_cgroups() -> None:
    # cgroup v2 has one hierarchy, and cgroup v1 has one for each controller.
    remove_empty_directories([CGROUPS / CGROUP_PARENT, *CGROUPS.glob(f"*/{CGROUP_PARENT}")])


def start_bundled_engine(runner: Runner, cleanup: contextlib.ExitStack) -> Docker:
    directory = runner.work / "engine"
    directory.mkdir(mode=0o711)
    new_directories = [Path(name) for name in FIXED_DIRECTORIES if not Path(name).exists()]
    cleanup.callback(remove_empty_directories, new_directories)

    # A small VM may have no init system to mount the cgroups.
    if not os.path.ismount(CGROUPS):
        runner.output(["mount", "-t", "cgroup2", "cgroup2", str(CGROUPS)])
        cleanup.callback(subprocess.run, ["umount", str(CGROUPS)])
    cleanup.callback(remove_cgroups)

    variables = {"PATH": f"{KIT / 'engine'}:{os.environ['PATH']}:/usr/sbin:/sbin"}
    (directory / "containerd.toml").write_text(CONTAINERD_SETTINGS.format(directory=directory))
    containerd = [str(KIT / "engine/containerd"), "--config", f"{directory}/containerd.toml"]
    cleanup.enter_context(runner.background("containerd", containerd, "booted", variables))

    (directory / "docker.json").write_text(json.dumps(docker_settings(directory)))
    # Without a network namespace of its own, an engine with no bridge deletes the host's docker0.
    dockerd = ["unshare", "--net", str(KIT / "engine/dockerd")]
    dockerd += ["--config-file", f"{directory}/docker.json"]
    cleanup.enter_context(runner.background("dockerd", dockerd, "API listen on", variables))
    return Docker(f"{directory}/docker.sock")


def remove_containers(runner: Runner, docker: Docker) -> None:
    """Removes the containers of the kit's jobs, which all mount a part of its work directory."""
    for container in docker.containers_that_mount(runner.work):
        try:
            docker.remove(container)
        except OSError as error:
            runner.log(f"could not remove a container: {error}")


@contextlib.contextmanager
def provide_engine(runner: Runner) -> Iterator[str]:
    """Points the runner's programs at an engine, and describes it. Raises NotTested if none."""
    host = os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
    docker = Docker(host.removeprefix("unix://"))
    with contextlib.ExitStack() as cleanup:
        try:
            description = f"the machine's own {docker.describe()}"
        except OSError as error:
            no_docker = f"no Docker answers at {host} ({error})"
            if os.geteuid() != 0:
                raise NotTested(f"{no_docker}, and the kit's engine needs root") from None
            if not shutil.which("unshare"):
                raise NotTested(f"{no_docker}, and the kit's engine needs `unshare`") from None
            try:
                docker = start_bundled_engine(runner, cleanup)
                description = f"the kit's {docker.describe()}"
            except (Failed, OSError) as failure:
                raise NotTested(f"{no_docker}, and the kit's did not start: {failure}") from None
        runner.environment["DOCKER_HOST"] = f"unix://{docker.socket_path}"
        cleanup.callback(remove_containers, runner, docker)
        yield description
