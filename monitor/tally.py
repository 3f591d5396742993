"""Sufficient statistics of per-unit totals, per cell and slot.

Power sums cover the non-zero totals only and are taken around the first of them, so values near 1e9
with a spread of 1 keep their variance.
"""

from dataclasses import dataclass

import numpy as np

from monitor.bundle import Bundle
from monitor.compiled import Array, Record, inlined, inner, kernel, record_type
from monitor.lanes import LANES
from monitor.layout import Layout
from monitor.memory import aligned_zeros
from monitor.quantiles import VALUE_BUCKETS
from monitor.quantities import SECOND

# p is the unit's prior: the same total over its history before the experiment.
SUMS = record_type("largest_unit", "largest nonzero shift s1 s2 s3 xp p pp ppp negative negative_cubes")
# The power sums of a ratio's totals x and y. Window sums use the same order; a lone total has the first three.
X, XX, XXX, Y, YY, YYY, XY, XXY, XYY = range(9)
MOMENTS = 9
LAST_CLOSED = 1
FEED = np.dtype(
    [
        ("second", "<i8"),  # the clock at a selector's last event
        ("exposures", "<i8"),  # how many had come by then
        ("most_seconds", "<i8"),  # between two of its events
        ("longest_gap", "<i8"),  # in exposures
        ("wait", "<i8"),  # the seconds that it took
        ("usual_gap", "<i8"),  # the second longest, since the longest may have been an outage
        ("delay", "<i8"),  # the median seconds from a unit's enrolment to the event
        ("shard_exposures", "<i8"),  # once merged: the present count on the shard that this record is from
    ]
)
EXPOSURES, FIRST_EXPOSED = range(2)
TOTAL_BEGAN, WINDOWS_BEGAN = range(2)
TIME_ORIGIN = 1_800_000_000 * SECOND  # near enough for squares of times to keep their seconds


@dataclass(frozen=True)
class Tally(Bundle):
    units: Array  # [cell], like the next two
    contaminated: Array
    excluded: Array
    times: Array  # [cell, 2]: the sums of its units' first exposures, in seconds from TIME_ORIGIN, and of their squares
    exposures: (
        Array  # [cell of new units, 2]: its arm's since the last recovery, and the seconds that they took to come
    )
    sums: Array  # [cell, slot]
    pairs: Array  # [cell, pair, moment]
    unknown_variants: Array  # [experiment]
    duplicates: Array  # [1]
    opened: Array  # [stage]: the clock when its first units had come, or 0
    traffic: Array  # the exposures to any experiment, and the clock at the first
    last_exposed: Array  # [experiment]: the clock
    feeds: Array  # [selector]
    began: Array  # [stage, slot, 2]: the clock when an edited plan added the total, and its windows; or 0
    # The rest is large and travels less often, with its own count of units.
    detail_units: Array  # [cell]
    bins: Array  # histograms of the non-zero totals
    values: Array  # [row, bucket]: histograms of events' values, per arm
    windows: Array  # [row, lane]
    windows_at: Array  # [cell]: the clock when its rows were last brought up to date
    window_starts: Array  # [1, lane]
    displaced: Array  # [lane]: the window also holds some sources' events of this many seconds before it
    clock: Array  # in seconds: the time, and when a window last closed


def empty_tally(layout: Layout) -> Tally:
    cells = len(layout.tables.cells)
    return Tally(
        units=np.zeros(cells, np.int64),
        contaminated=np.zeros(cells, np.int64),
        excluded=np.zeros(cells, np.int64),
        times=np.zeros((cells, 2)),
        exposures=np.zeros((cells, 2), np.int64),
        sums=aligned_zeros((cells, layout.width), SUMS),
        pairs=np.zeros((cells, layout.pair_width, MOMENTS)),
        unknown_variants=np.zeros(len(layout.names), np.int64),
        duplicates=np.zeros(1, np.int64),
        opened=np.zeros(len(layout.stages), np.int64),
        traffic=np.zeros(2, np.int64),
        last_exposed=np.zeros(len(layout.names), np.int64),
        feeds=np.zeros(len(layout.tables.selectors), FEED),
        began=np.zeros((len(layout.stages), layout.width, 2), np.int64),
        detail_units=np.zeros(cells, np.int64),
        bins=aligned_zeros((layout.bins,), np.int32),
        values=np.zeros((layout.value_rows, VALUE_BUCKETS), np.int64),
        windows=aligned_zeros((layout.window_rows, LANES), np.float64),
        windows_at=np.zeros(cells, np.int64),
        window_starts=np.zeros((1, LANES)),
        displaced=np.zeros(LANES),
        clock=np.zeros(2, np.int64),
    )


@inlined
def move_total(sums: Record, unit: int, prior: float, old: float, new: float) -> None:
    """Replace one unit's total. A unit that joins or leaves the cell moves from or to 0."""
    if sums.nonzero == 0:
        sums.shift = new
        sums.s1 = sums.s2 = sums.s3 = 0.0
    # Written without branches, since whether a total is 0 cannot be predicted.
    was_counted, is_counted = 1.0 if old != 0 else 0.0, 1.0 if new != 0 else 0.0
    before, after = (old - sums.shift) * was_counted, (new - sums.shift) * is_counted
    sums.nonzero += is_counted - was_counted
    sums.s1 += after - before
    sums.s2 += after * after - before * before
    sums.s3 += after * after * after - before * before * before
    sums.xp += (new - old) * prior
    if min(old, new) < 0:
        sums.negative += int(new < 0) - int(old < 0)
        sums.negative_cubes += min(new, 0.0) ** 3 - min(old, 0.0) ** 3
    if abs(new) > sums.largest:
        sums.largest, sums.largest_unit = abs(new), unit


@inlined
def add_pair(moments: Array, x: float, y: float, sign: int) -> None:
    moments[X] += sign * x
    moments[XX] += sign * x * x
    moments[XXX] += sign * x * x * x
    moments[Y] += sign * y
    moments[YY] += sign * y * y
    moments[YYY] += sign * y * y * y
    moments[XY] += sign * x * y
    moments[XXY] += sign * x * x * y
    moments[XYY] += sign * x * y * y


@inner
def _around(sums: Record, centre: float) -> tuple[float, float, float]:
    """The power sums of the non-zero totals, moved to another centre."""
    if sums.nonzero == 0:
        return 0.0, 0.0, 0.0
    gap = sums.shift - centre
    return (
        sums.s1 + sums.nonzero * gap,
        sums.s2 + gap * (2 * sums.s1 + sums.nonzero * gap),
        sums.s3 + gap * (3 * sums.s2 + gap * (3 * sums.s1 + sums.nonzero * gap)),
    )


@inner
def grand_total(sums: Record) -> float:
    return float(_around(sums, 0.0)[0])


@inner
def central_sums(sums: Record, units: float, centre: float) -> tuple[float, float]:
    """Σ(x - centre)² and Σ(x - centre)³ over all the cell's units, zeros included."""
    _, squares, cubes = _around(sums, centre)
    zeros = units - sums.nonzero
    return squares + zeros * centre * centre, cubes - zeros * centre * centre * centre


@kernel
def add_sums(merged: Array, targets: Array, added: Array) -> None:
    """Merge row i of `added` into row `targets[i]` of `merged`. They must describe different units."""
    for row in range(len(targets)):
        for slot in range(added.shape[1]):
            into, part = merged[targets[row], slot], added[row, slot]
            if into.nonzero == 0:
                into.shift = part.shift
            s1, s2, s3 = _around(part, into.shift)
            into.nonzero += part.nonzero
            into.negative += part.negative
            into.negative_cubes += part.negative_cubes
            into.s1, into.s2, into.s3 = into.s1 + s1, into.s2 + s2, into.s3 + s3
            into.xp += part.xp
            into.p, into.pp, into.ppp = into.p + part.p, into.pp + part.pp, into.ppp + part.ppp
            if part.largest > into.largest:
                into.largest, into.largest_unit = part.largest, part.largest_unit
