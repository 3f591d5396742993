"""A shard's keys in Redis. Nothing can be published or committed once another worker has claimed the shard."""

import uuid
from collections.abc import AsyncIterator, Iterable

from cramjam import snappy

from streams.installation import Installation

CHUNKS_PER_REQUEST = 4  # a busy worker takes its turn at Redis only now and then

# Chunks that the checkpoint does not name are outdated, or were left by one that was cut short.
_SWEEP = """
local named = {}
for chunk in string.gmatch(redis.call('HGET', KEYS[1], 'chunks') or '', '%S+') do named[chunk] = true end
for _, chunk in ipairs(redis.call('HKEYS', KEYS[2])) do
  if not named[chunk] then redis.call('HDEL', KEYS[2], chunk) end
end
"""
_IF_OWNER = "if redis.call('HGET', KEYS[1], 'owner') ~= ARGV[1] then return 0 end"
# Sweeping comes first, since a full Redis allows nothing else.
_CLAIM = f"""
{_SWEEP}
redis.call('HSET', KEYS[1], 'owner', ARGV[1], 'published', 0)
return {{redis.call('HGET', KEYS[1], 'manifest') or '', redis.call('HGET', KEYS[1], 'events') or '0'}}
"""
# Counting the writes shows when Redis has come back without the last ones, on which this one builds.
_PUBLISH = """
local owner, published = unpack(redis.call('HMGET', KEYS[1], 'owner', 'published'))
if owner ~= ARGV[1] or published ~= ARGV[2] then return 0 end
redis.call('HSET', KEYS[1], 'published', published + 1, unpack(ARGV, 3))
return 1
"""
_COMMIT = f"""
{_IF_OWNER}
for chunk in string.gmatch(ARGV[3], '%S+') do
  if redis.call('HEXISTS', KEYS[2], chunk) == 0 then return 0 end
end
redis.call('HSET', KEYS[1], 'manifest', ARGV[2], 'chunks', ARGV[3])
{_SWEEP}
return 1
"""


class ShardLost(Exception):
    """What Redis holds is no longer this owner's."""


class ShardStore:
    def __init__(self, site: Installation, number: int) -> None:
        self._redis = site.redis
        self._keys = [site.key("shard", number), site.key("shard", number, "chunks")]
        scripts = map(site.redis.register_script, (_CLAIM, _PUBLISH, _COMMIT, _IF_OWNER + _SWEEP))
        self._claim, self._publish, self._commit, self._sweep = scripts
        self.owner = uuid.uuid4().hex
        self._published = 0

    async def claim(self) -> tuple[bytes, int]:
        """The stored manifest, if any, and how many events the published statistics cover."""
        manifest, events = await self._claim(self._keys, [self.owner])
        return manifest, int(events)

    async def read_chunks(self, names: list[str]) -> AsyncIterator[bytearray]:
        for first in range(0, len(names), CHUNKS_PER_REQUEST):
            for data in await self._redis.hmget(self._keys[1], names[first : first + CHUNKS_PER_REQUEST]):
                if data is None:
                    raise ShardLost
                yield bytearray(snappy.decompress_raw(data))

    async def publish(self, fields: dict[str, bytes | str | int]) -> None:
        pairs = [part for field in fields.items() for part in field]
        if not await self._publish(self._keys[:1], [self.owner, self._published, *pairs]):
            raise ShardLost
        self._published += 1

    async def add_chunks(self, chunks: Iterable[tuple[str, bytes]]) -> None:
        await self._redis.hset(self._keys[1], mapping={name: bytes(snappy.compress_raw(data)) for name, data in chunks})

    async def commit(self, manifest: bytes, chunks: Iterable[str]) -> None:
        if not await self._commit(self._keys, [self.owner, manifest, " ".join(chunks)]):
            raise ShardLost

    async def discard_uncommitted(self) -> None:
        await self._sweep(self._keys, [self.owner])
