"""The readers' positions, kept in Redis beside the statistics so that both are lost or restored together."""

import msgspec
from msgspec.structs import replace

from streams.frames import Position
from streams.installation import Installation

_ADVANCE = """
local refused = {}
for i = 1, #ARGV, 3 do
  if (redis.call('HGET', KEYS[1], ARGV[i]) or '') ~= ARGV[i + 1] then
    table.insert(refused, ARGV[i])
  elseif ARGV[i + 1] ~= ARGV[i + 2] then
    redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 2])
  end
end
return refused
"""
_encode = msgspec.json.Encoder(order="deterministic").encode
_decode = msgspec.json.Decoder(Position).decode


class Positions:
    def __init__(self, site: Installation) -> None:
        self._redis, self._key = site.redis, site.key("positions")
        self._advance = site.redis.register_script(_ADVANCE)

    async def load(self, sources: list[str]) -> list[Position | None]:
        return [_decode(stored) if stored else None for stored in await self._redis.hmget(self._key, sources)]

    async def advance(self, moves: list[tuple[str, Position | None, Position]]) -> set[str]:
        """Move each source from what was last seen stored. Returns those that had changed meanwhile."""
        arguments = [part for name, old, new in moves for part in (name, _encode(old) if old else b"", _encode(new))]
        return {name.decode() for name in await self._advance([self._key], arguments)}

    async def rewind(self, wanted: dict[str, Position]) -> None:
        stored = await self.load(list(wanted))
        pairs = zip(wanted.items(), stored, strict=True)
        # If the topic has been made anew since, other shards may have its records under the newer numbers.
        moves = [(name, old, replace(new, base=old.base)) for (name, new), old in pairs if old]
        await self.advance([(name, old, new) for name, old, new in moves if old.offset > new.offset])
