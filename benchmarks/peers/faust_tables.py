"""Faust, one event at a time: units in a table, and the arms' sums recounted from it after a recovery."""

import gc
import sys

import aiokafka
import faust
import orjson

from benchmarks.peers.unit_fold import arms, fold, report


class ReadCommitted(aiokafka.AIOKafkaConsumer):
    """Faust's only setting for this also turns on its own transactions, which would slow it."""

    def __init__(self, *topics: str, **options: object) -> None:
        super().__init__(*topics, **options | {"isolation_level": "read_committed"})


kafka, _, name, _ = sys.argv[1:]
app = faust.App(
    name,
    broker=f"kafka://{kafka}",
    web_enabled=False,
    topic_disable_leader=True,
    broker_max_poll_records=4096,
    producer_linger=0.1,
    producer_max_batch_size=256 * 1024,
)
source, reports = (app.topic(f"{name}-{suffix}", value_serializer="raw") for suffix in ("events", "sums"))
units = app.Table("units", partitions=6)
events = 0


@app.agent(source)
async def count(stream: faust.Stream) -> None:
    global events
    async for record in stream:
        event = orjson.loads(record)
        enrolments = units.get(event["unit"]) or {}
        if fold(event, enrolments):
            units[event["unit"]] = enrolments
        events += 1


@units.on_recover
async def recount() -> None:
    arms.clear()
    for enrolments in units.values():
        for experiment, (variant, *totals) in enrolments.items():
            own = [1, totals[0] > 0, *(total**power for total in totals for power in (1, 2, 3))]
            arms[experiment][variant] = [sum(pair) for pair in zip(arms[experiment][variant], own, strict=True)]


@app.timer(1.0)
async def publish() -> None:
    await reports.send(value=orjson.dumps(report("worker", events)))


if __name__ == "__main__":
    aiokafka.AIOKafkaConsumer = ReadCommitted
    gc.freeze()
    gc.set_threshold(100_000)
    sys.argv[1:] = ["--loop=uvloop", "worker"]
    app.main()
