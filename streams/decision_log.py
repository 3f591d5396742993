"""Decisions and their outbox in Redis, and the lease that picks the worker who makes them."""

import asyncio
import logging
import os
import socket
import uuid
from collections import defaultdict
from collections.abc import Callable

import msgspec

from monitor.decisions import Decision
from monitor.plan import Plan
from monitor.standing import Standing
from streams.installation import Installation
from streams.runtime import ServiceError

log = logging.getLogger(__name__)

LEASE_SECONDS = 5

# The length check makes two leaders decide once: the second has not seen the first one's decision.
# A full Redis lets a script go on if its first write needs no memory. Both scripts begin with such a write, so that
# holds are still paged and a person can still abort.
_APPEND = """
if redis.call('LLEN', KEYS[1]) ~= tonumber(ARGV[1]) then return 0 end
redis.call('SREM', KEYS[2], '')
local decisions = tonumber(ARGV[2])
for i = 3, decisions + 2 do redis.call('RPUSH', KEYS[1], ARGV[i]) end
for i = decisions + 3, #ARGV do redis.call('SADD', KEYS[2], ARGV[i]) end
return 1
"""
_HOLD_LEASE = """
if (redis.call('GET', KEYS[1]) or ARGV[1]) ~= ARGV[1] then return 0 end
redis.call('PEXPIRE', KEYS[1], ARGV[2])
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
"""
_decode = msgspec.json.Decoder(Decision).decode


def _entry(receiver: str, decision: Decision) -> bytes:
    return f"{decision.id} {receiver}".encode()


class DecisionLog:
    """Keeps `stored`, which only grows, and `standings` equal to what Redis has."""

    def __init__(self, site: Installation, standings: defaultdict[str, Standing], plan: Callable[[], Plan]) -> None:
        self.site, self._redis, self.standings, self._plan = site, site.redis, standings, plan
        self._keys = [site.key("decisions"), site.key("outbox")]
        self._append = site.redis.register_script(_APPEND)
        self.stored: list[Decision] = []
        self._refreshing, self._proposing = asyncio.Lock(), asyncio.Lock()

    async def refresh(self) -> None:
        async with self._refreshing:
            last = len(self.stored) - 1
            found = list(map(_decode, await self._redis.lrange(self._keys[0], max(0, last), -1)))
            if self.stored and (not found or found[0].id != self.stored[last].id):
                return await self._restore()
            for decision in found[bool(self.stored) :]:
                self.stored.append(decision)
                self.standings[decision.experiment].extend([decision])

    async def _restore(self) -> None:
        """Redis has restarted without its last writes."""
        await self.site.check_still_stored()
        kept = [each.id for each in map(_decode, await self._redis.lrange(self._keys[0], 0, -1))]
        known = set(kept)
        is_stored = await self._store(len(kept), [each for each in self.stored if each.id not in known])
        if is_stored and kept != [each.id for each in self.stored[: len(kept)]]:
            raise ServiceError("Redis lost decisions, and others were made before they were stored again. Start again.")

    async def append(self, decisions: list[Decision]) -> bool:
        """Store decisions with their outbox entries, unless the log has grown since the last refresh."""
        stored = await self._store(len(self.stored), decisions)
        await self.refresh()
        for each in decisions if stored else ():
            level = logging.WARNING if each.action in ("abort", "hold", "warn") else logging.INFO
            log.log(level, "%s %s: %s", each.action, each.experiment or "plan", each.reason)
        return stored

    async def propose(self, decide: Callable[[], list[Decision]]) -> list[Decision]:
        """Store what `decide` makes of the log, asking again for as long as others get in first."""
        async with self._proposing:  # or this worker's own tasks would keep getting in each other's way
            while (decisions := decide()) and not await self.append(decisions):
                pass
        return decisions

    async def _store(self, length: int, decisions: list[Decision]) -> bool:
        recipients = self._plan().recipients
        entries = [_entry(name, d) for d in decisions for name in recipients(d.action, d.experiment, d.cause)]
        arguments = [length, len(decisions), *map(msgspec.json.encode, decisions), *entries]
        return bool(await self._append(self._keys, arguments))

    async def undelivered(self) -> list[tuple[str, Decision]]:
        """Receiver and decision, oldest first."""
        if not (entries := await self._redis.smembers(self._keys[1])):
            return []
        await self.refresh()
        owed, receivers = {entry.split()[0].decode() for entry in entries}, self._plan().receivers
        pairs = ((name, decision) for decision in self.stored if decision.id in owed for name in receivers)
        return [(name, decision) for name, decision in pairs if _entry(name, decision) in entries]

    async def mark_delivered(self, receiver: str, decision: Decision) -> None:
        await self._redis.srem(self._keys[1], _entry(receiver, decision))


class Lease:
    def __init__(self, site: Installation) -> None:
        self._keys, self._holder = [site.key("lease")], f"{socket.gethostname()} {os.getpid()} {uuid.uuid4().hex}"
        self._hold = site.redis.register_script(_HOLD_LEASE)

    async def hold(self) -> bool:
        return bool(await self._hold(self._keys, [self._holder, 1000 * LEASE_SECONDS]))

    async def release(self) -> None:
        await self._hold(self._keys, [self._holder, 1])
