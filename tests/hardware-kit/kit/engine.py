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
# The engine makes these folders whatever its settings are. Inner ones come first.
FIXED_FOLDERS = [
    "/run/containerd/s",
    "/run/containerd",
    "/run/docker/plugins",
    "/run/docker",
    "/etc/docker",
]

CONTAINERD_SETTINGS = """\
version = 2
root = "{folder}/containerd"
state = "{folder}/containerd-state"
# `cri` serves Kubernetes, and `opt` would make /opt/containerd.
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
grpc.address = "{folder}/containerd.sock"
"""


def docker_settings(folder: Path) -> dict[str, object]:
    return {
        "hosts": [f"unix://{folder}/docker.sock"],
        "group": "root",
        "containerd": f"{folder}/containerd.sock",
        "data-root": f"{folder}/data",
        "exec-root": f"{folder}/exec",
        "pidfile": f"{folder}/docker.pid",
        "deprecated-key-path": f"{folder}/key.json",
        # It works on every filesystem, and the jobs' image is a few empty folders.
        "storage-driver": "vfs",
        "exec-opts": ["native.cgroupdriver=cgroupfs"],
        "cgroup-parent": f"/{CGROUP_PARENT}",
        "bridge": "none",
        "iptables": False,
        "ip-forward": False,
        "ip-masq": False,
        "userland-proxy": False,
    }


def remove_empty_folders(folders: list[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def remove_cgroups() -> None:
    # cgroup v2 has one hierarchy, and cgroup v1 has one for each controller.
    remove_empty_folders([CGROUPS / CGROUP_PARENT, *CGROUPS.glob(f"*/{CGROUP_PARENT}")])


def start_bundled_engine(runner: Runner, cleanup: contextlib.ExitStack) -> Docker:
    folder = runner.work / "engine"
    folder.mkdir(mode=0o711)
    new_folders = [Path(name) for name in FIXED_FOLDERS if not Path(name).exists()]
    cleanup.callback(remove_empty_folders, new_folders)

    # A small VM may have no init system to mount the cgroups.
    if not os.path.ismount(CGROUPS):
        runner.output(["mount", "-t", "cgroup2", "cgroup2", str(CGROUPS)])
        cleanup.callback(subprocess.run, ["umount", str(CGROUPS)])
    cleanup.callback(remove_cgroups)

    variables = {"PATH": f"{KIT / 'engine'}:{os.environ['PATH']}:/usr/sbin:/sbin"}
    (folder / "containerd.toml").write_text(CONTAINERD_SETTINGS.format(folder=folder))
    containerd = [str(KIT / "engine/containerd"), "--config", f"{folder}/containerd.toml"]
    cleanup.enter_context(runner.background("containerd", containerd, "booted", variables))

    (folder / "docker.json").write_text(json.dumps(docker_settings(folder)))
    # Without a network namespace of its own, an engine with no bridge deletes the host's docker0.
    dockerd = ["unshare", "--net", str(KIT / "engine/dockerd")]
    dockerd += ["--config-file", f"{folder}/docker.json"]
    cleanup.enter_context(runner.background("dockerd", dockerd, "API listen on", variables))
    return Docker(f"{folder}/docker.sock")


def remove_containers(runner: Runner, docker: Docker) -> None:
    """Removes the containers of the kit's jobs, which all mount a part of its work folder."""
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
