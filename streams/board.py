"""All the shards' published statistics, merged. Any worker can read them."""

import asyncio
from collections.abc import Callable
from statistics import median_low
from typing import Any, Self

import msgspec

from monitor.evidence import Freshness
from monitor.layout import Layout
from monitor.quantities import micros
from monitor.rows import EventCounts
from monitor.tally import empty_tally
from streams.freshness import Watchdog, assess
from streams.installation import Installation
from streams.reports import merge_details, merge_sums
from streams.runtime import wall_clock
from streams.shard import Progress

# One script, so that progress and statistics are of one moment. Unchanged statistics are not sent again.
_READ = """
local shards = {}
for i, key in ipairs(KEYS) do
  local found = redis.call('HMGET', key, 'layout', 'progress', 'sums_version', 'details_version')
  if found[1] ~= ARGV[1] then found = {'', found[2] or '', '', ''} end
  shards[i] = {
    found[2],
    found[3], found[3] ~= ARGV[2 * i] and found[3] ~= '' and redis.call('HGET', key, 'sums') or '',
    found[4], found[4] ~= ARGV[2 * i + 1] and found[4] ~= '' and redis.call('HGET', key, 'details') or ''}
end
return shards
"""
_decode_progress = msgspec.json.Decoder(Progress).decode


class _Latest:
    """One kind of statistics, as each shard last published them."""

    def __init__(self, shards: int) -> None:
        self.versions, self._packed = [b""] * shards, [b""] * shards

    def update(self, published: list[Any]) -> bool:
        before = list(self.versions)
        for shard, (version, packed) in enumerate(published):
            if version != before[shard]:
                self.versions[shard], self._packed[shard] = version, packed
        return self.versions != before

    def packed(self) -> list[bytes]:
        return [each for each in self._packed if each]


class Board:
    def __init__(self, site: Installation, present_layout: Callable[[], Layout]) -> None:
        self._present_layout = present_layout
        self.layout = layout = present_layout()
        self.tally = empty_tally(layout)
        self.events = EventCounts()
        self.progress: list[Progress | None] = [None] * site.shards
        self.freshness = Freshness()
        self.stream_time = 0
        self.changes = 0
        self._keys = [site.key("shard", number) for number in range(site.shards)]
        self._read = site.redis.register_script(_READ)
        self._sums, self._details = _Latest(site.shards), _Latest(site.shards)
        self._watchdog = Watchdog(micros(layout.plan.stale_after))
        self._refreshing = asyncio.Lock()

    def following_plan(self) -> Self:
        """Take up a new layout. Nothing can be compared until the shards have too."""
        if (layout := self._present_layout()) is not self.layout:
            if layout.structure != self.layout.structure:
                self.tally = empty_tally(layout)
                self._sums, self._details = _Latest(len(self._keys)), _Latest(len(self._keys))
            self.layout, self._watchdog.limit = layout, micros(layout.plan.stale_after)
            self.changes += 1
            self._assess()
        return self

    async def refresh(self) -> None:
        async with self._refreshing:
            structure = self.following_plan().layout.structure
            known = [each for pair in zip(self._sums.versions, self._details.versions, strict=True) for each in pair]
            shards = await self._read(self._keys, [structure, *known])
            if self.following_plan().layout.structure != structure:
                return
            if self._sums.update([shard[1:3] for shard in shards]):
                merge_sums(self.tally, self._sums.packed())
                self.changes += 1
            if self._details.update([shard[3:5] for shard in shards]):
                merge_details(self.tally, self._details.packed())
                self.changes += 1
            self.progress = [_decode_progress(shard[0]) if shard[0] else None for shard in shards]
            # Every shard counts every event, so the lowest count is of those that all have folded.
            counts = [each.events if each else EventCounts() for each in self.progress]
            self.events = min(counts, key=lambda events: events.read)
            self._assess()
            stream_times = [each.stream_time for each in self.progress if each and each.stream_time]
            self.stream_time = median_low(stream_times or [0])

    @property
    def now(self) -> int:
        return max(wall_clock(), self.stream_time)

    def _assess(self) -> None:
        under_plan = [each if each and each.layout == self.layout.fingerprint else None for each in self.progress]
        if not all(self._sums.versions):
            under_plan[self._sums.versions.index(b"")] = None
        wall = wall_clock()
        self.freshness = self._watchdog.check(assess(under_plan, wall), self.events.read, wall)
