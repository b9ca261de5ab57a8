"""Prints one figure of HyperQueue, with no journal and one worker of 16 slots."""

import statistics
import sys
import time
from pathlib import Path

from hyperqueue import Client, Job
from hyperqueue.cluster import LocalCluster, WorkerConfig

STARTS = 41
ARRAY = 5000


def run(client: Client, job: Job) -> float:
    """Gives the time of its submission, once it has ended."""
    submitted_at = time.time()
    client.wait_for_jobs([client.submit(job)])
    return submitted_at


def ms_to_start(client: Client) -> float:
    def one(number: int) -> float:
        job, clock = Job(), Path(f"started-{number}")
        job.program(["date", "+%s.%N"], stdout=str(clock), stderr=None)
        time.sleep(0.6)  # So that each start meets an idle scheduler.
        submitted_at = run(client, job)
        return 1000 * (float(clock.read_text()) - submitted_at)

    return statistics.median(map(one, range(STARTS)))


def tasks_per_second(client: Client) -> float:
    job = Job()
    for _ in range(ARRAY):
        job.program(["true"], stdout=None, stderr=None)
    submitted_at = run(client, job)
    return ARRAY / (time.time() - submitted_at)


measure = {it.__name__: it for it in (ms_to_start, tasks_per_second)}[sys.argv[1]]
with LocalCluster(worker_config=WorkerConfig(cores=16)) as local:
    print(measure(local.client()))
