"""One method for `serve` and every other engine: the CPU seconds for the workload, after a warm-up.

The workload is produced in one transaction. It is invisible until the commit and then a backlog, so no contender is
timed while it waits for the producer.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import orjson
import psutil

from benchmarks.backlog import PARTITIONS, produce_uncommitted
from benchmarks.cold import redis_seconds
from benchmarks.contenders import Peer, Serve
from benchmarks.totals import Totals
from benchmarks.workload import Workload
from devtools.deployment import Deployment

Start = Callable[[Deployment, int], Serve | Peer]


class WarmTrial:
    def __init__(self, kafka: str, redis: str, workload: Workload, warm_up_events: int, checkpoint_seconds: int):
        self._kafka, self._redis, self._checkpoint_seconds = kafka, redis, checkpoint_seconds
        units = max(1, workload.units * warm_up_events // workload.events)
        warm_up = replace(workload, events=warm_up_events, units=units, seed=workload.seed + 1)
        self._warm_up, self._records = list(_earlier_and_apart(warm_up)), list(workload.records())
        self.expected = _pooled(workload.recount(), warm_up.recount())

    def run(self, start: Start, uses_redis: bool) -> tuple[float, Totals]:
        with (
            tempfile.TemporaryDirectory(prefix="rampguard-") as folder,
            closing(Deployment(self._kafka, self._redis, Path(folder))) as deployment,
        ):
            topic = deployment.add_topic("events", PARTITIONS)
            # In a transaction too, so that a JVM compiles the paths that the workload will take.
            produce_uncommitted(deployment, topic, self._warm_up).commit_transaction()
            with closing(start(deployment, self._checkpoint_seconds)) as contender:
                contender.totals_after(len(self._warm_up))
                # Long enough to store the warm-up's state, which would otherwise be charged to the workload.
                rested = time.monotonic() + self._checkpoint_seconds + 2
                producer = produce_uncommitted(deployment, topic, self._records)
                time.sleep(max(0, rested - time.monotonic()))

                redis_before, meter = redis_seconds(deployment), Meter(contender.process.pid)
                producer.commit_transaction()
                totals = contender.totals_after(len(self._warm_up) + len(self._records))
                seconds = meter.stop(contender.log)
                return seconds + (redis_seconds(deployment) - redis_before if uses_redis else 0), totals


class Meter:
    """The CPU seconds of a child process and its own children from now on, less those of a JVM's compiler."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        tree = [self._process, *self._process.children(recursive=True)]
        self._compiling_before, self._before = self._compiling(), sum(sum(each.cpu_times()[:4]) for each in tree)

    def stop(self, log: Callable[[], str]) -> float:
        """Asks the process to end, so that its last checkpoint or commit counts."""
        compiling, deadline = self._compiling(), time.monotonic() + 300
        self._process.terminate()
        while not (ended := os.wait4(self._process.pid, os.WNOHANG))[0]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"it did not stop:\n{log()}")
            compiling = max(compiling, self._compiling())
            time.sleep(0.02)
        _, status, usage = ended
        if status:
            raise RuntimeError(f"it did not stop cleanly:\n{log()}")
        return usage.ru_utime + usage.ru_stime - self._before - (compiling - self._compiling_before)

    def _compiling(self) -> float:
        seconds = 0.0
        for thread in self._process.threads():
            with suppress(FileNotFoundError, ProcessLookupError):  # threads come and go
                if "CompilerThre" in Path(f"/proc/{self._process.pid}/task/{thread.id}/comm").read_text():
                    seconds += thread.user_time + thread.system_time
        return seconds


def _earlier_and_apart(warm_up: Workload) -> Iterator[tuple[bytes, bytes]]:
    """Its records with units of their own, and times that end where a workload's begin."""
    for _, record in warm_up.records():
        event = orjson.loads(record)
        moment = datetime.fromisoformat(event["ts"]) - timedelta(milliseconds=warm_up.events)
        event["unit"] = event["unit"].replace("u", "w")
        event["ts"] = moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        yield event["unit"].encode(), orjson.dumps(event)


def _pooled(*recounts: Totals) -> Totals:
    pooled = {}
    for arm in recounts[0]:
        rows = np.array([recount[arm] for recount in recounts if recount[arm][0]])
        pooled[arm] = [rows[:, 0].sum(), *np.average(rows[:, 1:], axis=0, weights=rows[:, 0])]
    return pooled
