"""Prints one figure of HyperQueue, which runs with one worker and no journal.

The arguments are `latency SLOTS STARTS PAUSE_SECONDS` or `throughput SLOTS TASKS`.
"""

import statistics
import sys
import time
from pathlib import Path

from hyperqueue import Client, Job
from hyperqueue.cluster import LocalCluster, WorkerConfig

PRINT_TIME = ["/bin/date", "+%s.%N"]


def run(client: Client, job: Job) -> float:
    """Runs a job to its end, and returns the time at which it was submitted."""
    submitted_at = time.time()
    client.wait_for_jobs([client.submit(job)])
    return submitted_at


def ms_until_start(client: Client, starts: int, pause_seconds: float) -> float:
    delays = []
    for number in range(starts):
        output = Path(f"started-{number}")
        job = Job()
        job.program(PRINT_TIME, stdout=str(output), stderr=None)
        time.sleep(pause_seconds)
        submitted_at = run(client, job)
        delays.append(1000 * (float(output.read_text()) - submitted_at))
    return statistics.median(delays)


def tasks_per_second(client: Client, tasks: int) -> float:
    # The worker may not have connected yet, which must not count.
    warm_up = Job()
    warm_up.program(["true"], stdout=None, stderr=None)
    run(client, warm_up)

    job = Job()
    array = [job.program(["true"], stdout=None, stderr=None) for _ in range(tasks)]
    # `wait_for_jobs` polls only once a second, so one more task records when the others ended.
    output = Path("ended")
    job.program(PRINT_TIME, deps=array, stdout=str(output), stderr=None)
    submitted_at = run(client, job)
    return tasks / (float(output.read_text()) - submitted_at)


def main() -> None:
    measure, slots, count, *rest = sys.argv[1:]
    with LocalCluster(worker_config=WorkerConfig(cores=int(slots))) as cluster:
        if measure == "latency":
            print(ms_until_start(cluster.client(), int(count), float(rest[0])))
        else:
            print(tasks_per_second(cluster.client(), int(count)))


main()
