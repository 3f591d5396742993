"""What the tests found for one experiment, by name."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Literal

from monitor.census import Diagnosis
from monitor.compiled import Array
from monitor.findings import Findings
from monitor.layout import Layout, StageView
from monitor.schedule import Period
from monitor.tables import NEW, RETURNING, SETTLING
from monitor.tally import Tally

DataState = Literal["current", "catching_up", "skewed", "lagging", "stale"]
Found = SimpleNamespace  # a record of monitor/findings.py or monitor/tables.py, with the same fields


@dataclass(frozen=True)
class Freshness:
    """Whether the statistics describe the present. `detail` says why not."""

    state: DataState = "current"
    detail: str = ""
    # False while history is being read, or while one source is read far ahead of another.
    comparable: bool = True


@dataclass(frozen=True)
class Tested:
    """One metric of one treatment in one stage."""

    stage: int
    role: int
    variant: str
    metric: str
    kind: str
    silent_event: str | None
    harm: Found
    late_harm: Found
    check: Found


@dataclass(frozen=True)
class Evidence:
    stage: int  # an index in the layout, as in `tested`, `periods` and `units`
    periods: dict[int, Period]
    arms: list[str]
    split: dict[str, float]
    bars: Found
    units: dict[int, dict[str, int]]  # by stage, for those that have begun
    tested: list[Tested]  # of every stage that has begun
    shares: Found
    new_units: dict[str, int]
    returning_units: dict[str, int]
    excluded_units: dict[str, int]
    contaminated_units: int  # outside the settling period
    unknown_variants: int
    diagnosis: Diagnosis | None
    freshness: Freshness

    @property
    def period(self) -> Period:
        return self.periods[self.stage]


def count_by_arm(stage: StageView, counts: Array) -> dict[str, int]:
    """`counts` per cell, summed over strata, for the stage's arms and any other that has units."""
    totals = zip(stage.shape.arms, counts[stage.cells].sum(axis=0).tolist(), strict=True)
    return {arm: count for arm, count in totals if count or arm in stage.period.split}


def _named(table: Array, index: int) -> Found:
    return SimpleNamespace(**dict(zip(table.dtype.names or (), table[index].item(), strict=True)))


def gather(
    layout: Layout, stage: StageView, tally: Tally, findings: Findings, diagnosis: Diagnosis | None, fresh: Freshness
) -> Evidence:
    name, shape = stage.shape.experiment, stage.shape
    begun = [each for each in layout.stages_of[name] if each.index <= stage.index]
    tables = (findings.harms, findings.late_harms, findings.checks)

    def in_stratum(counts: Array, stratum: int) -> dict[str, int]:
        by_arm = zip(shape.arms, counts[stage.cells[stratum]].tolist(), strict=True)
        return {arm: count for arm, count in by_arm if arm in shape.split}

    def silent_event(test: int) -> str | None:
        selector = findings.checks["silent_feed"][test]
        return layout.catalogue.selectors[selector].event if selector >= 0 else None

    return Evidence(
        stage=stage.index,
        periods={each.index: each.period for each in begun},
        arms=shape.arms,
        split=shape.split,
        bars=_named(layout.tables.stages, stage.index),
        units={each.index: count_by_arm(each, tally.units) for each in begun},
        tested=[
            Tested(
                each.index,
                *test,
                layout.plan.metrics[test.metric].kind,
                silent_event(number),
                *(_named(table, number) for table in tables),
            )
            for each in begun
            for number, test in each.tests.items()
        ],
        shares=_named(findings.stages, stage.index),
        new_units=in_stratum(tally.units, NEW),
        returning_units=in_stratum(tally.units, RETURNING) if len(stage.cells) > RETURNING else {},
        excluded_units=in_stratum(tally.excluded, NEW),
        contaminated_units=int(tally.contaminated[stage.cells[:SETTLING]].sum()),
        unknown_variants=int(tally.unknown_variants[layout.index_of[name]]),
        diagnosis=diagnosis,
        freshness=fresh,
    )
