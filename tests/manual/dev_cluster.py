"""A throw-away `remuda dev` cluster, with a shell that is logged in to it as the user ann."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from shell import Shell

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
USER = "ann"
UID = 41001
# The cluster listens on a free port, and the manual shows the default one.
DEFAULT_ADDRESS = "127.0.0.1:7460"
TIMEOUT_SECONDS = 120


class ClusterError(Exception):
    """The cluster could not be set up."""


@contextlib.contextmanager
def dev_cluster(binary: Path, flags: list[str]) -> Iterator[Shell]:
    with contextlib.ExitStack() as cleanup:
        root = Path(tempfile.mkdtemp(prefix="remuda-manual-")).resolve()
        cleanup.callback(remove_all, root)
        root.chmod(0o755)
        for name in ["bin", "root", "tmp", "home"]:
            (root / name).mkdir()
            (root / name).chmod(0o755)
        remuda = root / "bin/remuda"
        install(binary, remuda)
        shutil.copytree(DEPLOY, root / "deploy")

        # The cluster shares its HOME, TMPDIR and working directory with jobs, so all are private.
        env = {
            "PATH": f"{root}/bin:{os.environ['PATH']}",
            "HOME": f"{root}/root",
            "TMPDIR": f"{root}/tmp",
        }
        if "DOCKER_HOST" in os.environ:
            env["DOCKER_HOST"] = os.environ["DOCKER_HOST"]
        log = root / "dev.log"
        dev = subprocess.Popen(
            [remuda, "dev", "--dir", root / "dev", "--port", "0", *flags],
            cwd=root / "root",
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=cleanup.enter_context(log.open("w")),
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        cleanup.callback(stop, dev)
        login = root / "dev/client.toml"
        wait_for_login(dev, login, log)

        home = root / "home" / USER
        for directory in [home, home / "project", root / "scratch"]:
            directory.mkdir()
            os.chown(directory, UID, UID)
        token = add_user(remuda, env, home)
        user_env = {
            "PATH": f"{root}/bin:/usr/bin:/bin",
            "HOME": str(home),
            "USER": USER,
            "LANG": "C.UTF-8",
            "TZ": "UTC",
            "DEPLOY": f"{root}/deploy",
        }
        shell = Shell(root / "scratch", home / "project", user_env, UID)
        cleanup.callback(shell.close)
        address = re.findall(r"127\.0\.0\.1:\d+", login.read_text())[0]
        shell.replacements = {str(root): "", address: DEFAULT_ADDRESS}
        shell.run(f"remuda login {token}")
        yield shell


def install(binary: Path, target: Path) -> None:
    """Puts the program where ann can run it. The build directory may be closed to her."""
    try:
        os.link(binary.resolve(), target)
    except OSError:
        shutil.copy(binary, target)


def wait_for_login(dev: subprocess.Popen[bytes], login: Path, log: Path) -> None:
    """`remuda dev` writes its login file once it can take jobs."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not login.exists():
        if dev.poll() is not None or time.monotonic() > deadline:
            raise ClusterError(f"remuda dev did not start:\n{log.read_text()}")
        time.sleep(0.05)


def add_user(remuda: Path, env: dict[str, str], home: Path) -> str:
    """Returns the user's token."""
    command = [remuda, "user", "add", USER, "--role", "admin", "--uid", str(UID), "--home", home]
    added = subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    if added.returncode != 0:
        raise ClusterError(f"cannot add {USER}:\n{added.stderr}")
    return added.stdout.strip()


def stop(dev: subprocess.Popen[bytes]) -> None:
    dev.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        dev.wait(timeout=30)
    # The group also has nats-server, in case `remuda dev` could not stop it.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(dev.pid, signal.SIGKILL)
    dev.wait()


def containers_of(root: Path) -> list[str]:
    """A container is this cluster's if it mounts something from the cluster's directory."""
    command = ["docker", "ps", "--all", "--no-trunc", "--format", "{{.ID}} {{.Mounts}}"]
    listed = subprocess.run(command, capture_output=True, text=True, check=True)
    return [line.split()[0] for line in listed.stdout.splitlines() if str(root) in line]


def remove_all(root: Path) -> None:
    """Jobs outlive `remuda dev`, so their containers and mounts are removed here."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while containers := containers_of(root):
        if time.monotonic() > deadline:
            raise ClusterError(f"cannot remove the containers {' '.join(containers)}")
        # This fails for a container that Docker is already removing, so the list is read again.
        subprocess.run(["docker", "rm", "--force", "--volumes", *containers], capture_output=True)
    for mount in reversed(Path("/proc/self/mounts").read_text().splitlines()):
        mount_point = Path(mount.split()[1])
        if mount_point.is_relative_to(root):
            subprocess.run(["umount", "--lazy", mount_point], check=True)
    shutil.rmtree(root)
