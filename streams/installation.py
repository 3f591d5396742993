"""One deployment's identity: its Redis keys and Kafka topics, and the shard count fixed at its first start."""

import uuid
from dataclasses import dataclass
from typing import Any

import msgspec

from monitor.recovery import mark_of_recovery
from streams.archive import read_archive
from streams.broker import ensure_topic
from streams.frames import FORMAT
from streams.runtime import ServiceError, wall_clock

MAX_SHARDS = 256
_HOUR_MS = 3_600_000
# A shard needs only the frames since its last checkpoint, and has the readers rewind if they are gone.
_FRAMES_CONFIG = {
    "cleanup.policy": "delete",
    "retention.ms": str(_HOUR_MS),
    "segment.ms": str(_HOUR_MS),
    "max.message.bytes": str(2 << 20),
}


_BEGIN = """
if not redis.call('SET', KEYS[1], ARGV[1], 'NX') or redis.call('EXISTS', KEYS[2]) == 1 then return end
for i = 2, #ARGV do redis.call('RPUSH', KEYS[2], ARGV[i]) end
"""


class _Record(msgspec.Struct):
    format: int
    id: str
    shards: int


@dataclass(frozen=True)
class Installation:
    redis: Any
    kafka: str
    name: str
    # Frames and the consumer group carry it, so those of a deployment whose Redis is gone are ignored.
    id: str
    shards: int

    @property
    def frames_topic(self) -> str:
        return f"{self.name}-frames"

    @property
    def rejects_topic(self) -> str:
        return f"{self.name}-rejected"

    @property
    def archive_topic(self) -> str:
        return f"{self.name}-decisions"

    @property
    def group(self) -> str:
        return f"{self.name}-{self.id}"

    def key(self, *parts: str | int) -> str:
        return ":".join(map(str, (f"{{{self.name}}}", *parts)))

    async def check_still_stored(self) -> None:
        stored = await self.redis.get(self.key("installation"))
        if not stored or msgspec.json.decode(stored, type=_Record).id != self.id:
            raise ServiceError("Redis has lost rampguard's data. Start again to rebuild it from the source topics.")


async def install(redis: Any, kafka: str, name: str, shards: int) -> Installation:
    """Join the deployment that Redis knows under `name`, or begin one with the decisions that Kafka has."""
    proposed = Installation(redis, kafka, name, uuid.uuid4().hex[:12], shards)
    partitions = await ensure_topic(kafka, proposed.frames_topic, shards, _FRAMES_CONFIG)
    key = proposed.key("installation")
    if not await redis.exists(key):
        archived = await read_archive(kafka, proposed.archive_topic)
        decisions = [*archived, mark_of_recovery(wall_clock())] if archived else []
        record = _Record(FORMAT, proposed.id, min(partitions, MAX_SHARDS))
        await redis.eval(_BEGIN, 2, key, proposed.key("decisions"), *map(msgspec.json.encode, [record, *decisions]))
    stored = msgspec.json.decode(await redis.get(key), type=_Record)
    if stored.format != FORMAT:
        raise ServiceError(f"Redis holds format {stored.format} and this rampguard reads {FORMAT}; upgrade it.")
    if partitions < stored.shards:
        raise ServiceError(f"{proposed.frames_topic} has {partitions} partitions and needs {stored.shards}; add more.")
    return Installation(redis, kafka, name, stored.id, stored.shards)
