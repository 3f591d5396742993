"""Readers on real Kafka and Redis: how they keep in step, and what they make of a partition that stalls."""

import asyncio
import json
import time
import zlib
from collections import defaultdict
from types import SimpleNamespace

import pytest
from aiokafka import errors
from redis.asyncio import Redis

from monitor.layout import Layout
from monitor.plan_file import parse_plan
from monitor.quantities import SECOND
from streams import reader
from streams.broker import Broker, Fetched
from streams.dead_letters import DeadLetters
from streams.frames import Position
from streams.installation import install
from streams.pacing import Mark, Marks
from streams.positions import Positions
from streams.runtime import cancel, wall_clock
from tests.helpers import event, plan

LAYOUT = Layout(parse_plan(plan()))  # readers may lead by five minutes
HOUR = 3600


class Readers:
    """Of one topic with two partitions, which belong with different shards."""

    def __init__(self, deployment, site):
        self.deployment, self.site, self.tasks = deployment, site, []
        self.topic = deployment.add_topic("events", 2)

    def write(self, partition, ages):
        """A batch of two records for each age, in seconds."""
        producer, now = self.deployment.producer(**{"batch.num.messages": 2, "linger.ms": 10_000}), time.time()
        producer.list_topics(self.topic, timeout=30)
        for age in ages:
            for unit in "ab":
                value = json.dumps(event("purchase", unit, now - age))
                producer.produce(self.topic, value, partition=partition, timestamp=int(1000 * (now - age)))
        assert not producer.flush(60)

    def start(self, *partitions, more_topics=()):
        owned = {(zlib.crc32(self.topic.encode()) + number) % 2 for number in partitions}
        host = SimpleNamespace(runs_all=True, fold_own=lambda _: asyncio.sleep(0))  # only positions matter here
        one = reader.Reader(self.site, [self.topic, *more_topics], lambda: LAYOUT, owned, DeadLetters(self.site), host)
        self.tasks.append(asyncio.create_task(one.run()))
        return self.tasks[-1]

    async def positions(self):
        return [each or Position() for each in await Positions(self.site).load([f"{self.topic}/{n}" for n in (0, 1)])]

    async def problems(self):
        return await Marks(self.site).problems(wall_clock())

    async def until(self, probe):
        async with asyncio.timeout(60):
            while not (found := await probe()):
                for task in self.tasks:
                    assert task.cancelled() or not task.done(), task.exception()
                await asyncio.sleep(0.02)
        return found

    async def reach(self, *offsets):
        async def are_there():
            return all(each.offset >= offset for each, offset in zip(await self.positions(), offsets, strict=True))

        await self.until(are_there)

    async def rest_at(self, *offsets):
        await self.reach(*offsets)
        await asyncio.sleep(0.7)
        assert tuple(each.offset for each in await self.positions()) == offsets


@pytest.fixture
async def readers(deployment):
    async with Redis.from_url(deployment.redis_url) as redis:
        readers = Readers(deployment, await install(redis, deployment.kafka, deployment.name, shards=2))
        yield readers
        await cancel(*readers.tasks)


@pytest.fixture
def tampering(monkeypatch):
    """By partition, what happens to its answers on their way from the broker."""
    changes, fetch = defaultdict(lambda: lambda fetched: fetched), Broker.fetch

    async def tampered(self, offsets, wait):
        return {each: changes[each[1]](fetched) for each, fetched in (await fetch(self, offsets, wait)).items()}

    monkeypatch.setattr(Broker, "fetch", tampered)
    return changes


async def test_a_reader_waits_for_a_partition_that_nobody_reads_until_somebody_does(readers):
    readers.write(0, [6 * HOUR, 6 * HOUR - 200])
    readers.write(1, [6 * HOUR, 6 * HOUR - 200, 3 * HOUR, 0])
    readers.start(1)
    await readers.rest_at(0, 0)
    readers.start(0)
    await readers.reach(4, 8)


async def test_a_reader_leads_a_dead_one_by_minutes_and_goes_on_with_its_successor(readers):
    dying = readers.start(0)
    survivor = readers.start(1)
    readers.write(0, [0])
    await readers.reach(2, 0)
    await cancel(dying)
    readers.write(1, [0])
    await readers.reach(2, 2)  # live events do not wait for it

    await cancel(survivor)
    await Marks(readers.site).store({f"{readers.topic}/0": Mark(wall_clock() - 6 * HOUR * SECOND, 0)})
    readers.write(1, [6 * HOUR - 100, 6 * HOUR - 200, 3 * HOUR, 2 * HOUR, 0])
    readers.start(1)
    await readers.rest_at(2, 6)
    readers.start(0)
    await readers.reach(2, 12)


async def test_wrong_clocks_and_a_missing_topic_stop_nobody(readers):
    readers.write(0, [HOUR, -3000, -3000, -3000, 10 * 365 * 24 * HOUR, HOUR / 2])
    readers.write(1, [-3000, 2 * HOUR, 20 * 365 * 24 * HOUR, -3000])
    for partition in (0, 1):
        readers.start(partition, more_topics=[f"{readers.topic}-typo"])
    await readers.reach(12, 8)


@pytest.mark.parametrize(
    ("stall", "words"),
    [
        (lambda _: Fetched(errors.LeaderNotAvailableError()), "LeaderNotAvailable"),
        (lambda _: Fetched(errors.RequestTimedOutError()), "RequestTimedOut"),
        (lambda fetched: fetched._replace(data=b""), "gives none"),
    ],
    ids=["leaderless", "timed out", "empty"],
)
async def test_a_stalled_partition_is_named_and_waited_for_and_read_once_it_heals(
    readers, tampering, monkeypatch, stall, words
):
    monkeypatch.setattr(reader, "STALL_PATIENCE", SECOND // 5)
    for partition in (0, 1):
        readers.write(partition, [2 * HOUR, HOUR, 0])
    tampering[0] = stall
    readers.start(0, 1)
    [(source, problem)] = (await readers.until(readers.problems)).items()
    assert source == f"{readers.topic}/0"
    assert words in problem
    await readers.rest_at(0, 0)

    del tampering[0]
    await readers.reach(6, 6)

    async def is_forgotten():
        return not await readers.problems()

    await readers.until(is_forgotten)


@pytest.mark.parametrize(("marker", "heals"), [(3, True), (3, False), (5, False)], ids=["mended", "middle", "last"])
async def test_a_corrupt_batch_is_fetched_again_and_in_the_end_skipped_alone(
    readers, tampering, monkeypatch, marker, heals
):
    producer = readers.deployment.producer(**{"linger.ms": 10_000})
    producer.list_topics(readers.topic, timeout=30)
    for number in range(6):
        for _ in range(2):
            producer.produce(readers.topic, json.dumps(event("purchase", f"batch-{number}", 1)), partition=0)
        assert not producer.flush(60)
    tampering[0] = lambda fetched: fetched._replace(data=fetched.data.replace(b"batch-%d" % marker, b"botched"))
    monkeypatch.setattr(reader, "DAMAGE_PATIENCE", HOUR * SECOND)
    readers.start(0, 1)
    await readers.reach(2 * marker, 0)
    assert "bad checksum" in (await readers.until(readers.problems))[f"{readers.topic}/0"]

    if heals:
        del tampering[0]
    else:
        monkeypatch.setattr(reader, "DAMAGE_PATIENCE", 0)
    await readers.reach(12, 0)
    position, _ = await readers.positions()
    assert (position.counts.read, position.lost) == ((12, 0) if heals else (10, 2))
