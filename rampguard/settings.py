"""The service's settings, from the environment."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from rampguard.client import DEFAULT_LISTEN
from rampguard.credentials import kafka_security, redis_address
from rampguard.inputs import UsageError
from rampguard.tokens import Access, read_access
from streams.connection import Servers
from streams.installation import MAX_SHARDS
from streams.redis_client import RedisAddress

_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,200}")
_ADDRESS = re.compile(r"(\[[0-9a-fA-F:]+\]|[^\s:/]+):(\d{1,5})")


@dataclass(frozen=True)
class Settings:
    kafka: Servers
    topics: list[str]
    redis: RedisAddress
    host: str
    port: int
    name: str
    shards: int
    checkpoint_seconds: int
    access: Access

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> "Settings":
        def read(key: str, example: str, default: str = "") -> str:
            if value := environment.get(f"RAMPGUARD_{key}", "").strip() or default:
                return value
            raise UsageError(f"RAMPGUARD_{key} is not set; for example: export RAMPGUARD_{key}={example}")

        def matching(key: str, pattern: re.Pattern[str], example: str, default: str = "") -> list[str]:
            parts = list(dict.fromkeys(filter(None, map(str.strip, read(key, example, default).split(",")))))
            if not parts or not all(map(pattern.fullmatch, parts)) or (default and len(parts) > 1):
                raise UsageError(f"RAMPGUARD_{key} must look like {example}")
            return parts

        def whole_number(key: str, default: int, largest: int) -> int:
            text = read(key, "", str(default))
            if not text.isdecimal() or not 1 <= int(text) <= largest:
                raise UsageError(f"RAMPGUARD_{key} must be a whole number from 1 to {largest}")
            return int(text)

        def addresses(key: str, example: str, default: str = "") -> list[str]:
            parts = matching(key, _ADDRESS, example, default)
            if any(int(part.rpartition(":")[2]) > 65_535 for part in parts):
                raise UsageError(f"RAMPGUARD_{key} must have a port of at most 65535")
            return parts

        kafka = Servers(",".join(addresses("KAFKA", "localhost:9092"))).secured(kafka_security(environment))
        topics = matching("TOPICS", _TOPIC, "exposures,events")
        redis = redis_address(read("REDIS", "redis://localhost:6379"), environment)
        host, _, port = addresses("LISTEN", DEFAULT_LISTEN, DEFAULT_LISTEN)[0].rpartition(":")
        name = matching("NAME", _TOPIC, "rampguard", "rampguard")[0]
        if own := {f"{name}-frames", f"{name}-rejected", f"{name}-decisions"}.intersection(topics):
            raise UsageError(f"RAMPGUARD_TOPICS names {own.pop()}, which rampguard writes itself")
        shards, checkpoint_seconds = whole_number("SHARDS", 4, MAX_SHARDS), whole_number("CHECKPOINT_SECONDS", 30, 600)
        access = read_access(environment, host := host.strip("[]"))
        return cls(kafka, topics, redis, host, int(port), name, shards, checkpoint_seconds, access)
