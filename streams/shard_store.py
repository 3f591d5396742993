"""A shard's keys in Redis. Every write is refused once another worker has claimed the shard."""

import numpy as np

from monitor.compiled import Array
from streams.installation import Installation

_CLAIM = """
local owner = redis.call('HINCRBY', KEYS[1], 'owner', 1)
return {owner, redis.call('HGET', KEYS[1], 'manifest') or '', redis.call('HGET', KEYS[1], 'events') or '0'}
"""
_PUBLISH = """
if redis.call('HGET', KEYS[1], 'owner') ~= ARGV[1] then return 0 end
redis.call('HSET', KEYS[1], unpack(ARGV, 2))
return 1
"""
# Chunks that the manifest does not name are outdated, or were left by an owner that died halfway.
_COMMIT = """
if redis.call('HGET', KEYS[1], 'owner') ~= ARGV[1] then return 0 end
local named = {}
for i = 3, #ARGV do
  if redis.call('HEXISTS', KEYS[2], ARGV[i]) == 0 then return 0 end
  named[ARGV[i]] = true
end
redis.call('HSET', KEYS[1], 'manifest', ARGV[2])
for _, chunk in ipairs(redis.call('HKEYS', KEYS[2])) do
  if not named[chunk] then redis.call('HDEL', KEYS[2], chunk) end
end
return 1
"""


class ShardLost(Exception):
    """What Redis holds is no longer this owner's."""


class ShardStore:
    def __init__(self, site: Installation, number: int) -> None:
        self._redis = site.redis
        self._keys = [site.key("shard", number), site.key("shard", number, "chunks")]
        self._claim, self._publish, self._commit = map(site.redis.register_script, (_CLAIM, _PUBLISH, _COMMIT))
        self.owner = 0

    async def claim(self) -> tuple[bytes, int]:
        """The stored manifest, if any, and how many events the published statistics cover."""
        self.owner, manifest, events = await self._claim(self._keys[:1])
        return manifest, int(events)

    async def read_chunk(self, name: str) -> bytearray:
        if (data := await self._redis.hget(self._keys[1], name)) is None:
            raise ShardLost
        return bytearray(data)

    async def publish(self, fields: dict[str, bytes | str | int]) -> None:
        if not await self._publish(self._keys[:1], [self.owner, *(part for each in fields.items() for part in each)]):
            raise ShardLost

    async def commit(self, manifest: bytes, names: list[str], new_chunks: dict[str, list[Array]]) -> None:
        for name, parts in new_chunks.items():
            await self._redis.hset(self._keys[1], name, b"".join(part.view(np.uint8).data for part in parts))
        if not await self._commit(self._keys, [self.owner, manifest, *names]):
            raise ShardLost
