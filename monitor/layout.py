"""A plan flattened into the tables that compiled code reads.

A *cell* is the units of one arm in one stratum of one stage. A *slot* is a column of per-unit totals;
each experiment has its own use for the columns. A *test* is one guardrail of one treatment in one stage.
"""

import hashlib
import math
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from monitor.compiled import Array
from monitor.keys import find, key_of, table_size
from monitor.plan import Experiment, Plan
from monitor.quantities import micros

CONVERSION, COUNT, SUM = range(3)
KINDS = {"conversion": CONVERSION, "count": COUNT, "sum": SUM}
NEW, RETURNING, SETTLING = range(3)
STRATA = 3


def _table(integers: str, floats: str = "") -> np.dtype[np.void]:
    return np.dtype([(name, "i8") for name in integers.split()] + [(name, "f8") for name in floats.split()])


SUBJECT = _table("key experiment event")  # one of the last two is -1
EXPERIMENT = _table("first_stage stages")
STAGE = _table("start settled end first_cell arms strata first_test tests", "harm_bar mismatch_bar")
CELL = _table("end stage experiment arm stratum variant", "weight")
TEST = _table("arm slot kind", "side")


class Tables(NamedTuple):
    subjects: Array
    experiments: Array
    stages: Array
    cells: Array
    tests: Array
    slots: Array  # [experiment, event, kind] -> slot, or -1
    histogram_rows: Array  # [cell, slot] -> row of the histograms, or -1


class StageShape(msgspec.Struct, frozen=True):
    """What gives stored totals their meaning, so that they can be carried into an edited plan."""

    experiment: str
    start: int
    split: dict[str, float]
    arms: list[str]
    measures: list[tuple[str, str]]  # the kind and event of each slot


@dataclass(frozen=True)
class StageView:
    """A stage by its names, for the code that speaks to people."""

    index: int
    number: int  # its place in the plan's ramp
    shape: StageShape
    cells: Array  # [stratum, arm]
    tests: dict[int, tuple[str, str]]  # test -> variant, metric


class Layout:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.names = list(plan.experiments)
        self.index_of = {name: index for index, name in enumerate(self.names)}
        self.stages: list[StageView] = []
        self.stages_of: dict[str, list[StageView]] = {name: [] for name in self.names}
        self.slot_of: dict[str, dict[str, int]] = {}
        self._events = list(dict.fromkeys(metric.event for metric in plan.metrics.values()))
        self._stage_rows: list[tuple[float, ...]] = []
        self._cell_rows: list[tuple[float, ...]] = []
        self._test_rows: list[tuple[int, ...]] = []

        slots = np.full((len(self.names), len(self._events), len(KINDS)), -1, np.int8)
        event_index = {event: index for index, event in enumerate(self._events)}
        experiment_rows = []
        for index, (name, experiment) in enumerate(plan.experiments.items()):
            metrics = {each: plan.metrics[each] for each in plan.metrics_of(experiment)}
            measures = sorted({(str(metric.kind), metric.event) for metric in metrics.values()})
            self.slot_of[name] = {each: measures.index((m.kind, m.event)) for each, m in metrics.items()}
            for slot, (kind, event) in enumerate(measures):
                slots[index, event_index[event], KINDS[kind]] = slot
            first_stage = len(self.stages)
            self._add_stages(index, experiment, measures)
            experiment_rows.append((first_stage, len(self.stages) - first_stage))

        self.width = max(1, int(slots.max(initial=0)) + 1)
        self.tables = Tables(
            self._subjects(),
            np.array(experiment_rows, EXPERIMENT),
            np.array(self._stage_rows, STAGE),
            np.array(self._cell_rows, CELL),
            np.array(self._test_rows, TEST),
            slots,
            self._histogram_rows(),
        )
        self.shapes = [stage.shape for stage in self.stages]
        meaning = msgspec.json.encode(self.shapes) + self.tables.histogram_rows.tobytes()
        self.fingerprint = hashlib.sha256(meaning + self.tables.stages["settled"].tobytes()).hexdigest()[:16]

    def stage_at(self, name: str, now: int) -> StageView:
        stages = self.stages_of[name]
        return next((stage for stage in reversed(stages) if stage.shape.start <= now), stages[0])

    def _add_stages(self, index: int, experiment: Experiment, measures: list[tuple[str, str]]) -> None:
        name, arms = self.names[index], experiment.arms
        variants = [key_of(arm) for arm in arms]
        planned = range(experiment.start_stage, len(experiment.ramp))
        comparisons = sum(len(experiment.treatments(number)) for number in planned)
        harm_bar = math.log(max(1, comparisons * len(experiment.guardrails)) / experiment.alpha)
        mismatch_bar = math.log(len(planned) / experiment.srm_alpha)

        for number, (start, end) in experiment.schedule().items():
            first = not self.stages_of[name]
            strata, settled = (1, start) if first else (STRATA, start + micros(experiment.settle))
            split = {arm: weight for arm, weight in experiment.ramp[number].split.items() if weight}
            first_cell, first_test = len(self._cell_rows), len(self._test_rows)
            self._cell_rows += [
                (end, len(self.stages), index, arm, stratum, variants[arm], split.get(arms[arm], 0))
                for stratum in range(strata)
                for arm in range(len(arms))
            ]
            tests = {}
            for variant in experiment.treatments(number):
                for guardrail in experiment.guardrails:
                    metric, slot = self.plan.metrics[guardrail], self.slot_of[name][guardrail]
                    tests[len(self._test_rows)] = (variant, guardrail)
                    side = 1 if metric.better == "lower" else -1
                    self._test_rows.append((arms.index(variant), slot, KINDS[metric.kind], side))
            extent = (first_cell, len(arms), strata, first_test, len(tests))
            self._stage_rows.append((start, settled, end, *extent, harm_bar, mismatch_bar))
            cells = np.arange(first_cell, len(self._cell_rows)).reshape(strata, len(arms))
            shape = StageShape(name, start, split, arms, measures)
            self.stages.append(StageView(len(self.stages), number, shape, cells, tests))
            self.stages_of[name].append(self.stages[-1])

    def _subjects(self) -> Array:
        entries = [(~key_of(name), index, -1) for index, name in enumerate(self.names)]
        entries += [(key_of(event), -1, index) for index, event in enumerate(self._events)]
        table = np.zeros(table_size(2 * len(entries)), SUBJECT)
        table["experiment"] = table["event"] = -1
        for entry in entries:
            table[find(table, entry[0])] = entry
        return table

    def _histogram_rows(self) -> Array:
        needed = np.zeros((len(self._cell_rows), self.width), bool)
        for stage in self.stages:
            slots = {self._test_rows[test][1] for test in stage.tests if self._test_rows[test][2] != CONVERSION}
            needed[stage.cells.flat[0] : stage.cells.flat[-1] + 1, list(slots)] = True
        return np.where(needed, needed.cumsum().reshape(needed.shape) - 1, -1).astype(np.int32)
