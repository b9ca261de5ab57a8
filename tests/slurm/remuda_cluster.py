"""A `remuda dev` cluster of two nodes, with Slurm's commands on the PATH."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "manual"))

from dev_cluster import remove_all, stop, wait_for_login  # noqa: E402

# The size of each of `remuda dev`'s fake nodes.
CPUS = 48
MEMORY_MIB = 384 * 1024
# These are the names that the real Slurm has.
POLICY = """
[classes.default]
partitions = ["main"]
accounts = ["root"]
qos = ["normal"]
"""


@contextmanager
def running(root: Path, binary: Path) -> Iterator[dict[str, str]]:
    """Starts the cluster, and gives the variables with which Slurm's commands reach it.

    Jobs may use `root/work`.
    """
    with ExitStack() as cleanup:
        (root / "work").mkdir(parents=True)
        cleanup.callback(remove_all, root)
        variables = {
            "PATH": f"{root}/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": f"{root}/work",
            "TMPDIR": f"{root}/work",
            "REMUDA_CONFIG": f"{root}/dev/client.toml",
        }
        log = root / "dev.log"
        dev = subprocess.Popen(
            [binary, "dev", "--dir", root / "dev", "--port", "0", "--fake-nodes", "2"],
            cwd=root / "work",
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=cleanup.enter_context(log.open("w")),
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        cleanup.callback(stop, dev)
        wait_for_login(dev, root / "dev/client.toml", log)
        (root / "policy.toml").write_text(POLICY)
        for arguments in [
            ["slurm", "link", f"{root}/bin"],
            ["policy", "apply", f"{root}/policy.toml"],
        ]:
            subprocess.run([binary, *arguments], env=variables, capture_output=True, check=True)
        yield variables
