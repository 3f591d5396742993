"""The reference workload: its plan, its events, and their totals by a recount in numpy."""

import json
import uuid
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
_RECORDS_AT_ONCE = 100_000


@dataclass
class Workload:
    """Every unit is exposed to each of its experiments at least once, at random times. Nothing has an effect."""

    events: int = 4_000_000
    units: int = 100_000
    experiments: int = 300
    experiments_per_unit: int = 15
    seed: int = 1
    has_ids: bool = False
    nested_bytes: int = 0  # of context that no metric uses
    hot_share: float = 0.0  # of the metric events, from one unit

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
        if self.hot_share:
            anyone[rng.random(self.events) < self.hot_share] = 0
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
        context = _context(self.nested_bytes)
        for first in range(0, self.events, _RECORDS_AT_ONCE):
            part = np.arange(first, min(first + _RECORDS_AT_ONCE, self.events))
            times = np.datetime_as_string(np.datetime64("2026-09-01T10:00:00.000") + part)
            enrolments = self._enrolment[part]
            exposed = self._experiment[enrolments], self._arm[enrolments]
            columns = (part, self._unit[part], enrolments, *exposed, self._name[part], self._value[part], times)
            rows = zip(*(column.tolist() for column in columns), strict=True)
            for number, unit, enrolment, experiment, arm, name, value, time in rows:
                if enrolment < 0:
                    own = f'"event":"{EVENTS[name]}","value":{value},"country":"NL"'
                else:
                    own = f'"event":"exposure","experiment":"exp-{experiment}","variant":"{ARMS[arm]}"'
                if self.has_ids:
                    own += f',"id":"{uuid.UUID(int=number)}"'
                yield b"u%d" % unit, f'{{{own},"unit":"u{unit}","ts":"{time}Z"{context}}}'.encode()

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


def _context(size: int) -> str:
    item = {"sku": "A-1029", "name": 'Café "table"', "price": 12.5, "tags": ["a", "b"], "stock": {"left": 3}}
    items = [item] * (size // len(json.dumps(item)))
    return f',"context":{json.dumps({"cart": {"items": items}})}' if size else ""
