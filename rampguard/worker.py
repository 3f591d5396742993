"""A worker's jobs, and the order in which they end."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial

from rampguard.controls import Controls
from rampguard.health import Health
from rampguard.leader import Leader
from rampguard.settings import Settings
from streams.dead_letters import DeadLetters
from streams.frame_feed import FrameFeed
from streams.installation import Installation
from streams.reader import Reader
from streams.redis_checks import RedisWatch
from streams.runtime import OUTAGES, cancel, described, keep_running
from streams.shard_host import ShardHost

log = logging.getLogger(__name__)


class Worker:
    def __init__(
        self, site: Installation, settings: Settings, controls: Controls, leader: Leader, health: Health
    ) -> None:
        live, owned = controls.live, set[int]()
        self._live, self._leader, self._health = live, leader, health
        self._rejects, self._redis = DeadLetters(site), RedisWatch(site.redis)
        refresh, interval = controls.decisions.refresh, settings.checkpoint_seconds
        self._host = host = ShardHost(site, lambda: live.layout, refresh, owned, interval)
        self._reader = Reader(site, settings.topics, lambda: live.layout, owned, self._rejects, host)
        self._feed = FrameFeed(site, owned, lambda *frame: health.pulses["folding"].follow(host.on_frame(*frame)))
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def run(self, stop: asyncio.Event) -> None:
        """Until `stop`, or raise what ended a job: a worker is whole or it is gone."""
        self._start_jobs()
        stopping = asyncio.create_task(stop.wait())
        try:
            ended, _ = await asyncio.wait([stopping, *self._tasks.values()], return_when=asyncio.FIRST_COMPLETED)
            self._health.phase = "draining"
            for task in ended:
                task.result()
            log.info("draining")
            await self._drain()
            for task in self._tasks.values():
                if task.done() and not task.cancelled():
                    task.result()
        finally:
            stopping.cancel()
            await _step("stopping the jobs", 2, partial(self._stop, *self._tasks))
            # Also after a failure, so that the shards move at once.
            await self._feed.leave()

    def _start_jobs(self) -> None:
        host, pulses = self._host, self._health.pulses
        regular = {
            "the reader": keep_running("the reader", self._reader.run),
            "the judge": keep_running("the judge", partial(self._leader.run, host.await_news)),
            "following the plan": keep_running("following the plan", host.keep_following_plan),
            "checkpointing": host.keep_checkpointing(),
        }
        jobs: dict[str, Coroutine[None, None, None]] = {
            **{name: pulses[name].follow(job) for name, job in regular.items()},
            "publishing": host.keep_publishing(),
            "the frame feed": self._feed.run(),
            "the dead-letter writer": keep_running("the dead-letter writer", self._rejects.run),
            "watching the plan": self._live.watch(),
            "watching Redis": self._redis.run(),
            "watching the jobs": self._health.watch(self._redis, self._feed),
        }
        self._tasks = {name: asyncio.create_task(job, name=name) for name, job in jobs.items()}

    async def _drain(self) -> None:
        """The group is left only after the last checkpoint, which the next owner's claim would fence."""
        await _step("stopping the reader", 3, partial(self._stop, "the reader"))
        await asyncio.gather(
            _step("folding the last frames", 3, self._feed.catch_up),
            _step("copying the last rejects", 3, self._rejects.flush),
        )
        # The shards' own jobs go on meanwhile: a write that is cut short drops its shard.
        await _step("the last checkpoint", 10, self._checkpoint)
        await asyncio.gather(self._leave(), _step("handing the lease over", 5, self._step_down))

    async def _checkpoint(self) -> None:
        await self._feed.close()
        await self._host.hand_over()

    async def _leave(self) -> None:
        self._tasks["the frame feed"].cancel()
        await self._feed.leave()

    async def _step_down(self) -> None:
        await self._stop("the judge")
        await self._leader.step_down()

    async def _stop(self, *names: str) -> None:
        await cancel(*(self._tasks[name] for name in names))


async def _step(name: str, seconds: float, action: Callable[[], Awaitable[None]]) -> None:
    """Any of them may be skipped, as a crash would skip it."""
    try:
        async with asyncio.timeout(seconds):
            await action()
    except OUTAGES as error:
        log.warning("%s did not finish: %s", name, described(error))
