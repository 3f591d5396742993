"""What commands and edits do to a ramp."""

import asyncio
import math
from datetime import timedelta

import pytest

from alerts.flags.flagd import served_state
from monitor import commands, flag_news
from monitor.commands import Refused
from monitor.evidence import Freshness
from monitor.flags import FlagState
from monitor.layout import Layout
from monitor.plan_file import parse_plan
from monitor.quantities import SECOND
from streams.checkpoints import carried_over
from streams.running_shard import RunningShard
from tests.helpers import ARMS, METRICS, T0, at, plan, visitors
from tests.recount import assert_matches, unit_totals
from tests.rehearsal import Rehearsal, ramp_plan
from tests.test_snapshot import Stored

HOUR = 3600
ADVANCE, ABORT, SET = ("advance", "gate"), ("abort", "guardrail"), ("advance", "manual")
HOLD, RESUME = ("hold", "manual"), ("resume", "manual")
HARM = {"treatment": 0.2}


def soaking(percents=(10, 50, 90), extra="", **more):
    return Rehearsal(ramp_plan(percents, "{conversion: {}}", f"gate: soak, {extra}", **more))


def test_a_hold_stops_the_ramp_and_not_an_abort():
    ramp = soaking((50, 90))
    ramp.command(commands.hold)
    assert (ramp.command(commands.hold), ramp.run(HOUR).said()) == ([], [HOLD])
    with pytest.raises(Refused, match="only an undecided gate"):
        ramp.command(commands.approve, force=True)
    ramp.command(commands.resume)
    assert ramp.run(60).said() == [HOLD, RESUME, ADVANCE]
    ramp.command(commands.hold)
    assert ramp.run(HOUR, rates=HARM).said()[-2:] == [HOLD, ABORT]


def test_force_passes_one_undecided_gate():
    ramp = Rehearsal(ramp_plan((50, 75, 90))).run(120, visits=5)
    with pytest.raises(Refused, match="needs no approval"):
        ramp.command(commands.approve)
    with pytest.raises(Refused, match="is 1, not 2"):
        ramp.command(commands.approve, force=True, stage=2)
    ramp.command(commands.approve, force=True)
    assert (ramp.run(HOUR, visits=5).said(), ramp.flag["treatment"]) == ([ADVANCE], 75)


def test_an_overruled_hold_returns_when_its_time_is_up():
    ramp = soaking((50,))
    ramp.flag = {"control": 70, "treatment": 30}
    assert ramp.run(600).said() == [("hold", "srm")]
    ramp.command(commands.resume, duration=timedelta(hours=1))
    assert (ramp.run(HOUR - 60).said()[1:], ramp.status["state"]) == ([("resume", "srm")], "running")
    assert ramp.run(120).said()[2:] == [("hold", "srm")]


def test_stale_data_cannot_be_overruled():
    ramp = soaking()
    ramp.freshness = Freshness("stale", "a test says so")
    assert ramp.run(60).said() == [("hold", "stale")]
    with pytest.raises(Refused, match="the data must be current again"):
        ramp.command(commands.resume)


def test_an_abort_outlasts_health_and_edits_and_ends_with_a_restart():
    ramp = soaking((50, 90)).run(600, rates=HARM)
    ramp.flag = {"control": 50, "treatment": 50}
    ramp.obeys = False
    ramp.edit(ramp_plan((50, 90), "{conversion: {tolerance: 90%}}"))
    assert (ramp.run(HOUR).said(), ramp.status["state"]) == ([ABORT], "aborted")
    with pytest.raises(Refused, match="restart it first"):
        ramp.command(commands.set_split, stage=1)
    ramp.command(commands.restart)
    assert ramp.run(60).status["state"] == "aborted"  # until the flag confirms
    ramp.obeys, start = True, ramp.seconds + 61
    ramp.run(300)
    assert (ramp.said(), ramp.status["state"]) == ([ABORT, ("advance", "restart")], "running")
    assert_matches(ramp.status, unit_totals(ramp.events, "e", ARMS, METRICS, start))


def test_a_restart_forgets_the_harm_and_sees_new_harm():
    ramp = soaking((50,)).run(600, rates=HARM)
    ramp.command(commands.restart)
    assert ramp.run(HOUR).said() == [ABORT, ("advance", "restart")]
    assert ramp.run(HOUR, rates=HARM).said()[2:] == [ABORT]


def test_an_abort_cancels_a_step_and_a_restart_that_are_under_way():
    ramp = soaking()
    ramp.obeys = False
    assert ramp.run(HOUR).status["ramp"]["waits_for"] == "flag"
    ramp.command(commands.abort)
    ramp.command(commands.restart)
    ramp.command(commands.abort)
    ramp.obeys = True
    assert (ramp.run(HOUR).said(), ramp.flag, ramp.command(commands.abort)) == ([("abort", "manual")] * 2, {}, [])


@pytest.mark.parametrize(("percent", "stage"), [(50, 1), (90, 2), (30, 0), (70, 1)])
def test_a_team_that_moves_the_split_itself_reports_it_even_late(percent, stage):
    ramp, users = soaking(flag="off").run(HOUR), [f"user{n}" for n in range(20_000)]
    changed, ramp.flag = ramp.seconds, {"control": 100 - percent, "treatment": percent}
    assert ramp.run(1200, users=users).said() == [("hold", "srm")]
    ramp.command(commands.set_split, ramp.flag, since=changed * SECOND)
    assert ramp.command(commands.set_split, ramp.flag) == []
    assert ramp.run(HOUR, users=users).said() == [("hold", "srm"), ("resume", "srm"), SET]
    assert (ramp.status["stage"], ramp.status["split"]) == (stage, ramp.flag)
    assert_matches(ramp.status, unit_totals(ramp.events, "e", ARMS, METRICS, changed))


def test_a_split_outside_the_plan_has_a_higher_bar_and_leaves_the_others_theirs():
    ramp = soaking(flag="off").run(60)
    [planned] = set(ramp.shard.fold.layout.tables.stages["harm_bar"])
    ramp.command(commands.set_split, {"control": 70, "treatment": 30})
    bars = ramp.shard.fold.layout.tables.stages["harm_bar"].tolist()
    assert (bars[0], *bars[2:]) == (planned,) * 3
    assert bars[1] == pytest.approx(math.log(1 / (0.05 * 0.1 / 2)))


def test_going_down_holds_the_ramp():
    ramp = soaking().run(HOUR)
    ramp.command(commands.set_split, {"control": 100})
    assert (ramp.run(HOUR).said(), ramp.flag) == ([ADVANCE, ADVANCE, HOLD, SET], {"control": 100})


def test_a_date_starts_its_stage_whether_or_not_the_gate_before_it_has_opened():
    text = ramp_plan((10, 20, 50, 90), stages={0: "hold: 1d", 2: f"at: {at(T0 + HOUR)}, hold: 1h"})
    ramp = Rehearsal(text).run(HOUR)
    assert (ramp.said(), ramp.status["stage"], ramp.flag["treatment"]) == ([("advance", "schedule")], 2, 10)
    ramp.flag = {"control": 50, "treatment": 50}
    assert (ramp.run(3 * HOUR).said()[1:], ramp.status["stage"]) == ([ADVANCE], 3)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"split": {"control": 50, "treatmnt": 50}}, "did you mean 'treatment'"),
        ({"split": {"control": 80, "treatment": 50}}, "adds up to 130"),
        ({"split": {"control": 10, "treatment": 10}}, "everybody else gets the control too"),
        ({"split": {"control": float("nan")}}, "from 0 to 100"),
        ({"stage": 3}, "stages 0 to 2"),
        ({"stage": 1, "since": (T0 + HOUR) * SECOND}, "between the start"),
        ({}, "either a split or a stage"),
    ],
)
def test_a_split_that_cannot_be_is_refused(arguments, problem):
    with pytest.raises(Refused, match=problem):
        soaking().command(commands.set_split, **arguments)


def test_a_changed_guardrail_must_prove_itself_again_and_the_others_need_not():
    def text(tolerance):
        return ramp_plan((50,), f"{{conversion: {{tolerance: {tolerance}}}, orders: {{tolerance: 20%}}}}")

    def needed():
        return [each["treatment"]["units_needed"] for each in ramp.status["gate"]["guardrails"].values()]

    ramp = Rehearsal(text("20%")).run(HOUR)
    assert needed() == [0, 0]
    ramp.edit(text("20%") + "# a comment\nstale_after: 2m")
    assert needed() == [0, 0]
    unrecorded = Layout(parse_plan(text("30%")), ramp.standings)
    ramp.edit(text("30%"))
    assert unrecorded.fingerprint == ramp.shard.fold.layout.fingerprint
    assert (needed(), ramp.status["gate"]["verdict"]) == ([None, 0], "waiting")
    assert "evidence on conversion starts afresh" in ramp.standings["e"].decisions[-1].reason
    assert (ramp.run(HOUR).said(), needed()) == ([], [0, 0])
    assert_matches(ramp.status, unit_totals(ramp.events, "e", ARMS, METRICS))
    assert ramp.run(HOUR, rates=HARM).said() == [ABORT]


def test_a_planned_stage_starts_in_place_and_a_checkpoint_from_before_agrees():
    ramp, users = soaking(flag="off"), [f"user{n}" for n in range(5000)]
    fold, changed = ramp.run(1200, users=users).shard.fold, ramp.seconds - 600
    earlier = asyncio.run(carried_over(ramp.shard, fold.layout))
    ramp.command(commands.set_split, stage=1, since=changed * SECOND)
    assert ramp.shard.fold is fold
    restored = asyncio.run(carried_over(earlier, fold.layout)).fold
    assert fold.tally.units[fold.layout.stages[1].cells].any()
    assert restored.tally.units.tolist() == fold.tally.units.tolist()
    assert restored.tally.sums["nonzero"].tolist() == fold.tally.sums["nonzero"].tolist()


SOAK = {"guardrails": "{conversion: {}}", "extra": "gate: soak"}


@pytest.mark.parametrize("edited", [(5, 25, 50, 100), (1, 2, 3, 5, 25, 50, 100), (1, 5, 20, 50, 100)])
def test_adding_or_removing_stages_neither_skips_one_nor_goes_back(edited):
    def text(percents):
        return ramp_plan(percents, **SOAK, stages={percents.index(50): "approval: true"})

    ramp = Rehearsal(text((1, 5, 25, 50, 100))).run(HOUR, visits=300)
    ramp.edit(text(edited))
    assert (ramp.run(HOUR).flag["treatment"], ramp.status["ramp"]["waits_for"]) == (25, "approval")
    ramp.command(commands.approve)
    assert ramp.run(60).flag["treatment"] == 50


def test_after_a_pause_the_ramp_begins_at_its_first_stage():
    ramp = Rehearsal(ramp_plan((10, 100))).run(600, visits=5)
    ramp.command(commands.set_split, {"control": 100})
    ramp.command(commands.resume)
    assert ramp.run(3 * HOUR, visits=5).flag["treatment"] == 10


def test_an_approval_is_for_the_split_that_was_approved():
    ramp = soaking((5, 10), stages={0: "hold: 1h", 1: "approval: true"})
    ramp.command(commands.approve)
    ramp.edit(ramp_plan((5, 100), **SOAK, stages={1: "approval: true"}))
    assert (ramp.run(HOUR).flag["treatment"], ramp.status["ramp"]["waits_for"]) == (5, "approval")


def test_an_edit_withdraws_a_step_and_a_changed_guardrail_runs_the_hold_again():
    ramp = soaking((50, 90), stages={0: "hold: 1h"})
    ramp.obeys = False
    request = ramp.run(HOUR + 120).situation.standing.request
    assert not flag_news.must_withdraw(ramp.situation, request)
    ramp.run(60).edit(ramp_plan((50, 90), "{conversion: {tolerance: 5%}}", "gate: soak", {0: "hold: 1h"}))
    assert flag_news.must_withdraw(ramp.situation, request)
    ramp.store(flag_news.withdrawn(ramp.situation, "it was edited"))
    ramp.obeys = True
    assert (ramp.run(HOUR - 120).said(), ramp.run(240).said()) == ([], [ADVANCE])


def test_a_held_experiment_does_not_complete():
    ramp = soaking((50, 100), stages={1: "hold: 1h"}).run(1200)
    ramp.command(commands.hold)
    assert ramp.run(2 * HOUR).status["state"] == "held"
    ramp.command(commands.resume)
    assert ramp.run(60).status["state"] == "completed"


def test_an_experiment_that_was_retired_and_taken_out_is_judged_when_it_returns():
    ramp, text = soaking((50,)).run(600), ramp_plan((50,))
    ramp.command(commands.retire)
    ramp.edit(text.replace("  e:", "  other:"))
    ramp.edit(text)
    assert ramp.run(600, rates=HARM).status["state"] == "aborted"


def test_a_since_after_every_planned_period_leaves_an_experiment_that_is_judged():
    ramp = soaking((50,), flag="off").run(600)
    ramp.flag = {"control": 70, "treatment": 30}
    ramp.command(commands.set_split, ramp.flag)
    ramp.run(600).edit(ramp_plan((50,), extra=f"since: {at(ramp.seconds)}", flag="off"))
    assert ramp.run(1200, rates=HARM).said()[-1] == ABORT


def test_a_served_flag_stays_off_when_its_aborted_arm_is_renamed():
    ramp = soaking((50,)).run(600, rates=HARM)
    ramp.edit(ramp_plan((50,)).replace("treatment", "v2"))
    assert not served_state(ramp.situation).is_on


def test_a_hold_about_a_flag_ends_when_the_plan_drops_the_flag():
    ramp = soaking().run(60)
    ramp.store(flag_news.unreadable(ramp.situation, "it is gone", is_own=True))
    ramp.edit(ramp_plan((10, 50, 90), **SOAK, flag="off"))
    assert ramp.run(60).said() == [("hold", "flag_failed"), ("resume", "flag_failed")]


def test_a_dropped_arm_that_is_served_again_is_a_failed_shutdown():
    split = {"control": 40, "a": 30, "b": 30}
    ramp = Rehearsal(ramp_plan((50,)).replace("control: 50, treatment: 50", "control: 40, a: 30, b: 30")).run(60)
    ramp.command(commands.abort, "b")
    ramp.store(flag_news.seen(ramp.situation, FlagState(True, split)))
    ramp.command(commands.abort, "b")
    dropped = [("abort", "manual"), ("advance", "dropped_arm")]
    assert ramp.said() == [*dropped, ("hold", "failed_shutdown"), dropped[0], ("resume", "failed_shutdown"), dropped[1]]


async def test_an_edit_that_is_cut_short_loses_nothing_from_the_last_checkpoint():
    stored, events = Stored(plan()), visitors(1200, dict.fromkeys(ARMS, 0.3), seed=1)
    stored.add(events[:1000]).save().add(events[1000:])
    running = RunningShard(None, stored.checkpointer, stored.shard, 0)
    adopting = asyncio.create_task(running.adopt(Layout(parse_plan(plan("{orders: {}}")))))
    await asyncio.sleep(0)
    assert adopting.cancel()
    stored.checkpointer = running.checkpointer
    assert (await stored.save().restart(plan())).fold.tally.units.sum() == 1200
