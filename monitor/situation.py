"""One experiment as it stands, for whatever decides about its ramp: the gate, a flag's answer, or a person."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from monitor.decisions import AUTOMATIC, Cause, Decision, Record, identity
from monitor.evidence import Freshness, count_by_arm
from monitor.gate import Gate, assess_gates, running_since
from monitor.layout import Layout
from monitor.plan import Experiment, Plan
from monitor.quantities import NEVER, iso
from monitor.receivers import Action
from monitor.schedule import START_LEAD, Period, schedule, stage_with, without
from monitor.standing import Standing
from monitor.tally import Tally


@dataclass(frozen=True)
class Situation:
    plan: Plan
    name: str
    standing: Standing
    periods: list[Period]
    now: int
    freshness: Freshness
    units: dict[str, int] = field(default_factory=dict)
    running_since: int | None = None  # None until the period has units
    gate: Gate | None = None
    objection: Callable[[], str | None] = lambda: None  # from evidence that has led to no decision yet
    author: str = AUTOMATIC
    note: str = ""  # the author's own words
    evidence: dict[str, Any] = field(default_factory=dict)  # what the author could see

    @staticmethod
    def unmeasured(plan: Plan, name: str, standing: Standing, now: int) -> "Situation":
        periods = schedule(plan.experiments[name], standing.starts)
        return Situation(plan, name, standing, periods, now, Freshness("lagging", "nothing is measured", False))

    @property
    def experiment(self) -> Experiment:
        return self.plan.experiments[self.name]

    @property
    def period(self) -> Period:
        """The one whose split the flag should have. A recorded period has that a moment before it starts."""
        return self.periods[self._position]

    @property
    def following(self) -> Period | None:
        return next(iter(self.periods[self._position + 1 :]), None)

    @property
    def _position(self) -> int:
        begun = (n for n, each in enumerate(self.periods) if each.start <= self.now or each.requested != NEVER)
        return max(begun, default=0)

    @property
    def is_watched(self) -> bool:
        return not self.standing.is_retired and self.standing.completed_stage != self.period.number

    def planned_split(self, number: int) -> dict[str, float]:
        return without(self.experiment.ramp[number].split, self.standing.dropped_arms, self.experiment.control)

    def stage_with(self, split: Mapping[str, float]) -> int:
        planned = list(map(self.planned_split, range(len(self.experiment.ramp))))
        return stage_with(split, planned, self.experiment.control, self.period.number)

    @property
    def approval(self) -> Decision | None:
        """Unless an edit has since changed what it was given for."""
        given, following = self.standing.approval, self.following
        return given if given and given.details["split"] == (following and following.split) else None

    def decision(
        self,
        action: Action | Record,
        cause: Cause,
        reason: str,
        variant: str | None = None,
        metric: str | None = None,
        stage: int | None = None,
        **details: Any,
    ) -> Decision:
        own_id = identity(self.name, len(self.standing.decisions), self.now, action, cause, variant, metric)
        about = (self.period.number if stage is None else stage, action, cause, variant, metric, self.units)
        details |= {key: value for key, value in (("note", self.note), ("evidence", self.evidence)) if value}
        said = f"{reason} Note: {self.note}" if self.note else reason
        return Decision(own_id, iso(self.now), self.name, *about, said, details, self.author)

    def lift(self, hold: Decision, reason: str, **details: Any) -> Decision:
        return self.decision("resume", hold.cause, reason, *hold.concern[1:], **details)

    def advance(
        self,
        cause: Cause,
        reason: str,
        stage: int,
        split: Mapping[str, float],
        requested: int,
        since: int | None = None,
    ) -> Decision:
        """`since` is when the split changed, if that was before anybody said so."""
        start = self.now + START_LEAD if since is None else since
        start = max(start, self.period.start + 1) if cause != "restart" else start
        times = {"start": iso(start), "requested": iso(min(requested, start))}
        return self.decision("advance", cause, reason, None, None, stage, split=dict(split), **times)


def situations(
    layout: Layout,
    tally: Tally,
    standings: Mapping[str, Standing],
    now: int,
    freshness: Freshness,
    names: Iterable[str],
) -> dict[str, Situation]:
    found = {}
    for name, gate in assess_gates(layout, tally, standings, now, freshness, names).items():
        stage, periods = layout.stage_at(name, now), [each.period for each in layout.stages_of[name]]
        measured = (count_by_arm(stage, tally.units), running_since(layout, stage, tally), gate)
        found[name] = Situation(layout.plan, name, standings[name], periods, now, freshness, *measured)
    return found
