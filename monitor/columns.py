"""What an experiment keeps for each unit and each cell, given the metrics that it follows."""

from monitor.buckets import COUNT_AXIS, SIGNED_AXIS, SIGNED_BUCKETS
from monitor.catalogue import Catalogue, Version
from monitor.measures import SUM, TAIL, Measure, Series

Rows = list[tuple[float, ...]]


class Columns:
    """Experiments that follow and test the same metrics share one of these."""

    def __init__(
        self,
        catalogue: Catalogue,
        followed: list[Version],
        guardrails: list[Version],
        invariants: list[Version],
        has_priors: bool,
    ) -> None:
        guarded = [catalogue.recipes[name] for name in guardrails]
        tested = [catalogue.recipes[name].tested for name in guardrails + invariants]
        denominators = [Series(each.tested.y) for each in guarded if each.tested.y]
        plain = [catalogue.recipes[name].plain for name in followed]
        self.readings = list(dict.fromkeys([*plain, *tested, *denominators]))
        measures = {measure for each in self.readings for measure in each.measures()}
        self.measures = sorted(measures, key=catalogue.measures.__getitem__)
        self.tails = [measure for measure in self.measures if measure.kind == TAIL]
        self._pairs = [each for each in self.readings if each.y]
        self._priors = {m for each in guarded if has_priors and not each.tested.y for m in each.tested.measures()}
        self._catalogue = catalogue

        self.bins = 0
        self.histograms: dict[Series, int] = {}
        for each in dict.fromkeys(recipe.tested for recipe in guarded):
            # Bucketed denominators would drown a ratio of two sums in rounding.
            if size := (each.y.kind != SUM and _axis(each.x) * _axis(each.y)) if each.y else _line(each.x):
                self.histograms[each], self.bins = self.bins, self.bins + size

        self.window_rows = 1  # the first counts the units that joined
        self.window_row_of: dict[Series, int] = {}
        for each in dict.fromkeys(series for recipe in guarded for series in (recipe.recent, recipe.trend) if series):
            self.window_row_of[each] = self.window_rows
            self.window_rows += catalogue.window_rows[each]

    def slot_rows(self) -> Rows:
        paired = {measure for each in self._pairs for measure in each}
        return [
            (
                self._catalogue.measures[each],
                self.histograms.get(Series(each), -1),
                self._tail(each),
                each in self._priors,
                each in paired,
            )
            for each in self.measures
        ]

    def pair_rows(self) -> Rows:
        return [
            (self._slot(each.x), self._slot(each.y), self.histograms.get(each, -1), _axis(each.x), _axis(each.y))
            for each in self._pairs
            if each.y
        ]

    def reading_rows(self) -> Rows:
        return [
            (self._slot(x), self._slot(y), self._pairs.index(Series(x, y)) if y else -1, self._tail(x), x.q)
            for x, y in self.readings
        ]

    def _slot(self, measure: Measure | None) -> int:
        return self.measures.index(measure) if measure else -1

    def _tail(self, measure: Measure) -> int:
        return self.tails.index(measure) if measure.kind == TAIL else -1


def _line(measure: Measure) -> int:
    return 0 if measure.is_binary else SIGNED_BUCKETS


def _axis(measure: Measure) -> int:
    return SIGNED_AXIS if measure.kind == SUM else 2 if measure.is_binary else COUNT_AXIS
