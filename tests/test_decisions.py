"""What is decided, through the real decoder, fold and judge."""

import random

import numpy as np
import pytest

from monitor.evidence import Freshness
from monitor.fold import Fold
from monitor.judge import Judge
from monitor.keys import key_of
from monitor.layout import Layout
from monitor.plan_file import parse_plan
from monitor.quantities import SECOND
from tests.helpers import ARMS, EVEN, T0, actions, at, event, exposure, judged, plan, selected, visitors

ABORT, MISMATCH, ADVANCE = ("abort", "guardrail"), ("hold", "srm"), ("advance", "schedule")
SAME, HARM = dict.fromkeys(ARMS, 0.3), {"control": 0.3, "treatment": 0.15}
CHANGE = T0 + 10_000
THREE_WAYS = "{split: {control: 30, a: 30, b: 30}}"


def ramp(before, after):
    return (
        f"{{split: {{control: {100 - before}, treatment: {before}}}}}, "
        f"{{split: {{control: {100 - after}, treatment: {after}}}, at: {at(CHANGE)}, hold: 1m}}"
    )


@pytest.mark.parametrize(
    ("metric", "name", "treated_rate", "expected"),
    [
        ("conversion", "purchase", 0.15, [ABORT]),
        ("conversion", "purchase", 0.6, []),
        ("errors", "error", 0.6, [ABORT]),
        ("errors", "error", 0.15, []),
    ],
)
def test_only_harm_aborts_and_the_control_goes_by_name(metric, name, treated_rate, expected):
    events = visitors(4000, {"control": 0.3, "treatment": treated_rate}, seed=1, name=name)
    experiment = judged(plan(f"{{{metric}: {{}}}}", "{split: {treatment: 50, control: 50}}"), events)
    assert [each for each in actions(experiment) if each[0] == "abort"] == expected
    assert experiment["state"] == ("aborted" if expected else "running")
    assert sum(experiment["units"].values()) == 4000


@pytest.mark.parametrize(
    ("rates", "state"), [((0, 0.5), "aborted"), ((0.05, 1), "aborted"), ((0, 0), "running"), ((1, 1), "running")]
)
def test_arms_with_no_variance(rates, state):
    events = visitors(2000, dict(zip(ARMS, rates, strict=True)), seed=2, name="error")
    assert judged(plan("{errors: {tolerance: 20%}}"), events)["state"] == state


def test_harm_within_the_tolerance_warns_once():
    experiment = judged(plan("{conversion: {tolerance: 80%}}"), visitors(6000, HARM, seed=3))
    assert (experiment["state"], actions(experiment)) == ("running", [("warn", "guardrail")])


def test_a_metric_that_is_no_guardrail_is_reported_and_never_aborts():
    experiment = judged(plan("{errors: {}}"), visitors(6000, HARM, seed=3))
    assert experiment["decisions"] == []
    assert experiment["metrics"]["conversion"]["treatment"]["interval"][1] < -0.3


def test_the_abort_names_the_harmful_arm_and_the_others_stay_watched():
    first = visitors(3000, {"control": 0.3, "a": 0.3, "b": 0.1}, seed=4)
    second = visitors(9000, {"control": 0.3, "a": 0.1, "b": 0.1}, seed=5, start=T0 + 1000, prefix="v")
    decisions = judged(plan(ramp=THREE_WAYS), first + second)["decisions"]
    assert [(each["action"], each["variant"], each["metric"]) for each in decisions] == [
        ("abort", "b", "conversion"),
        ("abort", "a", "conversion"),
    ]
    assert sum(decisions[0]["units"].values()) < 3000 < sum(decisions[1]["units"].values())


def test_alpha_is_split_over_arms_guardrails_and_stages():
    text = plan(
        "{conversion: {}, revenue: {}}", f"{THREE_WAYS}, {{split: {{control: 50, a: 50}}}}, {{split: {{a: 100}}}}"
    )
    decision = judged(text, visitors(3000, {"control": 0.3, "a": 0.3, "b": 0.1}, seed=4))["decisions"][0]
    assert "past the bar of 120." in decision["reason"]  # 3 comparisons of 2 guardrails at alpha 0.05


def test_fewer_buyers_with_the_same_revenue_hold_and_do_not_abort():
    rng, events = random.Random(6), []
    for unit in range(20_000):
        arm = rng.choice(ARMS)
        events.append(exposure(unit, arm, T0 + unit))
        if rng.random() < (0.2 if arm == "control" else 0.1):
            is_whale = arm == "treatment" and rng.random() < 0.1
            events.append(event("purchase", unit, T0 + unit, value=110 if is_whale else 10))
    experiment = judged(plan("{revenue: {}}"), events)
    assert (experiment["state"], actions(experiment)) == ("held", [("hold", "guardrail")])
    assert "Typical units" in experiment["decisions"][0]["reason"]


def test_one_bot_does_not_abort_and_is_reported():
    bot = [exposure("bot", "treatment", T0)] + [event("error", "bot", T0 + n / 100) for n in range(50_000)]
    [warning] = judged(plan("{errors: {}}"), visitors(5000, SAME, seed=7, name="error") + bot)["decisions"]
    assert (warning["action"], warning["cause"], warning["variant"]) == ("warn", "outlier", "treatment")
    assert warning["details"]["unit_key"] == f"{key_of('bot') % 2**64:016x}"


def test_repeated_exposures_change_nothing():
    events = visitors(3000, SAME, seed=8)
    repeats = [each | {"ts": each["ts"] + n} for each in events if each.get("variant") == "treatment" for n in range(4)]
    assert judged(plan(), events + repeats) == judged(plan(), events)


@pytest.mark.parametrize(("setting", "action", "state"), [("", "hold", "held"), ("on_srm: abort", "abort", "aborted")])
def test_an_empty_arm_is_a_mismatch_and_is_named(setting, action, state):
    experiment = judged(plan(ramp=THREE_WAYS, extra=setting), visitors(2000, {"control": 0.3, "b": 0.3}, seed=9))
    assert (experiment["state"], actions(experiment)) == (state, [(action, "srm")])
    assert experiment["decisions"][0]["variant"] == "a"


def test_few_units_stray_variants_and_an_arm_without_traffic_are_no_mismatch():
    events = [exposure(1, "control", T0), exposure(2, "control", T0), exposure(3, "typo", T0), exposure(4, "off", T0)]
    experiment = judged(plan(ramp="{split: {control: 50, treatment: 50, off: 0}}"), events)
    assert (experiment["decisions"], experiment["units"]) == ([], {"control": 2, "treatment": 0, "off": 1})


def test_a_mismatch_that_washes_out_resumes_and_harm_aborts_during_one():
    lopsided = visitors(300, SAME, seed=10, weights=[75, 25])
    balanced = visitors(60_000, SAME, seed=11, start=T0 + 100, prefix="v")
    assert actions(judged(plan(), lopsided + balanced)) == [MISMATCH, ("resume", "srm")]
    assert actions(judged(plan(), visitors(5000, HARM, seed=12, weights=[80, 20]))) == [MISMATCH, ABORT]


def test_events_of_one_instant_are_judged_together():
    events = sorted(visitors(4000, SAME, seed=13, gap=0), key=lambda each: each.get("variant", ""))
    assert judged(plan(), events)["decisions"] == []


@pytest.mark.parametrize("before", [0, 1])
def test_a_harmless_ramp_while_the_baseline_doubles(before):
    first = visitors(5000, dict.fromkeys(ARMS, 0.1), seed=14, weights=[100 - before, before])
    second = visitors(5000, dict.fromkeys(ARMS, 0.2), seed=15, start=CHANGE, prefix="v")
    experiment = judged(plan(ramp=ramp(before, 50)), first + second)
    assert (experiment["stage"], sum(experiment["units"].values()), actions(experiment)) == (1, 5000, [ADVANCE])
    assert experiment["decisions"][0]["ts"] == at(CHANGE).replace("+00:00", "Z")


def after_a_ramp(logs_once, newcomers, harm=0.0):
    """A ramp from 10% to 50% by hash range. Returning units buy less than new ones."""
    rng, events = random.Random(16), []
    for unit in range(10_000 + newcomers):
        position, is_new = rng.random(), unit >= 10_000
        before, after = ARMS[position < 0.1], ARMS[position < 0.5]
        ts = CHANGE + rng.uniform(100, 5000)
        if not is_new:
            events.append(exposure(unit, before, T0 + unit / 10))
        if is_new or not logs_once or before != after:
            events.append(exposure(unit, after, ts))
        if rng.random() < (0.4 if is_new else 0.1) * (1 - harm * (after == "treatment")):
            events.append(event("purchase", unit, ts + 1))
    return actions(judged(plan(ramp=ramp(10, 50)), events))


@pytest.mark.parametrize(("logs_once", "newcomers"), [(False, 0), (False, 5000), (True, 5000)])
def test_returning_units_fake_nothing_and_hide_nothing(logs_once, newcomers):
    assert after_a_ramp(logs_once, newcomers) == [ADVANCE]
    assert after_a_ramp(logs_once, newcomers, harm=0.4) == [ADVANCE, ABORT]


def test_a_stage_with_only_switchers_says_that_it_is_blind():
    assert after_a_ramp(logs_once=True, newcomers=0) == [ADVANCE, ("hold", "no_control")]


@pytest.mark.parametrize(("treated_rate", "expected"), [(0.3, []), (0.22, [("hold", "guardrail")]), (0.05, [ABORT])])
def test_while_a_flag_settles_only_gross_harm_aborts(treated_rate, expected):
    first = visitors(100, SAME, seed=17, weights=[90, 10])
    rates = {"control": 0.3, "treatment": treated_rate}
    stale_flags = visitors(20_000, rates, seed=18, start=CHANGE, prefix="v", weights=[80, 20], gap=0.002)
    assert actions(judged(plan(ramp=ramp(10, 50)), first + stale_flags)) == [ADVANCE, *expected]


def test_a_last_stage_with_no_control_completes_after_its_hold():
    events = visitors(1000, SAME, seed=19) + visitors(1000, {"treatment": 0.3}, seed=20, start=CHANGE, prefix="v")
    experiment = judged(plan(ramp=ramp(50, 100)), events)
    assert (experiment["state"], actions(experiment)) == ("completed", [ADVANCE, ("complete", "schedule")])
    assert judged(plan(ramp=ramp(50, 100)), events[:-700])["state"] == "running"


def test_events_before_since_are_left_out():
    early = visitors(5000, SAME, seed=21, weights=[99, 1])
    adopted = plan(
        ramp=f"{{split: {{control: 99, treatment: 1}}}}, {EVEN}", extra=f"start_stage: 1, since: {at(CHANGE)}"
    )
    experiment = judged(adopted, early + visitors(2000, SAME, seed=22, start=CHANGE))
    assert (experiment["stage"], sum(experiment["units"].values()), experiment["decisions"]) == (1, 2000, [])
    assert judged(adopted, early)["state"] == "waiting"


class Live:
    """The judge as the service calls it."""

    def __init__(self, plan_text, events):
        layout = Layout(parse_plan(plan_text))
        self.fold, self.judge = Fold(layout), Judge(layout)
        self.add(events, 0)

    def add(self, events, now):
        self.fold.add(selected(self.fold, events), int(now * SECOND))

    def look(self, freshness=None, earlier=None, now=T0):
        tally = self.fold.tally
        earlier = tally.units if earlier is None else np.array(earlier)
        decisions = self.judge.look(tally, earlier, int(now * SECOND), freshness or Freshness())
        self.judge.standings["e"].extend(decisions)
        return [(each.action, each.cause) for each in decisions]


def test_skewed_data_gives_no_verdict_and_lagging_data_still_aborts():
    live = Live(plan(), visitors(3000, HARM, seed=23))
    assert live.look(Freshness("skewed", comparable=False)) == []
    assert live.look(Freshness("stale", comparable=False)) == [("hold", "stale")]
    assert live.look(Freshness("stale", comparable=False)) == []
    assert live.look(Freshness("stale")) == [ABORT]
    assert live.look() == []


def test_exposures_in_flight_are_no_mismatch():
    events = [exposure(unit, ARMS[unit >= 1400], T0) for unit in range(2400)]
    assert Live(plan(), events).look(earlier=[1000, 1000]) == []
    assert Live(plan(), events).look(earlier=[1400, 1000]) == [MISMATCH]


def test_harm_in_a_stage_that_has_just_ended_still_aborts():
    live = Live(plan(ramp=ramp(50, 75)), visitors(3000, HARM, seed=24))
    assert live.look(now=CHANGE + 1) == [ABORT]
    assert live.judge.standings["e"].aborts[0].stage == 0


def test_the_same_evidence_gives_the_same_decision_and_id():
    first, second, other = (judged(plan(), visitors(3000, HARM, seed=seed))["decisions"] for seed in (25, 25, 26))
    assert first == second
    assert first[0]["id"] != other[0]["id"]


def test_exposures_of_the_old_split_that_arrive_after_the_change_are_no_mismatch():
    early = visitors(5000, {"control": 0.3}, seed=27)
    live = Live(plan(ramp=ramp(0, 50)), early[:2000] + visitors(5000, SAME, seed=28, start=CHANGE + 60, prefix="v"))
    live.add(early[2000:], CHANGE + 600)
    assert [live.look(now=CHANGE + seconds) for seconds in (600, 610)] == [[ADVANCE], []]


def test_one_arm_read_half_a_second_ahead_of_its_events_aborts_nothing():
    live, found = Live(plan("{conversion: {}, revenue: {}}"), []), []
    past = [live.fold.tally.units.copy()] * 6  # as they stood at the looks of the last 3 s
    for step in range(60):
        now = T0 + step / 2
        if step == 30:
            burst = visitors(8000, SAME, seed=99, start=now, prefix="burst", gap=0)
            live.add([each for each in burst if each.get("variant") == "treatment"], now)
        elif step == 31:
            live.add([each for each in burst if each.get("variant") != "treatment"], now)
        else:
            live.add(visitors(100, SAME, seed=step, start=now, prefix=f"{step}-", gap=0), now)
        found += live.look(earlier=past[-6], now=now)
        past.append(live.fold.tally.units.copy())
    assert found == []
    live.add(visitors(8000, HARM, seed=98, start=now, prefix="harmed", gap=0), now)
    assert live.look(now=now + 1) == [ABORT]
