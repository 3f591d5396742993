"""`rampguard serve`: open the port, connect, and run one worker until it is stopped."""

import asyncio
import gc
import logging
import os
import signal
import threading
from argparse import Namespace
from collections import defaultdict
from contextlib import AsyncExitStack

from aiokafka.errors import KafkaError
from redis.exceptions import RedisError

from alerts.destinations import open_session
from monitor.standing import Standing
from rampguard import signals
from rampguard.api import make_api, make_starting_api
from rampguard.check import caveats
from rampguard.controls import Controls
from rampguard.health import Health
from rampguard.inputs import UsageError, parse_source, read_source
from rampguard.leader import Leader
from rampguard.listener import listen
from rampguard.live_plan import LivePlan, PlanFile
from rampguard.logs import set_up_logging
from rampguard.settings import Settings
from rampguard.warm_up import warm_up
from rampguard.worker import Worker
from streams.board import Board
from streams.dead_letters import DeadLetters
from streams.decision_log import DecisionLog
from streams.installation import Installation, install
from streams.kafka_checks import check_connection, check_group, check_topics
from streams.redis_checks import check_redis, refusal
from streams.redis_client import Client, open_redis
from streams.runtime import ServiceError, keep_running

log = logging.getLogger(__name__)

LONGEST_DRAIN = 25.0  # seconds; Kubernetes kills after 30


def run(arguments: Namespace) -> int:
    is_json = set_up_logging(os.environ)
    try:
        plan = parse_source(source := read_source(arguments.plan), arguments.plan)
        settings, file = Settings.from_environment(os.environ), PlanFile.with_secrets(arguments.plan, source, plan)
        for note in caveats(file.plan):
            log.warning("%s", note)
        # Not asyncio.run, which would wait for ever for a task of Faust's that swallows its cancellation.
        asyncio.new_event_loop().run_until_complete(_serve(file, settings))
    except UsageError as error:
        if not is_json:
            raise
        log.critical("%s", error)
        return 2
    except ServiceError as error:
        log.critical("%s", error)
        return 1
    log.info("stopped")
    return 0


async def _serve(file: PlanFile, settings: Settings) -> None:
    health, stop, loop = Health(), asyncio.Event(), asyncio.get_running_loop()
    async with AsyncExitStack() as stack:
        starting = make_starting_api(health, settings.access)
        answer_with = await stack.enter_async_context(listen(settings.host, settings.port, starting))
        redis = await stack.enter_async_context(open_redis(settings.redis))
        site = await connect(redis, settings)
        await asyncio.to_thread(warm_up)  # the first start compiles for a while, and probes must be answered
        gc.freeze()
        decisions = DecisionLog(site, defaultdict(Standing), lambda: live.plan)
        live: LivePlan = LivePlan(file, decisions.standings, decisions.stored)
        await keep_running("reading the decisions", decisions.refresh)
        live.check()
        controls = Controls(live, Board(site, lambda: live.layout), decisions)
        leader = Leader(site, controls, await stack.enter_async_context(open_session()))
        worker = Worker(site, settings, controls, leader, health)

        def drain() -> None:
            loop.call_soon_threadsafe(stop.set)
            _exit_after(LONGEST_DRAIN)

        signals.while_running(drain)
        loop.add_signal_handler(signal.SIGHUP, live.try_reloading)
        await answer_with(make_api(controls, leader.outbox, settings.access, health))
        health.phase = "ok"
        address = f"http://{settings.host}:{settings.port}/api/v1/status"
        log.info("watching %s; status at %s", ", ".join(settings.topics), address)
        await worker.run(stop)


async def connect(redis: Client, settings: Settings) -> Installation:
    """Raises ServiceError, which names the setting or the permission that is at fault."""
    kafka, name = settings.kafka, settings.name
    names, both = Installation(redis, kafka, name, "", settings.shards), ["Read", "Write"]
    own = {names.frames_topic: both, names.archive_topic: both, names.rejects_topic: ["Write"]}
    try:
        await check_redis(redis, name)
        await check_connection(kafka)
        await check_topics(kafka, {topic: ["Read"] for topic in settings.topics} | own)
        site = await install(redis, kafka, name, settings.shards)
        await asyncio.gather(DeadLetters(site).create_topic(), check_group(kafka, site.group, f"{name}-"))
    except RedisError as error:
        raise refusal(error, name) from None
    except (KafkaError, OSError) as error:
        raise ServiceError(f"Cannot use Kafka at {kafka} (RAMPGUARD_KAFKA): {error!r}") from None
    return site


def _exit_after(seconds: float) -> None:
    """From a thread, since it may be the event loop that is stuck."""

    def give_up() -> None:
        log.critical("the worker has not drained in %d s, and ends as if it had crashed", seconds)
        os._exit(1)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
