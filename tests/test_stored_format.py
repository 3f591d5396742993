"""Every key that a worker left in Redis, and a frame, from each format that has been released.

`python -m tests.test_stored_format` writes the present format's file, on the servers of `make services`.
"""

import os
import tempfile
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import msgspec
import pytest
from redis.asyncio import Redis

from devtools.deployment import Deployment
from devtools.receiver import SECRET, Receiver
from monitor.census import take_census
from monitor.fold import Fold
from monitor.layout import Layout
from monitor.plan_file import parse_plan
from monitor.standing import Standing
from streams.board import Board
from streams.decision_log import DecisionLog
from streams.frames import FORMAT, decode_frame, encode_frame
from streams.installation import install
from streams.pacing import Marks
from streams.positions import Positions
from streams.shard_store import ShardStore
from tests.helpers import ARMS, EVEN, T0, frames_of, messages, selected
from tests.recount import assert_levels, enrolled
from tests.shop import KINDS, shoppers
from tests.test_snapshot import PLAN, Stored, between

TEXT = PLAN.replace("experiments:\n", f"experiments:\n  stopped: {{ramp: [{EVEN}]}}\n")
EVENTS = shoppers(120, seed=5)
CHECKPOINTED, FRAMED = between(-100, 60, EVENTS), between(60, 10**6, EVENTS)


def path_of(number):
    return Path(__file__).with_name(f"format-{number}.zip")


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
async def test_what_was_stored_opens_whole(deployment, receiver, number):
    with ZipFile(path_of(number)) as archive:
        keys, frame = msgspec.msgpack.decode(archive.read("redis.msgpack")), archive.read("frame.msgpack")
    for command, key, *arguments in keys:
        deployment.redis.execute_command(command, f"{{{deployment.name}}}:{key}", *arguments)

    async with Redis.from_url(deployment.redis_url) as redis:
        site, plan = await install(redis, deployment.kafka, deployment.name, 4), parse_plan(TEXT + receiver.in_plan())
        await (log := DecisionLog(site, defaultdict(Standing), lambda: plan)).refresh()
        assert [each.cause for each in log.standings["stopped"].aborts] == ["manual"]
        assert [each.cause for each in log.standings["e"].holds.values()] == ["manual"]
        assert sorted(each.action for _, each in await log.undelivered()) == ["abort", "hold"]

        layout = Layout(plan, log.standings)
        await (board := Board(site, lambda: layout)).refresh()
        positions = await Positions(site).load(list(await Marks(site).load()))
        assert (site.shards, board.events.read) == (1, len(CHECKPOINTED))
        assert sum(each.counts.read for each in positions) == len(CHECKPOINTED)

        stored, store = Stored(TEXT), ShardStore(site, 0)
        stored.shard, _ = await stored.checkpointer.restore(layout, (await store.claim())[0], store.read_chunks)
    assert_levels(stored.experiment(), KINDS, enrolled(CHECKPOINTED, "e", ARMS))

    assert stored.shard.apply(decode_frame(frame)) == {}
    stored.add([each for each in EVENTS if "variant" not in each])  # as repeats, so their ids must have been kept
    assert_levels(stored.experiment(), KINDS, enrolled(EVENTS, "e", ARMS))
    browsers = {each.label: sum(each.units) for each in take_census(stored.fold, [1], T0)[1] if each.segment}
    assert browsers == Counter(each["browser"] for each in EVENTS if "browser" in each)


def commands_that_rebuild(deployment):
    redis, prefix = deployment.redis, f"{{{deployment.name}}}:"
    ways = {
        b"string": lambda key: ["SET", redis.get(key)],
        b"list": lambda key: ["RPUSH", *redis.lrange(key, 0, -1)],
        b"set": lambda key: ["SADD", *redis.smembers(key)],
        b"hash": lambda key: ["HSET", *(part for pair in redis.hgetall(key).items() for part in pair)],
    }
    for key in sorted(key for key in redis.keys(f"{prefix}*") if redis.ttl(key) == -1):
        command, *arguments = ways[redis.type(key)](key)
        yield [command, key.decode().removeprefix(prefix), *arguments]


def write_present_format(deployment, receiver):
    topic = deployment.add_topic("events", 2)
    deployment.environment = {"RAMPGUARD_SHARDS": "1", "HOOK_SECRET": SECRET}
    receiver.answering.clear()
    deployment.produce(messages(CHECKPOINTED, topic, topic))
    worker = deployment.serve(TEXT + receiver.in_plan())
    worker.status_after(len(CHECKPOINTED))
    worker.post("/api/v1/experiments/stopped/abort", {})
    worker.post("/api/v1/experiments/e/hold", {})
    worker.stop()
    fold = Fold(Layout(parse_plan(TEXT)))
    [frame] = frames_of(selected(fold, FRAMED), T0 + 120, labels=fold.segments.labels())
    with ZipFile(path_of(FORMAT), "x", ZIP_DEFLATED) as archive:
        archive.writestr("redis.msgpack", msgspec.msgpack.encode(list(commands_that_rebuild(deployment))))
        archive.writestr("frame.msgpack", encode_frame(frame))


if __name__ == "__main__":
    servers = os.environ["RAMPGUARD_KAFKA"], os.environ["RAMPGUARD_REDIS"]
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Deployment(*servers, Path(folder))) as own,
        closing(Receiver()) as hook,
    ):
        write_present_format(own, hook)
