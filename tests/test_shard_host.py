"""A worker's shards on a real Redis, fed by hand."""

import pytest
from redis.asyncio import Redis

from monitor.fold import Fold
from monitor.layout import Layout
from monitor.plan_file import parse_plan
from streams.board import Board
from streams.frames import FORMAT, Frame, encode_frame
from streams.installation import install
from streams.shard_host import ShardHost
from tests.helpers import T0, exposure, frames_of, plan, rows_of

LAYOUT = Layout(parse_plan(plan()))


@pytest.fixture
async def site(deployment):
    async with Redis.from_url(deployment.redis_url) as redis:
        yield await install(redis, deployment.kafka, deployment.name, shards=1)


async def started(site):
    async def refresh():
        pass

    host = ShardHost(site, lambda: LAYOUT, refresh, {0}, checkpoint_interval=30)
    await host.on_frame(0, 0, encode_frame(Frame(FORMAT, site.id, {}, [], {})))
    return host


async def published(site):
    await (board := Board(site, lambda: LAYOUT)).refresh()
    return board


async def test_topics_that_are_all_missing_are_named_and_a_blank_frame_hides_none(site):
    host = await started(site)
    await host.fold_own([Frame(FORMAT, site.id, {"typo": 0}, [], {})])
    await host.on_frame(0, 1, encode_frame(Frame(FORMAT, site.id, {}, [], {})))
    assert host._running[0].is_due
    await host.hand_over()
    assert (await published(site)).freshness.detail == "the topic typo does not exist"


async def test_half_of_a_frame_reaches_no_checkpoint(site, monkeypatch):
    def refuse(*_):
        raise OSError("no memory")

    host, rows = await started(site), rows_of([exposure(unit, "control", T0) for unit in "abc"])
    running = host._running[0]  # as a round of checkpoints holds it while it stores another shard's
    with monkeypatch.context() as patch:
        patch.setattr(Fold, "add", refuse)
        with pytest.raises(OSError, match="no memory"):
            await host.fold_own(frames_of(rows, T0))
    await running.checkpoint(host._changing)

    host = await started(site)
    await host.fold_own(frames_of(rows, T0))
    await host.hand_over()
    assert (await published(site)).tally.units.sum() == 3
