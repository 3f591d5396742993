"""Faust on a real broker, stalled or cut off from its group."""

import asyncio
import threading
from collections import Counter
from contextlib import suppress

import pytest
from aiokafka import TopicPartition
from aiokafka.errors import KafkaConnectionError

from streams import faust_app, frame_feed, stalls
from streams.broker import open_producer
from streams.frame_feed import FrameFeed
from streams.installation import Installation
from streams.runtime import ServiceError
from streams.stalls import STALL_SECONDS, Stalls
from tests.waiting import until


class Rig:
    """A feed for two shards, each of which is sent a frame whenever the test waits."""

    def __init__(self, site, producer):
        self.site, self.producer, self.owned, self.frames = site, producer, set(), Counter()
        self.may_fold = asyncio.Event()
        self.may_fold.set()
        self.feed = FrameFeed(site, self.owned, self.on_frame)
        self.running = asyncio.create_task(self.feed.run())

    async def on_frame(self, shard, offset, value):
        await self.may_fold.wait()
        self.frames[shard] += 1

    async def send(self):
        for shard in (0, 1):
            await self.producer.send_and_wait(self.site.frames_topic, b"frame", partition=shard)

    async def until_flowing(self):
        self.frames.clear()
        await until(lambda: len(self.frames) == 2 or self.running.done(), self.send)
        assert not self.running.done(), self.running.exception()

    def stall(self, shard):
        """As Faust does when it forgets to resume a partition."""
        self.feed.member.app.consumer.pause_partitions([TopicPartition(self.site.frames_topic, shard)])


@pytest.fixture
async def rig(deployment, monkeypatch):
    monkeypatch.setattr(frame_feed, "CHECK_INTERVAL", 0.2)
    deployment.add_topic("frames", 2)
    async with open_producer(deployment.kafka) as producer:
        rig = Rig(Installation(None, deployment.kafka, deployment.name, "id", 2), producer)
        await rig.until_flowing()
        yield rig
        rig.running.cancel()
        with suppress(asyncio.CancelledError, ServiceError):
            await rig.running
        await rig.feed.leave()


def test_only_silence_after_the_end_has_moved_is_a_stall():
    watch = Stalls()
    assert [watch.observe({0: 5, 1: 5}, STALL_SECONDS) for _ in range(3)] == [[], [], []]
    assert watch.observe({0: 6, 1: 6}, STALL_SECONDS) == []
    assert watch.observe({0: 6}, STALL_SECONDS / 2) == []
    assert watch.observe({0: 6, 1: 7}, STALL_SECONDS / 2) == [0]


async def test_a_stalled_partition_is_healed_until_that_no_longer_helps(rig, monkeypatch):
    monkeypatch.setattr(stalls, "STALL_SECONDS", 2)
    monkeypatch.setattr(frame_feed, "MOST_REPLACEMENTS", 1)
    first = rig.feed.member
    rig.stall(1)
    await until(lambda: rig.feed.member is not first, rig.send)
    await rig.until_flowing()
    assert (rig.feed.stalls, rig.owned) == (1, {0, 1})

    rig.stall(0)
    await until(rig.running.done, rig.send)
    with pytest.raises(ServiceError, match=r"no frames to the shards \[0.*has not helped"):
        rig.running.result()


async def test_a_consumer_that_hangs_for_good_ends_the_worker(rig, monkeypatch):
    monkeypatch.setattr(stalls, "STALL_SECONDS", 0.5)
    monkeypatch.setattr(frame_feed, "LEAVE_TIMEOUT", 0.5)
    monkeypatch.setattr(faust_app, "SESSION_TIMEOUT", 600)  # a slow machine must not make this a lapse instead
    consumer, released = rig.feed.member.app.consumer._thread, threading.Event()
    consumer.thread_loop.call_soon_threadsafe(released.wait)
    try:
        await until(rig.running.done, rig.send)
        with pytest.raises(ServiceError, match="does not stop"):
            rig.running.result()
    finally:
        released.set()
    await until(lambda: not consumer._thread.is_alive())


async def test_a_slow_frame_is_no_stall_and_few_frames_wait_behind_it(rig, monkeypatch):
    monkeypatch.setattr(stalls, "STALL_SECONDS", 0.5)
    rig.may_fold.clear()
    for _ in range(3 * faust_app.BUFFERED_FRAMES):
        await rig.send()
        await asyncio.sleep(0.04)
    buffers = rig.feed.member.app.flow_control._queues
    await until(lambda: any(each.full() for each in buffers))
    assert (rig.feed.stalls, sum(each.qsize() for each in buffers)) == (0, faust_app.BUFFERED_FRAMES)
    monkeypatch.undo()
    rig.may_fold.set()
    await rig.feed.catch_up()
    assert sum(rig.frames.values()) >= 6 * faust_app.BUFFERED_FRAMES


async def test_a_worker_without_heartbeats_folds_nothing_and_gives_its_shards_up(rig, monkeypatch):
    async def fail(_):
        raise KafkaConnectionError

    with monkeypatch.context() as cut_off:
        cut_off.setattr(faust_app, "SESSION_TIMEOUT", 1)
        cut_off.setattr(frame_feed, "_LAPSE", 1)
        cut_off.setattr(rig.feed.member.app.consumer._thread._consumer._coordinator, "_send_req", fail)
        await until(lambda: not rig.owned)
        rig.frames.clear()
        for _ in range(10):
            await rig.send()
            await asyncio.sleep(0.05)
        assert not rig.frames
    await rig.until_flowing()
    await until(lambda: rig.owned == {0, 1})
