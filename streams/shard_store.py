"""A shard's keys in Redis. Every write is refused once another worker has claimed the shard."""

import uuid

from cramjam import snappy

from monitor.compiled import Array
from streams.checkpoints import chunk_bytes
from streams.installation import Installation

_CLAIM = """
redis.call('HSET', KEYS[1], 'owner', ARGV[1], 'published', 0)
return {redis.call('HGET', KEYS[1], 'manifest') or '', redis.call('HGET', KEYS[1], 'events') or '0'}
"""
# Counting the writes shows when Redis has come back without the last ones, on which this one builds.
_PUBLISH = """
local owner, published = unpack(redis.call('HMGET', KEYS[1], 'owner', 'published'))
if owner ~= ARGV[1] or published ~= ARGV[2] then return 0 end
redis.call('HSET', KEYS[1], 'published', published + 1, unpack(ARGV, 3))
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
        self.owner = uuid.uuid4().hex
        self._published = 0

    async def claim(self) -> tuple[bytes, int]:
        """The stored manifest, if any, and how many events the published statistics cover."""
        manifest, events = await self._claim(self._keys[:1], [self.owner])
        return manifest, int(events)

    async def read_chunk(self, name: str) -> bytearray:
        if (data := await self._redis.hget(self._keys[1], name)) is None:
            raise ShardLost
        return bytearray(snappy.decompress_raw(data))

    async def publish(self, fields: dict[str, bytes | str | int]) -> None:
        pairs = [part for field in fields.items() for part in field]
        if not await self._publish(self._keys[:1], [self.owner, self._published, *pairs]):
            raise ShardLost
        self._published += 1

    async def commit(self, manifest: bytes, names: list[str], new_chunks: dict[str, list[Array]]) -> None:
        for name, parts in new_chunks.items():
            data = snappy.compress_raw(chunk_bytes(parts))
            await self._redis.hset(self._keys[1], name, bytes(data))
        if not await self._commit(self._keys, [self.owner, manifest, *names]):
            raise ShardLost
