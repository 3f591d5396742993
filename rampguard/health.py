"""What `/healthz` and `/readyz` say. They answer from what is known already, so a probe costs the servers nothing."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from rampguard.api_models import Condition
from streams.frame_feed import FrameFeed
from streams.pulse import Pulse
from streams.redis_checks import RedisWatch

log = logging.getLogger(__name__)

STUCK_AFTER = 120.0  # seconds, like the next
_INTERVAL = 1.0


class Health:
    def __init__(self) -> None:
        self.phase: Literal["starting", "ok", "draining"] = "starting"
        self.pulses: defaultdict[str, Pulse] = defaultdict(Pulse)
        self._stuck: list[str] = []
        self._is_redis_usable, self._may_redis_evict, self._stalls = True, False, 0

    def liveness(self) -> Condition:
        return "stuck" if self._stuck and self.phase == "ok" else "ok"

    def readiness(self) -> Condition:
        """Kafka has no say: without it the status tells that the data is stale, and an abort must still get through."""
        if self.phase != "ok":
            return self.phase
        return self.liveness() if self._is_redis_usable else "redis_unusable"

    async def watch(self, redis: RedisWatch, feed: FrameFeed) -> None:
        while True:
            await asyncio.sleep(_INTERVAL)
            self._may_redis_evict, self._stalls = redis.may_evict, feed.stalls
            self.observe(_INTERVAL, redis.is_usable, feed.is_kafka_usable)

    def observe(self, seconds: float, is_redis_usable: bool, is_kafka_usable: bool) -> None:
        """Time in an outage counts against no job, since a restart would not help."""
        self._is_redis_usable = is_redis_usable
        for pulse in self.pulses.values() if is_redis_usable and is_kafka_usable else ():
            pulse.count(seconds)
        stuck = [name for name, pulse in self.pulses.items() if pulse.quiet_seconds >= STUCK_AFTER]
        for name in set(stuck).difference(self._stuck):
            log.error("%s has been stuck for %d s; restart this worker", name, STUCK_AFTER)
        self._stuck = stuck

    def series(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("rampguard_redis_may_evict", "1 while Redis may evict keys.", self._may_redis_evict)
        yield CounterMetricFamily("rampguard_frame_stalls", "Times that this worker's consumer stalled.", self._stalls)
