"""What the long-running tasks share: the clock, and the policy for outages."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable

from aiokafka.errors import KafkaError
from redis.exceptions import RedisError

log = logging.getLogger(__name__)

OUTAGES = (KafkaError, RedisError, OSError)  # OSError includes timeouts
_LONGEST_PAUSE = 5.0
_SENTINEL_CLIENT = re.compile(r"<redis\..*?> - \S+ ")


class ServiceError(Exception):
    """The service cannot go on, and the message says what to do."""


def described(error: BaseException) -> str:
    """The repr of a Redis error lacks its message, and the message of Sentinel's lists its clients' every option."""
    if isinstance(error, RedisError):
        return f"{type(error).__name__}: {_SENTINEL_CLIENT.sub('', str(error))}"
    return repr(error)


def wall_clock() -> int:
    return time.time_ns() // 1000


async def cancel(*tasks: asyncio.Task[None]) -> None:
    """Returns when they have ended. A cancellation can get lost in a library's own timeout, so it is repeated."""
    running = set(tasks)
    while running:
        for task in running:
            task.cancel()
        _, running = await asyncio.wait(running, timeout=0.5)


async def keep_running(name: str, task: Callable[[], Awaitable[None]]) -> None:
    """Run `task` again after each outage. Any other error is a fault of ours, and ends the process."""
    pause = 0.1
    while True:
        started = time.monotonic()
        try:
            return await task()
        except OUTAGES as error:
            pause = 0.1 if time.monotonic() - started > 30 else min(2 * pause, _LONGEST_PAUSE)
            log.warning("%s failed and will try again: %s", name, described(error), extra={"pause_seconds": pause})
            await asyncio.sleep(pause)
