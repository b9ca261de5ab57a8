"""Runs in the guest. Makes the stand-in NVML list each hold_gpu_memory.py, as a driver would."""

import json
import os
import time
from pathlib import Path

SCRIPT = Path(os.environ["STAND_IN_NVML_SCRIPT"])
CONTEXT_MIB = 300


def read_words(file: Path) -> list[str]:
    try:
        return file.read_text(errors="replace").rstrip("\0").split("\0")
    except OSError:
        # The process has ended.
        return []


def update_script() -> None:
    script = json.loads(SCRIPT.read_text())
    gpus = {gpu["uuid"]: gpu for gpu in script["gpus"]}
    for gpu in gpus.values():
        gpu["processes"] = []
    for process in Path("/proc").glob("[0-9]*"):
        command = read_words(process / "cmdline")
        if len(command) != 3 or not command[1].endswith("hold_gpu_memory.py"):
            continue
        variables = read_words(process / "environ")
        memory_bytes = (int(command[2]) + CONTEXT_MIB) << 20
        for uuid, gpu in gpus.items():
            if f"REMUDA_GPUS={uuid}" in variables or f"CUDA_VISIBLE_DEVICES={uuid}" in variables:
                gpu["processes"].append([int(process.name), memory_bytes])
    draft = SCRIPT.with_suffix(".new")
    draft.write_text(json.dumps(script))
    draft.replace(SCRIPT)


while True:
    update_script()
    time.sleep(2)
