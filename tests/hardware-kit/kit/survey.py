"""What the machine has. None of this asks remuda, so a fault in remuda cannot hide a GPU."""

from __future__ import annotations

import os
import platform
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from programs import KIT, Runner, last_line
from report import Failed

# The stand-in NVML of remuda's own tests works only where this variable is set.
STAND_IN_VARIABLE = "STAND_IN_NVML_SCRIPT"

PYTORCH_VERSION = "import torch; print(torch.__version__, torch.cuda.is_available())"


@dataclass
class Gpus:
    models: list[str]
    # Why there are none, or else the driver's version.
    detail: str
    is_stand_in: bool

    def __str__(self) -> str:
        if not self.models:
            return f"none: {self.detail}"
        if self.is_stand_in:
            return f"none that is real: {len(self.models)} from a STAND-IN for NVML"
        return f"{len(self.models)} x {', '.join(sorted(set(self.models)))}, {self.detail}"


@dataclass
class PyTorch:
    # The interpreter that has it, or None.
    python: str | None
    has_cuda: bool
    description: str


def describe_system() -> str:
    release = Path("/etc/os-release")
    name = re.search(r'PRETTY_NAME="?([^"\n]*)', release.read_text() if release.exists() else "")
    parts = [
        name[1] if name else "an unknown system",
        f"Linux {platform.release()}",
        " ".join(platform.libc_ver()),
        "as root" if os.geteuid() == 0 else "not as root",
    ]
    return ", ".join(parts)


def find_gpus(runner: Runner) -> Gpus:
    is_stand_in = STAND_IN_VARIABLE in os.environ
    listed = runner.run([sys.executable, str(KIT / "kit/list_gpus.py")])
    if listed.code != 0:
        return Gpus([], last_line(listed.stderr), is_stand_in)
    driver, *models = listed.stdout.splitlines()
    return Gpus(models, f"driver {driver}" if models else "NVML lists no GPU", is_stand_in)


def find_pytorch(runner: Runner) -> PyTorch:
    problems = []
    for name in ["python3", "python"]:
        python = shutil.which(name)
        if python is None:
            continue
        try:
            version, has_cuda = last_line(runner.output([python, "-c", PYTORCH_VERSION])).split()
        except Failed as failure:
            problems.append(f"{python}: {str(failure).rpartition(': ')[2]}")
            continue
        kind = "with CUDA" if has_cuda == "True" else "which finds no GPU"
        return PyTorch(python, has_cuda == "True", f"{version}, {kind}, in {python}")
    return PyTorch(None, False, f"none ({problems[0]})")
