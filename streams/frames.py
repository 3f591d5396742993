"""Frames: what readers send to shards through the internal topic. docs/storage.md gives the format."""

from collections.abc import Iterator

import msgspec
import numpy as np

from monitor.compiled import Array
from monitor.rows import EventCounts
from monitor.segments import Labels

FORMAT = 1
MAX_ROWS = 16_384  # at 54 bytes each, a frame stays under 900 KB
SOURCE_INDEX = np.dtype("<u2")
OFFSET = np.dtype("<i8")
ARRIVAL = np.dtype("<u4")


class Position(msgspec.Struct, frozen=True, omit_defaults=True):
    """How far a source partition has been read. Counts are absolute, so a repeat cannot double them."""

    offset: int = 0  # the next to read
    base: int = 0  # added to Kafka's offsets, so that they go on rising if the topic is made anew
    counts: EventCounts = EventCounts()
    history_end: int | None = None  # where the partition ended when it was first read
    record_time: int = 0  # Kafka's timestamp of the last record
    lost: int = 0  # offsets that Kafka deleted before they were read

    @property
    def is_past_history(self) -> bool:
        return self.history_end is not None and self.offset >= self.history_end


class Span(msgspec.Struct, frozen=True, array_like=True):
    source: str  # topic/partition
    start: int
    end: Position
    as_of: int  # everything that reached the partition by this time has been sent


class Frame(msgspec.Struct, frozen=True):
    format: int
    installation: str
    partitions: dict[str, int]  # of every source topic, whoever reads them; 0 if it does not exist
    spans: list[Span]
    labels: Labels  # what the exposures' segment codes mean
    rows: bytearray = bytearray()
    sources: bytearray = bytearray()  # each row's index into spans
    offsets: bytearray = bytearray()
    arrivals: bytearray = bytearray()  # the second at which each reached its source; a backlog's frame spans hours


encode_frame = msgspec.msgpack.Encoder().encode
decode_frame = msgspec.msgpack.Decoder(Frame).decode


def source_name(topic: str, partition: int) -> str:
    return f"{topic}/{partition}"


def make_frames(header: Frame, shards: int, destinations: Array, *columns: Array) -> Iterator[Frame]:
    """A frame for every shard, from rows, source indices, offsets and arrivals. An empty one is a heartbeat."""
    for shard in range(shards):
        chosen = np.flatnonzero(destinations == shard)
        rows, sources, offsets, arrivals = (column.take(chosen).view(np.uint8).data for column in columns)
        yield msgspec.structs.replace(header, rows=rows, sources=sources, offsets=offsets, arrivals=arrivals)
