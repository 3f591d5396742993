"""A decision, and the standing that an experiment's decisions add up to."""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from monitor.plan import Action

Cause = Literal[
    "guardrail",
    "limit",
    "srm",
    "stale",
    "schedule",
    "no_control",
    "contamination",
    "unknown_variant",
    "invariant",
    "twyman",
    "imbalance",
    "degraded",
    "outlier",
    "excluded",
    "silent",
    "denominator",
]
ExperimentState = Literal["waiting", "running", "held", "aborted", "completed"]
Concern = tuple[Cause, str | None, str | None]  # cause, variant, metric


def concern_of(cause: Cause, variant: str | None, metric: str | None) -> Concern:
    """What a hold is about. Metrics hold apart; a mismatch is one concern whichever arm is short."""
    return (cause, variant if metric and cause != "outlier" else None, metric)


class Decision(msgspec.Struct, frozen=True):
    id: str
    ts: str
    experiment: str
    stage: int
    action: Action
    cause: Cause
    variant: str | None
    metric: str | None
    units: dict[str, int]
    reason: str
    details: dict[str, Any] = {}

    @property
    def concern(self) -> Concern:
        return concern_of(self.cause, self.variant, self.metric)


class Standing:
    def __init__(self, decisions: Iterable[Decision] = ()) -> None:
        self.decisions: list[Decision] = []
        self.aborts: list[Decision] = []
        self.holds: dict[Concern, Decision] = {}
        self.warned: set[tuple[int, Concern]] = set()
        self.announced_stage = -1
        self.completed_stage: int | None = None
        self.extend(decisions)

    def extend(self, decisions: Iterable[Decision]) -> None:
        for decision in decisions:
            self.decisions.append(decision)
            match decision.action:
                case "abort":
                    self.aborts.append(decision)
                case "hold":
                    self.holds[decision.concern] = decision
                case "resume":
                    self.holds.pop(decision.concern, None)
                case "warn":
                    self.warned.add((decision.stage, decision.concern))
                case "advance":
                    self.announced_stage = decision.stage
                case "complete":
                    self.completed_stage = decision.stage

    def is_off(self, variant: str) -> bool:
        return any(abort.variant == variant or abort.cause == "srm" for abort in self.aborts)

    def state(self, stage: int, has_units: bool) -> ExperimentState:
        if self.aborts:
            return "aborted"
        if self.completed_stage == stage:
            return "completed"
        if self.holds:
            return "held"
        return "running" if has_units else "waiting"
