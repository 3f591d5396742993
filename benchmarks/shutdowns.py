"""From Kafka's acknowledgement of the deciding events to the shutdown's arrival at a flag's webhook.

Meanwhile the workload runs in the background, one receiver of the aborts hangs, and another answers 429.
"""

import json
import multiprocessing
import random
import time
from itertools import cycle, islice
from multiprocessing.sharedctypes import Synchronized

from confluent_kafka import Producer

from benchmarks.backlog import PARTITIONS
from devtools.deployment import Deployment, eventually
from devtools.flag_hook import FlagHook, HookedFlag
from devtools.receiver import SECRET, Receiver

UNITS_PER_TRIAL = 40
_GAPS = (0.25, 0.4)  # seconds between trials
_RUN_UP = 10  # seconds, in which the producer copies its memory and the broker compiles


class Shutdowns:
    def __init__(self, deployment: Deployment, trials: int) -> None:
        self._deployment, self._names = deployment, [f"trial-{trial}" for trial in range(trials)]
        self._flags, self._receivers = FlagHook(), {"hanging": Receiver(), "limited": Receiver()}
        self._flags.flags.default_factory = lambda: HookedFlag(True, {"control": 50, "treatment": 50})
        self._receivers["hanging"].answering.clear()
        self._receivers["limited"].answer = lambda *_: (429, {"retry-after": "30"})
        deployment.environment = {"HOOK_SECRET": SECRET}

    def plan(self) -> str:
        """What goes after a workload's."""
        body = "{flag: {}, guardrails: {errors: {}}, ramp: [{split: {control: 50, treatment: 50}}]}"
        plan = "".join(f"  {name}: {body}\n" for name in self._names)
        plan += f"flag_services: {{main: {self._flags.in_plan()}}}\nreceivers:\n"
        for name, each in self._receivers.items():
            plan += f"  {name}: {{kind: webhook, url: '{each.url}', secret_env: HOOK_SECRET, actions: [abort]}}\n"
        return plan

    def time(self, topic: str, records: list[tuple[bytes, bytes]], load: int) -> tuple[list[float], float]:
        """Each trial's seconds, and the events a second that the background reached."""
        sent = multiprocessing.Value("q")
        arguments = (self._deployment.kafka, topic, records, load, sent)
        background = multiprocessing.get_context("fork").Process(target=_keep_producing, args=arguments, daemon=True)
        background.start()
        started, producer, rng, acknowledged = time.monotonic(), self._deployment.producer(), random.Random(1), {}
        time.sleep(_RUN_UP)
        for trial, name in enumerate(self._names):
            time.sleep(rng.uniform(*_GAPS))
            # Every treated unit fails and no other does: enough to abort, in one batch.
            for unit in range(UNITS_PER_TRIAL):
                shared = {"unit": f"{trial}-{unit}", "ts": time.time(), "experiment": name}
                for event in ["exposure", "error"] if unit % 2 else ["exposure"]:
                    own = {"event": event, "variant": "treatment" if unit % 2 else "control"}
                    producer.produce(topic, json.dumps(shared | own), partition=trial % PARTITIONS)
            producer.flush()
            acknowledged[name] = time.time()
        rate = sent.value / (time.monotonic() - started)
        eventually(lambda: acknowledged.keys() <= self._arrivals().keys())
        background.kill()
        arrived = self._arrivals()
        return [arrived[name] - at for name, at in acknowledged.items()], rate

    def close(self) -> None:
        for each in (self._flags, *self._receivers.values()):
            each.close()

    def _arrivals(self) -> dict[str, float]:
        messages = [(json.loads(body), at) for at, _, body in reversed(self._flags.requests)]
        return {each["data"]["experiment"]: at for each, at in messages if each["type"] == "flag.switch_off"}


def _keep_producing(kafka: str, topic: str, records: list[tuple[bytes, bytes]], rate: int, sent: Synchronized) -> None:
    producer, stream = Producer({"bootstrap.servers": kafka, "linger.ms": 20}), cycle(records)
    start = time.monotonic()
    while True:
        due = min(20_000, int((time.monotonic() - start) * rate) - sent.value)
        for unit, record in islice(stream, due):
            producer.produce(topic, record, unit)
        sent.value += due
        producer.poll(0)
        time.sleep(0.005)
