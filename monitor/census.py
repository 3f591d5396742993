"""Where a sample ratio mismatch comes from: since when, and in which segment.

A census is taken only on suspicion, from the enrolments themselves, so it costs nothing until then.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
import numpy as np

from monitor.compiled import Array
from monitor.fold import Fold
from monitor.quantities import SECOND
from monitor.segments import split_codes
from monitor.units import enrolments_in

_AGES = np.unique((1.08 ** np.arange(230)).astype(np.int64)) * SECOND  # the periods' limits, to 16 months
_SEGMENT_ALPHA = 0.01
_ONSET_GAIN = 3.0  # in log likelihood, over a mismatch that was there all along


class Count(msgspec.Struct, frozen=True, array_like=True):
    """A stage's new units with one value of one segment, or all of them if `segment` is None."""

    segment: str | None
    label: str
    places: list[int]  # arm and period, flattened
    units: list[int]


class Diagnosis(NamedTuple):
    variant: str
    units: int  # that it has, of `total` where it should have `expected`, since `since` and in that segment
    total: int
    expected: float
    since: int | None = None
    segment: str | None = None
    label: str | None = None


def take_census(fold: Fold, stages: list[int], until: int) -> dict[int, list[Count]]:
    cells = [fold.layout.stages[stage].cells[0] for stage in stages]
    labels, wanted = fold.segments.labels(), enrolments_in(fold.state.units, np.concatenate(cells))
    census = {}
    for stage, arms in zip(stages, cells, strict=True):
        enrolments = wanted[np.isin(wanted["cell"], arms)]
        periods = np.searchsorted(_AGES[:-1], until - enrolments["since"])
        places = (enrolments["cell"] - arms[0]) * len(_AGES) + periods
        groups: list[tuple[str | None, str, Array]] = [(None, "", places)]
        for segment, numbers in split_codes(enrolments["segments"], labels).items():
            groups += [(segment, labels[segment][each], places[numbers == each]) for each in np.unique(numbers)]
        census[stage] = [
            Count(segment, label, *(column.tolist() for column in np.unique(own, return_counts=True)))
            for segment, label, own in groups
        ]
    return census


def diagnose(counts: Iterable[Count], arms: list[str], split: dict[str, float], until: int) -> Diagnosis | None:
    """The arm, start and segment under which lost units are most likely. `counts` may be of several shards."""
    from scipy.special import log_ndtr, rel_entr  # slow to import, and seldom needed

    tables: dict[tuple[str | None, str], Array] = {}
    for each in counts:
        tables.setdefault((each.segment, each.label), np.zeros(len(arms) * len(_AGES)))[each.places] += each.units
    if (None, "") not in tables:
        return None
    groups = sorted(tables, key=lambda group: group[0] is not None)
    weights = np.array([split.get(arm, 0) for arm in arms])
    units = np.array([tables[group].reshape(len(arms), -1) for group in groups]).cumsum(2)  # [group, arm, age]
    total = units[:, weights > 0].sum(1, keepdims=True)
    expected = total * (weights / weights.sum())[:, None]
    likelihood = np.where(units < expected, rel_entr(units, expected) + rel_entr(total - units, total - expected), 0)
    if not likelihood[0].any():
        return None

    arm, group = int(likelihood[0].max(1).argmax()), 0
    if len(groups) > 1:
        suspect, age = np.unravel_index(likelihood[1:, arm].argmax(), likelihood[1:, arm].shape)
        inside, inside_total = units[1 + suspect, arm, age], total[1 + suspect, 0, age]
        share, outside_total = units[0, arm, age] / total[0, 0, age], total[0, 0, age] - inside_total
        variance = share * (1 - share) * inside_total * outside_total / total[0, 0, age]
        # Named only if it is shorter than the other values, allowing for the search over them and over time.
        bar = math.log(_SEGMENT_ALPHA / (5 * len(groups)))
        if variance > 0 and log_ndtr((inside - share * inside_total) / math.sqrt(variance)) < bar:
            group = 1 + int(suspect)
    by_age = likelihood[group, arm]
    is_recent = by_age.max() - by_age[-1] >= _ONSET_GAIN
    age = by_age.argmax() if is_recent else np.intp(-1)
    segment, label = groups[group]
    found = (int(units[group, arm, age]), int(total[group, 0, age]), float(expected[group, arm, age]))
    return Diagnosis(
        arms[arm], *found, until - int(_AGES[age]) if is_recent else None, segment, label if group else None
    )
