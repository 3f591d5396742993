"""Look at the statistics, and decide for the experiments where there may be something to decide."""

from collections.abc import Iterable, Mapping

import numpy as np

from monitor.census import Diagnosis
from monitor.compiled import Array
from monitor.decide import decide
from monitor.decisions import Decision
from monitor.effects import with_effect
from monitor.evidence import Freshness, gather
from monitor.findings import empty_findings
from monitor.layout import Layout
from monitor.quantities import ALWAYS, NEVER, SECOND
from monitor.schedule import completion_time
from monitor.standing import Standing
from monitor.tally import Tally
from monitor.weighing import EVERYTHING, weigh_stages

IN_FLIGHT = 3 * SECOND  # how long a live event may take to be counted without looking lost


class Judge:
    """Proposes decisions. The caller stores them, then adds them to `standings`."""

    def __init__(self, layout: Layout, standings: Mapping[str, Standing] | None = None) -> None:
        self.layout = layout
        self.standings = {name: Standing() if standings is None else standings[name] for name in layout.names}
        self.findings = empty_findings(layout)
        self.diagnoses: dict[int, Diagnosis | None] = {}  # by stage; the caller fills it in for the `suspects`
        # Times at which an experiment changes without any evidence: stage starts and completions.
        milestones = {(stage.shape.start, stage.shape.experiment) for stage in layout.stages}
        for name, stages in layout.stages_of.items():
            if (end := completion_time(layout.plan.experiments[name], stages[-1].period)) is not None:
                milestones.add((end, name))
        self.milestones = sorted(each for each in milestones if each[0] not in (ALWAYS, NEVER))

    def look(self, tally: Tally, earlier_units: Array, now: int, freshness: Freshness) -> list[Decision]:
        """Judge every experiment on live data. `earlier_units` are as they stood IN_FLIGHT ago."""
        found = self.findings
        if freshness.comparable:
            found.earlier_units[:] = earlier_units
            self.weigh(tally, np.flatnonzero(self.layout.tables.stages["start"] <= now), now, IN_FLIGHT)
        else:
            found.harms["first_seen"] = found.late_harms["first_seen"] = found.stages["first_seen"] = 0
        names = sorted(self.layout.names) if freshness.state == "stale" else self.with_news(now)
        return self.decide(names, tally, now, freshness)

    def with_news(self, now: int) -> list[str]:
        """The experiments for which `decide` may have something to say."""
        changed = np.flatnonzero(self.findings.stages["signature"] != self.findings.stages["decided"])
        names = {self.layout.stages[stage].shape.experiment for stage in changed}
        for name, standing in self.standings.items():
            if (standing.holds or standing.overruled) and not standing.aborts:
                names.add(name)
        names |= {name for time, name in self.milestones if time <= now and self._awaits_milestone(name, now)}
        return sorted(names)

    def objection(self, name: str, tally: Tally, now: int) -> str | None:
        """Why a ramp should not step now, without the patience that a verdict needs. For a judge that makes none."""
        self.weigh(tally, (stage.index for stage in self.layout.stages_of[name] if stage.shape.start <= now), now)
        proposed = self.decide([name], tally, now, Freshness())
        return next((each.reason for each in proposed if each.action in ("abort", "hold")), None)

    def weigh(self, tally: Tally, stages: Iterable[int], now: int, patience: int = 0) -> None:
        indices = np.fromiter(stages, np.int64)
        self.findings.look[0] = (now, patience)
        weigh_stages(self.findings, tally, indices, np.full(len(indices), EVERYTHING), len(indices))

    def suspects(self, now: int) -> list[int]:
        """The stages in which a sample ratio mismatch may be about to be called."""
        found, stages = self.findings.stages, self.layout.tables.stages
        is_off = np.maximum(found["log_exact"], found["log_recent"]) >= stages["mismatch_bar"]
        suspects = []
        for stage in np.flatnonzero(is_off & (now < stages["end"])).tolist():
            standing = self.standings[self.layout.stages[stage].shape.experiment]
            if not standing.aborts and ("srm", None, None) not in standing.holds:
                suspects.append(stage)
        return suspects

    def decide(self, names: list[str], tally: Tally, now: int, freshness: Freshness) -> list[Decision]:
        decisions, found = [], self.findings.stages
        for name in names:
            stage = self.layout.stage_at(name, now)
            evidence = gather(self.layout, stage, tally, self.findings, self.diagnoses.get(stage.index), freshness)
            decisions += (own := decide(name, self.layout.plan.experiments[name], self.standings[name], evidence, now))
            if not own and freshness.comparable and not self.standings[name].request:
                begun = slice(self.layout.stages_of[name][0].index, stage.index + 1)
                found["decided"][begun] = found["signature"][begun]
        return [with_effect(each, self.layout, tally) for each in decisions]

    def _awaits_milestone(self, name: str, now: int) -> bool:
        standing, stage = self.standings[name], self.layout.stage_at(name, now)
        if standing.aborts or standing.completed_stage == stage.number:
            return False
        is_unannounced = stage.period.is_dated and stage.period.start > standing.advanced_at
        return is_unannounced or not stage.period.treatments(self.layout.plan.experiments[name].control)
