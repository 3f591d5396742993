"""Fold and judge events in event time, with no servers: what `replay` and `demo` run."""

from collections import deque

import numpy as np

from monitor.compiled import Array, kernel
from monitor.decisions import Decision
from monitor.evidence import Freshness
from monitor.findings import Findings, weigh_stages
from monitor.fold import Fold, State, fold_rows, needs_tidying
from monitor.judge import Judge
from monitor.layout import Layout, Tables
from monitor.quantities import ALWAYS, micros
from monitor.rows import EventCounts
from monitor.status import Status, build_status

LOOK_GROWTH = 0.02  # a stage is judged again once its units or its events have grown by this much
_MIN_UNITS_TO_DOUBT_CLOCKS = 100
_ROWS_TO_CHECK_CLOCKS = 200_000


class History:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.fold = Fold(layout)
        self.judge = Judge(layout)
        self.now = ALWAYS
        self.fold.state.pace["units_due"] = self.fold.state.pace["events_due"] = 1
        self._milestones = deque(self.judge.milestones)
        self._held = np.zeros(len(layout.stages), bool)

    def add(self, rows: Array, clock_limit: int | None = None) -> list[Decision]:
        """Take the next rows, sorted by time. The clock follows them, but not past `clock_limit`."""
        if not len(rows):
            return []
        first, last = int(rows["ts"][0]), int(rows["ts"][-1])
        limit = last if clock_limit is None else min(last, clock_limit)
        self.fold.forget(first)
        decisions = []
        while self._milestones and self._milestones[0][0] <= limit:
            time, name = self._milestones.popleft()
            before = int(np.searchsorted(rows["ts"], time))
            decisions += self._run(rows[:before], limit)
            rows, self.now = rows[before:], max(self.now, time)
            decisions += self._look_at([name])
        decisions += self._run(rows, limit)
        self.fold.mark_arrival(last)
        return decisions

    def finish(self) -> list[Decision]:
        """A last look, since up to 2% of the data may have come after the latest."""
        return self._look_at(self.layout.names) if self.now != ALWAYS else []

    def status(self, events: EventCounts) -> Status:
        return build_status(self.layout, self.fold.tally, events, self.judge.standings, self.now, Freshness())

    def _run(self, rows: Array, limit: int) -> list[Decision]:
        decisions, position = [], 0
        attention = np.zeros(len(self.layout.stages), bool)
        while position < len(rows):
            arguments = (self.layout.tables, self.fold.state, self.judge.findings, self._held, attention)
            position = _fold_until_notable(*arguments, rows, position)
            self.fold.tidy()
            if position:
                self.now = max(self.now, min(limit, int(rows["ts"][position - 1])))
            if len(stages := np.flatnonzero(attention)):
                attention[stages] = False
                decisions += self._look_at(sorted({self.layout.stages[s].shape.experiment for s in stages}))
        return decisions

    def _look_at(self, names: list[str]) -> list[Decision]:
        decisions = self.judge.look_at(names, self.fold.tally, self.now)
        for decision in decisions:
            standing = self.judge.standings[decision.experiment]
            standing.extend([decision])
            stages = [stage.index for stage in self.layout.stages_of[decision.experiment]]
            self._held[stages] = bool(standing.holds) and not standing.aborts
            if all(map(standing.is_off, self.layout.plan.experiments[decision.experiment].arms[1:])):
                self.fold.state.pace["units_due"][stages] = self.fold.state.pace["events_due"][stages] = -1
        return decisions


def in_time_order(rows: Array) -> Array:
    times = rows["ts"]
    return rows if (times[1:] >= times[:-1]).all() else rows.take(np.argsort(times, kind="stable"))


def trusted_end(layout: Layout, rows: Array) -> int | None:
    """How far sorted rows may move the clock: the latest 0.1% of units may have wrong clocks of their own."""
    newest_first = rows[::-1][:_ROWS_TO_CHECK_CLOCKS]
    latest_of_each_unit = np.sort(np.unique(newest_first["unit"], return_index=True)[1])
    if len(latest_of_each_unit) < _MIN_UNITS_TO_DOUBT_CLOCKS:
        return None
    doubted = max(1, len(latest_of_each_unit) // 1000)
    return int(newest_first["ts"][latest_of_each_unit[doubted]]) + micros(layout.plan.lateness)


@kernel
def _fold_until_notable(
    tables: Tables, state: State, findings: Findings, held: Array, attention: Array, rows: Array, position: int
) -> int:
    """Fold, and weigh each stage as it falls due, until one needs `attention` or memory must grow."""
    signals, is_notable = state.signals[0], False
    while position < len(rows) and not is_notable:
        position = fold_rows(tables, state, rows, position)
        if needs_tidying(state) or signals.sums_spoiled:
            break
        weigh_stages(tables, state.tally, state.tally.units, state.due_stages, signals.due_stages, findings)
        for index in range(signals.due_stages):
            stage = state.due_stages[index]
            pace = state.pace[stage]
            pace.units_due = pace.units + max(1, int(LOOK_GROWTH * pace.units))
            pace.events_due = pace.events + max(1, int(LOOK_GROWTH * pace.events))
            pace.due = 0
            attention[stage] = findings.notable[stage] or held[stage]
            is_notable |= attention[stage]
        signals.due_stages = 0
    return position
