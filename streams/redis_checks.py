"""Whether Redis is one that can hold our state, at the start and from then on."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from redis.asyncio.sentinel import MasterNotFoundError
from redis.exceptions import AuthenticationError, NoPermissionError, RedisError

from streams.redis_client import Client
from streams.runtime import OUTAGES, ServiceError, described

log = logging.getLogger(__name__)

ACL_RULE = "~{{{name}}}:* +@read +@write +@scripting +@transaction +@connection -@dangerous +info"
PROBE_INTERVAL, _PROBE_TIMEOUT = 1.0, 5.0  # seconds
_CANNOT = "Cannot use the Redis in RAMPGUARD_REDIS"
_TRY_PERMISSIONS = """
redis.call('HGET', KEYS[1], 'none')
return redis.call('HDEL', KEYS[1], 'none')
"""


def eviction_risk(info: Mapping[str, Any]) -> str | None:
    """From INFO, which managed services allow where they forbid CONFIG. Some do not tell their `maxmemory`.

    A volatile policy takes only keys that expire, and we keep nothing in those that is not renewed within seconds.
    """
    policy = str(info.get("maxmemory_policy", "noeviction"))
    if policy == "noeviction" or policy.startswith("volatile-") or info.get("maxmemory") == 0:
        return None
    return f"maxmemory-policy is {policy}, so Redis may evict rampguard's keys; set it to noeviction"


async def check_redis(redis: Client, name: str) -> None:
    """Raises ServiceError for a Redis that is unfit, and RedisError for one that does not let us in."""
    info = await redis.info()
    if info.get("redis_mode") == "sentinel":
        raise ServiceError(f"{_CANNOT}: it is a Sentinel; write redis+sentinel://HOST:PORT/MASTER.")
    if info.get("cluster_enabled"):
        raise ServiceError(f"{_CANNOT}: Redis Cluster is not supported; use one master, with Sentinel if you like.")
    if info.get("role") == "slave":
        raise ServiceError(f"{_CANNOT}: it is a replica; name its master, or the Sentinels.")
    if risk := eviction_risk(info):
        raise ServiceError(f"{_CANNOT}: {risk}.")
    if "maxmemory_policy" not in info:
        log.warning("Redis does not tell its maxmemory-policy; make sure that it evicts nothing")
    await redis.register_script(_TRY_PERMISSIONS)([f"{{{name}}}:none"])


def refusal(error: RedisError, name: str) -> ServiceError:
    """Why the start failed, with the setting to look at."""
    text = described(error)
    if isinstance(error, MasterNotFoundError):
        advice = "check the master's name, the Sentinels' addresses and RAMPGUARD_REDIS_SENTINEL_PASSWORD"
    elif isinstance(error, AuthenticationError):
        advice = "check the user and the password, in the URL or in RAMPGUARD_REDIS_USERNAME and _PASSWORD"
    elif isinstance(error, NoPermissionError) or "ACL failure" in text or "can't run this command" in text:
        advice = f"its user needs the ACL rule {ACL_RULE.format(name=name)}"
    elif "CERTIFICATE_VERIFY_FAILED" in text:
        advice = "check the host's name and RAMPGUARD_REDIS_SSL_CA_LOCATION"
    else:
        advice = (
            "check the address, that the URL has rediss:// if and only if Redis speaks TLS, and whether it wants a "
            "client certificate (RAMPGUARD_REDIS_SSL_CERTIFICATE_LOCATION)"
        )
    return ServiceError(f"{_CANNOT}: {text.rstrip('. ')}; {advice}.")


class RedisWatch:
    def __init__(self, redis: Client) -> None:
        self._redis = redis
        self.is_usable = True
        self.may_evict = False
        self._evicted: tuple[Any, int] | None = None  # the server, and its count at the last probe

    async def run(self) -> None:
        while True:
            await self.probe()
            await asyncio.sleep(PROBE_INTERVAL)

    async def probe(self) -> None:
        problem = await self._problem()
        if problem and self.is_usable:
            log.error("Redis is unusable: %s", problem)
        elif not problem and not self.is_usable:
            log.info("Redis is usable again")
        self.is_usable = not problem

    async def _problem(self) -> str | None:
        with suppress(*OUTAGES):  # the master may be well while every Sentinel is away
            await self._redis.follow_sentinel()
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT):
                info = await self._redis.info()
                if info.get("role") == "slave":
                    await self._redis.reconnect()
                    return "it has become a replica"
        except OUTAGES as error:
            return described(error)
        self._mind_evictions(info)
        return "it is loading its data" if info.get("loading") else None

    def _mind_evictions(self, info: Mapping[str, Any]) -> None:
        """A mere risk does not stop the worker, since that would take the kill switch away."""
        risk, before = eviction_risk(info), self._evicted
        self._evicted = server, count = info.get("run_id"), info.get("evicted_keys", 0)
        if risk and before and before[0] == server and before[1] < count:
            raise ServiceError(f"Redis has begun to evict keys: {risk}.")
        if risk and not self.may_evict:
            log.error("%s", risk)
        self.may_evict = bool(risk)
