"""`make bench-scale`: throughput, memory and the time to a shutdown, at 100,000 units and at a million."""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.backlog import Backlog
from benchmarks.run import compile_product
from benchmarks.shutdowns import Shutdowns
from benchmarks.workload import EXPOSURE_SHARE, Workload
from devtools.deployment import Deployment, eventually
from devtools.servers import start_kafka, start_redis, temporary
from monitor.rows import ROW

MOST_BYTES_PER_ENROLMENT, MOST_P99, LEAST_SHARE_OF_THROUGHPUT = 256, 0.5, 0.7
_BYTES_PER_RECENT_EVENT = ROW.itemsize + 8
_RECORDS_IN_TURN = 3_000_000


def report_memory(deployment: Deployment, backlog: Backlog, workload: Workload) -> float:
    """Returns the worker's bytes for each enrolment, without the recent events."""
    backlog.wait_for_checkpoints()
    stored, counts = Counter(), Counter()
    for key in deployment.redis.keys(f"{{{deployment.name}}}:shard:?"):
        for chunk in json.loads(deployment.redis.hget(key, "manifest"))["chunks"]:
            stored[chunk["kind"] == "recent"] += deployment.redis.hstrlen(key + b":chunks", chunk["name"])
            counts[chunk["kind"]] += chunk["count"]
    enrolments, recent = workload.units * workload.experiments_per_unit, counts["recent"]
    each = (backlog.process.memory_info().rss - backlog.empty_bytes - recent * _BYTES_PER_RECENT_EVENT) / enrolments
    print(f"  worker: {backlog.empty_bytes / 1e6:.0f} MB when empty, {each:.0f} bytes an enrolment", end="")
    print(f", and {_BYTES_PER_RECENT_EVENT} for each of {recent:,} recent events")
    print(f"  Redis: {stored[False] / enrolments:.0f} bytes an enrolment, {stored[True] / recent:.0f} a recent event")
    return each


def time_recovery(deployment: Deployment, backlog: Backlog, plan: str) -> None:
    """A second worker has taken its share when the first is killed."""

    def await_shards(count: int) -> None:
        eventually(lambda: other.log().count("is running with") >= count, 600, other.log)
        restored = time.time()
        eventually(
            lambda: min(each["oldest"] for each in backlog.of_shards("progress")) > restored * 1e6, 600, other.log
        )

    other = deployment.serve(plan)
    await_shards(2)
    backlog.worker.kill()
    killed = time.time()
    await_shards(4)
    print(f"  a dead worker's half of the shards is judged again after {time.time() - killed:.1f} s")


def measure(deployment: Deployment, units: int, load: int | None, trials: int) -> tuple[float, bool]:
    """The events for each CPU second, and whether memory and latency meet their targets."""
    reference = Workload.events // Workload.units
    workload = Workload(events=reference * units, units=units)
    print(f"{units:,} units, {workload.events:,} events, {EXPOSURE_SHARE:.0%} of them exposures", flush=True)
    with closing(Shutdowns(deployment, trials)) as shutdowns:
        backlog = Backlog(deployment, workload, plan := workload.plan() + shutdowns.plan())
        print(f"  {backlog.per_cpu_second:,.0f} events per CPU second")
        memory, records = (
            report_memory(deployment, backlog, workload),
            list(islice(workload.records(), _RECORDS_IN_TURN)),
        )
        print(f"  peak load: {(peak := backlog.peak_load(records)):,.0f} events a second", flush=True)
        before, started = backlog.cpu_seconds(), time.monotonic()
        delays, rate = shutdowns.time(backlog.topic, records, int(peak / 2) if load is None else load)
        share = (backlog.cpu_seconds() - before) / (time.monotonic() - started)
        median, p99, worst = 1000 * np.percentile(delays, [50, 99, 100])
        print(f"  {len(delays)} shutdowns at {rate:,.0f} events a second, on {share:.0%} of a core", end="")
        print(f": median {median:.0f} ms, p99 {p99:.0f} ms, worst {worst:.0f} ms", flush=True)
        time_recovery(deployment, backlog, plan)
    return backlog.per_cpu_second, memory <= MOST_BYTES_PER_ENROLMENT and p99 < 1000 * MOST_P99


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--units", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--load", type=int, help="events a second during the shutdowns; by default half of the peak")
    parser.add_argument("--trials", type=int, default=200)
    options, results = parser.parse_args(), []
    compile_product()
    for units in options.units:
        with (
            tempfile.TemporaryDirectory() as folder,
            temporary(start_kafka) as kafka,
            temporary(start_redis) as redis,
            closing(Deployment(kafka.address, redis.address, Path(folder))) as deployment,
        ):
            results.append(measure(deployment, units, options.load, options.trials))
    share = results[-1][0] / results[0][0]
    print(f"The last has {share:.0%} of the first's throughput (target {LEAST_SHARE_OF_THROUGHPUT:.0%})")
    return 0 if share >= LEAST_SHARE_OF_THROUGHPUT and all(is_met for _, is_met in results) else 1


if __name__ == "__main__":
    sys.exit(main())
