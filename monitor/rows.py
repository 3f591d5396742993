"""The one shape in which events reach the fold, whatever their source."""

from collections import Counter
from collections.abc import Iterable
from typing import Self

import msgspec
import numpy as np

ROW = np.dtype(
    [
        ("unit", "<i8"),
        ("ts", "<i8"),
        # The key of an event's selector, or the complement of an exposure's experiment's: they cannot clash.
        ("subject", "<i8"),
        # An exposure's variant; for other events the key that finds duplicates, or 0.
        ("tag", "<i8"),
        # -0.0 if an event has none; for an exposure, the code of its segments and its flag's age.
        ("value", "<f8"),
    ]
)
# An event that matches several selectors becomes a row for each. This bit of the tag marks all but one.
IS_COPY = 1
# Above the segments' code: 1 plus the seconds from `assigned_at` to the exposure, or 0 if it has none.
FLAG_AGE_SHIFT, LARGEST_FLAG_AGE = 32, 2**20


class EventCounts(msgspec.Struct, frozen=True):
    read: int = 0
    rejected: dict[str, int] = {}
    excluded: int = 0

    def __add__(self, other: Self) -> "EventCounts":
        rejected = dict(Counter(self.rejected) + Counter(other.rejected)) if other.rejected else self.rejected
        return EventCounts(self.read + other.read, rejected, self.excluded + other.excluded)

    @staticmethod
    def of(read: int, reasons: Iterable[str], excluded: int = 0) -> "EventCounts":
        return EventCounts(read, dict(Counter(reasons)), excluded)
