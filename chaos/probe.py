"""Who leads and how far the shards are, from Redis and Kafka. Asking a worker that often would slow it."""

import json

from confluent_kafka import ConsumerGroupState, KafkaException
from confluent_kafka.admin import AdminClient
from redis import Redis, RedisError

from chaos.fleet import Fleet
from devtools.deployment import Deployment

SHARDS = 4
_MAX_SKEW = 2  # seconds, beyond which no verdict is given


class Probe:
    def __init__(self, deployment: Deployment, redis: Redis, fleet: Fleet) -> None:
        self._name, self._kafka, self._redis, self._fleet = deployment.name, deployment.kafka, redis, fleet

    def _key(self, name: str) -> str:
        return f"{{{self._name}}}:{name}"

    def leader(self) -> int | None:
        """Its process id."""
        try:
            holder = self._redis.get(self._key("lease"))
        except RedisError:
            return None
        return holder and int(holder.split()[-2])

    def is_judging_past(self, time: float) -> bool:
        """Whether a sound worker leads, and every shard has published comparable statistics of events after `time`."""
        try:
            stored = [self._redis.hget(self._key(f"shard:{number}"), "progress") for number in range(SHARDS)]
        except RedisError:
            return False
        if not all(stored) or self.leader() not in [each.process.pid for each in self._fleet.sound()]:
            return False
        spans = [(each["oldest"] / 1e6, each["newest"] / 1e6) for each in map(json.loads, stored)]
        return all(oldest > time and newest - oldest <= _MAX_SKEW for oldest, newest in spans)

    def has_every_worker_joined(self) -> bool:
        try:
            if not (installation := self._redis.get(self._key("installation"))):
                return False
            name = f"{self._name}-{json.loads(installation)['id']}"
            # A client that has lived through a broker's restart may never find the coordinator again.
            admin = AdminClient({"bootstrap.servers": self._kafka, "log_level": 0})
            group = admin.describe_consumer_groups([name], request_timeout=5)[name].result(10)
        except (RedisError, KafkaException, TimeoutError):
            return False
        return group.state == ConsumerGroupState.STABLE and len(group.members) == len(self._fleet.workers)

    def is_outbox_empty(self) -> bool:
        return not self._redis.scard(self._key("outbox"))
