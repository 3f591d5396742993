"""Quix Streams: units in its RocksDB state, and the arms' increments sent on at each checkpoint."""

import gc
import sys
import uuid

import orjson
from quixstreams import Application, State
from quixstreams.sinks import BaseSink

from benchmarks.peers.unit_fold import arms, fold, report


class Increments(BaseSink):
    """A sink is flushed before offsets are committed, so a crash loses no increment."""

    def __init__(self, app: Application, topic: str) -> None:
        super().__init__()
        self._producer, self._topic, self._events = app.get_producer(), topic, 0

    def add(self, *_, **__) -> None:
        self._events += 1

    def flush(self) -> None:
        if self._events:
            self._producer.produce(self._topic, orjson.dumps(report(uuid.uuid4().hex, self._events)))
            self._producer.flush()
            arms.clear()
            self._events = 0


def update(event: dict, state: State) -> None:
    enrolments = state.get("enrolments") or {}
    if fold(event, enrolments):
        state.set("enrolments", enrolments)


if __name__ == "__main__":
    kafka, _, name, seconds = sys.argv[1:]
    app = Application(kafka, consumer_group=name, auto_offset_reset="earliest", commit_interval=float(seconds))
    events = app.dataframe(app.topic(f"{name}-events", value_deserializer="json"))
    events.update(update, stateful=True).sink(Increments(app, f"{name}-sums"))
    gc.freeze()
    gc.set_threshold(100_000)
    app.run()
