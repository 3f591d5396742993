"""A worker from its start to its end: probes, signals and the drain."""

import asyncio
import json
import signal
import socket
from contextlib import closing

from devtools.deployment import Deployment, eventually
from devtools.servers import start_redis, temporary
from rampguard.health import STUCK_AFTER, Health
from tests.helpers import ARMS, messages, plan, visitors
from tests.waiting import end_offset


def probes(worker):
    try:
        answers = [worker.request("GET", path, token=None) for path in ("/healthz", "/readyz")]
    except OSError:
        return None
    assert all(status == (200 if body == {"status": "ok"} else 503) for status, body in answers)
    return [body["status"] for _, body in answers]


async def test_a_job_is_stuck_only_if_it_sleeps_while_the_servers_answer():
    health, work = Health(), asyncio.Queue()
    health.phase = "ok"

    async def job():
        while await work.get():
            pass

    async def after(seconds, redis=True, kafka=True):
        await asyncio.sleep(0)
        health.observe(seconds, redis, kafka)
        return health.liveness(), health.readiness()

    running = asyncio.create_task(health.pulses["job"].follow(job()))
    assert await after(STUCK_AFTER, redis=False) == ("ok", "redis_unusable")
    assert await after(STUCK_AFTER, kafka=False) == ("ok", "ok")
    assert await after(STUCK_AFTER) == ("stuck", "stuck")
    work.put_nowait(True)
    assert await after(1) == ("ok", "ok")
    running.cancel()
    assert await after(STUCK_AFTER) == ("ok", "ok")
    assert running.cancelled()


def test_a_starting_worker_is_alive_and_unready_and_stops_cleanly(deployment):
    deployment.add_topic("events", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        deployment.environment["RAMPGUARD_REDIS"] = f"redis://127.0.0.1:{silent.getsockname()[1]}"
        worker = deployment.serve(plan())
        assert eventually(lambda: probes(worker), explain=worker.log) == ["ok", "starting"]
        assert worker.request("GET", "/api/v1/status") == (503, {"error": "this worker is starting"})
        worker.process.send_signal(signal.SIGHUP)
        assert worker.stop() == 0


def test_a_drain_checkpoints_all_that_was_read_and_leaves_nothing_held(deployment):
    deployment.environment["RAMPGUARD_CHECKPOINT_SECONDS"] = "600"
    topic, redis, prefix = deployment.add_topic("events", 2), deployment.redis, f"{{{deployment.name}}}"
    worker = deployment.serve(plan())
    eventually(lambda: all(redis.hexists(f"{prefix}:shard:{n}", "manifest") for n in range(4)), explain=worker.log)
    producer = deployment.producer()
    for count, (_, key, value) in enumerate(messages(visitors(20_000, dict.fromkeys(ARMS, 0.3), seed=1), topic, topic)):
        producer.produce(topic, value, key)
        if count == 10_000:
            worker.status_when(lambda now: now["events"]["read"])
    worker.process.terminate()
    assert worker.process.wait(60) == 0
    producer.flush()

    stored = redis.hgetall(f"{prefix}:positions")
    read = sum(json.loads(each).get("offset", 0) for each in stored.values())
    frames = f"{deployment.name}-frames"
    for number in range(4):
        shard = redis.hgetall(f"{prefix}:shard:{number}")
        assert int(shard[b"events"]) >= read > 0
        assert json.loads(shard[b"manifest"])["next_frame"] == end_offset(deployment, frames, number)
    group = f"{deployment.name}-{json.loads(redis.get(f'{prefix}:installation'))['id']}"
    assert deployment.admin.describe_consumer_groups([group])[group].result().members == []
    assert not redis.exists(f"{prefix}:lease")
    lines = list(map(json.loads, worker.log().splitlines()))
    drain = lines[[each["message"] for each in lines].index("draining") :]
    assert [each for each in drain if each["level"] in ("error", "critical")] == []
    assert lines[-1]["message"] == "stopped"


def test_a_frozen_redis_fails_only_readiness_and_a_second_signal_ends_the_drain(kafka, tmp_path):
    with temporary(start_redis) as redis, closing(Deployment(kafka, redis.address, tmp_path)) as deployment:
        deployment.add_topic("events", 1)
        worker = deployment.serve(plan())
        worker.status_after(0)
        assert probes(worker) == ["ok", "ok"]
        redis.process.send_signal(signal.SIGSTOP)
        try:
            eventually(lambda: probes(worker) == ["ok", "redis_unusable"], explain=worker.log)
            worker.process.terminate()
            eventually(lambda: probes(worker) == ["ok", "draining"], explain=worker.log)
            worker.process.send_signal(signal.SIGINT)
            assert worker.process.wait(60) == 128 + signal.SIGINT
        finally:
            redis.process.send_signal(signal.SIGCONT)
