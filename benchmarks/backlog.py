"""A worker that has started, and then meets a whole workload at once."""

import time
from collections.abc import Iterable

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

        before, started = self.cpu_seconds(), time.monotonic()
        producer.commit_transaction()
        eventually(lambda: has_published(deployment, workload.events), timeout=3600, explain=self.worker.log)
        self.per_second = workload.events / (time.monotonic() - started)
        self.per_cpu_second = workload.events / (self.cpu_seconds() - before)
        status = self.worker.status_after(workload.events)
        own = {name: each for name, each in status["experiments"].items() if name.startswith("exp-")}
        check(totals_in({"experiments": own}), workload.recount())

    def cpu_seconds(self) -> float:
        """The worker's and Redis's."""
        return redis_seconds(self._deployment) + sum(self.process.cpu_times()[:2])

    def wait_for_checkpoints(self) -> None:
        def manifests() -> list[bytes]:
            keys = sorted(self._deployment.redis.keys(f"{{{self._deployment.name}}}:shard:?"))
            return [self._deployment.redis.hget(key, "manifest") for key in keys]

        old = manifests()
        eventually(lambda: not set(old) & set(manifests()), timeout=600, explain=self.worker.log)
