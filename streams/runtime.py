"""What the long-running tasks share: the clock, and the policy for outages."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from aiokafka.errors import KafkaError
from redis.exceptions import RedisError

log = logging.getLogger(__name__)

OUTAGES = (KafkaError, RedisError, OSError)  # OSError includes timeouts
_LONGEST_PAUSE = 5.0


class ServiceError(Exception):
    """The service cannot go on, and the message says what to do."""


def wall_clock() -> int:
    return time.time_ns() // 1000


async def keep_running(name: str, task: Callable[[], Awaitable[None]]) -> None:
    """Run `task` again after each outage. Any other error is a fault of ours, and ends the process."""
    pause = 0.1
    while True:
        started = time.monotonic()
        try:
            return await task()
        except OUTAGES as error:
            pause = 0.1 if time.monotonic() - started > 30 else min(2 * pause, _LONGEST_PAUSE)
            log.warning("%s failed and will try again in %.1f s: %r", name, pause, error)
            await asyncio.sleep(pause)
