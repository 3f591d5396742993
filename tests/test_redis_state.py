"""What keeps workers from overwriting each other, on a real Redis; and when data counts as fresh."""

import asyncio
import uuid
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from redis.asyncio import Redis
from redis.exceptions import OutOfMemoryError

from devtools.servers import start_redis, temporary
from monitor.evidence import Freshness
from monitor.layout import Layout
from monitor.plan_file import parse_plan
from monitor.quantities import SECOND
from monitor.rows import EventCounts
from monitor.standing import Standing
from rampguard import controls
from rampguard.leader import Leader
from streams import decision_log
from streams.decision_log import DecisionLog, Lease
from streams.frames import Position
from streams.freshness import MAX_LAG, MAX_SKEW, Watchdog, assess
from streams.installation import Installation, install
from streams.pacing import Mark, Marks
from streams.positions import Positions
from streams.runtime import ServiceError
from streams.shard_store import ShardLost, ShardStore
from tests.helpers import T0, plan
from tests.made_up import decision, progress

NOW = T0 * SECOND
RECEIVERS = """
receivers:
  flags: {kind: webhook, url: 'http://127.0.0.1/', secret_env: S, actions: [abort]}
  pager: {kind: webhook, url: 'http://127.0.0.1/', secret_env: S}
"""
HOLD, RESUME, ABORT = map(decision, ["hold", "resume", "abort"])


@pytest.fixture
async def site(redis_url):
    async with Redis.from_url(redis_url) as redis:
        site = Installation(redis, kafka="", name=f"rampguard-test-{uuid.uuid4().hex[:8]}", id="id", shards=2)
        await redis.set(site.key("installation"), b'{"format": 1, "id": "id", "shards": 2}')
        yield site
        await roll_back(site, {})


async def backup(site):
    return {key: await site.redis.dump(key) async for key in site.redis.scan_iter(site.key("*"))}


async def roll_back(site, saved):
    """As if Redis had restarted without the writes since the backup."""
    for key in await backup(site):
        await site.redis.delete(key)
    for key, value in saved.items():
        await site.redis.restore(key, 0, value)


async def claimed(site, number=0):
    store = ShardStore(site, number)
    await store.claim()
    return store


async def commit(store, manifest, kept=(), **new):
    await store.add_chunks(new.items())
    await store.commit(manifest, [*kept, *new])


async def chunks(store, names):
    return [each async for each in store.read_chunks(list(names))]


async def test_a_new_owner_gets_the_checkpoint_and_the_published_count(site):
    first, second = ShardStore(site, 0), ShardStore(site, 0)
    assert await first.claim() == (b"", 0)
    contents = {name: np.arange(1000 * size).tobytes() for size, name in enumerate("abcdefghi")}
    await commit(first, b"manifest", **contents)
    await first.add_chunks([("stray", b"of a checkpoint that was cut short")])
    await first.publish({"events": 7})
    await first.publish({"events": 9})
    assert await second.claim() == (b"manifest", 9)
    assert await chunks(second, contents) == list(contents.values())
    assert await site.redis.hlen(site.key("shard", 0, "chunks")) == len(contents)
    assert await ShardStore(site, 1).claim() == (b"", 0)


async def test_a_former_owner_can_neither_publish_nor_checkpoint(site):
    former, neighbour = await claimed(site), await claimed(site, 1)
    owner = await claimed(site)
    with pytest.raises(ShardLost):
        await former.publish({"events": 99})
    await owner.publish({"events": 5})
    await commit(owner, b"owner's", a=b"kept")
    with pytest.raises(ShardLost):
        await commit(former, b"former's", b=b"stray")

    await neighbour.publish({"events": 1})
    assert await chunks(owner, "a") == [b"kept"]
    assert await ShardStore(site, 0).claim() == (b"owner's", 5)


async def test_a_checkpoint_drops_the_chunks_that_it_does_not_name(site):
    store = await claimed(site)
    await commit(store, b"first", a=b"1", b=b"2")
    await commit(store, b"second", kept=["b"], c=b"3")
    assert await chunks(store, "bc") == [b"2", b"3"]
    with pytest.raises(ShardLost):
        await chunks(store, "a")


async def test_nothing_is_built_on_writes_that_redis_lost(site):
    store = await claimed(site)
    await store.publish({"events": 1})
    await commit(store, b"first", a=b"1")
    saved = await backup(site)
    await store.publish({"events": 2})
    await commit(store, b"second", kept=["a"], b=b"2")
    await roll_back(site, saved)

    with pytest.raises(ShardLost):
        await store.publish({"events": 3})
    with pytest.raises(ShardLost):
        await commit(store, b"third", kept=["b"], c=b"3")
    assert await chunks(store, "a") == [b"1"]
    assert await ShardStore(site, 0).claim() == (b"first", 1)


def leader(site):
    standings = defaultdict(Standing)
    return DecisionLog(site, standings, lambda: parse_plan(plan() + RECEIVERS)), standings["e"]


async def test_two_leaders_decide_once(site):
    leaders = [leader(site), leader(site)]
    proposals = [decision("abort", 0), decision("abort", 1)]
    stored = await asyncio.gather(*(log.append([each]) for (log, _), each in zip(leaders, proposals, strict=True)))
    assert sorted(stored) == [False, True]
    winner = proposals[stored.index(True)]
    for log, standing in leaders:
        assert standing.decisions == [winner]
        assert await log.undelivered() == [("flags", winner), ("pager", winner)]

    loser, _ = leaders[stored.index(False)]
    assert await loser.append([HOLD])


async def test_the_outbox_keeps_what_each_receiver_wants_until_it_is_delivered(site):
    log, _ = leader(site)
    await log.append([HOLD, RESUME])
    await log.append([ABORT])
    await log.mark_delivered("pager", ABORT)
    successor, standing = leader(site)
    assert await successor.undelivered() == [("pager", HOLD), ("pager", RESUME), ("flags", ABORT)]
    assert standing.decisions == [HOLD, RESUME, ABORT]


async def test_the_outbox_follows_owners_and_brings_a_pager_what_may_end_an_incident(site):
    receivers = """receivers:
      ours: {kind: alertmanager, url: 'http://127.0.0.1/', owners: [shop]}
      theirs: {kind: alertmanager, url: 'http://127.0.0.1/', owners: [search]}
    """
    log = DecisionLog(site, defaultdict(Standing), lambda: parse_plan(plan(extra="owner: shop") + receivers))
    complete = decision("complete")
    await log.append([HOLD, decision("warn"), complete])
    assert await log.undelivered() == [("ours", HOLD), ("ours", complete)]


async def test_refreshes_at_once_count_each_decision_once_and_skip_removed_experiments(site):
    await leader(site)[0].append([decision("abort", 1, experiment="removed"), HOLD])
    log, standing = leader(site)
    await asyncio.gather(*(log.refresh() for _ in range(5)))
    assert standing.decisions == [HOLD]
    assert await log.append([RESUME])


async def test_decisions_that_redis_lost_are_stored_again(site):
    log, standing = leader(site)
    await log.append([HOLD])
    await log.mark_delivered("pager", HOLD)
    saved = await backup(site)
    await log.append([ABORT])
    await roll_back(site, saved)

    await log.refresh()
    successor, inherited = leader(site)
    assert await successor.undelivered() == [("flags", ABORT), ("pager", ABORT)]
    assert inherited.decisions == standing.decisions == [HOLD, ABORT]


async def acquired(lease):
    async with asyncio.timeout(30):
        while not await lease.hold():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def test_the_lease_has_one_holder_until_it_is_released(site, monkeypatch):
    monkeypatch.setattr(decision_log, "LEASE_SECONDS", 600)
    first, second = Lease(site), Lease(site)
    assert [await each.hold() for each in (first, second, first)] == [True, False, True]
    await second.release()
    await asyncio.sleep(0.02)
    assert not await second.hold()
    await first.release()
    await acquired(second)
    assert not await first.hold()


async def test_a_lease_runs_out_unless_it_is_renewed(site, monkeypatch):
    monkeypatch.setattr(decision_log, "LEASE_SECONDS", 1)
    dead, successor = Lease(site), Lease(site)
    assert await dead.hold()
    await acquired(successor)
    monkeypatch.setattr(decision_log, "LEASE_SECONDS", 600)
    assert await successor.hold()
    assert await site.redis.ttl(site.key("lease")) > 500
    assert not await dead.hold()


def position(offset, **rejected):
    return Position(offset=offset, counts=EventCounts(offset, rejected))


async def test_a_position_moves_only_from_what_its_reader_last_saw(site):
    positions, sources = Positions(site), ["t/0", "t/1"]
    assert await positions.load(sources) == [None, None]
    seen = position(10, missing_ts=1, invalid_json=2)
    assert await positions.advance([("t/0", None, seen), ("t/1", None, position(20))]) == set()
    assert await positions.advance([("t/0", None, position(5))]) == {"t/0"}
    assert await positions.advance([("t/0", seen, position(11)), ("t/1", position(19), position(30))]) == {"t/1"}
    assert await positions.load(sources) == [position(11), position(20)]


@pytest.mark.parametrize("stored", [Position(), position(0), position(3, missing_ts=1, invalid_json=2)])
async def test_a_new_reader_can_go_on_from_what_it_loads(site, stored):
    await Positions(site).advance([("t/0", None, stored)])
    positions = Positions(site)
    [loaded] = await positions.load(["t/0"])
    assert loaded == stored
    assert await positions.advance([("t/0", loaded, position(9))]) == set()


async def test_a_rewind_only_goes_back_and_even_an_idle_reader_notices_it(site):
    positions = Positions(site)
    await positions.advance([("t/0", None, position(50)), ("t/1", None, position(50))])
    await positions.rewind({"t/0": position(10), "t/1": position(60), "t/2": position(10)})
    assert await positions.advance([(name, position(50), position(50)) for name in ("t/0", "t/1")]) == {"t/0"}
    assert await positions.load(["t/0", "t/1", "t/2"]) == [position(10), position(50), None]

    # The topic has been made anew since the shard's checkpoint.
    await positions.advance([("t/1", position(50), Position(70, base=50))])
    await positions.rewind({"t/1": Position(40)})
    assert await positions.load(["t/1"]) == [Position(40, base=50)]


async def test_workers_join_one_installation_and_notice_when_it_is_gone(deployment):
    async with Redis.from_url(deployment.redis_url) as redis:
        first = await install(redis, deployment.kafka, deployment.name, shards=2)
        assert await install(redis, deployment.kafka, deployment.name, shards=8) == first
        assert first.shards == 2
        await first.check_still_stored()

        deployment.forget()
        second = await install(redis, deployment.kafka, deployment.name, shards=2)
        assert second == replace(first, id=second.id)
        with pytest.raises(ServiceError, match="Redis has lost"):
            await first.check_still_stored()


@pytest.mark.parametrize(
    ("other", "state", "comparable", "detail"),
    [
        (progress(NOW - MAX_LAG, NOW - MAX_LAG + MAX_SKEW), "current", True, ""),
        (progress(NOW - 90 * SECOND), "lagging", True, "90 s old"),
        (progress(NOW - MAX_SKEW - 1, NOW), "skewed", False, "events/3 is behind"),
        (progress(0, NOW, is_past_history=False), "catching_up", False, "history"),
        (progress(NOW, missing_topics=["clicks"]), "lagging", True, "clicks does not exist"),
        (None, "lagging", False, "shard 1 has not reported"),
    ],
)
def test_the_worst_shard_sets_the_freshness(other, state, comparable, detail):
    freshness = assess([progress(NOW), other, progress(NOW)], NOW)
    assert (freshness.state, freshness.comparable) == (state, comparable)
    assert detail in freshness.detail


@pytest.mark.parametrize(
    ("looks", "stale_at"),
    [
        ([(0, "current", 0), (3600, "current", 0)], []),
        ([(1000, "lagging", 0), (1060, "lagging", 0), (1061, "lagging", 0)], [1061]),
        ([(0, "current", 0), (30, "skewed", 5), (61, "lagging", 9), (62, "current", 9), (100, "lagging", 9)], [61]),
        ([(0, "catching_up", 1), (100, "catching_up", 2), (160, "catching_up", 2), (161, "catching_up", 2)], [161]),
    ],
    ids=["quiet is not stale", "a new worker waits first", "recovery starts the wait again", "history must move"],
)
def test_the_watchdog_calls_data_stale_after_its_limit(looks, stale_at):
    watchdog = Watchdog(60 * SECOND)
    for seconds, state, events in looks:
        given = Freshness(state, "why", comparable=False)
        expected = replace(given, state="stale") if seconds in stale_at else given
        assert watchdog.check(given, events, seconds * SECOND) == expected, seconds


async def test_a_decision_that_redis_lost_outlasts_one_made_in_its_place(site):
    (first, _), (second, _) = leader(site), leader(site)
    saved = await backup(site)
    await first.append([ABORT])
    await roll_back(site, saved)
    await second.append([HOLD])
    with pytest.raises(ServiceError, match="Start again"):
        await first.refresh()
    await second.refresh()
    assert second.stored == [HOLD, ABORT]


async def test_nothing_is_owed_again_once_redis_has_lost_everything(site):
    log, _ = leader(site)
    await log.append([ABORT])
    await roll_back(site, {})
    with pytest.raises(ServiceError, match="Redis has lost"):
        await log.refresh()
    assert await backup(site) == {}


async def test_a_full_redis_still_takes_decisions_and_keeps_a_leader():
    with temporary(start_redis) as server:
        async with Redis.from_url(server.address) as redis:
            site = Installation(redis, kafka="", name="full", id="id", shards=2)
            await redis.config_set("maxmemory", 1)
            with pytest.raises(OutOfMemoryError):
                await Positions(site).advance([("t/0", None, position(1))])
            (log, _), lease = leader(site), Lease(site)
            assert [await each.hold() for each in (lease, Lease(site), lease)] == [True, False, True]
            assert await log.append([HOLD])
            await log.mark_delivered("pager", HOLD)
            assert await log.append([ABORT])
            assert await log.undelivered() == [("flags", ABORT), ("pager", ABORT)]


async def test_data_stops_being_current_between_refreshes_and_a_stalled_partition_is_named(site, monkeypatch):
    board = SimpleNamespace(freshness=Freshness(), progress=[progress(NOW)], refresh=lambda: asyncio.sleep(0))
    board.following_plan = lambda: board
    seen = controls.Controls(None, board, leader(site)[0])
    monkeypatch.setattr(controls, "wall_clock", lambda: NOW + MAX_LAG)
    assert seen.freshness == Freshness()
    monkeypatch.setattr(controls, "wall_clock", lambda: NOW + MAX_LAG + 1)
    assert seen.freshness.state == "lagging"

    long_ago = NOW - 3600 * SECOND
    marks = {"gone/0": Mark(0, long_ago, "old news"), "t/0": Mark(NOW, NOW), "t/1": Mark(0, NOW, "no leader")}
    await Marks(site).store(marks)
    board.freshness = Freshness("stale", "t/0 is behind", comparable=False)
    await seen.refresh()
    assert seen.freshness == Freshness("stale", "t/1 cannot be read (no leader)", comparable=False)


async def test_after_an_outage_a_standby_leaves_the_free_lease_to_the_leader_for_a_while(site, monkeypatch):
    async def fail_as(role):
        raise ConnectionError(role)

    async def next_role(worker):
        with pytest.raises(ConnectionError) as outage:
            await worker.run(None)
        return str(outage.value)

    monkeypatch.setattr(decision_log, "LEASE_SECONDS", 600)
    monkeypatch.setattr(Leader, "_lead", lambda *_: fail_as("leader"))
    monkeypatch.setattr(Leader, "_stand_by", lambda _: fail_as("standby"))
    seen = SimpleNamespace(board=SimpleNamespace(layout=Layout(parse_plan(plan()))), decisions=leader(site)[0])
    first, second = Leader(site, seen, None), Leader(site, seen, None)
    assert [await next_role(each) for each in (first, second)] == ["leader", "standby"]
    await site.redis.delete(site.key("lease"))
    assert [await next_role(each) for each in (second, first)] == ["standby", "leader"]

    await site.redis.delete(site.key("lease"))
    monkeypatch.setattr("rampguard.leader.DEFERENCE", 0)
    assert await next_role(second) == "leader"
