"""Look at the statistics, and decide for the experiments where there may be something to decide."""

from collections.abc import Iterable

import numpy as np

from monitor.compiled import Array
from monitor.decide import completion_time, decide
from monitor.decisions import Decision, Standing
from monitor.evidence import Freshness, gather
from monitor.findings import empty_findings, weigh_stages
from monitor.layout import Layout
from monitor.quantities import ALWAYS
from monitor.tally import Tally


class Judge:
    """Proposes decisions. The caller stores them, then adds them to `standings`."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.standings = {name: Standing() for name in layout.names}
        self.findings = empty_findings(layout)
        # Times at which an experiment changes without any evidence: stage starts and completions.
        milestones = {(stage.shape.start, stage.shape.experiment) for stage in layout.stages}
        for name, experiment in layout.plan.experiments.items():
            if (end := completion_time(experiment)) is not None:
                milestones.add((end, name))
        self.milestones = sorted(each for each in milestones if each[0] != ALWAYS)
        self._first_stages = {stages[0].index for stages in layout.stages_of.values()}

    def look(self, tally: Tally, earlier_units: Array, now: int, freshness: Freshness) -> list[Decision]:
        """Judge every experiment."""
        self._weigh(tally, earlier_units, range(len(self.layout.stages)))
        if freshness.state == "stale":
            names = set(self.layout.names)
        else:
            names = {self.layout.stages[stage].shape.experiment for stage in np.flatnonzero(self.findings.notable)}
            names |= {name for name, standing in self.standings.items() if standing.holds}
            names |= {name for time, name in self.milestones if time <= now and self._awaits_milestone(name, now)}
        return self._decide(sorted(names), tally, now, freshness)

    def look_at(self, names: list[str], tally: Tally, now: int) -> list[Decision]:
        """Judge some experiments on complete data, as a file is."""
        self._weigh(tally, tally.units, (stage.index for name in names for stage in self.layout.stages_of[name]))
        return self._decide(names, tally, now, Freshness())

    def _awaits_milestone(self, name: str, now: int) -> bool:
        standing, stage = self.standings[name], self.layout.stage_at(name, now)
        if standing.aborts or standing.completed_stage == stage.number:
            return False
        is_unannounced = stage.number > standing.announced_stage and stage.index not in self._first_stages
        return is_unannounced or not stage.tests

    def _weigh(self, tally: Tally, earlier_units: Array, stages: Iterable[int]) -> None:
        indices = np.fromiter(stages, np.int64)
        weigh_stages(self.layout.tables, tally, earlier_units, indices, len(indices), self.findings)

    def _decide(self, names: list[str], tally: Tally, now: int, freshness: Freshness) -> list[Decision]:
        decisions = []
        for name in names:
            evidence = gather(self.layout, name, tally, self.findings, now, freshness)
            decisions += decide(name, self.layout.plan.experiments[name], self.standings[name], evidence, now)
        return decisions
