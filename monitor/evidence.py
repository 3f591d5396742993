"""What the tests found for one experiment, by name."""

import math
from dataclasses import dataclass
from typing import Literal

from monitor.compiled import Array
from monitor.findings import Findings
from monitor.layout import NEW, RETURNING, Layout, StageView
from monitor.tally import Tally

DataState = Literal["current", "catching_up", "skewed", "lagging", "stale"]


@dataclass(frozen=True)
class Freshness:
    """Whether the statistics describe the present. `detail` says why not."""

    state: DataState = "current"
    detail: str = ""
    # False while history is being read, or while one source is read far ahead of another.
    comparable: bool = True


@dataclass(frozen=True)
class Harm:
    stage: int
    variant: str
    metric: str
    control: float
    treated: float
    worse_by: float  # relative to the control; negative when the treatment is better
    log_raw: float
    log_steady: float
    log_capped: float
    log_bar: float


@dataclass(frozen=True)
class SampleRatio:
    split: dict[str, float]
    new_units: dict[str, int]
    returning_units: dict[str, int]
    log_sure: float
    log_exact: float
    log_returning: float
    log_bar: float


@dataclass(frozen=True)
class Evidence:
    stage: int
    units: dict[int, dict[str, int]]  # by stage, for those that have begun
    harms: list[Harm]  # of every stage that has begun
    ratio: SampleRatio
    unknown_variants: int
    freshness: Freshness


def count_by_arm(layout: Layout, stage: StageView, counts: Array) -> dict[str, int]:
    """`counts` per cell, summed over strata, for the stage's arms and any other that has units."""
    planned = layout.plan.experiments[stage.shape.experiment].ramp[stage.number].split
    totals = zip(stage.shape.arms, counts[stage.cells].sum(axis=0).tolist(), strict=True)
    return {arm: count for arm, count in totals if count or arm in planned}


def gather(layout: Layout, name: str, tally: Tally, findings: Findings, now: int, fresh: Freshness) -> Evidence:
    current = layout.stage_at(name, now)
    begun = [stage for stage in layout.stages_of[name] if stage.index <= current.index]
    harms = []
    for stage in begun:
        bar = float(layout.tables.stages["harm_bar"][stage.index])
        for test, (variant, metric) in stage.tests.items():
            raw, steady, capped, control, treated = findings.harms[test].item()
            gap = float(layout.tables.tests["side"][test]) * (treated - control)
            worse_by = gap / abs(control) if control else math.copysign(math.inf, gap) if gap else 0.0
            harms.append(Harm(stage.number, variant, metric, control, treated, worse_by, raw, steady, capped, bar))

    def in_stratum(stratum: int) -> dict[str, int]:
        counts = zip(current.shape.arms, tally.units[current.cells[stratum]].tolist(), strict=True)
        return {arm: count for arm, count in counts if arm in current.shape.split}

    sure, exact, returning = findings.ratios[current.index].item()
    ratio = SampleRatio(
        current.shape.split,
        in_stratum(NEW),
        in_stratum(RETURNING) if len(current.cells) > RETURNING else {},
        sure,
        exact,
        returning,
        float(layout.tables.stages["mismatch_bar"][current.index]),
    )
    units = {stage.number: count_by_arm(layout, stage, tally.units) for stage in begun}
    unknown_variants = int(tally.unknown_variants[layout.index_of[name]])
    return Evidence(current.number, units, harms, ratio, unknown_variants, fresh)
