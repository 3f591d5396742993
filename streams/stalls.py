"""Tell a partition that Faust has stopped delivering from one that has nothing to deliver."""

import asyncio
import time
from collections.abc import Mapping

STALL_SECONDS = 10.0


class Stalls:
    """A partition is stalled once it has delivered nothing for STALL_SECONDS after its end moved."""

    def __init__(self) -> None:
        self._ends: dict[int, int] = {}  # as first seen in the present silence
        self._owed_seconds: dict[int, float] = {}

    def observe(self, silent_ends: Mapping[int, int], seconds: float) -> list[int]:
        """Takes the ends of the partitions that were silent since the last call, and gives the stalled ones."""
        self._ends = {shard: self._ends.get(shard, end) for shard, end in silent_ends.items()}
        moved = [shard for shard, end in silent_ends.items() if end != self._ends[shard]]
        self._owed_seconds = {shard: self._owed_seconds.get(shard, -seconds) + seconds for shard in moved}
        return sorted(shard for shard, owed in self._owed_seconds.items() if owed >= STALL_SECONDS)


class TimedLock:
    """A lock that knows how much it is held."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._asked_at = self._counted_until = time.monotonic()
        self._held_seconds = 0.0

    async def __aenter__(self) -> None:
        await self._lock.acquire()
        self._counted_until = time.monotonic()

    async def __aexit__(self, *_: object) -> None:
        self._held_seconds += time.monotonic() - self._counted_until
        self._lock.release()

    def idle_share(self) -> float:
        """Of the time since this was last asked."""
        now = time.monotonic()
        held = self._held_seconds + (now - self._counted_until if self._lock.locked() else 0)
        share = 1 - held / max(now - self._asked_at, 1e-9)
        self._asked_at, self._counted_until, self._held_seconds = now, now, 0.0
        return max(0.0, share)
