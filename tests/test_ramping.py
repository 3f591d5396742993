"""A change of split as it really happens: early, late, gradually, or with exposures logged once."""

import random

import pytest

from tests.helpers import ARMS, T0, actions, at, event, exposure, judged, plan

CHANGE = T0 + 600
ADVANCE, ABORT = ("advance", "schedule"), ("abort", "guardrail")
GUARDED = "{conversion: {tolerance: 5%}}"


def ramp(before):
    first = f"{{split: {{control: {100 - before}, treatment: {before}}}}}"
    return f"{first}, {{split: {{control: 50, treatment: 50}}, at: {at(CHANGE)}}}"


def newcomers(seed, moved, seconds=240, rate=40, treated_buys=0.2, dated=None):
    """From 1% to 50%, `moved(t)` of the way t seconds after the plan says. Purchases trail by two minutes."""
    rng, events = random.Random(seed), []
    for unit in range((300 + seconds) * rate):
        ts = CHANGE - 300 + unit / rate
        has_moved = rng.random() < moved(ts - CHANGE)
        is_treated = rng.random() < (0.5 if has_moved else 0.01)
        assigned = {"assigned_at": dated(ts if has_moved else min(ts, CHANGE - 5))} if dated else {}
        events.append(exposure(unit, ARMS[is_treated], ts) | assigned)
        if rng.random() < (treated_buys if is_treated and ts >= CHANGE else 0.2):
            events.append(event("purchase", unit, ts + rng.expovariate(1 / 120)))
    return events


@pytest.mark.parametrize(
    "moved", [lambda t: t >= 30, lambda t: t >= -30, lambda t: t / 60], ids=["late", "early", "gradually"]
)
def test_a_flag_that_misses_its_time_by_less_than_a_minute_alarms_nobody(moved):
    runs = [actions(judged(plan(GUARDED, ramp(1)), newcomers(seed, moved))) for seed in range(10)]
    assert runs.count([ADVANCE]) >= 9
    assert ABORT in actions(judged(plan(GUARDED, ramp(1)), newcomers(0, moved, treated_buys=0.1)))


def test_a_late_flag_is_no_harm_to_a_ratio_that_is_worse_for_young_units():
    metrics = "metrics: {errors: {kind: ratio, numerator: error, denominator: request, better: lower}}\n"
    for seed in range(4):
        rng, events = (
            random.Random(seed),
            [each for each in newcomers(seed, lambda t: t >= 30, 150) if "variant" in each],
        )
        for unit, ts in [(each["unit"], each["ts"]) for each in events if each["ts"] >= CHANGE]:
            events += [event("request", unit, ts + 15 * step) for step in range(6)]
            events += [event("error", unit, ts)] * (rng.random() < 0.3)
        assert actions(judged(plan("{errors: {tolerance: 20%}}", ramp(1), metrics=metrics), events)) == [ADVANCE]


def test_a_gap_in_age_does_not_hide_gross_harm_for_a_whole_conversion_window():
    metrics = "metrics: {conversion: {kind: conversion, event: purchase, window: 1d}}\n"
    rng, events = random.Random(1), []
    for unit in range(18_000):
        is_treated, ts = unit > 1500 and rng.random() < 0.5, T0 + unit / 5
        events.append(exposure(unit, ARMS[is_treated], ts))
        events += [event("purchase", unit, ts + 5)] * (not is_treated and rng.random() < 0.2)
    assert actions(judged(plan(GUARDED, metrics=metrics), events)) == [("hold", "srm"), ABORT]


def test_a_flag_raised_unannounced_is_a_mismatch_and_no_harm():
    one_stage = plan(GUARDED, "{split: {control: 99, treatment: 1}}")
    runs = [actions(judged(one_stage, newcomers(seed, lambda t: t >= 0, seconds=900, rate=20))) for seed in range(6)]
    assert runs == [[("hold", "srm")]] * 6


@pytest.mark.parametrize("dated", [at, float, lambda seconds: int(1000 * seconds)], ids=["iso", "s", "ms"])
def test_an_exposure_with_assigned_at_is_judged_by_the_split_of_that_time(dated):
    def half_stay_stale(t):
        return 0.5 * (t >= 0)

    assert actions(judged(plan(GUARDED, ramp(1)), newcomers(1, half_stay_stale))) == [ADVANCE, ("hold", "srm")]
    assert actions(judged(plan(GUARDED, ramp(1)), newcomers(1, half_stay_stale, dated=dated))) == [ADVANCE]
    late = [each | {"assigned_at": dated(each["ts"])} for each in newcomers(1, lambda t: t >= 20)]
    assert actions(judged(plan(GUARDED, ramp(1)), late)) == [ADVANCE]
    harmful = newcomers(1, half_stay_stale, seconds=900, treated_buys=0.15, dated=dated)
    assert ABORT in actions(judged(plan(GUARDED, ramp(1), "settle: 1d"), harmful))


def regulars_logged_once(seed, newcomers_share):
    """From 10% to 50% on time. Regulars buy less than newcomers, and reappear only if their arm changes."""
    rng = random.Random(seed)
    positions = [rng.random() for _ in range(20_000)]
    events = [exposure(unit, ARMS[position < 0.1], T0 + unit / 100) for unit, position in enumerate(positions)]
    for visit, unit in enumerate(rng.sample(range(20_000), 20_000)):
        ts, is_new = CHANGE + visit / 50, rng.random() < newcomers_share
        unit, position = (f"new{visit}", rng.random()) if is_new else (unit, positions[unit])
        if is_new or 0.1 <= position < 0.5:
            events.append(exposure(unit, ARMS[position < 0.5], ts))
        if rng.random() < (0.4 if is_new else 0.02):
            events.append(event("purchase", unit, ts))
    return events


@pytest.mark.parametrize("seed", range(3))
def test_switchers_are_never_compared_with_newcomers(seed):
    experiment = judged(plan(GUARDED, ramp(10)), regulars_logged_once(seed, 0.4))
    low, high = experiment["metrics"]["conversion"]["treatment"]["interval"]
    assert actions(experiment) == [ADVANCE]
    assert low < 0 < high


def test_a_few_newcomers_do_not_vouch_for_many_switchers():
    experiment = judged(plan(GUARDED, ramp(10), "gate: soak"), regulars_logged_once(1, 0.02))
    assert (actions(experiment), experiment["gate"]["verdict"]) == ([ADVANCE, ("hold", "no_control")], "closed")
