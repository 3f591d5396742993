"""Rows from files, handed to a History in event time."""

from collections.abc import Iterator

import numpy as np

from monitor.compiled import Array
from monitor.history import ROWS_TO_CHECK_CLOCKS, History, in_steps, in_time_order, trusted_end
from monitor.memory import next_capacity
from monitor.rows import ROW

_ROWS_PER_STEP = 65_536
_MOST_WAITING = 3 * ROWS_TO_CHECK_CLOCKS


class OutOfOrder(Exception):
    """A row belongs before some that have been judged."""


class Recording:
    """With `may_start_early`, rows are judged and let go while they come sorted. Otherwise all wait for the end."""

    def __init__(self, history: History, may_start_early: bool) -> None:
        self._history, self._may_start_early = history, may_start_early
        self._rows, self._count = np.empty(_ROWS_PER_STEP, ROW), 0
        self._judged_until: int | None = None

    def add(self, more: Array) -> None:
        end = self._count + len(more)
        if end > len(self._rows):
            waiting, self._rows = self._rows[: self._count], np.empty(next_capacity(end, ROW.itemsize), ROW)
            _copy(waiting, self._rows)
        _copy(more, self._rows[self._count :])
        self._count = end
        if self._may_start_early and end >= _MOST_WAITING:
            self._judge_all_but_the_latest()

    def finish(self) -> list[tuple[Array, int | None]]:
        """The steps that are left, each as the arguments of `History.add`."""
        rows = self._waiting_in_order()
        clock_limit = trusted_end(self._history.layout, rows)
        return [(step, clock_limit) for step in in_steps(rows, _ROWS_PER_STEP)]

    def _waiting_in_order(self) -> Array:
        rows = in_time_order(self._rows[: self._count])
        if self._judged_until is not None and len(rows) and rows["ts"][0] <= self._judged_until:
            raise OutOfOrder
        return rows

    def _judge_all_but_the_latest(self) -> None:
        rows, judged = self._waiting_in_order(), 0
        if rows.base is not self._rows:
            self._may_start_early = False
            return
        for step in _leaving(rows, ROWS_TO_CHECK_CLOCKS):
            self._history.add(step)
            judged, self._judged_until = judged + len(step), int(step["ts"][-1])
        self._may_start_early = judged > 0
        _copy(rows[judged:], self._rows)
        self._count -= judged


def _leaving(rows: Array, kept: int) -> Iterator[Array]:
    left = len(rows)
    for step in in_steps(rows, _ROWS_PER_STEP):
        if (left := left - len(step)) >= kept:
            yield step


def _copy(rows: Array, into: Array) -> None:
    """As words, which numpy copies several times faster than records."""
    into[: len(rows)].view(np.int64)[:] = rows.view(np.int64)
