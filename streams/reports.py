"""What a shard publishes for the judge: absolute statistics, of the cells in use only."""

import msgspec
import numpy as np

from monitor.compiled import Array
from monitor.tally import SUMS, Tally, add_sums

_INTEGER = np.dtype("<i8")


class _Sums(msgspec.Struct):
    duplicates: int
    unknown_variants: bytearray
    cells: bytearray
    units: bytearray
    contaminated: bytearray
    sums: bytearray


class _Histograms(msgspec.Struct):
    units: bytearray
    buckets: bytearray  # flat indices of the buckets in use
    counts: bytearray


def _raw(array: Array) -> bytearray:
    return bytearray(array.reshape(-1).view(np.uint8))


def pack_sums(tally: Tally) -> bytes:
    cells = np.flatnonzero(tally.units)
    columns = (tally.unknown_variants, cells, tally.units[cells], tally.contaminated[cells], tally.sums.take(cells, 0))
    return msgspec.msgpack.encode(_Sums(int(tally.duplicates[0]), *map(_raw, columns)))


def pack_histograms(tally: Tally) -> bytes:
    buckets = np.flatnonzero(tally.histograms != 0)
    return msgspec.msgpack.encode(_Histograms(*map(_raw, (tally.units, buckets, tally.histograms.take(buckets)))))


def merge_sums(into: Tally, packed: list[bytes]) -> None:
    """Replace the sums of `into` with the shards' merged ones."""
    for column in (into.units, into.contaminated, into.unknown_variants, into.duplicates, into.sums):
        column.view(np.uint8).fill(0)
    for each in packed:
        part = msgspec.msgpack.decode(each, type=_Sums)
        cells = np.frombuffer(part.cells, _INTEGER)
        into.units[cells] += np.frombuffer(part.units, _INTEGER)
        into.contaminated[cells] += np.frombuffer(part.contaminated, _INTEGER)
        into.unknown_variants[:] += np.frombuffer(part.unknown_variants, _INTEGER)
        into.duplicates[0] += part.duplicates
        add_sums(into.sums, cells, np.frombuffer(part.sums, SUMS).reshape(len(cells), into.sums.shape[1]))


def merge_histograms(into: Tally, packed: list[bytes]) -> None:
    into.histograms.fill(0)
    into.histogram_units.fill(0)
    for each in packed:
        part = msgspec.msgpack.decode(each, type=_Histograms)
        into.histogram_units[:] += np.frombuffer(part.units, _INTEGER)
        into.histograms.reshape(-1)[np.frombuffer(part.buckets, _INTEGER)] += np.frombuffer(part.counts, "<i4")
