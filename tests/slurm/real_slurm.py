"""Debian's Slurm with two nodes and accounting, in a directory of its own.

Call `isolate` first. Slurm then has only a loopback interface, so it reaches no other machine.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

ISOLATED = "REMUDA_TEST_IS_ISOLATED"
NODES = ["fake-1", "fake-2"]
START_TIMEOUT_S = 120

SLURM_CONF = """
ClusterName=remuda
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket={root}/munge.sock
SlurmUser=root
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
MpiDefault=none
MaxJobCount=20000
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=localhost
AccountingStoragePass={root}/munge.sock
AccountingStoreFlags=job_comment
DefMemPerCPU=1024
NodeName=fake-1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 {size}
NodeName=fake-2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 {size}
PartitionName=main Nodes=fake-[1-2] Default=YES State=UP
"""

SLURMDBD_CONF = """
AuthInfo=socket={root}/munge.sock
DbdHost=localhost
SlurmUser=root
PidFile={root}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""


def isolate() -> None:
    """Runs this program again in network and host-name namespaces of its own."""
    if ISOLATED not in os.environ:
        command = ["unshare", "--net", "--uts", sys.executable, "-B", *sys.argv]
        os.execvpe(command[0], command, {**os.environ, ISOLATED: "1"})
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # Slurm resolves nothing on a host whose only address is 127.0.0.1.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    subprocess.run(["hostname", "localhost"], check=True)


def until(what: str, is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while not is_done():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited in vain until {what}")
        time.sleep(0.2)


@contextmanager
def daemon(command: list[str], log: Path, environment: dict[str, str]) -> Iterator[None]:
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    try:
        yield
    finally:
        process.terminate()
        process.wait()


@contextmanager
def running(root: Path, cpus: int, memory_mib: int) -> Iterator[dict[str, str]]:
    """Starts the cluster, and gives the variables with which Slurm's commands reach it."""
    assert ISOLATED in os.environ, "call isolate() first"
    (root / "state").mkdir(parents=True)
    size = f"CPUs={cpus} RealMemory={memory_mib}"
    (root / "slurm.conf").write_text(SLURM_CONF.format(root=root, size=size))
    for name, content in [
        ("slurmdbd.conf", SLURMDBD_CONF.format(root=root).encode()),
        ("munge.key", os.urandom(1024)),
    ]:
        (root / name).write_bytes(content)
        (root / name).chmod(0o600)
    variables = {"SLURM_CONF": f"{root}/slurm.conf", "PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}

    def printed(*command: str) -> str:
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        return done.stdout if done.returncode == 0 else ""

    database = ["--no-defaults", f"--datadir={root}/database", "--user=root"]
    subprocess.run(
        ["mariadb-install-db", *database], env=variables, capture_output=True, check=True
    )
    with ExitStack() as daemons:

        def start(name: str, *command: str) -> None:
            daemons.enter_context(daemon(list(command), root / f"{name}.log", variables))

        munge_files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        munge = [f"--{option}={root}/munge.{end}" for option, end in munge_files.items()]
        start("munged", "munged", "--foreground", "--force", *munge)
        socket = f"--socket={root}/database.sock"
        start("mariadbd", "mariadbd", *database, socket, "--skip-grant-tables")
        until("MariaDB answers", lambda: "alive" in printed("mariadb-admin", socket, "ping"))
        start("slurmdbd", "slurmdbd", "-D")
        until("slurmdbd answers", lambda: printed("sacctmgr", "list", "cluster") != "")
        start("slurmctld", "slurmctld", "-D")
        for node in NODES:
            start(node, "slurmd", "-D", "-N", node)
        until("both nodes are idle", lambda: printed("sinfo", "-h", "-o%D %t") == "2 idle\n")
        yield variables
