"""The kinds of trial. Each call of `run` draws one set of events, and gives an outcome for each assignment of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.random import Generator

from calibration import traffic
from calibration.peers import oracle_abort, peer_aborts
from calibration.populations import Population
from calibration.product import decisions, layout_of, units_at_proof
from monitor.compiled import Array
from monitor.decisions import Decision

# Treated units when each thing first happened. What never did is absent or infinite.
Outcome = dict[str, float]
ABORT, PAGE, MISMATCH, OTHER_HOLD, WARNING = "rampguard", "to the page", "mismatch", "other hold", "warning"
ORACLE, WITHOUT_HISTORY, PROOF = "oracle", "without history", "proof"


def one_guardrail(percent: float, guardrail: str = "", settings: str = "") -> str:
    split = f"{{control: {100 - percent}, treatment: {percent}}}"
    return f"{{guardrails: {{m: {{{guardrail}}}}}, ramp: [{{split: {split}}}], {settings}}}"


def _outcome(made: list[Decision]) -> Outcome:
    outcome: Outcome = {}
    for each in made:
        names = {"abort": [ABORT, PAGE], "warn": [WARNING]}.get(each.action, [])
        if each.action == "hold":
            names = [MISMATCH] if each.cause == "srm" else [OTHER_HOLD, PAGE][: 1 + (each.cause == "guardrail")]
        for name in names:
            outcome.setdefault(name, sum(each.units.values()) - each.units["control"])
    return outcome


def _side(population: Population) -> int:
    return 1 if "lower" in population.metric else -1


@dataclass(frozen=True)
class Null:
    """The treatment changes nothing. `population` gives the peers their metric, if they take part."""

    name: str
    draw: Callable[[Generator], Array]
    metrics: str
    experiment: str
    population: Population | None = None
    assignments: ClassVar[int] = 8

    def run(self, rng: Generator) -> list[Outcome]:
        rows, layout = self.draw(rng), layout_of(self.metrics, self.experiment, self.assignments)
        positions = rng.random((self.assignments, rows["unit"].max() + 1))
        outcomes = list(map(_outcome, decisions(rng, layout, rows, positions)))
        if self.population:
            amounts, share = self.population.amounts(rows), layout.stages[0].shape.split["treatment"] / 100
            for outcome, own in zip(outcomes, positions, strict=True):
                outcome |= peer_aborts(rows, amounts, own < share, _side(self.population))
        return outcomes


@dataclass(frozen=True)
class Harm:
    """Units are counted from the onset. An abort before it is left out."""

    name: str
    healthy: Population
    harmful: Population
    units: int  # at most, after the onset
    percent: float = 50
    onset: tuple[int, int] = (0, 1)  # the range of units after which the harm begins
    rate: float = traffic.USUAL_RATE
    assignments: ClassVar[int] = 1

    def draw(self, rng: Generator) -> tuple[Array, Array, int]:
        onset = int(rng.integers(*self.onset))
        positions = rng.random((1, onset + self.units))
        harmed = (positions[0] < self.percent / 100) & (np.arange(onset + self.units) >= onset)
        return traffic.affected(rng, harmed, self.rate, self.healthy, self.harmful), positions, onset

    def run(self, rng: Generator) -> list[Outcome]:
        rows, positions, onset = self.draw(rng)
        layout = layout_of(f"{{m: {self.healthy.metric}}}", one_guardrail(self.percent), 1)
        treated = positions[0] < self.percent / 100
        outcome = _outcome(decisions(rng, layout, rows, positions)[0])
        outcome |= peer_aborts(rows, self.healthy.amounts(rows), treated, _side(self.healthy))
        outcome[ORACLE] = oracle_abort(rows, treated, self.percent / 100, onset, self.healthy, self.harmful)
        before = treated[:onset].sum()
        return [{name: units - before if units > before else np.nan for name, units in outcome.items()}]


@dataclass(frozen=True)
class Proof(Harm):
    tolerance: str = "10%"

    def run(self, rng: Generator) -> list[Outcome]:
        rows, positions, _ = self.draw(rng)
        experiment = one_guardrail(self.percent, f"tolerance: {self.tolerance}")
        return [
            {PROOF: units_at_proof(rng, layout_of(f"{{m: {self.healthy.metric}}}", experiment, 1), rows, positions)}
        ]


VISITS = "{m: {kind: count, event: visit}}"


@dataclass(frozen=True)
class Cuped:
    """The same events, judged with the units' history and without it."""

    name: str
    factor: float
    units: int
    assignments: ClassVar[int] = 1

    def run(self, rng: Generator) -> list[Outcome]:
        positions = rng.random((1, self.units))
        rows = traffic.regulars(rng, np.where(positions[0] < 0.5, self.factor, 1))
        layouts = {ABORT: layout_of(VISITS, one_guardrail(50), 1)}
        layouts[WITHOUT_HISTORY] = layout_of(VISITS, one_guardrail(50), 1, "history: 0")
        made = {name: decisions(rng, layout, rows, positions)[0] for name, layout in layouts.items()}
        return [{name: _outcome(own).get(ABORT, np.inf) for name, own in made.items()}]
