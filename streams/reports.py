"""What a shard publishes for the judge: absolute statistics, of the cells and buckets in use only.

Sums are small and travel often. Details are the histograms and windows.
"""

import msgspec
import numpy as np

from monitor.compiled import Array
from monitor.tables import Tables
from monitor.tally import EXPOSURES, Tally, add_sums
from monitor.windows import clear_all_closed, set_clock

_INDEX = np.dtype("<i4")


class _Sparse(msgspec.Struct, array_like=True):
    """Some rows of an array."""

    indices: bytearray
    rows: bytearray

    @staticmethod
    def of(array: Array, indices: Array | None = None) -> "_Sparse":
        indices = np.flatnonzero(array != 0) if indices is None else indices
        return _Sparse(_raw(indices.astype(_INDEX)), _raw(array.take(indices, 0)))

    def like(self, array: Array) -> tuple[Array, Array]:
        indices = np.frombuffer(self.indices, _INDEX)
        return indices, np.frombuffer(self.rows, array.dtype).reshape(len(indices), *array.shape[1:])

    def add_to(self, array: Array) -> None:
        indices, rows = self.like(array)
        array[indices] += rows


class _Details(msgspec.Struct):
    clock: int
    window_starts: list[float]
    displaced: list[float]
    units: _Sparse
    bins: _Sparse
    values: _Sparse
    windows: _Sparse


_COUNTS = ("units", "contaminated", "excluded", "unknown_variants", "duplicates")
_LATEST = ("began", "last_exposed")
_decode_sums = msgspec.msgpack.Decoder(dict[str, _Sparse]).decode
_decode_details = msgspec.msgpack.Decoder(_Details).decode


def _raw(array: Array) -> bytearray:
    return bytearray(array.reshape(-1).view(np.uint8))


def pack_sums(tally: Tally) -> bytes:
    cells, feeds = np.flatnonzero(tally.units), tally.feeds.copy()
    feeds["shard_exposures"] = tally.traffic[EXPOSURES]
    parts = {name: _Sparse.of(getattr(tally, name).reshape(-1)) for name in (*_COUNTS, *_LATEST, "opened")}
    parts |= {name: _Sparse.of(getattr(tally, name), cells) for name in ("times", "sums", "pairs")}
    parts["exposures"] = _Sparse.of(tally.exposures, np.flatnonzero(tally.exposures[:, 0]))
    return msgspec.msgpack.encode(parts | {"feeds": _Sparse.of(feeds, np.flatnonzero(feeds["second"]))})


def merge_sums(into: Tally, packed: list[bytes]) -> None:
    """Replace the sums of `into` with the shards' merged ones."""
    for name in (*_COUNTS, *_LATEST, "opened", "feeds", "exposures", "times", "sums", "pairs"):
        getattr(into, name).view(np.uint8).fill(0)
    for part in map(_decode_sums, packed):
        for name in (*_COUNTS, "exposures", "times", "pairs"):
            part[name].add_to(getattr(into, name))
        for name in _LATEST:
            flat = getattr(into, name).reshape(-1)
            np.maximum.at(flat, *part[name].like(flat))
        add_sums(into.sums, *part["sums"].like(into.sums))
        stages, opened = part["opened"].like(into.opened)
        into.opened[stages] = np.where(into.opened[stages], np.minimum(into.opened[stages], opened), opened)
        # An event is silent if it is so on the shard that heard it last.
        selectors, feeds = part["feeds"].like(into.feeds)
        is_later = feeds["second"] > into.feeds["second"][selectors]
        into.feeds[selectors[is_later]] = feeds[is_later]


def pack_details(tables: Tables, tally: Tally) -> bytes:
    clear_all_closed(tables, tally)
    counts = map(_Sparse.of, (tally.units, tally.bins, tally.values.reshape(-1)))
    rows_per_cell = np.diff(tables.cells["first_window_row"], append=len(tally.windows))
    windows = _Sparse.of(tally.windows, np.flatnonzero(np.repeat(tally.units, rows_per_cell)))
    times = (int(tally.clock[0]), tally.window_starts[0].tolist(), tally.displaced.tolist())
    return msgspec.msgpack.encode(_Details(*times, *counts, windows))  # type: ignore[call-arg]


def merge_details(into: Tally, packed: list[bytes]) -> None:
    """A shard that is still in an earlier window counts as idle in the current one, which favours neither arm."""
    parts = list(map(_decode_details, packed))
    for array in (
        into.detail_units,
        into.bins,
        into.values,
        into.windows,
        into.clock,
        into.window_starts,
        into.displaced,
    ):
        array.fill(0)
    set_clock(into, max((part.clock for part in parts), default=0))
    into.windows_at[:] = into.clock[0]
    for part in parts:
        part.units.add_to(into.detail_units)
        part.bins.add_to(into.bins)
        part.values.add_to(into.values.reshape(-1))
        rows, sums = part.windows.like(into.windows)
        is_current = part.window_starts == into.window_starts[0]
        into.windows[rows] += sums * is_current
        np.maximum(into.displaced, part.displaced * is_current, out=into.displaced)
