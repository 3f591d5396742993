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
        # An event's name, or for an exposure the complement of its experiment's: they cannot clash.
        ("subject", "<i8"),
        # An exposure's variant; for other events the key that finds duplicates, or 0.
        ("tag", "<i8"),
        ("value", "<f8"),
    ]
)


class EventCounts(msgspec.Struct, frozen=True):
    read: int = 0
    rejected: dict[str, int] = {}

    def __add__(self, other: Self) -> "EventCounts":
        return EventCounts(self.read + other.read, dict(Counter(self.rejected) + Counter(other.rejected)))

    @staticmethod
    def of(read: int, reasons: Iterable[str]) -> "EventCounts":
        return EventCounts(read, dict(Counter(reasons)))
