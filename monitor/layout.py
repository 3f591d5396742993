"""A plan flattened into the tables that compiled code reads, with the names that people read."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cache, cached_property
from typing import NamedTuple

import msgspec
import numpy as np

from monitor import tables as shapes
from monitor.catalogue import Catalogue, Version
from monitor.columns import Columns, Rows
from monitor.compiled import Array
from monitor.edits import guardrail_epochs
from monitor.keys import find, key_of, table_size
from monitor.measures import COUNT, SUM, Measure, Series
from monitor.plan import Experiment, Guardrail, Plan
from monitor.quantities import ALWAYS, NEVER, SECOND, micros
from monitor.schedule import Period, schedule
from monitor.standing import Standing
from monitor.tables import (
    CAP_ABORTS,
    CAP_HOLDS,
    DENOMINATOR,
    GROSS_HARM,
    GUARDRAIL,
    INVARIANT,
    NO_CAP,
    STRATA,
    UNCONTROLLED,
    Tables,
)

_LOST_DENOMINATOR = Guardrail.model_construct(tolerance=GROSS_HARM)
_DENOMINATOR_ROW = 3
_SPARE_BINS = 16  # a cache line
_EARLIEST_CHANGE = 60 * SECOND  # by which a flag or a client's clock may be ahead of `at`
_UNPLANNED_SHARE = 0.1  # of the error rates, on top of them, for all the splits that the plan did not foresee
_TIMING = {"stages": ["start", "fresh_from", "settled", "closing", "end"], "cells": ["end", "old_weight"]}
_Versions = tuple[Version, ...]


class StageShape(msgspec.Struct, frozen=True):
    """What gives stored totals their meaning, so that they can be carried into an edited plan."""

    experiment: str
    start: int
    split: dict[str, float]
    arms: list[str]
    measures: list[str]  # of each slot


class TestView(NamedTuple):
    role: int
    variant: str
    metric: str


@dataclass(frozen=True)
class StageView:
    """A stage by its names, for the code that speaks to people."""

    index: int
    period: Period
    shape: StageShape
    cells: Array  # [stratum, arm]
    tests: dict[int, TestView]

    @property
    def number(self) -> int:
        """Its place in the plan's ramp."""
        return self.period.number


class Layout:
    def __init__(self, plan: Plan, standings: Mapping[str, Standing] | None = None) -> None:
        """`standings` say which stages have begun, which guardrails were edited and which experiments retired."""
        known = {name: standings[name] if standings is not None else Standing() for name in plan.experiments}
        self.plan = plan
        self.names = [name for name, standing in known.items() if not standing.is_retired]
        guardrails = {name: _guardrails(plan, name, known[name]) for name in self.names}
        self.index_of = {name: index for index, name in enumerate(self.names)}
        self.catalogue = catalogue = Catalogue(plan, (each for own in guardrails.values() for each in own))
        self.stages: list[StageView] = []
        self.stages_of: dict[str, list[StageView]] = {name: [] for name in self.names}
        self.reading_of: dict[str, dict[str, int]] = {}
        # How much of each kind a tally needs. The first rows of values are for the plan as a whole.
        self.bins, self.window_rows = _SPARE_BINS, 0
        self.value_rows = len(catalogue.tracked_tails)
        self._rows: dict[str, Rows] = defaultdict(list)

        blocks = cache(self._add_block)
        used = []
        for name in self.names:
            each, starts = plan.experiments[name], known[name].starts
            metrics = (
                tuple(map(Version, plan.metrics_of(each))),
                guardrails[name],
                tuple(map(Version, each.invariants)),
            )
            has_treated_past = each.is_adopted or any(start.is_restart for start in starts)
            used.append(block := blocks(*metrics, bool(plan.history) and not has_treated_past))
            self.reading_of[name], first_stage = block.plain, len(self.stages)
            self._add_stages(name, each, schedule(each, starts), block)
            stages, limits = (first_stage, len(self.stages) - first_stage), (each.twyman, each.degradation)
            self._rows["experiments"].append((*stages, *block.extents, each.contamination, *limits))

        self.width = max([1, *(len(block.slots) for block in used)])
        self.pair_width = max((block.extents[2] - block.extents[1] for block in used), default=0)
        slots = np.zeros((len(used), self.width), shapes.SLOT)
        for row, block in zip(slots, used, strict=True):
            row[: len(block.slots)] = block.slots
        count, period = plan.exclude.rate or (0, plan.lateness)
        cells = np.array(self._rows["cells"], shapes.CELL)
        histograms = slots["histogram"][cells["experiment"]]
        self.tables = Tables(
            cells=cells,
            first_bins=np.where(histograms < 0, -1, cells["first_bin"][:, None] + histograms).astype(np.int32).ravel(),
            rules=np.array([(micros(plan.history), count, micros(period), micros(plan.lateness))], shapes.RULES),
            subjects=self._subjects(),
            slot_of=np.array([block.slot_of for block in used], np.int16, ndmin=2),
            slots=slots,
            window_row_of=np.array([block.window_row_of for block in used], np.int16, ndmin=2),
            followed=np.array(self._rows["followed"], np.int64).ravel(),
            needs=np.array(self._rows["needs"], np.int64).ravel(),
            **catalogue.tables(),
            **{
                table: np.array(self._rows[table], getattr(shapes, table[:-1].upper()))
                for table in ("experiments", "pairs", "readings", "stages", "tests")
            },
        )
        self.exposure_subjects = self.tables.subjects["key"][self.tables.subjects["experiment"] >= 0]
        self.shapes = [stage.shape for stage in self.stages]
        self.history_seconds = micros(plan.history) // SECOND

    @cached_property
    def structure(self) -> str:
        """A digest of what the arrays mean, which the start of a planned stage leaves as it is."""
        tables = {field.name: getattr(self.tables, field.name) for field in fields(Tables)}
        tables |= {name: tables[name].copy() for name in _TIMING}
        for name, columns in _TIMING.items():
            tables[name][columns] = 0
        names = [(shape.experiment, shape.arms, shape.measures) for shape in self.shapes], self.plan.segments
        return _digest(msgspec.json.encode(names), *(each.tobytes() for each in tables.values()))

    @cached_property
    def fingerprint(self) -> str:
        return _digest(self.structure.encode(), *(getattr(self.tables, name).tobytes() for name in _TIMING))

    def stage_at(self, name: str, now: int) -> StageView:
        stages = self.stages_of[name]
        return next((stage for stage in reversed(stages) if stage.shape.start <= now), stages[0])

    def _add_block(
        self, followed: _Versions, guardrails: _Versions, invariants: _Versions, has_priors: bool
    ) -> "_Block":
        catalogue, rows = self.catalogue, self._rows
        columns = Columns(catalogue, list(followed), list(guardrails), list(invariants), has_priors)
        first_reading, first_pair, first_series = (len(rows[table]) for table in ("readings", "pairs", "followed"))
        rows["readings"] += columns.reading_rows()
        rows["pairs"] += columns.pair_rows()
        rows["followed"] += [(catalogue.series[each],) for each in columns.window_row_of]
        ranges = (first_pair, len(rows["pairs"]), first_series, len(rows["followed"]))
        reading = {each: first_reading + index for index, each in enumerate(columns.readings)}
        slot_of = {measure: slot for slot, measure in enumerate(columns.measures)}

        def test_fields(name: Version) -> tuple[int, ...]:
            recipe, metric = catalogue.recipes[name], self.plan.metrics[name.metric]
            capping = CAP_ABORTS if recipe.tested.y or metric.cap == "auto" else CAP_HOLDS
            if recipe.tested not in columns.histograms or isinstance(metric.cap, float):
                capping = NO_CAP
            x, is_alone = recipe.tested.x, not recipe.tested.y
            windows = (columns.window_row_of[s] if s and name in guardrails else -1 for s in recipe[2:])
            kinds = (x.is_binary and is_alone, x.kind == COUNT)
            return (reading[recipe.tested], reading[recipe.plain], capping, *kinds, *windows, *timing(name))

        def denominator_fields(name: Version, y: Measure) -> tuple[int, ...]:
            recipe = recipes[name]
            # Among a ratio's window sums, the denominator's lie in the order of a lone total's.
            recent = columns.window_row_of[recipe.recent] + _DENOMINATOR_ROW if recipe.recent else -1
            return (
                reading[Series(y)],
                reading[Series(y)],
                NO_CAP,
                y.is_binary,
                y.kind != SUM,
                recent,
                -1,
                *timing(name),
            )

        def timing(name: Version) -> tuple[int, int, int]:
            series, first = catalogue.recipes[name].tested, len(rows["needs"])
            rows["needs"] += [(catalogue.selectors.index(each),) for each in series.needed_selectors()]
            return (series.x.longest_window + micros(self.plan.lateness)) // SECOND, first, len(rows["needs"])

        recipes = {name: catalogue.recipes[name] for name in guardrails}
        return _Block(
            columns=columns,
            measure_names=[measure.name for measure in columns.measures],
            slots=np.array(columns.slot_rows(), shapes.SLOT),
            slot_of=[slot_of.get(measure, -1) for measure in catalogue.measures],
            window_row_of=[columns.window_row_of.get(series, -1) for series in catalogue.series],
            extents=(len(columns.measures), *ranges, columns.window_rows),
            plain={name.metric: reading[catalogue.recipes[name].plain] for name in followed},
            test_fields={name.metric: test_fields(name) for name in guardrails + invariants},
            denominator_fields={
                name.metric: denominator_fields(name, r.tested.y) for name, r in recipes.items() if r.tested.y
            },
        )

    def _add_stages(self, name: str, experiment: Experiment, periods: list[Period], block: "_Block") -> None:
        index, arms, rows = self.index_of[name], experiment.arms, self._rows
        variants, settle = [key_of(arm) for arm in arms], micros(experiment.settle)
        strata, leeway = STRATA if len(periods) > 1 or periods[0].is_change else 1, min(settle, _EARLIEST_CHANGE)
        planned = [each.split for each in periods if not each.unplanned]
        planned_bars = _bars(experiment, len(block.denominator_fields), planned, 1.0)
        old_split = periods[0].split
        for position, period in enumerate(periods):
            start, end, bars = period.start, period.end, planned_bars
            if period.unplanned:
                share = _UNPLANNED_SHARE / (period.unplanned * (period.unplanned + 1))
                bars = _bars(experiment, len(block.denominator_fields), [period.split], share)
            fresh_from = start + leeway * (period.requested == NEVER) if period.is_change else ALWAYS
            asked_to_end = (each.requested for each in periods[position + 1 :] if each.start == end)
            times = (start, fresh_from, start + settle * period.is_change, min([end - leeway, *asked_to_end]), end)
            split = {arm: weight for arm, weight in period.split.items() if weight}
            first_cell, first_test = len(rows["cells"]), len(rows["tests"])
            for stratum in range(strata):
                for arm, variant in enumerate(variants):
                    place = (len(self.stages), index, arm, stratum)
                    weights = (split.get(arms[arm], 0), old_split.get(arms[arm], 0))
                    rows["cells"].append((end, *place, variant, self.bins, self.window_rows, *weights))
                    self.bins += block.columns.bins
                    self.window_rows += block.columns.window_rows
            tests = {}
            for test, side, guardrail in self._tests(experiment, period):
                tests[len(rows["tests"])] = test
                # Below the median, a quantile's tail is its small values, and more of them lower it.
                is_low = test.role != DENOMINATOR and (self.plan.metrics[test.metric].q or 1) < 0.5
                limits = (guardrail.tolerance, math.nan if guardrail.limit is None else guardrail.limit)
                own = (block.denominator_fields if test.role == DENOMINATOR else block.test_fields)[test.metric]
                what, sides = (test.role, arms.index(test.variant), *own), (side, -side if is_low else side)
                rows["tests"].append((*what, *sides, *limits, bars[2 if test.role in (INVARIANT, DENOMINATOR) else 0]))
            extent = (first_cell, len(arms), strata, first_test, len(tests), self.value_rows)
            rows["stages"].append((index, *times, *extent, *bars))
            self.value_rows += len(arms) * len(block.columns.tails)
            cells = np.arange(first_cell, len(rows["cells"])).reshape(strata, len(arms))
            shape = StageShape(name, start, split, arms, block.measure_names)
            self.stages.append(StageView(len(self.stages), period, shape, cells, tests))
            self.stages_of[name].append(self.stages[-1])
            old_split = split if start < end else old_split

    def _tests(self, experiment: Experiment, period: Period) -> Iterator[tuple[TestView, int, Guardrail]]:
        compared = period.treatments(experiment.control)
        for variant in filter(period.split.get, experiment.arms[1:]):
            for metric, guardrail in experiment.guardrails.items():
                role = GUARDRAIL if compared else UNCONTROLLED
                yield TestView(role, variant, metric), self.plan.metrics[metric].side, guardrail
                if compared and self.catalogue.recipes[Version(metric)].tested.y:
                    yield TestView(DENOMINATOR, variant, metric), -1, _LOST_DENOMINATOR
            for metric in experiment.invariants if compared else []:
                yield from ((TestView(INVARIANT, variant, metric), side, Guardrail()) for side in (-1, 1))

    def _subjects(self) -> Array:
        entries = [(~key_of(name), index, -1) for index, name in enumerate(self.names)]
        entries += [(key_of(each.subject), -1, index) for index, each in enumerate(self.catalogue.selectors)]
        table = np.zeros(table_size(8 * len(entries)), shapes.SUBJECT)
        table["experiment"] = table["selector"] = -1
        for entry in entries:
            table[find(table, entry[0])] = entry
        return table


class _Block(NamedTuple):
    """The rows that experiments with the same metrics have in common."""

    columns: Columns
    measure_names: list[str]
    slots: Array
    slot_of: list[int]
    window_row_of: list[int]
    extents: tuple[int, ...]
    plain: dict[str, int]
    test_fields: dict[str, tuple[int, ...]]
    denominator_fields: dict[str, tuple[int, ...]]


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def _guardrails(plan: Plan, name: str, standing: Standing) -> _Versions:
    if standing.digest is None:
        return tuple(map(Version, plan.experiments[name].guardrails))
    return tuple(Version(metric, epoch) for metric, (_, epoch) in guardrail_epochs(plan, name, standing).items())


def _bars(
    experiment: Experiment, denominators: int, splits: list[dict[str, float]], share: float
) -> tuple[float, float, float]:
    """The log evidence needed to abort, to call a mismatch, and for each other check, on a share of the error rates."""
    treatments = [sum(bool(split[arm]) for arm in split if arm != experiment.control) for split in splits]
    comparisons = sum(count for count, split in zip(treatments, splits, strict=True) if split.get(experiment.control))
    limits = sum(each.limit is not None for each in experiment.guardrails.values())
    aborting = comparisons * len(experiment.guardrails) + sum(treatments) * limits
    checking = comparisons * (2 * len(experiment.guardrails) + 2 * len(experiment.invariants) + denominators)
    return (
        math.log(max(1, aborting) / (share * experiment.alpha)),
        math.log(max(1, len(splits)) / (share * experiment.srm_alpha)),
        math.log(max(1, checking) / (share * experiment.srm_alpha)),
    )
