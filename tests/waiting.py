"""For tests that watch Kafka, or share an event loop with what they test."""

import asyncio

from confluent_kafka import TopicPartition
from confluent_kafka.admin import OffsetSpec


async def until(condition, meanwhile=None):
    async with asyncio.timeout(120):
        while not condition():
            if meanwhile:
                await meanwhile()
            await asyncio.sleep(0.05)


def end_offset(deployment, topic, partition=0):
    [end] = deployment.admin.list_offsets({TopicPartition(topic, partition): OffsetSpec.latest()}).values()
    return end.result().offset
