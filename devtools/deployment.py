"""A throwaway deployment on running servers: its topics, a producer, and `rampguard serve` processes.

Events are produced with librdkafka, so that nothing here shares a Kafka client with the product.
"""

import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic
from redis import Redis

from devtools.servers import free_port

Found = TypeVar("Found")
Message = tuple[str, bytes | None, bytes | None]  # topic, key, value
TOKEN = "token-of-a-test-deployment"
_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def eventually(probe: Callable[[], Found], timeout: float = 120, explain: Callable[[], str] = str) -> Found:
    deadline = time.monotonic() + timeout
    while not (found := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {timeout} s\n{explain()}")
        time.sleep(0.1)
    return found


def fetch(url: str) -> str:
    with _LOOPBACK.open(url, timeout=30) as response:
        return str(response.read().decode())


class Worker:
    def __init__(self, plan: Path, environment: dict[str, str]) -> None:
        self.address = f"127.0.0.1:{free_port()}"
        self._log = plan.with_name(f"worker-{uuid.uuid4().hex[:6]}.log")
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "rampguard", "serve", plan],
                env=os.environ | environment | {"RAMPGUARD_LISTEN": self.address},
                stdout=log,
                stderr=log,
                cwd=plan.parent,
            )

    def log(self) -> str:
        return self._log.read_text()

    def get(self, path: str) -> str:
        return fetch(f"http://{self.address}{path}")

    def request(
        self, method: str, path: str, body: Any = None, token: str | None = TOKEN, headers: dict[str, str] | None = None
    ) -> tuple[int, Any]:
        """The status and the JSON of the answer. A body that is not bytes is sent as JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        sent = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
        request = urllib.request.Request(f"http://{self.address}{path}", data, sent | (headers or {}), method=method)
        try:
            response = _LOOPBACK.open(request, timeout=30)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.loads(response.read() or b"null")

    def post(self, path: str, body: Any = None) -> Any:
        """The answer to a change, which must be accepted."""
        status, answer = self.request("POST", path, body)
        if status != 200:
            raise RuntimeError(f"{path} answered {status}: {answer}")
        return answer

    def status(self) -> Any:
        """None until it answers."""
        if self.process.poll() is not None:
            raise RuntimeError(f"the worker ended with {self.process.returncode}:\n{self.log()}")
        try:
            return json.loads(self.get("/api/v1/status"))
        except OSError:
            return None

    def status_when(self, condition: Callable[[Any], object], timeout: float = 120) -> Any:
        return eventually(
            lambda: (status := self.status()) and condition(status) and status,
            timeout,
            lambda: f"{str(self.status())[:2000]}\n{self.log()}",
        )

    def status_after(self, events: int) -> Any:
        return self.status_when(lambda now: now["events"]["read"] >= events and now["data"]["state"] == "current")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait(60)


class Deployment:
    def __init__(self, kafka: str, redis: str, folder: Path) -> None:
        self.kafka, self.redis_url, self.folder = kafka, redis, folder
        self.name = f"rampguard-test-{uuid.uuid4().hex[:8]}"
        self.topics: list[str] = []
        self.environment: dict[str, str] = {}
        self.admin = AdminClient({"bootstrap.servers": kafka, "log_level": 0})
        self.redis = Redis.from_url(redis)
        self._workers: list[Worker] = []

    def add_topic(self, suffix: str, partitions: int) -> str:
        topic = f"{self.name}-{suffix}"
        self.admin.create_topics([NewTopic(topic, partitions)])[topic].result()
        eventually(lambda: topic in self.admin.list_topics(timeout=10).topics)
        if topic not in self.topics:
            self.topics.append(topic)
        return topic

    def delete_topic(self, topic: str) -> None:
        self.admin.delete_topics([topic])[topic].result()
        eventually(lambda: topic not in self.admin.list_topics(timeout=10).topics)

    def producer(self, **options: Any) -> Producer:
        return Producer({"bootstrap.servers": self.kafka, "enable.idempotence": True, "log_level": 0} | options)

    def produce(self, messages: Iterable[Message], **options: Any) -> None:
        producer = self.producer(**options)
        for count, (topic, key, value) in enumerate(messages):
            producer.produce(topic, value, key)
            if count % 20_000 == 0:
                producer.flush()
        if producer.flush(60):
            raise RuntimeError("Kafka did not take every event")

    def serve(self, plan: str) -> Worker:
        path = self.folder / "plan.yaml"
        if not path.exists() or path.read_text() != plan:  # another worker may be reading it
            path.write_text(plan)
        environment = {"KAFKA": self.kafka, "REDIS": self.redis_url, "TOPICS": ",".join(self.topics), "NAME": self.name}
        named = {f"RAMPGUARD_{key}": value for key, value in environment.items()}
        self._workers.append(Worker(path, named | {"RAMPGUARD_TOKEN": TOKEN} | self.environment))
        return self._workers[-1]

    def forget(self) -> None:
        """Delete this deployment's keys, and no others."""
        for key in self.redis.scan_iter(f"{{{self.name}}}:*"):
            self.redis.delete(key)

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        self.forget()
        own = [topic for topic in self.admin.list_topics(timeout=10).topics if topic.startswith(self.name)]
        for deletion in (self.admin.delete_topics(own) if own else {}).values():
            deletion.result()
