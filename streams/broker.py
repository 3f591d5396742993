"""Kafka requests below the level of a consumer, which give whole record batches."""

import asyncio
import struct
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
from aiokafka import AIOKafkaClient, AIOKafkaProducer, codec, errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.offset import OffsetRequest
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.memory_records import MemoryRecords

from streams.connection import REQUEST_TIMEOUT as REQUEST_TIMEOUT
from streams.connection import client_options
from streams.records import Batch

EARLIEST, LATEST = -2, -1
_READ_COMMITTED = 1
_PARTITION_BYTES = 1 << 20
_ENOUGH_BYTES = 1 << 18
_RESPONSE_BYTES = 32 << 20
_HEADER = struct.Struct(">8xi45xi")  # of a batch: its length, and its count of records
_BYTES_BEFORE_LENGTH_COUNTS, _BYTES_BEFORE_CHECKED = 12, 21
_DECOMPRESS = (memoryview, codec.gzip_decode, codec.snappy_decode, codec.lz4_decode, codec.zstd_decode)

Partition = tuple[str, int]


class Fetched(NamedTuple):
    error: Exception | None
    end: int = -1  # of the committed records
    has_open_transaction: bool = False
    aborted: list[tuple[int, int]] | None = None  # producer, first offset
    data: bytes = b""

    def batches(self, start: int) -> Iterator[Batch]:
        """Those that end after offset `start`. Transaction markers and aborted transactions come out empty."""
        aborted = sorted(self.aborted or [], key=lambda each: -each[1])
        aborting: set[int] = set()
        for batch, count, body in _whole_batches(self.data):
            first, end, time = batch.base_offset, batch.next_offset, 1000 * batch.max_timestamp
            while aborted and aborted[-1][1] <= first:
                aborting.add(aborted.pop()[0])
            if batch.is_control_batch and any(ControlRecord.parse(each.key) == ABORT_MARKER for each in batch):
                aborting.discard(batch.producer_id)
            if end <= start:
                continue
            if batch.is_control_batch or (batch.is_transactional and batch.producer_id in aborting):
                yield Batch(time, first, end, 0, b"")
            else:
                yield Batch(time, first, end, count, _DECOMPRESS[batch.compression_type](body))


def _whole_batches(data: bytes) -> Iterator[tuple[Any, int, memoryview]]:
    """Each with its record count and its records' bytes, which aiokafka does not show."""
    records, position = MemoryRecords(data), 0
    while records.has_next():
        batch = records.next_batch()
        if not hasattr(batch, "next_offset"):
            raise errors.UnsupportedForMessageFormatError("records must be in the format of Kafka 0.11 or later")
        length, count = _HEADER.unpack_from(data, position)
        end = position + _BYTES_BEFORE_LENGTH_COUNTS + length
        # aiokafka's checksum does not use the processor's instruction, and takes twenty times as long.
        if google_crc32c.value(np.frombuffer(data, np.uint8)[position + _BYTES_BEFORE_CHECKED : end]) != batch.crc:
            raise errors.CorruptRecordException(f"bad checksum at offset {batch.base_offset}")
        yield batch, count, memoryview(data)[position + _HEADER.size : end]
        position = end


class Broker:
    def __init__(self, client: Any) -> None:
        self._client = client
        self._leaders: dict[Partition, int] = {}

    async def partition_counts(self, topics: list[str]) -> dict[str, int]:
        """Also learns the leaders. A topic that does not exist counts 0, and is not created."""
        request = MetadataRequest(topics, allow_auto_topic_creation=False)
        metadata = await self._client.send(self._client.get_random_node(), request)
        counts = {}
        for code, topic, _, partitions in metadata.topics:
            if errors.for_code(code) not in (errors.NoError, errors.UnknownTopicOrPartitionError):
                raise errors.for_code(code)(topic)
            counts[topic] = len(partitions)
            self._leaders |= {(topic, partition): leader for _, partition, leader, *_ in partitions}
        if any(self._client.cluster.broker_metadata(node) is None for node in set(self._leaders.values()) - {-1}):
            await self._client.force_metadata_update()
        return counts

    async def fetch(self, offsets: Mapping[Partition, int], wait: float) -> dict[Partition, Fetched]:
        """Wait out `wait` unless much has come, so that a trickle is handled in few rounds."""
        by_leader: dict[int, dict[str, list[tuple[int, int, int]]]] = defaultdict(lambda: defaultdict(list))
        for (topic, number), offset in offsets.items():
            by_leader[self._leaders.get((topic, number), -1)][topic].append((number, offset, _PARTITION_BYTES))
        results = dict.fromkeys(offsets, Fetched(errors.LeaderNotAvailableError()))

        async def ask(node: int, topics: dict[str, list[tuple[int, int, int]]]) -> None:
            limits = (int(1000 * wait), _ENOUGH_BYTES, _RESPONSE_BYTES)
            try:
                response = await self._client.send(node, FetchRequest(*limits, _READ_COMMITTED, list(topics.items())))
            except errors.KafkaError as error:
                results.update({(topic, each[0]): Fetched(error) for topic in topics for each in topics[topic]})
                return
            for topic, partitions in response.topics:
                for number, code, high_water, stable, *rest in partitions:
                    aborted = rest[-3] if response.API_VERSION >= 11 else rest[-2]
                    failure = errors.for_code(code)() if code else None
                    results[topic, number] = Fetched(failure, stable, stable < high_water, aborted, rest[-1] or b"")

        await asyncio.gather(*(ask(node, topics) for node, topics in by_leader.items() if node != -1))
        return results

    async def offset_at(self, partition: Partition, milliseconds: int) -> int:
        """The first offset at or after a time, or the end; EARLIEST and LATEST are times too."""
        topic, number = partition
        request = OffsetRequest(-1, _READ_COMMITTED, [(topic, [(number, milliseconds)])])
        response = await self._client.send(self._leaders.get(partition, -1), request)
        _, code, _, offset = response.topics[0][1][0][:4]
        if code:
            raise errors.for_code(code)(partition)
        return int(offset) if offset >= 0 else await self.offset_at(partition, LATEST)


@asynccontextmanager
async def open_client(servers: str) -> AsyncIterator[Any]:
    client = AIOKafkaClient(**client_options(servers))
    try:
        await client.bootstrap()
        yield client
    finally:
        await client.close()


@asynccontextmanager
async def open_broker(servers: str) -> AsyncIterator[Broker]:
    async with open_client(servers) as client:
        yield Broker(client)


@asynccontextmanager
async def open_producer(servers: str) -> AsyncIterator[Any]:
    producer = AIOKafkaProducer(**client_options(servers), enable_idempotence=True, max_request_size=2 << 20)
    try:
        await producer.start()
        yield producer
    finally:
        # Stopping flushes first, and an idempotent producer retries without end while the broker is away.
        stopping = asyncio.create_task(producer.stop())
        if not (await asyncio.wait([stopping], timeout=2))[0]:
            stopping.cancel()
            await producer._sender.close()
            await producer.client.close()


async def ensure_topic(servers: str, topic: str, partitions: int, configs: dict[str, str]) -> int:
    """Create the topic unless it exists. Returns how many partitions it has."""
    async with open_broker(servers) as broker:
        if existing := (await broker.partition_counts([topic]))[topic]:
            return existing
        admin = AIOKafkaAdminClient(**client_options(servers))
        try:
            await admin.start()
            replicas = min(3, len((await admin.describe_cluster())["brokers"]))
            response = await admin.create_topics([NewTopic(topic, partitions, replicas, topic_configs=configs)])
        finally:
            await admin.close()
        failure = errors.for_code(response.topic_errors[0][1])
        if failure is errors.TopicAuthorizationFailedError:
            raise failure(f"Kafka's ACLs must allow Create on topic {topic}, unless you create it yourself")
        if failure not in (errors.NoError, errors.TopicAlreadyExistsError):
            raise failure(f"creating {topic}")
        async with asyncio.timeout(REQUEST_TIMEOUT):
            while not (created := (await broker.partition_counts([topic]))[topic]):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        return created
