"""From decoded events to the rows that a plan wants: filters on properties, exclusions and segments.

Real streams repeat few values, so each condition is tried once per distinct value.
"""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from monitor.compiled import Array
from monitor.fold import is_wanted
from monitor.keys import key_of
from monitor.layout import Layout
from monitor.metrics import Condition, Scalar
from monitor.quantities import SECOND
from monitor.rows import FLAG_AGE_SHIFT, IS_COPY, LARGEST_FLAG_AGE
from monitor.segments import MISSING, Segments
from streams.events import Decoded, EventType, read_time

_MOST_REMEMBERED = 50_000
_ASSIGNED_AT = "assigned_at"


class Selected(NamedTuple):
    rows: Array
    positions: Array  # of each row's record
    excluded: int  # records


class _Remembered(dict[Scalar, int]):
    def __init__(self, function: Callable[[Scalar], int]) -> None:
        self._function = function

    def __missing__(self, value: Scalar) -> int:
        if len(self) >= _MOST_REMEMBERED:
            self.clear()
        self[value] = result = self._function(value)
        return result


class Selection:
    def __init__(self, layout: Layout, segments: Segments) -> None:
        plan, self._layout, self.segments = layout.plan, layout, segments
        self._filters = [
            (
                key_of(each.event),
                key_of(each.subject),
                [(name, _Remembered(c.holds)) for name, c in _conditions(each.where)],
            )
            for each in layout.catalogue.selectors
            if each.where
        ]
        self._exclusions = [(name, _Remembered(condition.holds)) for name, condition in plan.exclude.where.items()]
        self._codes = {name: _Remembered(partial(self._code, name)) for name in segments.labels()}
        tests = [*self._exclusions, *(test for *_, tests in self._filters for test in tests)]
        self._tests = [*tests, *self._codes.items()]
        filters = (pair for each in layout.catalogue.selectors for pair in _conditions(each.where))
        conditions = [*plan.exclude.where.items(), *filters]
        numeric = {name for name, each in conditions if (each.min, each.max) != (None, None)}
        self._assigned_at = _Remembered(read_time) if (layout.tables.stages["strata"] > 1).any() else None
        properties = [name for name, _ in self._tests] + [_ASSIGNED_AT] * (self._assigned_at is not None)
        self.event_type = EventType(properties, numeric)
        events = [each.event for each in layout.catalogue.selectors]
        self.most_rows_per_record = max(map(events.count, events), default=1)

    def select(self, decoded: Decoded) -> Selected:
        rows, excluded = decoded.rows, 0
        if self._exclusions:
            # Each property is a reason of its own, as in: a crawler, or a member of staff.
            valid = np.flatnonzero(rows["unit"])
            unwanted = valid[np.any([self._try(decoded, valid, *each) for each in self._exclusions], axis=0)]
            rows["subject"][unwanted], excluded = 0, len(unwanted)
        wanted = is_wanted(self._layout, rows)
        positions = np.flatnonzero(wanted)
        if self._codes or self._assigned_at is not None:
            exposures = positions[np.isin(rows["subject"][positions], self._layout.exposure_subjects)]
            rows["value"][exposures] = sum(self._try(decoded, exposures, *each) for each in self._codes.items())
            if self._assigned_at is not None:
                assigned = self._try(decoded, exposures, _ASSIGNED_AT, self._assigned_at)
                ages = 1 + np.clip((rows["ts"][exposures] - assigned) // SECOND, 0, LARGEST_FLAG_AGE - 1)
                rows["value"][exposures] += np.where(assigned > 0, ages << FLAG_AGE_SHIFT, 0)
        if not self._filters:
            return Selected(rows if len(positions) == len(rows) else rows.take(positions), positions, excluded)

        parts, places = [rows.take(positions)], [positions]
        for event, subject, tests in self._filters:
            matches = np.flatnonzero(rows["subject"] == event)
            for test in tests:
                matches = matches[self._try(decoded, matches, *test) != 0]
            part = rows.take(matches)
            part["subject"] = subject
            # Each selector finds its own duplicates.
            part["tag"] = np.where(part["tag"], part["tag"] ^ subject & ~IS_COPY, 0) | wanted[matches] * IS_COPY
            wanted[matches] = True
            parts.append(part)
            places.append(matches)
        order = np.argsort(joined := np.concatenate(places), kind="stable")
        return Selected(np.concatenate(parts).take(order), joined[order], excluded)

    def absent_properties(self) -> list[str]:
        """Those that were looked for and never had a value, as when a name is misspelt."""
        present = {name for name, results in self._tests if results.keys() - {None, ""}}
        return list(dict.fromkeys(name for name, results in self._tests if results and name not in present))

    def _try(self, decoded: Decoded, positions: Array, name: str, results: _Remembered) -> Array:
        values = map(attrgetter(self.event_type.attributes[name]), map(decoded.events.__getitem__, positions.tolist()))
        return np.fromiter(map(results.__getitem__, values), np.int64, len(positions))

    def _code(self, segment: str, value: Scalar) -> int:
        label = str(value).lower() if isinstance(value, bool) else str("" if value is None else value).strip()
        return self.segments.code(segment, label or MISSING)


def _conditions(where: tuple[tuple[str, str], ...]) -> list[tuple[str, Condition]]:
    return [(name, Condition.model_validate_json(condition)) for name, condition in where]
