"""`rampguard serve`: one worker, with a reader, its shards, a judge on standby and the HTTP endpoints."""

import asyncio
import gc
import logging
import math
import os
import signal
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress

from aiohttp import web
from aiokafka.errors import KafkaError
from redis.asyncio import Redis
from redis.exceptions import RedisError

from alerts.destinations import open_session
from monitor.standing import Standing
from rampguard.api import make_api
from rampguard.check import caveats
from rampguard.controls import Controls
from rampguard.inputs import UsageError, parse_source, read_source
from rampguard.leader import Leader
from rampguard.live_plan import LivePlan, PlanFile
from rampguard.settings import Settings
from rampguard.warm_up import warm_up
from streams.board import Board
from streams.dead_letters import DeadLetters
from streams.decision_log import DecisionLog
from streams.faust_app import consume_frames
from streams.installation import Installation, install
from streams.reader import Reader
from streams.runtime import OUTAGES, ServiceError, keep_running
from streams.shard_host import ShardHost

log = logging.getLogger(__name__)


def run(arguments: Namespace) -> int:
    plan = parse_source(source := read_source(arguments.plan), arguments.plan)
    settings, file = Settings.from_environment(os.environ), PlanFile.with_secrets(arguments.plan, source, plan)
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for package in ("alerts", "rampguard", "streams"):
        logging.getLogger(package).setLevel(logging.INFO)
    for note in caveats(file.plan):
        log.warning("%s", note)
    try:
        asyncio.run(_serve(file, settings))
    except ServiceError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


async def _serve(file: PlanFile, settings: Settings) -> None:
    async with AsyncExitStack() as stack:
        site = await _connect(settings, stack)
        warm_up()
        gc.freeze()

        standings = defaultdict[str, Standing](Standing)
        live = LivePlan(file, standings)
        decisions = DecisionLog(site, standings, lambda: live.plan)
        await decisions.refresh()
        live.check()
        controls = Controls(live, Board(site, lambda: live.layout), decisions)
        leader = Leader(site, controls, await stack.enter_async_context(open_session()))
        await _listen(make_api(controls, leader.outbox, settings.access), settings, stack)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, live.try_reloading)

        owned_shards: set[int] = set()
        rejects = DeadLetters(site)
        reader = Reader(site, settings.topics, lambda: live.layout, owned_shards, rejects)
        host = ShardHost(site, lambda: live.layout, decisions.refresh, owned_shards, settings.checkpoint_seconds)
        log.info(
            "watching %s; status at http://%s:%d/api/v1/status",
            ", ".join(settings.topics),
            settings.host,
            settings.port,
        )
        await _until_stopped(
            consume_frames(site, owned_shards, host.on_frame),
            host.keep_publishing(),
            host.keep_checkpointing(),
            live.watch(),
            keep_running("following the plan", host.keep_following_plan),
            keep_running("the reader", reader.run),
            keep_running("the dead-letter writer", rejects.run),
            keep_running("the judge", leader.run),
        )
        with suppress(*OUTAGES):
            async with asyncio.timeout(20):
                await host.checkpoint(due_by=math.inf)
                await leader.step_down()


async def _connect(settings: Settings, stack: AsyncExitStack) -> Installation:
    try:
        redis = Redis.from_url(settings.redis, socket_timeout=10, socket_connect_timeout=3)
        redis.connection_pool.make_connection()  # type: ignore[no-untyped-call]
    except ValueError:
        raise UsageError("RAMPGUARD_REDIS must be a URL like redis://localhost:6379") from None
    except TypeError:
        raise UsageError("RAMPGUARD_REDIS has an option after its ? that the Redis client does not know") from None
    stack.push_async_callback(redis.aclose)
    try:
        await redis.ping()
        return await install(redis, settings.kafka, settings.name, settings.shards)
    except RedisError as error:
        raise ServiceError(f"Cannot use the Redis in RAMPGUARD_REDIS: {error}") from None
    except (KafkaError, OSError) as error:
        raise ServiceError(f"Cannot use Kafka at {settings.kafka} (RAMPGUARD_KAFKA): {error!r}") from None


async def _listen(api: web.Application, settings: Settings, stack: AsyncExitStack) -> None:
    # aiohttp would log the text of a malformed request, token and all.
    logging.getLogger("aiohttp.server").disabled = True
    runner = web.AppRunner(api, access_log=None, shutdown_timeout=1)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    try:
        await web.TCPSite(runner, settings.host, settings.port).start()
    except OSError as error:
        raise ServiceError(
            f"Cannot listen on {settings.host}:{settings.port} (RAMPGUARD_LISTEN): {error.strerror}"
        ) from None


async def _until_stopped(*jobs: Coroutine[None, None, None]) -> None:
    """Run until a signal comes, or raise what ended a job: a worker is whole or it is gone."""
    stop = asyncio.Event()
    for each in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(each, stop.set)
    tasks = [asyncio.create_task(job) for job in (*jobs, stop.wait())]
    ended, running = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in running:
        task.cancel()
    await asyncio.wait(running, timeout=10)
    for task in ended:
        task.result()
