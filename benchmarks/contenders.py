"""`serve` and the other engines as running processes, which can be waited for and asked for their totals."""

import json
import os
import signal
import subprocess
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from benchmarks.cold import has_published
from benchmarks.totals import Totals, totals_in
from devtools.deployment import Deployment, eventually

ROOT = Path(__file__).resolve().parent.parent
TIMEOUT = 2 * 3600


class Serve:
    def __init__(self, plan: str, deployment: Deployment, checkpoint_seconds: int) -> None:
        deployment.environment = {"RAMPGUARD_CHECKPOINT_SECONDS": str(checkpoint_seconds)}
        self._deployment, self._worker = deployment, deployment.serve(plan)
        self.process, self.log = self._worker.process, self._worker.log

    def totals_after(self, events: int) -> Totals:
        # Asking for the status meanwhile would add to the worker's time.
        eventually(
            lambda: self.process.poll() is not None or has_published(self._deployment, events), TIMEOUT, self.log
        )
        return totals_in(self._worker.status_after(events))

    def close(self) -> None:
        self._worker.kill()


class Peer:
    """A process that keeps the contract in `benchmarks.peers`."""

    def __init__(self, command: list[str], options: list[str], deployment: Deployment, checkpoint_seconds: int) -> None:
        self._deployment, self._log = deployment, deployment.folder / "peer.log"
        self._parts: dict[str, Any] = {}
        self._reports = Consumer(
            {"bootstrap.servers": deployment.kafka, "group.id": "unused", "enable.auto.commit": False, "log_level": 0}
        )
        self._reports.assign([TopicPartition(deployment.add_topic("sums", 1), 0, OFFSET_BEGINNING)])
        arguments = [deployment.kafka, deployment.redis_url, deployment.name, str(checkpoint_seconds), *options]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, *arguments],
                # Or RocksDB would leave a copy of its library in the temporary folder.
                env=os.environ | {"PYTHONPATH": str(ROOT), "ROCKSDB_SHAREDLIB_DIR": str(deployment.folder)},
                cwd=deployment.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def log(self) -> str:
        return self._log.read_text(errors="replace")[-5000:]

    def totals_after(self, events: int) -> Totals:
        eventually(lambda: self._counted() >= events, TIMEOUT, self.log)
        arms = defaultdict(lambda: np.zeros(14))
        for report in self._parts.values():
            for experiment, variant, sums in report["arms"]:
                arms[experiment, variant] += sums
        return {arm: [sums[0], *(sums[[1, 2, 5, 8, 11]] / sums[0])] for arm, sums in arms.items()}

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._reports.close()
        # Quix Streams puts a prefix before the name of its changelog, so the deployment would miss it.
        for topic in self._deployment.admin.list_topics(timeout=10).topics:
            if self._deployment.name in topic and not topic.startswith(self._deployment.name):
                self._deployment.delete_topic(topic)

    def _counted(self) -> int:
        if self.process.poll() is not None:
            raise RuntimeError(f"the peer ended with {self.process.returncode}:\n{self.log()}")
        for message in self._reports.consume(1000, timeout=0):
            report = {} if message.error() else json.loads(message.value())
            # Not simply the last: Pathway also sends each report again to retract it.
            if report and report["events"] > self._parts.get(report["part"], {"events": 0})["events"]:
                self._parts[report["part"]] = report
        return sum(report["events"] for report in self._parts.values())
