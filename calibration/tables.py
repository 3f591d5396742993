"""What `make calibrate` tries, and the target for each result."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import stats

from calibration import traffic
from calibration.events import START
from calibration.peers import ALPHA, PEERS
from calibration.populations import Binary, Errors, Latency, Population, Revenue
from calibration.trials import (
    ABORT,
    MISMATCH,
    ORACLE,
    OTHER_HOLD,
    PAGE,
    PROOF,
    VISITS,
    WARNING,
    WITHOUT_HISTORY,
    Cuped,
    Harm,
    Null,
    Outcome,
    Proof,
    one_guardrail,
)
from monitor.compiled import Array

SRM_ALPHA = 0.001
_SPLITS = (50, 1)
_LATE = (500_000, 628_000)
_CRASHES = Binary(0.001, "lower")

Target = Callable[[list[Outcome]], str | None]  # says how it was missed


class Row(NamedTuple):
    trial: Null | Harm | Cuped
    targets: tuple[Target, ...] = ()
    share_of_runs: float = 1.0  # medians need fewer runs than error rates


class Table(NamedTuple):
    title: str
    columns: tuple[str, ...]
    shows_medians: bool
    rows: list[Row]


def units_of(outcomes: list[Outcome], column: str) -> Array:
    units = np.array([each.get(column, np.inf) for each in outcomes], float)
    return units[~np.isnan(units)]


def at_most(rate: float, column: str) -> Target:
    """Allowing for simulation error: a true rate of exactly `rate` fails once in 100."""

    def check(outcomes: list[Outcome]) -> str | None:
        count = np.isfinite(units_of(outcomes, column)).sum()
        return f"{column} in over {rate:.1%}" if count > stats.binom.ppf(0.99, len(outcomes), rate) else None

    return check


def within(factor: float, other: str, column: str = ABORT) -> Target:
    def check(outcomes: list[Outcome]) -> str | None:
        ratio = np.median(units_of(outcomes, column)) / np.median(units_of(outcomes, other))
        return None if 0 < ratio <= factor else f"{ratio:.2f} times the units of {other}, not {factor:.2f}"

    return check


_NO_FALSE_ALARMS = (at_most(ALPHA, ABORT), at_most(SRM_ALPHA, MISMATCH))
_NEAR_ORACLE, _BEATS_ROLLOUTS = within(2.2, ORACLE), within(1 / 3, "Safe Rollouts")

SHOP_METRICS = """{
  conversion: {kind: conversion, event: purchase}, orders: {kind: count, event: purchase},
  revenue: {kind: sum, event: purchase}, capped: {kind: sum, event: purchase, cap: auto},
  crashes: {kind: conversion, event: crash, better: lower},
  errors: {kind: ratio, numerator: error, denominator: request, better: lower},
  basket: {kind: ratio, numerator: {kind: sum, event: purchase}, denominator: purchase},
  checkout: {kind: ratio, numerator: {kind: conversion, event: purchase}, denominator: {kind: conversion, event: cart}},
  p95: {kind: quantile, event: request, q: 0.95, better: lower},
  value: {kind: oec, parts: {revenue: 1, crashes: -100}}}"""


def _whole_plan() -> str:
    names = "conversion orders revenue capped crashes errors basket checkout p95 value".split()  # noqa: SIM905
    stages = [
        f"{{split: {{control: {100 - 2 * percent}, a: {percent}, b: {percent}}}, "
        f"at: {datetime.fromtimestamp(START + day * traffic.DAY, UTC).isoformat()}}}"
        for day, percent in enumerate((1, 5, 15, 33))
    ]
    return f"{{guardrails: {{{', '.join(f'{name}: {{}}' for name in names)}}}, ramp: [{', '.join(stages)}]}}"


def _null_trials(scale: float, retail: Path | None) -> Iterator[Null]:
    def at_splits(name: str, draw: Callable[[Generator], Array], like: Population, *more: int) -> Iterator[Null]:
        for percent in sorted((*_SPLITS, *more), reverse=True):
            yield Null(f"{name}, {percent}%", draw, f"{{m: {like.metric}}}", one_guardrail(percent), like)

    units = int(1e6 * scale)
    for name, population, count, more in (
        ("Conversion 2%", Binary(0.02), units, ()),
        ("Conversion 20%", Binary(0.2), units, ()),
        ("Revenue", Revenue(), units, (99,)),
        ("Errors", Errors(), units // 5, ()),  # these two have seven events a unit
        ("p95", Latency(), units // 5, ()),
    ):
        yield from at_splits(name, partial(traffic.newcomers, count=count, population=population), population, *more)
    yield from at_splits("Returning revenue", partial(traffic.returning_buyers, count=int(0.3 * units)), Revenue())
    for name, day in (("Online Retail", 0), ("Online Retail with history", 182)) if retail else ():
        yield from at_splits(name, lambda _, day=day: traffic.online_retail(retail, day), Revenue(), 10)
    for percent in _SPLITS:
        draw = partial(traffic.regulars, factors=np.ones(units // 10))
        yield Null(f"Visits with history, {percent}%", draw, VISITS, one_guardrail(percent))
    yield Null("Whole plan", partial(traffic.shop, count=units // 40), SHOP_METRICS, _whole_plan())


def _harm_rows() -> Iterator[Row]:
    for rate, drop, units in ((2, 5, 1500), (2, 20, 100), (2, 50, 40), (20, 5, 120), (20, 20, 10), (20, 50, 4)):
        healthy, harmful = Binary(rate / 100), Binary(rate / 100 * (1 - drop / 100))
        name, share = f"Conversion {rate}%, -{drop}%", 0.3 if units > 1000 else 1
        yield Row(Harm(name, healthy, harmful, 1000 * units), (_NEAR_ORACLE,), share)
        if units <= 40:
            yield Row(Harm(f"{name}, at 1%", healthy, harmful, 30_000 * units, 1), (_NEAR_ORACLE,), 0.5)
    crashing = Binary(0.01, "lower")
    yield Row(Harm("Crashes 0.1% to 1%", _CRASHES, crashing, 50_000), (_NEAR_ORACLE, _BEATS_ROLLOUTS))
    yield Row(Harm("Crashes 0.1% to 1%, at 1%", _CRASHES, crashing, 250_000, 1), (_NEAR_ORACLE,), 0.5)
    yield Row(Harm("Errors doubled", Errors(), Errors(0.02, storms=4e-4), 16_000), (_BEATS_ROLLOUTS,))
    yield Row(Harm("Errors doubled, no bots or storms", Errors(0.01, 0, 0), Errors(0.02, 0, 0), 10_000))
    yield Row(Harm("Retry storms alone", Errors(), Errors(storms=7e-4), 300_000), (), 0.1)
    yield Row(Harm("p95 +20%", Latency(), Latency(1.2), 10_000))
    yield Row(Harm("Errors doubled, at 1%", Errors(), Errors(0.02, storms=4e-4), 120_000, 1), (), 0.2)
    yield Row(Harm("p95 +20%, at 1%", Latency(), Latency(1.2), 80_000, 1), (), 0.2)
    yield Row(Harm("Buyers -20%", Revenue(), Revenue(0.024), 350_000), (within(1 / 3, "Safe Rollouts", PAGE),))
    yield Row(Harm("Baskets -20%", Revenue(), Revenue(basket=0.8), 350_000), (), 0.3)
    yield Row(Harm("Top baskets lost", Revenue(), Revenue(whales=0.35), 350_000), (), 0.3)
    for pace, rate in (("10 a minute", 1 / 6), ("100 a second", 100), ("10,000 a second", 10_000)):
        for drop, units, targets in ((20, 350_000, ()), (50, 120_000, (_BEATS_ROLLOUTS,))):
            trial = Harm(f"Late, -{drop}%, {pace}", Binary(0.02), Binary(0.02 - drop / 5000), units, 50, _LATE, rate)
            yield Row(trial, targets, 0.3 if targets else 0.15)


def _proof_rows(scale: float) -> Iterator[Row]:
    for name, healthy, harmful, tolerance, units in (
        ("Conversion 2%", Binary(0.02), Binary(0.018), "10%", 200_000),
        ("Conversion 20%", Binary(0.2), Binary(0.19), "5%", 200_000),
        ("Crashes", _CRASHES, Binary(0.002, "lower"), "100%", 200_000),
        ("Revenue, fewer buyers", Revenue(), Revenue(0.024), "20%", 300_000),
        ("Revenue, smaller baskets", Revenue(), Revenue(basket=0.8), "20%", 300_000),
        ("Errors", Errors(), Errors(0.015, storms=3e-4), "50%", 50_000),
        ("p95", Latency(), Latency(1.1), "10%", 30_000),
    ):
        for percent in (50, 5):
            label = f"{name}, tolerance {tolerance}, {percent}%"
            trial = Proof(label, healthy, harmful, int(scale * units), percent, tolerance=tolerance)
            yield Row(trial, (at_most(ALPHA, PROOF),))


def tables(scale: float = 1.0, retail: Path | None = None) -> list[Table]:
    """`scale` shortens the runs in which nothing should happen."""
    nulls = [Row(trial, _NO_FALSE_ALARMS) for trial in _null_trials(scale, retail)]
    loose = one_guardrail(5, settings=f"srm_alpha: {ALPHA}")
    draw = partial(traffic.newcomers, count=int(3e5 * scale), population=Binary(0))
    nulls.append(Row(Null(f"srm_alpha {ALPHA}, 5%", draw, VISITS, loose), (at_most(ALPHA, MISMATCH),)))
    same_mean = Harm("Buyers -20%, baskets +25%", Revenue(), Revenue(0.024, 1.25), int(1e6 * scale))
    cuped = Row(Cuped("Visits -5%", 0.95, 80_000), (within(1 / 2, WITHOUT_HISTORY),), 0.5)
    return [
        Table("No effect", (ABORT, *PEERS, MISMATCH, OTHER_HOLD, WARNING), False, nulls),
        Table("Harm", (ABORT, PAGE, *PEERS, ORACLE), True, list(_harm_rows())),
        Table("History", (ABORT, WITHOUT_HISTORY), True, [cuped]),
        Table("The same mean", (ABORT, PAGE, *PEERS), False, [Row(same_mean, (at_most(ALPHA, ABORT),))]),
        Table("Harm at the tolerance", (PROOF,), False, list(_proof_rows(scale))),
    ]
