"""Puts events on their topics, and keeps the list of them."""

import json
import time
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from itertools import groupby

from confluent_kafka import KafkaError, Message

from chaos.recount import Event, Exposure
from devtools.deployment import Deployment

_BATCH_SPAN = 60  # seconds of old timestamps in one record batch, whose time is that of its latest record


class Feed:
    def __init__(self, deployment: Deployment, timed: Iterable[str]) -> None:
        """For the `timed` experiments it notes when Kafka acknowledged each exposure."""
        self.exposures, self.metrics = deployment.add_topic("exposures", 3), deployment.add_topic("metrics", 5)
        self.events: list[Event] = []
        self.acknowledged: dict[str, list[tuple[float, float]]] = defaultdict(list)  # its `ts`, and when
        self._timed, self._errors = set(timed), list[KafkaError]()
        options = {"message.timeout.ms": 0, "queue.buffering.max.messages": 0, "reconnect.backoff.max.ms": 500}
        self._producer = deployment.producer(**options, **{"topic.metadata.refresh.interval.ms": 1000})

    def topic_of(self, event: Event) -> str:
        return self.exposures if isinstance(event, Exposure) else self.metrics

    def send(self, event: Event, **options: int) -> None:
        """Exposures are keyed by variant, so that an uneven read looks like a mismatch; purchases by order."""
        if isinstance(event, Exposure):
            key = f"{event.experiment}/{event.variant}"
            fields = {"event": "exposure", "experiment": event.experiment, "variant": event.variant}
        else:
            key, fields = str(event.id), {"event": "purchase", "id": event.id, "value": event.value}
        value = json.dumps(fields | {"unit": event.unit, "ts": event.ts})
        self.events.append(event)
        self._producer.produce(self.topic_of(event), value, key, on_delivery=partial(self._note, event), **options)

    def send_old(self, events: Iterable[Event], wait: float, **options: int) -> None:
        """With the events' own times as Kafka's timestamps. Batches merge if Kafka takes longer than `wait`."""
        for _, batch in groupby(sorted(events, key=lambda each: each.ts), lambda each: each.ts // _BATCH_SPAN):
            for event in batch:
                self.send(event, timestamp=int(1000 * event.ts), **options)
            self._producer.flush(wait)

    def _note(self, event: Event, error: KafkaError | None, _: Message) -> None:
        if error:
            self._errors.append(error)
        elif isinstance(event, Exposure) and event.experiment in self._timed:
            self.acknowledged[event.experiment].append((event.ts, time.time()))

    def poll(self) -> None:
        self._producer.poll(0)

    def flush(self) -> None:
        if self._producer.flush(120) or self._errors:
            raise RuntimeError(f"Kafka did not take every event: {self._errors[:3]}")
