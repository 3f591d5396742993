"""The reference workload: its plan, its events, and their totals by a recount in numpy."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

ARMS = ("control", "treatment")
EVENTS = ("purchase", "error", "click")
METRICS = {
    "conversion": ("conversion", "purchase"),
    "orders": ("count", "purchase"),
    "revenue": ("sum", "purchase"),
    "errors": ("count", "error"),
    "clicks": ("count", "click"),
}
EXPOSURE_SHARE = 0.4


@dataclass
class Workload:
    """Every unit is exposed to each of its experiments at least once, at random times. Nothing has an effect."""

    events: int = 4_000_000
    units: int = 100_000
    experiments: int = 300
    experiments_per_unit: int = 15
    seed: int = 1

    def __post_init__(self) -> None:
        rng, enrolments = np.random.default_rng(self.seed), self.units * self.experiments_per_unit
        exposures = int(EXPOSURE_SHARE * self.events)
        if exposures < enrolments:
            raise ValueError(f"{self.events:,} events hold too few exposures for {enrolments:,} enrolments")
        choices = [rng.choice(self.experiments, self.experiments_per_unit, replace=False) for _ in range(self.units)]
        self._experiment = np.concatenate(choices)  # per enrolment, like the next
        self._arm = rng.integers(0, 2, enrolments)
        # Per event: the enrolment that it exposes, or -1 for a metric event.
        repeats = rng.integers(0, enrolments, exposures - enrolments)
        self._enrolment = rng.permutation(np.r_[np.arange(enrolments), repeats, np.full(self.events - exposures, -1)])
        anyone = rng.integers(0, self.units, self.events)
        self._unit = np.where(self._enrolment < 0, anyone, self._enrolment // self.experiments_per_unit)
        self._name = rng.integers(0, len(EVENTS), self.events)
        self._value = rng.lognormal(3, 1, self.events).round(2)

    def plan(self) -> str:
        lines = ["metrics:"]
        for name, (kind, event) in METRICS.items():
            lines.append(
                f"  {name}: {{kind: {kind}, event: {event}, better: {'lower' if event == 'error' else 'higher'}}}"
            )
        guardrails = ", ".join(f"{name}: {{}}" for name in METRICS)
        body = f"{{guardrails: {{{guardrails}}}, ramp: [{{split: {{control: 50, treatment: 50}}}}]}}"
        return "\n".join([*lines, "experiments:", *(f"  exp-{n}: {body}" for n in range(self.experiments)), ""])

    def records(self) -> Iterator[tuple[bytes, bytes]]:
        """Unit and JSON, a millisecond apart."""
        times = np.datetime_as_string(np.datetime64("2026-09-01T10:00:00.000") + np.arange(self.events))
        experiment, arm = self._experiment.tolist(), self._arm.tolist()
        columns = (self._unit, self._enrolment, self._name, self._value, times)
        for unit, enrolment, name, value, time in zip(*(column.tolist() for column in columns), strict=True):
            if enrolment < 0:
                own = f'"event":"{EVENTS[name]}","value":{value},"country":"NL"'
            else:
                own = (
                    f'"event":"exposure","experiment":"exp-{experiment[enrolment]}","variant":"{ARMS[arm[enrolment]]}"'
                )
            yield b"u%d" % unit, f'{{{own},"unit":"u{unit}","ts":"{time}Z"}}'.encode()

    def recount(self) -> dict[tuple[str, str], list[float]]:
        """Per experiment and arm: the units, then each metric's mean."""
        enrolments, first = np.unique(self._enrolment, return_index=True)
        unit, first = enrolments[1:] // self.experiments_per_unit, first[1:]
        cell = 2 * self._experiment + self._arm
        columns = [np.bincount(cell, minlength=2 * self.experiments)]
        for kind, event in METRICS.values():
            positions = np.flatnonzero((self._enrolment < 0) & (self._name == EVENTS.index(event)))
            positions = positions[np.argsort(self._unit[positions], kind="stable")]
            keys = self._unit[positions] * self.events + positions
            running = np.r_[0, np.cumsum(self._value[positions] if kind == "sum" else np.ones(len(positions)))]
            after, until = (
                np.searchsorted(keys, bound) for bound in (unit * self.events + first, (unit + 1) * self.events)
            )
            totals = until > after if kind == "conversion" else running[until] - running[after]
            columns.append(np.bincount(cell, totals, 2 * self.experiments) / columns[0])
        return {(f"exp-{n // 2}", ARMS[n % 2]): row for n, row in enumerate(np.column_stack(columns).tolist())}
