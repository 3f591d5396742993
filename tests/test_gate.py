"""When a stage has shown enough for the next step, and what it says that it still needs."""

import random

import pytest

from tests.helpers import ARMS, EVEN, T0, actions, at, crowd, event, exposure, judged, plan, visitors
from tests.shop import KINDS_YAML, shoppers

SAME = dict.fromkeys(ARMS, 0.3)
GUARDED = "{conversion: {tolerance: 10%}}"
HEALTHY = visitors(40_000, SAME, seed=1, gap=1)


def gate(events, *arguments, **more):
    return judged(plan(*arguments, **more), events)["gate"]


def first(units):
    return [each for each in HEALTHY if each["ts"] < T0 + units]


def test_the_gate_opens_with_proof_near_where_it_said_it_would():
    early = gate(first(1000), GUARDED)
    assert (early["verdict"], early["proven"]) == ("waiting", False)
    assert "conversion" in early["reason"]
    assert early["guardrails"] == {
        "conversion": {"treatment": {"tolerance": 0.1, "units_needed": early["units_needed"]}}
    }
    assert early["seconds_needed"] == pytest.approx(early["units_needed"], rel=0.02)  # a unit a second
    assert gate(first(1000 + early["units_needed"] // 5), GUARDED)["verdict"] == "waiting"
    late = gate(first(1000 + 3 * early["units_needed"]), GUARDED)
    assert (late["verdict"], late["proven"], late["units_needed"], late["seconds_needed"]) == ("open", True, 0, 0)


def test_a_small_next_step_needs_less_proof():
    events = visitors(4000, SAME, seed=2, weights=[95, 5], gap=1)
    ramps = [f"{{split: {{control: 95, treatment: 5}}}}, {{split: {{control: 50, treatment: {n}}}}}" for n in (10, 50)]
    small, large = (gate(events, GUARDED, ramp) for ramp in ramps)
    assert (small["verdict"], small["guardrails"]["conversion"]["treatment"]["tolerance"]) == ("open", 0.5)
    assert (large["verdict"], large["guardrails"]["conversion"]["treatment"]["tolerance"]) == ("waiting", 0.1)


def test_proof_does_not_cut_the_hold_short():
    found = gate(HEALTHY, GUARDED, "{split: {control: 50, treatment: 50}, hold: 1d}")
    assert (found["verdict"], found["proven"], found["units_needed"]) == ("waiting", True, 0)
    assert found["seconds_needed"] == pytest.approx(86_400 - 40_000, abs=10)


def test_the_hold_is_at_least_the_lateness_and_the_conversion_window():
    text = plan(
        "{slow: {tolerance: 50%}}", metrics="metrics: {slow: {kind: conversion, event: purchase, window: 1h}}\n"
    )
    found = judged(text + "lateness: 2h", first(5000))["gate"]
    assert (found["verdict"], found["seconds_needed"]) == ("waiting", pytest.approx(3 * 3600 - 5000, abs=10))


@pytest.mark.parametrize("metric", ["failure_rate", "basket", "checkout", "p50", "p95", "worth", "capped", "quick"])
def test_every_kind_of_metric_can_prove_safety(metric):
    guardrails, events = f"{{{metric}: {{tolerance: 40%}}}}", shoppers(4000, seed=3)
    assert gate(events[:100], guardrails, metrics=KINDS_YAML)["proven"] is False
    assert gate(events, guardrails, metrics=KINDS_YAML)["verdict"] == "open"


def test_an_event_that_never_comes_proves_nothing():
    found = gate(first(5000), "{errors: {tolerance: 20%}}")
    assert (found["verdict"], found["proven"], found["units_needed"]) == ("waiting", False, None)


def test_with_no_tolerance_only_a_soak_opens_and_it_is_labelled_unproven():
    assert "gate: soak" in gate(HEALTHY)["reason"]
    ramp = "{split: {control: 50, treatment: 50}, hold: 1h}"
    waiting, soaked = (gate(first(units), ramp=ramp, extra="gate: soak") for units in (3000, 3700))
    assert (waiting["verdict"], waiting["seconds_needed"]) == ("waiting", pytest.approx(600, abs=10))
    assert (soaked["verdict"], soaked["proven"]) == ("open", False)
    assert "unproven" in soaked["reason"]


def test_a_soak_with_nobody_treated_does_not_open():
    events = [exposure(unit, "control", T0 + 100 * unit) for unit in range(20)]
    assert gate(events, ramp="{split: {control: 99, treatment: 1}}", extra="gate: soak")["verdict"] == "waiting"


@pytest.mark.parametrize(("treated", "weights"), [(0.1, None), (0.3, [60, 40])])
def test_an_abort_or_a_hold_closes_the_gate(treated, weights):
    events = visitors(4000, {"control": 0.3, "treatment": treated}, seed=4, weights=weights, gap=1)
    found = gate(events, GUARDED, extra="gate: soak")
    assert (found["verdict"], found["units_needed"], found["seconds_needed"]) == ("closed", None, None)


@pytest.mark.parametrize("harm", [0, 0.3])
def test_a_fixed_population_with_no_newcomers_is_judged_and_can_soak(harm):
    rng, events, day = random.Random(5), [], 86_400
    for unit in range(3000):
        position, appetite = rng.random(), rng.uniform(0.1, 0.7)
        for number in range(6):
            is_treated, ts = position < (0.1 if number < 3 else 0.5), T0 + number * day + rng.randrange(day)
            events.append(exposure(unit, ARMS[is_treated], ts))
            if rng.random() < appetite * (1 - harm * (is_treated and number >= 3)):
                events.append(event("purchase", unit, ts))
    second = f"{{split: {{control: 50, treatment: 50}}, hold: 2d, at: {at(T0 + 3 * day)}}}"
    ramp = f"{{split: {{control: 90, treatment: 10}}}}, {second}"
    experiment = judged(plan("{orders: {tolerance: 1%}}", ramp, "gate: soak"), events)
    assert actions(experiment)[-1] == (("abort", "guardrail") if harm else ("advance", "schedule"))
    assert {each["stage"] for each in experiment["decisions"]} == {1}
    assert (experiment["gate"]["verdict"], experiment["gate"]["proven"]) == ("closed" if harm else "open", False)


@pytest.mark.parametrize(("treated_crashes", "expected"), [(0.05, []), (0.4, [("abort", "guardrail")])])
def test_phones_with_stale_flags_and_late_crash_reports(treated_crashes, expected):
    def behave(rng, is_treated):
        return [("error", 3 * 3600, {})] * (rng.random() < (treated_crashes if is_treated else 0.05))

    change = T0 + 20_000
    ramp = f"{{split: {{control: 90, treatment: 10}}}}, {{split: {{control: 50, treatment: 50}}, at: {at(change)}}}"
    text = plan("{errors: {tolerance: 50%}}", ramp, "settle: 1d") + "lateness: 6h"
    before = crowd(300, lambda *_: [], seed=6, treated_share=0.1)
    half_stale = crowd(8000, behave, seed=7, start=change, gap=9, prefix="v", treated_share=0.3)
    experiment = judged(text, before + [each for each in half_stale if each["ts"] < change + 72_000])
    assert actions(experiment) == [("advance", "schedule"), *expected]
    assert experiment["gate"]["verdict"] == ("closed" if expected else "waiting")


def test_a_soak_waits_for_the_flag_to_settle_and_then_for_late_events():
    ramp = f"{EVEN}, {{split: {{control: 50, treatment: 50}}, at: {at(T0 + 1000)}}}"
    found = gate(first(4700), ramp=ramp, extra="gate: soak, settle: 1h")
    assert (found["verdict"], found["seconds_needed"]) == ("waiting", pytest.approx(500, abs=10))


@pytest.mark.parametrize(("treated_rate", "is_proven"), [(0.3, True), (0.39, False)])
def test_a_metric_with_a_negative_mean_has_an_interval_and_a_gate(treated_rate, is_proven):
    metrics = "metrics: {errors: {kind: count, event: error}, cost: {kind: oec, parts: {errors: -5}}}\n"
    events = visitors(8000, {"control": 0.3, "treatment": treated_rate}, 1, name="error", gap=1)
    experiment = judged(plan("{cost: {tolerance: 20%}}", metrics=metrics), events)
    errors, cost = (experiment["metrics"][name]["treatment"] for name in ("errors", "cost"))
    assert cost["interval"] == pytest.approx([-end for end in reversed(errors["interval"])], abs=1e-3)
    assert experiment["gate"]["proven"] == is_proven
