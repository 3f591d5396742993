"""Changes of units' totals, queued on their way into the sums and histograms.

Applied one by one they mostly wait for memory. In bulk their buckets are vectorised, and the waits overlap.
"""

from dataclasses import dataclass

import numpy as np

from monitor.buckets import bucket_of
from monitor.bundle import Bundle
from monitor.compiled import Array, inlined, outlined
from monitor.tables import Tables
from monitor.tally import Tally, central_sums, move_total

_CAPACITY = 1032  # no power of two, or its columns would compete for the same cache sets
_OLD, _NEW, _PRIOR = range(3)


@dataclass(frozen=True)
class Moves(Bundle):
    count: Array  # [1]
    places: Array  # [move]: a cell times the tally's width, plus a slot
    units: Array
    totals: Array  # [old, new or prior, move]
    buckets: Array  # scratch: [old or new, move]
    has_spoiled_sums: Array  # [1]


def empty_moves() -> Moves:
    places, units = np.zeros((2, _CAPACITY), np.int64)
    totals, buckets = np.zeros((3, _CAPACITY)), np.zeros((2, _CAPACITY), np.int32)
    return Moves(np.zeros(1, np.int64), places, units, totals, buckets, np.zeros(1, bool))


@inlined
def queue_move(
    tables: Tables, tally: Tally, moves: Moves, place: int, unit: int, prior: float, old: float, new: float
) -> None:
    at = moves.count[0]
    moves.places[at], moves.units[at] = place, unit
    moves.totals[_OLD, at], moves.totals[_NEW, at], moves.totals[_PRIOR, at] = old, new, prior
    moves.count[0] = count = moves.count[0] + int(old != new)
    if count == _CAPACITY:
        apply_moves(tables, tally, moves)


@outlined
def apply_moves(tables: Tables, tally: Tally, moves: Moves) -> None:
    count, moves.count[0] = moves.count[0], 0
    for side in (_OLD, _NEW):
        totals, buckets = moves.totals[side], moves.buckets[side]
        for at in range(count):
            buckets[at] = bucket_of(totals[at]) if totals[at] != 0 else -1
    olds, news, priors = moves.totals[_OLD], moves.totals[_NEW], moves.totals[_PRIOR]
    # A total of 0 is in no bucket, and a slot may have no histogram. Both write to the spare first bin.
    for at in range(count):
        first, old, new = (
            tables.first_bins[moves.places[at]],
            moves.buckets[_OLD, at],
            moves.buckets[_NEW, at],
        )
        tally.bins[(first + old) & ~((first | old) >> 31)] -= 1
        tally.bins[(first + new) & ~((first | new) >> 31)] += 1
    tally.bins[0] = 0
    for at in range(count):
        sums, old = tally.sums[0, moves.places[at]], olds[at]  # runs on into the rows of the other cells
        move_total(sums, moves.units[at], priors[at], old, news[at])
        # A total that dwarfed all the others leaves a rounding error that does too.
        if abs(news[at]) < abs(old) and sums.nonzero and old * old > 1e6 * central_sums(sums, sums.nonzero, 0.0)[0]:
            moves.has_spoiled_sums[0] = True
