"""Everything that a run starts, and what can be read off it at the end."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from confluent_kafka import Consumer, TopicPartition

from chaos.cast import Cast
from chaos.feed import Feed
from chaos.fleet import Fleet
from chaos.load import Load
from chaos.probe import SHARDS, Probe
from chaos.servers import OwnKafka, OwnRedis
from devtools.deployment import Deployment, eventually
from devtools.flag_hook import FlagHook, HookedFlag
from devtools.receiver import SECRET, Receiver

PATIENCE = 180  # seconds, for anything that should heal by itself
_WORKERS = 3
_COMPILE = "from rampguard.warm_up import warm_up; warm_up()"


class World:
    def __init__(self, stack: ExitStack, folder: Path, seed: int, faults: int) -> None:
        with subprocess.Popen([sys.executable, "-c", _COMPILE]):  # once, and not in every worker
            self.kafka = stack.enter_context(closing(OwnKafka(folder)))
        self.redis = stack.enter_context(closing(OwnRedis(folder)))
        self.hook = stack.enter_context(closing(FlagHook()))
        self.receivers = {name: stack.enter_context(closing(Receiver())) for name in ("first", "second")}
        self.deployment = Deployment(self.kafka.address, self.redis.address, folder)
        settings = {"RAMPGUARD_CHECKPOINT_SECONDS": "5", "RAMPGUARD_SHARDS": str(SHARDS)}
        self.deployment.environment = settings | {"HOOK_SECRET": SECRET}

        self.cast = Cast(time.time(), faults)
        self.hook.flags |= {name: HookedFlag(True, split) for name, split in self.cast.first_splits().items()}
        self.feed = Feed(self.deployment, timed=self.cast.ramps)
        self.load = stack.enter_context(closing(Load(self.cast, self.feed, self.hook.flags, seed)))
        self.load.write_history()
        self.load.start()
        plan = self.cast.plan(self.hook.url, {name: each.url for name, each in self.receivers.items()})
        self.fleet = stack.enter_context(closing(Fleet(self.deployment, plan, _WORKERS)))
        self.probe = Probe(self.deployment, self.redis.client, self.fleet)

    def await_judging(self, past: float) -> float:
        """The seconds from `past` until events after it are being judged."""
        eventually(lambda: self.probe.is_judging_past(past), PATIENCE, lambda: "nothing is being judged")
        return time.time() - past

    def await_calm(self) -> None:
        eventually(self.probe.has_every_worker_joined, PATIENCE, lambda: "a worker is not in the consumer group")
        self.await_judging(time.time())

    def get(self, path: str) -> Any:
        """From any worker."""

        def answer() -> Any:
            try:
                return next((json.loads(each.get(f"/api/v1/{path}")) for each in self.fleet.sound()), None)
            except OSError:
                return None

        return eventually(answer, PATIENCE, lambda: f"no worker answers {path}")

    def audit_log(self) -> list[dict[str, Any]]:
        entries, after = [], 0
        while after is not None:
            page = self.get(f"audit?after={after}&limit=1000")
            entries, after = entries + page["entries"], page["next"]
        return entries

    def archive(self) -> list[dict[str, Any]]:
        partition = TopicPartition(f"{self.deployment.name}-decisions", 0, 0)
        with closing(Consumer({"bootstrap.servers": self.kafka.address, "group.id": "chaos"})) as consumer:
            consumer.assign([partition])
            _, end = consumer.get_watermark_offsets(partition, timeout=30)
            return [json.loads(each.value()) for each in consumer.consume(end, timeout=30)]

    def flag_commands(self) -> list[tuple[float, str, str]]:
        """When, which, and to whose flag."""
        messages = ((arrived, json.loads(body)) for arrived, _, body in list(self.hook.requests))
        commands = ((at, each["type"].removeprefix("flag."), each["data"]["key"]) for at, each in messages)
        return [each for each in commands if each[1] != "read"]
