"""The values in Kafka's record batches, as one text with a line for each.

aiokafka would build an object for every record, which costs more than decoding it. The layout is that of message
format 2: https://kafka.apache.org/documentation/#record
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from aiokafka.errors import CorruptRecordException

from monitor.compiled import Array, inlined, kernel

_NEWLINE = ord("\n")


class Batch(NamedTuple):
    time: int  # Kafka's timestamp, in microseconds
    first: int  # its base offset
    end: int  # the offset to go on from
    size: int  # in records
    body: bytes | memoryview  # its records, uncompressed


class Records(NamedTuple):
    """Values with their offsets, without tombstones. A value may have line breaks of its own."""

    text: Array
    starts: Array  # of each value in `text`, and then of the one that would follow
    offsets: Array

    def part(self, first: int, end: int) -> "Records":
        return Records(self.text, self.starts[first : end + 1], self.offsets[first:end])

    def lines(self) -> memoryview:
        return self.text[self.starts[0] : self.starts[-1]].data

    def value(self, index: int) -> bytes:
        return self.text[self.starts[index] : self.starts[index + 1] - 1].tobytes()

    def values(self) -> list[bytes]:
        text, starts = bytes(self.lines()), (self.starts - self.starts[0]).tolist()
        return [text[start : following - 1] for start, following in pairwise(starts)]


def unpack(batches: Sequence[Batch], start: int) -> Records:
    """The records from offset `start` on."""
    bodies = np.frombuffer(batches[0].body if len(batches) == 1 else b"".join(each.body for each in batches), np.uint8)
    bodies.flags.writeable = False  # or the kernel would be compiled once more
    headers = np.array([(each.first, each.size) for each in batches], np.int64)
    most = sum(each.size for each in batches)
    text, starts, offsets = np.empty(len(bodies), np.uint8), np.zeros(most + 1, np.int64), np.empty(most, np.int64)
    if (count := _copy_values(bodies, headers, start, text, starts, offsets)) < 0:
        raise CorruptRecordException(f"malformed records at offset {batches[0].first}")
    return Records(text, starts, offsets).part(0, count)


@inlined
def _varint(data: Array, at: int) -> tuple[int, int]:
    """A zigzag number and the position after it, which is past the end of `data` if that cuts it short."""
    number = shift = 0
    while 0 <= at < len(data) and shift < 64:
        byte = int(data[at])
        number, shift, at = number | (byte & 0x7F) << shift, shift + 7, at + 1
        if byte < 0x80:
            return (number >> 1) ^ -(number & 1), at
    return 0, len(data) + 1


@kernel
def _copy_values(data: Array, headers: Array, start: int, text: Array, starts: Array, offsets: Array) -> int:
    """Returns how many, or -1."""
    at = count = written = 0
    for batch in range(len(headers)):
        for _ in range(headers[batch, 1]):
            length, at = _varint(data, at)
            if not 0 < length <= len(data) - at:
                return -1
            end = at + length
            _, at = _varint(data, at + 1)  # the attributes, then the timestamp
            delta, at = _varint(data, at)
            key_size, at = _varint(data, at)
            size, at = _varint(data, at + max(key_size, 0))
            if at > end or size > end - at:
                return -1
            if size >= 0 and headers[batch, 0] + delta >= start:
                source, target = data[at : at + size], text[written : written + size]
                for index in range(size):
                    target[index] = source[index]
                text[written + size] = _NEWLINE
                written += size + 1
                offsets[count], starts[count + 1] = headers[batch, 0] + delta, written
                count += 1
            at = end
    return count
