"""A copy of the decision log in Kafka, so that no abort is forgotten if Redis loses its data."""

import asyncio
import logging
from collections.abc import Sequence

import msgspec

from monitor.decisions import Decision
from streams.broker import EARLIEST, ensure_topic, open_broker, open_producer
from streams.records import unpack

log = logging.getLogger(__name__)

_CONFIG = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
_POLL_INTERVAL = 0.05  # seconds


async def read_archive(kafka: str, topic: str) -> list[Decision]:
    """Oldest first. Two leaders may both have copied a decision."""
    await ensure_topic(kafka, topic, 1, _CONFIG)
    found: dict[str, Decision] = {}
    async with open_broker(kafka) as broker:
        await broker.partition_counts([topic])
        offset, end = await broker.offset_at(partition := (topic, 0), EARLIEST), None
        while end is None or offset < end:
            fetched = (await broker.fetch({partition: offset}, wait=0))[partition]
            if fetched.error:
                raise fetched.error
            end = fetched.end
            for batch in fetched.batches(offset):
                for value in unpack([batch], offset).values():
                    try:
                        decision = msgspec.json.decode(value, type=Decision)
                        found.setdefault(decision.id, decision)
                    except (msgspec.DecodeError, UnicodeError) as error:
                        log.error("%s has a record that is no decision: %s", topic, error)
                offset = batch.end
    return list(found.values())


async def keep_archiving(kafka: str, topic: str, stored: Sequence[Decision]) -> None:
    """Copy what the topic lacks of `stored`, which grows. Nothing waits for this."""
    archived, position = {each.id for each in await read_archive(kafka, topic)}, 0
    async with open_producer(kafka) as producer:
        while True:
            missing, position = [each for each in stored[position:] if each.id not in archived], len(stored)
            await asyncio.gather(*[await producer.send(topic, msgspec.json.encode(d), partition=0) for d in missing])
            await asyncio.sleep(_POLL_INTERVAL)
