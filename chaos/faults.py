"""The faults. Each does its damage, undoes it, and notes what the checks need to know."""

import random
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from confluent_kafka.admin import NewPartitions

from chaos.world import PATIENCE, World
from devtools.deployment import eventually

_FEWEST_WORKERS, _MOST_WORKERS = 2, 4


@dataclass
class Injection:
    fault: str
    delay: float  # seconds from the start of its episode
    rng: random.Random
    beside: str | None = None  # the fault that it overlaps
    blind: tuple[float, float] | None = None  # when no event could have been counted
    takeover: float | None = None  # seconds from a worker's end until its shards were judged again
    recovery: float | None = None  # seconds from the end of its episode until new events were judged


def _kill(world: World, it: Injection, pid: int | None = None) -> None:
    if victim := world.fleet.pick(it.rng, pid):
        victim.kill()
        it.takeover = world.await_judging(time.time())


def _kill_leader(world: World, it: Injection) -> None:
    _kill(world, it, eventually(world.probe.leader, PATIENCE))


def _freeze(world: World, it: Injection) -> None:
    """Until its shards have moved, so it wakes believing that it still owns them, and perhaps that it leads."""
    if victim := world.fleet.pick(it.rng, world.probe.leader() if it.rng.random() < 0.5 else None):
        victim.process.send_signal(signal.SIGSTOP)
        try:
            it.takeover = world.await_judging(time.time())
            time.sleep(it.rng.uniform(0, 2))
        finally:
            victim.process.send_signal(signal.SIGCONT)
            world.fleet.spare(victim)


def _join(world: World, it: Injection) -> None:
    if len(world.fleet.workers) >= _MOST_WORKERS:
        _leave(world, it)
    world.fleet.add()
    eventually(world.probe.has_every_worker_joined, PATIENCE, lambda: "a new worker did not join")


def _leave(world: World, it: Injection) -> None:
    if victim := world.fleet.pick(it.rng):
        world.fleet.dismiss(victim)
    if len(world.fleet.workers) < _FEWEST_WORKERS:
        world.fleet.add()


def _stay_blind(it: Injection, shortest: float, longest: float) -> None:
    began = time.time()
    time.sleep(it.rng.uniform(shortest, longest))
    it.blind = (began, time.time())


def _restart_broker(world: World, it: Injection) -> None:
    world.kafka.stop(it.rng.choice([signal.SIGTERM, signal.SIGKILL]))
    _stay_blind(it, 0, 10)
    world.kafka.start()


def _freeze_broker(world: World, it: Injection) -> None:
    """Fetches hang, at times for longer than their timeout."""
    world.kafka.process.send_signal(signal.SIGSTOP)
    _stay_blind(it, 3, 20)
    world.kafka.process.send_signal(signal.SIGCONT)


def _restart_redis(world: World, it: Injection) -> None:
    world.redis.stop(signal.SIGTERM)
    _stay_blind(it, 0, 4)
    world.redis.start()


def _crash_redis(world: World, it: Injection) -> None:
    world.redis.client.save()
    time.sleep(it.rng.uniform(0.5, 4))
    world.redis.stop(signal.SIGKILL)
    _stay_blind(it, 0, 2)
    world.redis.start()


def _freeze_redis(world: World, it: Injection) -> None:
    world.redis.process.send_signal(signal.SIGSTOP)
    _stay_blind(it, 3, 14)
    world.redis.process.send_signal(signal.SIGCONT)


def _fill_redis(world: World, it: Injection) -> None:
    """Half of the time just at the limit, where some writes fail and others do not."""
    redis = world.redis.client
    if it.rng.random() < 0.5:
        redis.config_set("maxmemory", redis.info("memory")["used_memory"])
        time.sleep(it.rng.uniform(3, 8))
    else:
        redis.config_set("maxmemory", 1)
        _stay_blind(it, 6, 16)
    redis.config_set("maxmemory", 0)


def _wipe_redis(world: World, it: Injection) -> None:
    """Once nothing is on its way, since the deliveries that are owed would be lost with it."""
    flags = world.hook.flags
    eventually(lambda: not any(flags[name].on for name in world.load.harming), PATIENCE, lambda: "harm goes on")
    time.sleep(1)
    eventually(world.probe.is_outbox_empty, PATIENCE, lambda: "the outbox does not drain")
    world.redis.client.flushall()
    world.await_judging(time.time())
    live = {name: each for name, each in world.get("status")["experiments"].items() if each["state"] != "aborted"}

    def is_held(name: str) -> bool:
        return "recovered" in world.get(f"experiments/{name}")["ramp"]["holds"]

    eventually(lambda: all(map(is_held, live)), PATIENCE, lambda: "the loss of Redis did not hold every experiment")
    world.await_calm()
    for name in live:
        world.fleet.sound()[0].request("POST", f"/api/v1/experiments/{name}/resume", {"cause": "recovered"})


def _add_partitions(world: World, it: Injection) -> None:
    admin, topic = world.deployment.admin, it.rng.choice([world.feed.exposures, world.feed.metrics])
    count = len(admin.list_topics(topic, timeout=60).topics[topic].partitions) + it.rng.randint(1, 2)
    admin.create_partitions([NewPartitions(topic, count)])[topic].result()
    time.sleep(2)  # until the producer uses them


def _backlog(world: World, it: Injection, topic: str) -> None:
    world.load.withhold(topic)
    time.sleep(it.rng.uniform(1, 6))
    world.load.release_backlog(topic)


class Fault(NamedTuple):
    inject: Callable[[World, Injection], None]
    target: str  # two faults on one target cannot overlap, unless that is the workers


FAULTS = {
    "kill-worker": Fault(_kill, "workers"),
    "kill-leader": Fault(_kill_leader, "workers"),
    "freeze-worker": Fault(_freeze, "workers"),
    "worker-joins": Fault(_join, "workers"),
    "worker-leaves": Fault(_leave, "workers"),
    "broker-restart": Fault(_restart_broker, "kafka"),
    "broker-frozen": Fault(_freeze_broker, "kafka"),
    "redis-restart": Fault(_restart_redis, "redis"),
    "redis-crash": Fault(_crash_redis, "redis"),
    "redis-frozen": Fault(_freeze_redis, "redis"),
    "redis-full": Fault(_fill_redis, "redis"),
    "add-partitions": Fault(_add_partitions, "kafka"),
    "backlog-exposures": Fault(lambda world, it: _backlog(world, it, world.feed.exposures), "events"),
    "backlog-metrics": Fault(lambda world, it: _backlog(world, it, world.feed.metrics), "events"),
    "redis-wipe": Fault(_wipe_redis, "everything"),
}
USUAL = [name for name, fault in FAULTS.items() if fault.target != "everything"]


def _may_overlap(first: str, second: str) -> bool:
    targets = {FAULTS[first].target, FAULTS[second].target}
    return "everything" not in targets and (len(targets) == 2 or targets == {"workers"})


def schedule(seed: int, count: int, kinds: list[str]) -> list[list[Injection]]:
    """Episodes of one fault or two, with every kind about equally often."""
    rng, episodes = random.Random(f"{seed} schedule"), list[list[Injection]]()
    deck = [name for _ in range(0, count, len(kinds)) for name in rng.sample(kinds, len(kinds))]
    for number, name in enumerate(deck[:count]):
        it = Injection(name, rng.uniform(0, 1.5), random.Random(f"{seed} {number}"))
        if episodes and len(last := episodes[-1]) == 1 and _may_overlap(last[0].fault, name) and rng.random() < 0.3:
            it.delay, it.beside, last[0].beside = last[0].delay + rng.uniform(0, 2), last[0].fault, name
            last.append(it)
        else:
            episodes.append([it])
    return episodes


def is_fair_takeover(it: Injection) -> bool:
    """Whether nothing else stood in its way."""
    return it.takeover is not None and (it.beside is None or FAULTS[it.beside].target == "events")
