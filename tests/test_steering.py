"""Ramps that move themselves: when they advance, when they wait, and what they ask of people."""

from datetime import datetime

import pytest

from monitor import commands
from monitor.decisions import time_of
from monitor.evidence import Freshness
from monitor.hours import Hours
from monitor.plan_file import PlanError, parse_plan
from monitor.quantities import SECOND, micros
from monitor.steering import next_step
from tests.helpers import ARMS, METRICS, T0, at, event, exposure
from tests.recount import assert_matches, unit_totals
from tests.rehearsal import Rehearsal, ramp_plan

HOUR, DAY = 3600, 86_400
ADVANCE, ABORT = ("advance", "gate"), ("abort", "guardrail")
SOAK = {"guardrails": "{conversion: {}}", "extra": "gate: soak"}


def is_done(ramp):
    return ramp.status["state"] in ("completed", "aborted")


def test_a_harmless_change_climbs_by_proof_and_completes():
    ramp = Rehearsal(ramp_plan()).run(DAY, visits=300, until=is_done)
    assert ramp.said() == [ADVANCE] * 4 + [("complete", "schedule")]
    steps = ramp.status["decisions"][:4]
    assert [each["details"]["split"]["treatment"] for each in steps] == [5, 25, 50, 100]
    tolerances = [each["details"]["gate"]["guardrails"]["conversion"]["treatment"]["tolerance"] for each in steps]
    assert tolerances == [1.0, 0.2, 0.1, 0.1]
    assert all(each["details"]["gate"]["proven"] for each in steps)


def test_a_stage_counts_what_came_after_its_start_and_a_holdback_stays_watched():
    users = [f"user{n}" for n in range(20_000)]
    ramp = Rehearsal(ramp_plan((25, 95))).run(3 * HOUR, users=users)
    assert (ramp.said(), ramp.status["state"], ramp.status["ramp"]["next_stage"]) == ([ADVANCE], "running", None)
    start = time_of(ramp.status["decisions"][0]["details"]["start"]) / SECOND
    assert_matches(ramp.status, unit_totals(ramp.events, "e", ARMS, METRICS, start))
    ramp.run(DAY, users=users, rates={"treatment": 0.1}, until=is_done)
    assert (ramp.said()[-1], ramp.flag) == (ABORT, {})


@pytest.mark.parametrize("seed", range(3))
def test_a_harmful_change_never_reaches_half_of_the_users(seed):
    ramp = Rehearsal(ramp_plan(), seed).run(DAY, visits=300, rates={"treatment": 0.35}, until=is_done)
    assert (ramp.said()[-1], ramp.flag) == (ABORT, {})
    assert ramp.status["stage"] <= 1


def test_a_stage_runs_its_hold_and_has_its_units():
    ramp = Rehearsal(ramp_plan((50, 90), **SOAK, stages={0: "hold: 1h, min_units: 4000"})).run(HOUR + 120)
    assert (ramp.said(), ramp.status["ramp"]["waits_for"]) == ([], "gate")
    assert "each needs 4,000" in ramp.status["ramp"]["reason"]
    assert ramp.status["gate"]["units_needed"] == pytest.approx(1900, abs=250)
    assert ramp.run(HOUR // 2).said() == [ADVANCE]
    eager = Rehearsal(ramp_plan((50, 90), **SOAK, stages={0: "hold: 1h"}))
    assert (eager.run(HOUR - 60).said(), eager.run(180).said()) == ([], [ADVANCE])
    assert "unproven" in eager.status["decisions"][0]["reason"]


def test_a_baseline_stage_with_no_treatment_moves_on_after_its_hold():
    ramp = Rehearsal(ramp_plan((0, 10), stages={0: "hold: 30m"}))
    assert (ramp.run(1500).said(), ramp.run(600).said()) == ([], [ADVANCE])


def test_no_stage_starts_before_the_flag_confirms_and_its_early_users_are_no_mismatch():
    ramp = Rehearsal(ramp_plan((5, 50), **SOAK))
    ramp.obeys = False
    ramp.run(HOUR, until=lambda _: ramp.situation.standing.request)
    ramp.flag = {"control": 50, "treatment": 50}  # the write has landed, and its answer has not
    ramp.run(HOUR // 2)
    assert (ramp.said(), ramp.status["stage"], ramp.status["ramp"]["waits_for"]) == ([], 0, "flag")
    ramp.obeys = True
    assert (ramp.run(HOUR).said(), ramp.status["stage"]) == ([ADVANCE], 1)


def test_a_dead_feed_holds_and_pages_when_the_hold_passes():
    ramp = Rehearsal(ramp_plan((50, 90), "{errors: {}}", "gate: soak", {0: "hold: 2h"}))
    ramp.run(HOUR, name="error").run(3 * HOUR, rates=dict.fromkeys(ARMS, 0))
    assert (ramp.said(), ramp.status["stage"], ramp.status["ramp"]["holds"]) == ([("hold", "silent")], 0, ["silent"])


def test_quiet_minutes_between_bursts_neither_pass_nor_fail():
    ramp = Rehearsal(ramp_plan((50, 90)))
    for _ in range(12):
        ramp.run(60, visits=20).run(600, visits=0)
    assert (ramp.said(), ramp.status["state"], ramp.status["ramp"]["waits_for"]) == ([], "running", "gate")


@pytest.mark.parametrize("state", ["lagging", "catching_up", "skewed"])
def test_nothing_advances_on_data_that_is_not_current_even_by_force(state):
    ramp = Rehearsal(ramp_plan((50, 90), **SOAK))
    ramp.freshness = Freshness(state, "a test says so")
    ramp.command(commands.approve, force=True)
    assert (ramp.run(HOUR).said(), ramp.status["ramp"]["waits_for"]) == ([], "data")
    ramp.freshness = Freshness()
    assert ramp.run(60).said() == [ADVANCE]


def test_no_step_is_taken_on_evidence_that_the_judge_has_yet_to_act_on():
    ramp = Rehearsal(ramp_plan((50, 90), **SOAK, flag="off")).run(HOUR)
    assert next_step(ramp.situation).waits_for is None
    ramp.think = lambda: None  # as while there is no leader
    step = next_step(ramp.run(HOUR, rates={"treatment": 0.2}).situation)
    assert (ramp.said(), step.waits_for) == ([], "hold")
    assert "lowers conversion" in step.reason


def awaiting_approval():
    ramp = Rehearsal(ramp_plan((50, 90, 95), **SOAK, stages={1: "approval: true", 2: "approval: true"})).run(HOUR)
    assert (ramp.said(), ramp.status["ramp"]["waits_for"]) == ([("warn", "approval")], "approval")
    return ramp


def test_an_approval_is_for_one_stage():
    ramp = awaiting_approval()
    ramp.command(commands.approve)
    assert ramp.run(HOUR).said() == [("warn", "approval"), ADVANCE, ("warn", "approval")]


def test_harm_aborts_while_a_stage_awaits_approval():
    ramp = awaiting_approval().run(HOUR, rates={"treatment": 0.25}, until=is_done)
    assert (ramp.said()[-1], ramp.flag) == (ABORT, {})
    with pytest.raises(commands.Refused, match="aborted"):
        ramp.command(commands.approve, force=True)


def test_a_deadline_pages_and_leaves_the_gate_free_to_open():
    ramp = Rehearsal(ramp_plan((50, 90), extra="deadline: 1h")).run(HOUR + 300, visits=2)
    assert ramp.said() == []
    assert ramp.run(600, visits=2).said() == [("hold", "deadline")]
    assert "not ruled out for conversion" in ramp.status["decisions"][0]["reason"]
    assert ramp.run(HOUR, visits=300).said() == [("hold", "deadline"), ("resume", "deadline"), ADVANCE]


def test_a_ramp_waits_for_its_hours_and_an_abort_does_not():
    hours = "gate: soak, advance_during: {days: mon-fri, hours: 09:00-17:00, zone: America/New_York}"
    friday_night = int(datetime.fromisoformat("2027-01-08T22:00:00Z").timestamp())
    ramps = [Rehearsal(ramp_plan((50, 90), "{conversion: {}}", hours), start=friday_night) for _ in range(2)]
    assert ramps[0].run(HOUR).status["ramp"]["waits_for"] == "hours"
    ramps[0].run(4 * DAY, step=HOUR, until=lambda ramp: ramp.said())
    assert [(each["ts"], each["action"]) for each in ramps[0].status["decisions"]] == [
        ("2027-01-11T14:00:00Z", "advance")
    ]
    assert ramps[1].run(HOUR, rates={"treatment": 0.2}).said() == [ABORT]


@pytest.mark.parametrize(
    ("given", "inside", "outside"),
    [
        ({"hours": "22-6", "days": "Fri"}, "2027-01-09T04:59Z", "2027-01-08T04:59Z"),
        ({"days": "sat-mon"}, "2027-01-11T22:59Z", "2027-01-11T23:00Z"),
        ({"days": ["tuesday", "thu"], "hours": "18:30 - 24:00"}, "2027-01-07T17:30Z", "2027-01-07T23:00Z"),
        ({"hours": "9:00-10:00"}, "2027-07-01T07:00Z", "2027-01-01T07:00Z"),
    ],
)
def test_hours_are_local(given, inside, outside):
    hours = Hours(zone="Europe/Amsterdam", **given)
    assert [hours.include(micros(datetime.fromisoformat(each))) for each in (inside, outside)] == [True, False]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (ramp_plan(guardrails="{conversion: {}}"), "needs a guardrail with a `tolerance`, or `gate: soak`"),
        (ramp_plan(stages={0: "approval: true"}), r"ramp\[0\].approval: cannot be awaited"),
        (ramp_plan(extra="advance_during: {days: mon-fri}"), "zone: is required"),
        (ramp_plan(extra="advance_during: {zone: Europe/Amsterdm}"), "did you mean 'Europe/Amsterdam'"),
        (ramp_plan(extra="advance_during: {zone: UTC, hours: 9am-5pm}"), "on the 24-hour clock"),
        (ramp_plan(extra="advance_during: {zone: UTC, days: weekdays}"), "write days like mon-fri"),
    ],
)
def test_a_ramp_that_cannot_work_is_refused(text, problem):
    with pytest.raises(PlanError, match=problem):
        parse_plan(text)


def test_observing_says_what_it_would_do_and_asks_nothing_of_the_flag():
    text = ramp_plan((50, 90), "{conversion: {}}", "gate: soak, mode: observe")
    text += "receivers:\n  hook: {kind: webhook, url: 'http://127.0.0.1/', secret_env: A}\n"
    text += "  chat: {kind: slack, secret_env: B}"
    ramp = Rehearsal(text).run(HOUR).run(HOUR, rates={"treatment": 0.2})
    assert (ramp.said(), ramp.flag["treatment"]) == ([("warn", "gate"), ABORT], 50)
    assert ramp.plan.recipients("abort", "e") == ["chat"]


ACCOUNTS = [f"account{n}" for n in range(3000)]
DAILY = {"step": HOUR, "visits": 500, "users": ACCOUNTS, "name": "error"}


def small_population():
    stages = dict.fromkeys(range(3), "hold: 2d")
    return Rehearsal(ramp_plan((10, 50, 100), "{errors: {}}", "gate: soak", stages))


def test_a_soak_completes_with_no_newcomers():
    ramp = small_population().run(8 * DAY, **DAILY, rates=dict.fromkeys(ARMS, 0.05))
    assert ramp.said() == [ADVANCE, ADVANCE, ("complete", "schedule")]


def test_harm_that_starts_in_the_second_stage_aborts_with_no_newcomers():
    ramp = small_population().run(3 * DAY, **DAILY, rates=dict.fromkeys(ARMS, 0.05), until=Rehearsal.said)
    ramp.run(DAY, **DAILY, rates={"control": 0.05, "treatment": 0.1})
    assert (ramp.said(), ramp.status["stage"]) == ([ADVANCE, ABORT], 1)


def test_an_adopted_experiment_stays_where_it_is():
    ramp = Rehearsal(ramp_plan(extra=f"start_stage: 2, since: {at(T0)}", stages={2: "hold: 1d"}))
    arms = ["treatment" if n % 100 == 0 else "control" for n in range(20_000)]
    ramp.feed(
        [each for n, arm in enumerate(arms) for each in (exposure(n, arm, T0 - DAY), event("purchase", n, T0 - DAY))]
    )
    ramp.run(HOUR, users=range(20_000))
    assert (ramp.said(), ramp.flag["treatment"], ramp.status["stage"]) == ([], 25, 2)
    assert not ramp.shard.fold.tally.sums["p"].any()


def test_only_the_harmful_arm_goes_and_the_other_ramps_on():
    splits = [f"{{split: {{control: {100 - 2 * n}, a: {n}, b: {n}}}, hold: 1h}}" for n in (10, 25, 40)]
    text = ramp_plan((10,)).replace("{split: {control: 90, treatment: 10}, }", ", ".join(splits))
    ramp = Rehearsal(text).run(6 * HOUR, visits=300, rates={"b": 0.2})
    assert ramp.said() == [ABORT, ("advance", "dropped_arm"), ADVANCE, ADVANCE]
    assert (ramp.status["state"], ramp.status["ramp"]["aborted_variants"]) == ("running", ["b"])
    assert ramp.flag == ramp.status["split"] == {"control": 60, "a": 40}
    assert (ramp.run(2 * HOUR, visits=300, rates={"a": 0.2}).said()[-1], ramp.flag) == (ABORT, {})


def test_a_dropped_arm_holds_nothing_in_the_moment_before_the_next_period():
    text = ramp_plan((50,)).replace("control: 50, treatment: 50", "control: 40, a: 30, b: 30")
    ramp = Rehearsal(text).run(HOUR, visits=1000, rates={"b": 0.1}, until=Rehearsal.said)
    ramp.think()
    assert ramp.said() == [ABORT, ("advance", "dropped_arm")]
