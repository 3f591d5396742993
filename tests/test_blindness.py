"""Guardrails that have stopped seeing anything, and lulls that only look so."""

import random

import pytest

from monitor.plan_file import PlanError, parse_plan
from tests.helpers import ARMS, EVEN, T0, actions, at, crowd, event, exposure, judged, plan

METRICS = """
metrics:
  conversion: {kind: conversion, event: purchase}
  soon: {kind: conversion, event: purchase, window: 15m}
  crashes: {kind: count, event: crash, better: lower}
  failures: {kind: ratio, numerator: {event: request, where: {failed: true}}, denominator: request, better: lower}
  p95: {kind: quantile, event: request, q: 0.95, better: lower}
  typo: {kind: conversion, event: purchse}
"""
SILENT, HOUR = ("hold", "silent"), 3600
TO_EVERYONE = f"{EVEN}, {{split: {{treatment: 100}}, at: {at(T0 + 2 * HOUR)}, hold: 1d}}"


def behave(rng, _, fails=0.05, delay=0):
    yield "request", 0, {"value": rng.lognormvariate(4, 0.5), "failed": rng.random() < fails}
    yield from ((name, delay, {}) for name, rate in (("purchase", 0.2), ("crash", 0.05)) if rng.random() < rate)


HEALTHY = crowd(5 * HOUR, behave, seed=1, gap=1)
TREATED = {each["unit"] for each in HEALTHY if each.get("variant") == "treatment"}


def watched(guardrail, events, **more):
    return judged(plan(f"{{{guardrail}: {{tolerance: 50%}}}}", metrics=METRICS, **more), events)


def without(is_lost, start=3 * HOUR, end=9 * HOUR):
    return [each for each in HEALTHY if "variant" in each or not (start <= each["ts"] - T0 < end and is_lost(each))]


@pytest.mark.parametrize(
    ("guardrail", "name"), [("conversion", "purchase"), ("soon", "purchase"), ("crashes", "crash"), ("p95", "request")]
)
def test_a_feed_that_dies_holds_until_it_is_heard_again(guardrail, name):
    healthy, dead = watched(guardrail, HEALTHY), watched(guardrail, without(lambda each: each["event"] == name))
    assert (actions(healthy), healthy["gate"]["verdict"]) == ([], "open")
    [hold] = [each for each in dead["decisions"] if each["cause"] == "silent"]
    assert (hold["action"], hold["details"]["event"], dead["gate"]["verdict"]) == ("hold", name, "closed")
    assert hold["ts"] < at(T0 + 3 * HOUR + 1200)
    repaired = watched(guardrail, without(lambda each: each["event"] == name, end=3.5 * HOUR))
    assert [each for each in actions(repaired) if each[1] == "silent"] == [SILENT, ("resume", "silent")]


def test_a_feed_that_dies_is_noticed_with_no_newcomers():
    rng = random.Random(2)
    visits = [(rng.randrange(300), T0 + second) for second in range(5 * HOUR)]
    events = [exposure(unit, ARMS[unit % 2], ts) for unit, ts in visits]
    events += [event("purchase", unit, ts) for unit, ts in visits[: 3 * HOUR] if rng.random() < 0.02]
    assert actions(watched("conversion", events)) == [SILENT]


def test_an_earlier_outage_does_not_excuse_the_next():
    def is_lost(each):
        return each["event"] == "purchase" and not 2 * HOUR < each["ts"] - T0 < 4.5 * HOUR

    found = actions(watched("soon", without(is_lost, start=HOUR)))
    assert found == [SILENT, ("resume", "silent"), SILENT]


def test_an_experiment_whose_traffic_has_ended_is_not_silent():
    others = [exposure(second, ARMS[second % 2], T0 + second, "other") for second in range(8 * HOUR)]
    text = plan(metrics=METRICS) + f"  other: {{ramp: [{EVEN}]}}\n"
    assert actions(judged(text, HEALTHY + others)) == []


def test_failures_that_stop_while_requests_go_on_are_good_news():
    assert actions(watched("failures", without(lambda each: each.get("failed")))) == []


@pytest.mark.parametrize("guardrail", ["failures", "p95"])
@pytest.mark.parametrize("start", [0, 3 * HOUR])
def test_a_treatment_that_stops_sending_a_denominator_holds(guardrail, start):
    experiment = watched(guardrail, without(lambda each: each["unit"] in TREATED, start), extra="gate: soak")
    assert (actions(experiment), experiment["gate"]["verdict"]) == ([("hold", "denominator")], "closed")
    assert experiment["decisions"][0]["variant"] == "treatment"


@pytest.mark.parametrize("extra", ["", "gate: soak"])
def test_a_misspelt_event_warns_and_opens_no_gate(extra):
    ramp = f"{EVEN}, {{split: {{control: 99, treatment: 1}}}}"
    experiment = watched("typo", HEALTHY, ramp=ramp, extra=extra)
    assert actions(experiment) == [("warn", "silent")]
    assert (experiment["gate"]["verdict"], experiment["gate"]["proven"]) == ("waiting", False)


def test_purchases_from_an_hourly_job_page_nobody():
    events = crowd(15 * HOUR // 2, behave, seed=3, gap=2)
    hourly = [
        each | {"ts": (each["ts"] // HOUR + 1) * HOUR} if each["event"] == "purchase" else each for each in events
    ]
    assert actions(watched("conversion", hourly)) == []


def test_a_floor_waits_until_units_have_had_their_time():
    def late(rng, is_treated):
        return behave(rng, is_treated, delay=rng.uniform(60, 600))

    events = crowd(2 * HOUR, late, 4, gap=1) + crowd(3 * HOUR, late, 5, T0 + 2 * HOUR, 1, "v", treated_share=1)
    for limit, expected in ((15, []), (40, [("hold", "limit"), ("abort", "limit")])):
        found = actions(judged(plan(f"{{soon: {{limit: {limit}%}}}}", TO_EVERYONE, metrics=METRICS), events))
        assert [each for each in found if each[0] in ("hold", "abort")] == expected
    with pytest.raises(PlanError, match=r"conversion\.limit: .*give that metric a `window`"):
        parse_plan(plan("{conversion: {limit: 15%}}", metrics=METRICS))


@pytest.mark.parametrize(("fails", "expected"), [(0.05, []), (0.5, [("hold", "degraded")])])
def test_failures_that_begin_with_the_last_stage_hold(fails, expected):
    last = crowd(600, lambda rng, _: behave(rng, _, fails), 6, T0 + 2 * HOUR, 1, "v", treated_share=1)
    events = crowd(2 * HOUR, behave, 7, gap=1) + last
    assert actions(watched("failures", events, ramp=TO_EVERYONE)) == [("advance", "schedule"), *expected]


def test_steady_latency_that_jumps_late_aborts_and_blames_one_arm():
    def jumps(each):
        return each["unit"] in TREATED and each["ts"] > T0 + 4.9 * HOUR

    events = [each | {"value": 500 if jumps(each) else 50} for each in HEALTHY]
    [abort] = watched("p95", events)["decisions"]
    assert (abort["action"], abort["details"]["method"], abort["details"]["control"]) == ("abort", "tail", 0)


def test_a_quantile_exactly_at_its_limit_is_not_past_it():
    events = [each | {"value": 100} for each in HEALTHY]
    assert actions(judged(plan("{p95: {limit: 100}}", metrics=METRICS), events)) == []
    assert actions(judged(plan("{p95: {limit: 90}}", metrics=METRICS), events)) == [("hold", "limit")]


def test_the_interval_of_a_quantile_at_a_step_covers_no_change():
    def retries(rng, _):
        yield "request", 0, {"value": 3 if rng.random() < 0.05 else 2}

    runs = [watched("p95", crowd(4000, retries, seed))["metrics"]["p95"]["treatment"] for seed in range(30)]
    assert sum(abs(each["lift"]) > 0.2 for each in runs) > 5
    assert sum(not each["interval"][0] <= 0 <= each["interval"][1] for each in runs) <= 2
