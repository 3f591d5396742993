"""Fill a new fold from snapshots, also under an edited plan."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import msgspec
import numpy as np

from monitor import recent, units
from monitor.compiled import Array, kernel
from monitor.counting import count_units, weighted_total
from monitor.enrolling import find_enrolment, stratify_units
from monitor.fold import Fold
from monitor.layout import Layout, StageView
from monitor.measures import WEIGHTED
from monitor.rate_limit import count_burst
from monitor.snapshot import Counters, Kind, value_places
from monitor.state import State, needs_tidying
from monitor.tally import EXPOSURES, FEED, WINDOWS_BEGAN
from monitor.windows import set_clock

_PLACES_PER_STEP = 1 << 14


class Restorer:
    """Fills a new fold from snapshots taken with `counters`, oldest first.

    A stage keeps its units if its experiment, start and split are unchanged, and a metric its totals if
    what it counts is. Units enrolled after the start of a stage added since move to that stage.
    """

    def __init__(self, layout: Layout, counters: Counters) -> None:
        self.fold, self._counters = Fold(layout), counters
        shapes, tally = counters.stages, self.fold.tally
        self._tracks = np.array(_sources([each.name for each in layout.catalogue.tracks], counters.tracks), np.int64)
        self._stages = np.full(len(shapes), -1)
        self._arms = np.full((len(shapes), max((len(shape.arms) for shape in shapes), default=0)), -1)
        self._slots = np.full((len(shapes), layout.width), -1)
        for old, shape in enumerate(shapes):
            for stage in layout.stages_of.get(shape.experiment, []):
                if (stage.shape.start, stage.shape.split) == (shape.start, shape.split):
                    self._stages[old], tally.opened[stage.index] = stage.index, counters.opened[old]
                    self._arms[old, : len(shape.arms)] = _positions(shape.arms, stage.shape.arms)
                    measures = stage.shape.measures
                    self._slots[old, : len(measures)] = _sources(measures, shape.measures)
                    if counters.opened[old]:
                        self._note_additions(stage, old)
        tally.unknown_variants[:] = [counters.unknown_variants.get(name, 0) for name in layout.names]
        tally.duplicates[0] = counters.duplicates
        tally.traffic[:], unheard = (
            counters.traffic,
            (counters.clock, counters.traffic[EXPOSURES], *[0] * (len(FEED.descr) - 2)),
        )
        tally.feeds[:] = [counters.feeds.get(each.subject, unheard) for each in layout.catalogue.selectors]
        set_clock(tally, counters.clock)
        tally.displaced[:] = counters.displaced
        # Labels keep their numbers, so that chunks written before and after this agree.
        self.fold.segments.recode(np.empty(0), counters.labels)

    def _note_additions(self, stage: StageView, old: int) -> None:
        tables, began, clock = self.fold.layout.tables, self.fold.tally.began[stage.index], self._counters.clock
        experiment, earlier = tables.stages["experiment"][stage.index], self._counters.began.get(old)
        for slot, source in enumerate(self._slots[old, : len(stage.shape.measures)].tolist()):
            measure = tables.measures[tables.slots["measure"][experiment, slot]]
            began[slot] = clock if source < 0 else earlier[source] if earlier else 0
            if len(parts := tables.terms["measure"][measure["first_term"] : measure["end_term"]]):
                began[slot] = began[tables.slot_of[experiment, parts]].max(0)
            elif measure["track"] >= 0 and self._tracks[measure["track"]] < 0:
                began[slot, WINDOWS_BEGAN] = clock

    def add(self, kind: Kind, columns: list[Array], arrived: int = 0) -> None:
        saved = columns[0]
        if kind == "enrolments":
            saved["segments"] = self.fold.segments.recode(saved["segments"], self._counters.labels)
            self._run(_copy_enrolments_in, len(saved), self._stages, self._arms, self._slots, *columns)
        elif kind == "units":
            self._run(_copy_units_in, len(saved), self._tracks, *columns)
        elif kind == "values":
            self._add_values(saved)
        else:
            self._run(_remember_all, len(saved), saved)
            self.fold.mark_arrival(arrived)

    def _add_values(self, saved: Array) -> None:
        layout, first = self.fold.layout, len(self.fold.layout.catalogue.tracked_tails)
        rows = {tuple(place): row for row, place in enumerate(value_places(layout).tolist(), first)}
        places, which = np.unique(saved[["stage", "arm", "slot"]], return_inverse=True)
        targets = np.full(len(places), -1)
        for index, (stage, arm, slot) in enumerate(places.tolist()):
            for new_slot in np.flatnonzero(self._slots[stage] == slot):
                targets[index] = rows.get((self._stages[stage], self._arms[stage, arm], new_slot), -1)
        kept = targets[which] >= 0
        self.fold.tally.values[targets[which][kept], saved["bucket"][kept]] = saved["count"][kept]

    def count_in_steps(self) -> Iterator[None]:
        """The last thing to do. It works out the statistics from the units."""
        state = self.fold.state
        for first in range(0, len(state.units.table), _PLACES_PER_STEP):
            part = state.units.table[first : first + _PLACES_PER_STEP]
            stratify_units(state, part)
            count_units(state, part)
            yield

    def _run(self, copy: Callable[..., int], count: int, *arrays: Array) -> None:
        position = 0
        while position < count:
            self.fold.tidy()
            position = copy(self.fold.state, *arrays, position)


def _positions(items: Sequence[str], among: Sequence[str]) -> list[int]:
    position = {item: index for index, item in enumerate(among)}
    return [position.get(item, -1) for item in items]


def _sources(measures: Sequence[str], saved: Sequence[str]) -> list[int]:
    """Totals are stored before any ceiling, so a measure can take over one that differs only in that."""
    exact, alike = _positions(measures, saved), _positions(*([*map(_uncapped, each)] for each in (measures, saved)))
    return [own if own >= 0 else other for own, other in zip(exact, alike, strict=True)]


@cache
def _uncapped(measure: str) -> str:
    kind, selector, _, *rest = msgspec.json.decode(measure)
    return repr((kind, selector, rest))


@kernel
def _copy_enrolments_in(
    state: State, stages: Array, arms: Array, slots: Array, saved: Array, totals: Array, priors: Array, at: int
) -> int:
    tables, store = state.tables, state.units
    while at < len(saved) and not needs_tidying(state):
        old = saved[at]
        stage, arm = stages[old.stage], arms[old.stage, old.arm]
        if stage >= 0 and arm >= 0:
            while old.since >= tables.stages[stage].end:
                stage += 1
            unit = store.table[units.admit(store, old.unit)]
            index = find_enrolment(state, unit, stage)
            if index < 0:
                index = units.add_enrolment(store, unit)
            enrolment = store.enrolments[index]
            enrolment.since, enrolment.contaminated = old.since, old.contaminated
            enrolment.joined, enrolment.segments, enrolment.flag = old.joined, old.segments, old.flag
            enrolment.cell = tables.stages[stage].first_cell + arm
            experiment = tables.stages[stage].experiment
            for slot in range(tables.experiments[experiment].slots):
                source, about = slots[old.stage, slot], tables.slots[experiment, slot]
                total, prior = (totals[at, source], priors[at, source]) if source >= 0 else (0.0, np.float32(0))
                measure = tables.measures[about.measure]
                # An OEC may have new weights. Its parts' slots come before its own.
                if measure.kind == WEIGHTED:
                    total = weighted_total(state, store.totals, index, experiment, measure)
                    prior = np.float32(weighted_total(state, store.priors, index, experiment, measure))
                store.totals[index, slot], store.priors[index, slot] = total, prior if about.has_prior else 0.0
        at += 1
    return at


@kernel
def _copy_units_in(state: State, sources: Array, saved: Array, tracks: Array, at: int) -> int:
    while at < len(saved) and not needs_tidying(state):
        unit = state.units.table[units.admit(state.units, saved[at].unit)]
        unit.burst = units.EXCLUDED if saved[at].is_excluded else 0
        units.ensure_tracks(state.units, unit)
        for track in range(len(sources)):
            if sources[track] >= 0:
                state.units.tracks[unit.first_track + track] = tracks[at, sources[track]]
        at += 1
    return at


@kernel
def _remember_all(state: State, rows: Array, position: int) -> int:
    while position < len(rows) and not needs_tidying(state):
        unit = state.units.table[units.admit(state.units, rows[position].unit)]
        latest_ts = unit.latest_ts
        if recent.remember(state.recent, unit, rows[position]) and unit.burst != units.EXCLUDED:
            units.ensure_tracks(state.units, unit)
            if state.tables.rules[0].rate_limit:
                count_burst(state, unit, rows[position], latest_ts)
        position += 1
    return position
