"""A user's program. It fits a line, saves the result, and prints what it sees of its process."""

import errno
import json
import os
import resource
import sys
from pathlib import Path


def gpu_files_that_open() -> list[str]:
    opened = []
    for file in sorted(Path("/dev").glob("nvidia[0-9]*")):
        try:
            os.close(os.open(file, os.O_RDWR))
        except OSError as error:
            # ENXIO means that the request got as far as the driver, which the guest lacks.
            if error.errno != errno.ENXIO:
                continue
        opened.append(file.name)
    return opened


def fit_slope() -> float:
    slope = 0.0
    for step in range(1000):
        x = step % 10
        slope -= 0.01 * (slope * x - 3 * x) * x
    return round(slope, 3)


model = Path("model.txt")
model.unlink(missing_ok=True)
model.write_text(str(fit_slope()))

process = {
    "python": sys.executable,
    "uid": os.getuid(),
    "gid": os.getgid(),
    "groups": sorted({os.getgid(), *os.getgroups()}),
    "directory": os.getcwd(),
    "home": os.environ["HOME"],
    "path": os.environ["PATH"],
    "experiment": os.environ["EXPERIMENT"],
    "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    "model": model.read_text(),
    "model_mode": oct(model.stat().st_mode),
    "model_owner": model.owner(),
}
gpus = {"given": os.environ.get("REMUDA_GPUS"), "files": gpu_files_that_open()}
print(json.dumps({"process": process, "gpus": gpus}))
