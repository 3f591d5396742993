"""A worker that has started, and then meets a whole workload at once."""

import json
import time
from collections.abc import Iterable
from typing import Any

import psutil
from confluent_kafka import Producer

from benchmarks.cold import has_published, redis_seconds
from benchmarks.totals import check, totals_in
from benchmarks.workload import Workload
from devtools.deployment import Deployment, eventually

PARTITIONS = 6


def produce_uncommitted(deployment: Deployment, topic: str, records: Iterable[tuple[bytes, bytes]]) -> Producer:
    """They are invisible until the commit, so that nobody is timed while waiting for the producer."""
    producer = deployment.producer(**{"transactional.id": deployment.name, "transaction.timeout.ms": 900_000})
    producer.init_transactions()
    producer.begin_transaction()
    for count, (unit, record) in enumerate(records):
        producer.produce(topic, record, unit)
        if count % 20_000 == 0:
            producer.flush()
    producer.flush()
    return producer


class Backlog:
    def __init__(self, deployment: Deployment, workload: Workload, plan: str) -> None:
        self._deployment, self.topic = deployment, deployment.add_topic("events", PARTITIONS)
        producer, started = produce_uncommitted(deployment, self.topic, workload.records()), time.monotonic()
        self.worker = deployment.serve(plan)
        self.process = psutil.Process(self.worker.process.pid)
        eventually(lambda: has_published(deployment, 0), explain=self.worker.log)
        self.start_up, self.empty_bytes = time.monotonic() - started, self.process.memory_info().rss

        before, self._events = self.cpu_seconds(), 0
        self._read(producer, workload.events)
        self.per_cpu_second = workload.events / (self.cpu_seconds() - before)
        status = self.worker.status_after(workload.events)
        own = {name: each for name, each in status["experiments"].items() if name.startswith("exp-")}
        check(totals_in({"experiments": own}), workload.recount())

    def peak_load(self, records: list[tuple[bytes, bytes]]) -> float:
        """The events a second at which it reads more, now that every unit is in all its experiments."""
        producer, started = produce_uncommitted(self._deployment, self.topic, records), time.monotonic()
        self._read(producer, len(records))
        return len(records) / (time.monotonic() - started)

    def _read(self, producer: Producer, events: int) -> None:
        producer.commit_transaction()
        self._events += events
        eventually(lambda: has_published(self._deployment, self._events), timeout=3600, explain=self.worker.log)

    def cpu_seconds(self) -> float:
        """The worker's and Redis's."""
        return redis_seconds(self._deployment) + sum(self.process.cpu_times()[:2])

    def of_shards(self, field: str) -> list[Any]:
        keys = sorted(self._deployment.redis.keys(f"{{{self._deployment.name}}}:shard:?"))
        return [json.loads(self._deployment.redis.hget(key, field) or "null") for key in keys]

    def wait_for_checkpoints(self) -> None:
        """Until all that has been read is stored."""

        def stored(manifest: Any) -> int:
            positions = manifest["sources"]["positions"].values() if manifest else []
            return sum(each.get("counts", {}).get("read", 0) for each in positions)

        eventually(lambda: min(map(stored, self.of_shards("manifest"))) >= self._events, 600, self.worker.log)
