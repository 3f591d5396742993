"""Fold and judge events in event time, with no servers: what `replay` and `demo` run."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator

import numpy as np

from monitor.census import diagnose, take_census
from monitor.compiled import Array, kernel, record_type
from monitor.decisions import Decision
from monitor.evidence import Freshness
from monitor.findings import Findings
from monitor.fold import Fold, fold_rows
from monitor.judge import Judge
from monitor.layout import Layout
from monitor.quantities import ALWAYS, micros
from monitor.rows import EventCounts
from monitor.state import NOT_DUE, State, needs_tidying
from monitor.status import Status, build_status
from monitor.weighing import EVERYTHING, TESTS, WINDOWS, weigh_stages

# A stage is judged again once its units or its events have grown by 2%, or by more while all its evidence is
# far from any bar. Its windows hold a small part of them, so they are judged at even steps.
LOOK_GROWTH, _QUIET_LOOK_GROWTH = 0.02, 0.08
_UNITS_PER_WINDOW_LOOK, _EVENTS_PER_WINDOW_LOOK = 256, 1024
_LOOKS_PER_CHECK = 4
_SCHEDULE = record_type("units_due events_due looks is_held needs_attention")
_MIN_UNITS_TO_DOUBT_CLOCKS = 100
ROWS_TO_CHECK_CLOCKS = 200_000


class History:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.fold = Fold(layout, may_stall=True)
        self.judge = Judge(layout)
        self.now = ALWAYS
        self.fold.state.pace["units_due"] = self.fold.state.pace["events_due"] = 1
        self.fold.state.signals["is_paced"] = True
        self._milestones = deque(self.judge.milestones)
        self._schedule = np.zeros(len(layout.stages), _SCHEDULE)
        self._depths = np.zeros(len(layout.stages), np.int64)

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
        """A last look, since some of the data may have come after the latest."""
        return self._look_at(self.layout.names, only_news=True) if self.now != ALWAYS else []

    def status(self, events: EventCounts) -> Status:
        return build_status(self.layout, self.fold.tally, events, self.judge.standings, self.now, Freshness())

    def _run(self, rows: Array, limit: int) -> list[Decision]:
        decisions, position, times = [], 0, np.ascontiguousarray(rows["ts"])
        attention = self._schedule["needs_attention"]
        self.fold.state.signals["clock_limit"] = limit
        while position < len(rows):
            arguments = (self.fold.state, self.judge.findings, self._schedule, self._depths)
            position = _fold_until_notable(*arguments, rows, times, position)
            self.fold.tidy()
            if position:
                self.now = max(self.now, min(limit, int(rows["ts"][position - 1])))
            if len(stages := np.flatnonzero(attention)):
                attention[stages] = 0
                decisions += self._look_at(sorted({self.layout.stages[s].shape.experiment for s in stages}))
        return decisions

    def _look_at(self, names: list[str], only_news: bool = False) -> list[Decision]:
        judge, stages = self.judge, [stage for name in names for stage in self.layout.stages_of[name]]
        judge.weigh(self.fold.tally, (stage.index for stage in stages if stage.shape.start <= self.now), self.now)
        if suspects := judge.suspects(self.now):
            for index, counts in take_census(self.fold, suspects, self.now).items():
                shape = self.layout.stages[index].shape
                judge.diagnoses[index] = diagnose(counts, shape.arms, shape.split, self.now)
        decisions = judge.decide(
            judge.with_news(self.now) if only_news else names, self.fold.tally, self.now, Freshness()
        )
        for decision in decisions:
            standing = self.judge.standings[decision.experiment]
            standing.extend([decision])
            own = [stage.index for stage in self.layout.stages_of[decision.experiment]]
            self._schedule["is_held"][own] = bool(standing.holds) and not standing.aborts
            if all(map(standing.is_off, self.layout.plan.experiments[decision.experiment].arms[1:])):
                self.fold.state.pace["units_due"][own] = self.fold.state.pace["events_due"][own] = NOT_DUE
        return decisions


def in_time_order(rows: Array) -> Array:
    times = rows["ts"]
    return rows if (times[1:] >= times[:-1]).all() else rows.take(np.argsort(times, kind="stable"))


def in_steps(rows: Array, size: int) -> Iterator[Array]:
    """Parts of sorted rows that never split one instant."""
    start = 0
    while start < len(rows):
        last = rows["ts"][min(start + size, len(rows)) - 1]
        end = bisect_right(rows["ts"], last, lo=start)
        yield rows[start:end]
        start = end


def trusted_end(layout: Layout, rows: Array) -> int | None:
    """How far sorted rows may move the clock: the latest 0.1% of units may have wrong clocks of their own."""
    newest_first = rows[::-1][:ROWS_TO_CHECK_CLOCKS]
    latest_of_each_unit = np.sort(np.unique(newest_first["unit"], return_index=True)[1])
    if len(latest_of_each_unit) < _MIN_UNITS_TO_DOUBT_CLOCKS:
        return None
    doubted = max(1, len(latest_of_each_unit) // 1000)
    return int(newest_first["ts"][latest_of_each_unit[doubted]]) + micros(layout.plan.lateness)


@kernel
def _fold_until_notable(
    state: State, findings: Findings, schedule: Array, depths: Array, rows: Array, times: Array, at: int
) -> int:
    """Fold, and weigh each stage as it falls due, until one needs attention or memory must grow."""
    signals, is_notable = state.signals[0], False
    while at < len(rows) and not is_notable:
        at = fold_rows(state, rows, times, at)
        if needs_tidying(state) or state.moves.has_spoiled_sums[0]:
            break
        for index in range(signals.due_stages):
            pace, plan = state.pace[state.due_stages[index]], schedule[state.due_stages[index]]
            is_full = pace.units >= plan.units_due or pace.events >= plan.events_due
            depths[index] = WINDOWS if not is_full else TESTS if plan.looks % _LOOKS_PER_CHECK else EVERYTHING
        findings.look[0].now = min(rows[at - 1].ts, signals.clock_limit)
        weigh_stages(findings, state.tally, state.due_stages, depths, signals.due_stages)
        for index in range(signals.due_stages):
            stage = state.due_stages[index]
            found, pace, plan = findings.stages[stage], state.pace[stage], schedule[stage]
            if depths[index] != WINDOWS:
                growth = _QUIET_LOOK_GROWTH if found.is_quiet else LOOK_GROWTH
                plan.units_due = pace.units + max(1, int(growth * pace.units))
                plan.events_due = pace.events + max(1, int(growth * pace.events))
                plan.looks = 0 if found.is_quiet else plan.looks + 1
            pace.units_due = min(plan.units_due, pace.units + _UNITS_PER_WINDOW_LOOK)
            pace.events_due, pace.due = min(plan.events_due, pace.events + _EVENTS_PER_WINDOW_LOOK), 0
            plan.needs_attention = found.signature != found.decided or (plan.is_held and depths[index] == EVERYTHING)
            is_notable |= plan.needs_attention != 0
        signals.due_stages = 0
    return at
