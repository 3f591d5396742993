"""The per-unit totals that a plan's metrics come down to. Metrics that need the same total share it."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from monitor.metrics import Condition, Metric, Part
from monitor.quantities import NEVER, micros

# What an event adds: 1; its value; 1 if it has a value; 1 if that is in a quantile's tail; or the change
# in a weighted sum of other measures.
COUNT, SUM, VALUED, TAIL, WEIGHTED = range(5)


class Selector(NamedTuple):
    """The events of one name that pass a filter."""

    event: str
    where: tuple[tuple[str, str], ...] = ()  # property, and a condition as JSON

    @property
    def subject(self) -> str:
        """What rows carry the key of. It spells the filter out, so rows outlive edits to the plan."""
        return f"{self.event}\0{msgspec.json.encode(self.where).decode()}" if self.where else self.event

    @staticmethod
    def of(event: str, *filters: dict[str, Condition]) -> "Selector":
        conditions = (
            (name, condition.model_dump_json(by_alias=True, exclude_defaults=True))
            for each in filters
            for name, condition in each.items()
        )
        return Selector(event, tuple(sorted(conditions)))


@dataclass(frozen=True)
class Measure:
    kind: int
    selector: Selector | None = None
    ceiling: float = math.inf  # a conversion is a count with a ceiling of 1
    window: int = NEVER
    q: float = 0.0
    terms: tuple[tuple["Measure", float], ...] = ()
    epoch: int = 0  # sets a guardrail's totals apart from those that it had before it was edited

    @property
    def name(self) -> str:
        """Its identity in checkpoints."""
        terms = [(part.name, weight) for part, weight in self.terms]
        facts = [self.kind, self.selector, self.ceiling, self.window, self.q, terms]
        return msgspec.json.encode([*facts, self.epoch] if self.epoch else facts).decode()

    @property
    def is_binary(self) -> bool:
        return self.kind == COUNT and self.ceiling == 1

    @property
    def longest_window(self) -> int:
        """0 if it has none."""
        return max((each.window for each in self.with_parts() if each.window != NEVER), default=0)

    def with_parts(self) -> list["Measure"]:
        return [*(part for part, _ in self.terms), self]


class Series(NamedTuple):
    """A per-unit total, or the two totals of a ratio."""

    x: Measure
    y: Measure | None = None

    def measures(self) -> list[Measure]:
        return [part for each in self if each for part in each.with_parts()]

    def needed_selectors(self) -> list[Selector]:
        """A numerator that filters the denominator's event may vanish while the feed is plainly alive."""
        selectors = (measure.selector for measure in self.measures() if measure.selector)
        return list({selector.event: selector for selector in selectors}.values())


class Recipe(NamedTuple):
    plain: Series  # what is reported
    tested: Series  # the same, with a fixed cap applied
    recent: Series | None  # what windows test; they cannot honour a conversion window
    trend: Series | None  # what is compared with its own past; it must add up over time


def recipe_of(metric: Metric, metrics: dict[str, Metric], epoch: int = 0) -> Recipe:
    def measure(part: Part | Metric) -> Measure:
        selector = Selector.of(str(part.event), metric.where, {} if part is metric else part.where)
        ceiling = 1.0 if part.kind == "conversion" else math.inf
        window = micros(metric.window) if metric.window else NEVER
        return Measure(SUM if part.kind == "sum" else COUNT, selector, ceiling, window, epoch=epoch)

    if metric.numerator and metric.denominator:
        plain = tested = Series(measure(metric.numerator), measure(metric.denominator))
    elif metric.q:
        selector = measure(metric).selector
        plain = tested = Series(
            Measure(TAIL, selector, q=metric.q, epoch=epoch), Measure(VALUED, selector, epoch=epoch)
        )
    elif metric.parts:
        parts = [(recipe_of(metrics[name], metrics, epoch), weight) for name, weight in sorted(metric.parts.items())]
        plain = Series(Measure(WEIGHTED, terms=tuple((part.plain.x, weight) for part, weight in parts)))
        tested = Series(Measure(WEIGHTED, terms=tuple((part.tested.x, weight) for part, weight in parts)))
    else:
        plain = Series(measure(metric))
        tested = Series(replace(plain.x, ceiling=metric.cap)) if isinstance(metric.cap, float) else plain
    if tested.x.longest_window:
        return Recipe(plain, tested, None, None)
    trend = Series(*(replace(each, ceiling=math.inf) for each in plain if each))
    return Recipe(plain, tested, tested, None if metric.parts else trend)
