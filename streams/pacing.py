"""How far each source partition has been read, shared through Redis so that no reader runs far ahead of another.

Shards keep every metric event until the slowest partition has passed it, so an uneven read fills their memory, and
runs their clocks ahead. The slowest partition never waits, and a dead reader's go to another, so this cannot deadlock.
"""

from collections.abc import Iterable, Mapping

import msgspec

from monitor.quantities import NEVER, SECOND
from streams.installation import Installation

# Far beyond the skew that stops verdicts, so a pause never delays one; and long enough to cross a sparse history fast.
SHORTEST_LEAD = 60 * SECOND
_PROBLEM_LASTS = 60 * SECOND  # unless it is reported again; its topic may no longer be read


class Mark(msgspec.Struct, frozen=True, omit_defaults=True):
    as_of: int  # the broker time up to which it has been sent
    noted_at: int
    problem: str | None = None  # why it cannot be read


_decode = msgspec.json.Decoder(Mark).decode


def horizon(marks: Mapping[str, Mark], awaited: Iterable[str], lateness: int) -> int:
    """The broker time past which nothing may be sent. A source with no mark has not been read at all."""
    slowest = min((marks[name].as_of if name in marks else 0 for name in awaited), default=None)
    return NEVER if slowest is None else slowest + max(SHORTEST_LEAD, lateness // 2)


class Marks:
    def __init__(self, site: Installation) -> None:
        self._redis, self._key = site.redis, site.key("marks")

    async def store(self, marks: Mapping[str, Mark]) -> None:
        await self._redis.hset(self._key, mapping={name: msgspec.json.encode(each) for name, each in marks.items()})

    async def load(self) -> dict[str, Mark]:
        return {name.decode(): _decode(each) for name, each in (await self._redis.hgetall(self._key)).items()}

    async def problems(self, now: int) -> dict[str, str]:
        marks = sorted((await self.load()).items())
        return {name: each.problem for name, each in marks if each.problem and now - each.noted_at < _PROBLEM_LASTS}
