"""Users who visit in real time, get their variants from flags, and send their events to Kafka."""

import json
import random
import threading
import time

from tests.helpers import event, exposure

# Short enough to climb a ramp within a test.
QUICK = """
lateness: 1s
metrics:
  conversion: {kind: conversion, event: purchase}
"""


def splits(*percents):
    return ", ".join(f"{{split: {{control: {100 - each}, treatment: {each}}}}}" for each in percents)


class Crowd:
    """Each experiment has users of its own, a fifth of whom return.

    `assign(experiment, user)` gives a variant or None. `rates` has the conversion rates that are not 50%, by
    (experiment, variant).
    """

    def __init__(self, deployment, topic, experiments, assign, rates=(), visits_per_second=200):
        self.events, self.rates, self.experiments = [], dict(rates), list(experiments)
        self._producer, self._topic, self._assign = deployment.producer(), topic, assign
        self._visits_per_tick, self._stopping = visits_per_second // 10, threading.Event()
        self._thread = threading.Thread(target=self._visit)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()
        self._producer.flush(30)

    def _visit(self):
        rng, visits = random.Random(1), 0
        while not self._stopping.wait(0.1):
            for visit in range(visits, visits := visits + self._visits_per_tick):
                for name in list(self.experiments):
                    user = f"{name}-{rng.randrange(visit + 1) if rng.random() < 0.2 else visit}"
                    buys_at, now = rng.random(), round(time.time(), 6)
                    if variant := self._assign(name, user):
                        self._send(exposure(user, variant, now, name))
                        if buys_at < self.rates.get((name, variant), 0.5):
                            self._send(event("purchase", user, now, value=1))
            self._producer.poll(0)

    def _send(self, message):
        self.events.append(message)
        self._producer.produce(self._topic, json.dumps(message).encode(), message["unit"].encode())


def said(status, name):
    return [(each["action"], each["cause"]) for each in status["experiments"][name]["decisions"]]
