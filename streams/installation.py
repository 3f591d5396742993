"""One deployment's identity: its Redis keys and Kafka topics, and the shard count fixed at its first start."""

import uuid
from dataclasses import dataclass
from typing import Any

import msgspec

from streams.broker import ensure_topic
from streams.frames import FORMAT
from streams.runtime import ServiceError

MAX_SHARDS = 256
_HOUR_MS = 3_600_000
# A shard needs only the frames since its last checkpoint, and has the readers rewind if they are gone.
_FRAMES_CONFIG = {
    "cleanup.policy": "delete",
    "retention.ms": str(_HOUR_MS),
    "segment.ms": str(_HOUR_MS),
    "max.message.bytes": str(2 << 20),
}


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
    def group(self) -> str:
        return f"{self.name}-{self.id}"

    def key(self, *parts: str | int) -> str:
        return ":".join(map(str, (f"{{{self.name}}}", *parts)))

    async def check_still_stored(self) -> None:
        stored = await self.redis.get(self.key("installation"))
        if not stored or msgspec.json.decode(stored, type=_Record).id != self.id:
            raise ServiceError("Redis has lost rampguard's data. Start again to rebuild it from the source topics.")


async def install(redis: Any, kafka: str, name: str, shards: int) -> Installation:
    """Join the deployment that Redis knows under `name`, or begin one."""
    proposed = Installation(redis, kafka, name, uuid.uuid4().hex[:12], shards)
    partitions = await ensure_topic(kafka, proposed.frames_topic, shards, _FRAMES_CONFIG)
    key = proposed.key("installation")
    await redis.set(key, msgspec.json.encode(_Record(FORMAT, proposed.id, min(partitions, MAX_SHARDS))), nx=True)
    stored = msgspec.json.decode(await redis.get(key), type=_Record)
    if stored.format != FORMAT:
        raise ServiceError(f"Redis holds format {stored.format} and this rampguard reads {FORMAT}; upgrade it.")
    if partitions < stored.shards:
        raise ServiceError(f"{proposed.frames_topic} has {partitions} partitions and needs {stored.shards}; add more.")
    return Installation(redis, kafka, name, stored.id, stored.shards)
