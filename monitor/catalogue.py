"""A plan's measures and series, numbered, and what each event does to them."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from monitor.compiled import Array
from monitor.measures import COUNT, TAIL, Measure, Series, recipe_of
from monitor.plan import Plan
from monitor.tables import MEASURE, SELECTOR, SERIES, TERM


class Version(NamedTuple):
    """A metric, with totals that began when a guardrail on it was last edited."""

    metric: str
    epoch: int = 0


def _window_rows(series: Series, may_rise: bool) -> int:
    """How many power sums its windows need. Of a lone total's cubes, only those of a rising count are used."""
    return 9 if series.y else 1 if series.x.is_binary else 3 if may_rise and series.x.kind == COUNT else 2


class Catalogue:
    def __init__(self, plan: Plan, in_use: Iterable[Version]) -> None:
        """`in_use` are the guardrails."""
        guardrails = dict.fromkeys(in_use)
        versions = (*map(Version, plan.metrics), *guardrails)
        self.recipes = {each: recipe_of(plan.metrics[each.metric], plan.metrics, each.epoch) for each in versions}
        guarded = [self.recipes[name] for name in guardrails]
        windowed = dict.fromkeys(each for recipe in guarded for each in (recipe.recent, recipe.trend) if each)
        self.series = {each: index for index, each in enumerate(windowed)}
        rising = {self.recipes[name].recent for name in guardrails if plan.metrics[name.metric].side > 0}
        self.window_rows = {each: _window_rows(each, each in rising) for each in windowed}

        with_priors = [recipe.tested for recipe in guarded if plan.history and not recipe.tested.y]
        tracked = {measure for each in (*windowed, *with_priors) for measure in each.measures()}
        used = tracked | {m for each in self.recipes.values() for m in each.plain.measures() + each.tested.measures()}
        ordered = sorted(used, key=lambda measure: (bool(measure.terms), measure.name))
        self.measures = {measure: index for index, measure in enumerate(ordered)}
        # Tracks are what a unit keeps whichever experiments it is in: its history, and its window totals.
        # They are kept before any ceiling, so a conversion shares its count's.
        self._tracked = {
            each: replace(each, ceiling=math.inf) for each in ordered if each in tracked and not each.terms
        }
        self.tracks = list(dict.fromkeys(self._tracked.values()))
        self.tracked_tails = [measure for measure in self.tracks if measure.kind == TAIL]
        self.selectors = list(dict.fromkeys(measure.selector for measure in ordered if measure.selector))

    def tables(self) -> dict[str, Array]:
        steps: list[int] = []
        updates: list[int] = []
        selectors = []
        for selector in self.selectors:
            firsts = len(steps), len(updates)
            steps += [n for each, n in self.measures.items() if selector in (m.selector for m in each.with_parts())]
            updates += [n for each, n in self.series.items() if selector in (m.selector for m in each.measures())]
            selectors.append((firsts[0], len(steps), firsts[1], len(updates)))

        terms: list[tuple[int, float]] = []
        measures, feeders = [], {track: each for each, track in self._tracked.items()}.values()
        for each in self.measures:
            first_term = len(terms)
            terms += [(self.measures[part], weight) for part, weight in each.terms]
            track, values = _position(self._tracked.get(each), self.tracks), _position(each, self.tracked_tails)
            tracking = (track, each in feeders)
            measures.append((each.kind, each.window, *tracking, first_term, len(terms), values, each.ceiling, each.q))
        series = [(self.measures[s.x], self.measures[s.y] if s.y else -1, self.window_rows[s]) for s in self.series]
        return {
            "selectors": np.array(selectors, SELECTOR),
            "steps": np.array(steps, np.int64),
            "updates": np.array(updates, np.int64),
            "measures": np.array(measures, MEASURE),
            "terms": np.array(terms, TERM),
            "series": np.array(series, SERIES),
        }


def _position(measure: Measure | None, among: list[Measure]) -> int:
    return among.index(measure) if measure in among else -1
