"""Each switch against its stand-in. Unleash runs for real in tests/live."""

import asyncio
import json
from copy import deepcopy

import pytest

from alerts.flags.factory import open_switch
from alerts.flags.switch import WrongShape
from alerts.outbox import DeliveryFailed
from monitor.flags import FlagState
from monitor.plan_file import parse_plan
from tests.flag_plans import CHANGE, FIVE, HALF, plan_text, switch_for

CLAUSES = [{"attribute": "staff", "op": "in", "values": [True]}]


@pytest.fixture(params=["launchdarkly", "growthbook"])
def vendor(request):
    server = request.getfixturevalue(request.param)
    server.create_flag("e")
    return server


@pytest.fixture(params=["launchdarkly", "growthbook", "flag_hook"])
def service(request):
    server = request.getfixturevalue(request.param)
    if request.param != "flag_hook":
        server.create_flag("e")
    return server


async def failure_of(call):
    with pytest.raises(DeliveryFailed) as caught:
        await call
    assert not any(leak in str(caught.value) for leak in ("hunter2", "127.0.0.1", "from the server"))
    return caught.value


@pytest.mark.parametrize(
    ("has", "wanted", "serves"),
    [
        ({"a": 33.4, "b": 33.3, "c": 33.3}, {"a": 33.33, "b": 33.33, "c": 33.33}, True),
        ({"a": 100}, {"a": 100, "b": 0}, True),
        ({"a": 49.9, "b": 50.1}, {"a": 50, "b": 50}, False),
        ({"a": 99.98, "b": 0.02}, {"a": 99.99, "b": 0.01}, False),
        ({"a": 99.999, "b": 0.001}, {"a": 100}, False),
    ],
)
def test_a_state_serves_a_split_only_within_rounding(has, wanted, serves):
    assert FlagState(True, has).serves(wanted) == serves
    assert not FlagState(False, has).serves(has)


async def test_every_call_can_be_repeated_and_a_split_leaves_a_flag_off(service, session):
    switch = switch_for(service, session)
    assert await switch.read() == FlagState(True, {"control": 100})
    for call, state in [
        (lambda: switch.set_split({"control": 93, "treatment": 7}, CHANGE), (True, {"control": 93, "treatment": 7})),
        (lambda: switch.set_split({"treatment": 100}, CHANGE), (True, {"treatment": 100})),
        (lambda: switch.switch_off(CHANGE), (False, {"treatment": 100})),
        (lambda: switch.set_split(FIVE, CHANGE), (False, FIVE)),
        (lambda: switch.switch_on(CHANGE), (True, FIVE)),
    ]:
        await call()
        await call()
        assert await switch.read() == state
        getattr(service, "used", {}).clear()


async def test_a_shutdown_is_one_request(service, session):
    await switch_for(service, session).switch_off(CHANGE)
    ((_, _, body),) = service.requests
    assert CHANGE.reason.encode() in body


async def test_passing_faults_are_worth_retrying(service, session):
    switch = switch_for(service, session)
    service.answers += [(503, {}), (429, {"Retry-After": "70"})]
    failures = [await failure_of(switch.switch_off(CHANGE)) for _ in range(2)]
    assert [(each.is_final, each.retry_after) for each in failures] == [(False, 0), (False, 70)]
    service.close()
    assert not (await failure_of(switch.switch_off(CHANGE))).is_final


async def test_a_redirect_is_not_followed(service, session, receiver):
    service.answers.append((307, {"Location": receiver.url}))
    await failure_of(switch_for(service, session).switch_off(CHANGE))
    assert receiver.requests == []


async def test_a_key_stays_one_segment_of_the_path(vendor, session):
    vendor.create_flag(key := "a/b?c=%2e%2e#é")
    switch = switch_for(vendor, session, f"key: '{key}'")
    await switch.set_split(FIVE, CHANGE)
    assert (await switch.read()).serves(FIVE)


async def test_refusals_are_final_and_say_what_to_do(vendor, session):
    switch, failures = switch_for(vendor, session), []
    failures.append(("accept the token", await failure_of(switch_for(vendor, session, secret=b"hunter2").read())))
    failures.append(("is not in", await failure_of(switch_for(vendor, session, "key: absent").switch_off(CHANGE))))
    vendor.needs_approval = True
    failures.append(("bypass", await failure_of(switch.switch_off(CHANGE))))
    failures.append(("bypass", await failure_of(switch.set_split(FIVE, CHANGE))))
    vendor.may_write = False
    failures.append(("the token's role in", await failure_of(switch.probe())))
    failures.append(("cannot serve", await failure_of(switch.set_split({"control": 5, "treatment": 5}, CHANGE))))
    assert [(words, failure) for words, failure in failures if not (words in str(failure) and failure.is_final)] == []
    assert isinstance(failures[1][1], WrongShape)


async def test_an_answer_from_something_else_is_a_failure(vendor, session):
    vendor.answers.append((200, {}, "<html>from the server</html>"))
    assert "check the service's `url`" in str(await failure_of(switch_for(vendor, session).read()))


async def test_routine_calls_leave_room_for_shutdowns(vendor, session):
    for number in range(40):
        vendor.create_flag(f"f{number}")
    switches = [switch_for(vendor, session, f"key: f{number}") for number in range(40)]
    calls = [call for each in switches for call in (each.set_split(FIVE, CHANGE), each.read())]
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    put_off = [each for each in outcomes if isinstance(each, Exception)]
    assert 0 < len(put_off) < len(calls) - 10
    assert all(not each.is_final and 0 < each.retry_after <= vendor.window for each in put_off)
    for switch in switches[: vendor.limit // 4]:
        await switch.switch_off(CHANGE)
    assert vendor.refusals == []


async def test_a_shutdown_that_is_limited_is_told_the_reset(vendor, session):
    vendor.limit, vendor.window = 0, 7
    failure = await failure_of(switch_for(vendor, session).switch_off(CHANGE))
    assert (failure.is_final, 1 <= failure.retry_after <= 7.01) == (False, True)


@pytest.mark.parametrize("is_on", [True, False])
async def test_a_probe_changes_nothing_and_admits_its_limits(vendor, session, is_on):
    switch = switch_for(vendor, session)
    if not is_on:
        await switch.switch_off(CHANGE)
    before = deepcopy(vendor.flags)
    assert {finding.is_proven for finding in await switch.probe()} == {True, False}
    assert vendor.flags == before
    assert not getattr(vendor, "drafts", None)


async def test_launchdarkly_keeps_its_bucketing_and_drops_one_arm(launchdarkly, session):
    rollout = {"variations": [{"variation": 0, "weight": 100_000}], "bucketBy": "team", "contextKind": "account"}
    rule = {"_id": "r1", "clauses": CLAUSES, "rollout": rollout}
    launchdarkly.create_flag("e", ("old", 2, "b", "unused"), off=0, rules=[rule])
    thirds = {"control": 33.33, "a": 33.33, "b": 33.33}
    switch = switch_for(launchdarkly, session, "rule: r1, variants: {control: old, a: '2'}", [thirds])
    await switch.set_split(thirds, CHANGE)
    assert (await switch.read()).serves(thirds)
    await switch.set_split({"control": 75, "b": 25}, CHANGE)
    written = launchdarkly.flags["e"]["environments"]["production"]["rules"][0]["rollout"]
    assert [each["weight"] for each in written["variations"]] == [75_000, 0, 25_000, 0]
    assert (written["bucketBy"], written["contextKind"]) == ("team", "account")


async def test_only_a_shutdown_overrides_a_scheduled_change(launchdarkly, session):
    production, launchdarkly.has_scheduled_change = launchdarkly.create_flag("e"), True
    switch = switch_for(launchdarkly, session)
    assert "scheduled change" in str(await failure_of(switch.set_split(FIVE, CHANGE)))
    await switch.switch_off(CHANGE)
    assert not production["on"]


@pytest.mark.parametrize(
    ("settings", "flag", "problem"),
    [
        ({"offVariation": 0, "on": False}, "", "does not serve the control when it is off"),
        ({"offVariation": None}, "", "does not serve the control when it is off"),
        ({"values": ("x", "control")}, "", "has no variant 'treatment'"),
        ({"values": ("treatment", "control", "x"), "fallthrough": {"variation": 2}}, "", "no arm of the plan"),
        ({"rules": [{"_id": "r", "variation": 0, "clauses": CLAUSES}]}, "", "has targeting rules"),
        ({"rules": [{"_id": "r", "variation": 0, "clauses": []}]}, "rule: fallthrough", "for all users"),
        ({"rules": [{"_id": "r", "variation": 0}], "fallthrough": {"variation": 0}}, "rule: r", "default rule too"),
        ({}, "rule: r", "no enabled rule with the id 'r'"),
        ({"fallthrough": {"rollout": {"variations": [], "experimentAllocation": {"x": 1}}}}, "", "runs itself"),
    ],
)
async def test_wrong_shapes_in_launchdarkly(launchdarkly, session, settings, flag, problem):
    launchdarkly.create_flag("e", **settings)
    switch = switch_for(launchdarkly, session, flag)
    for call in (switch.read, switch.probe, lambda: switch.set_split(FIVE, CHANGE), lambda: switch.switch_on(CHANGE)):
        with pytest.raises(WrongShape, match=problem):
            await call()
    assert launchdarkly.comments == []


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"default": "true"}, "default value that is not the control"),
        ({"value": "blue"}, "has no variant 'treatment'"),
        ({"enabled": False}, "no enabled rule"),
        ({"environments": ["staging"]}, "no enabled rule"),
        ({"type": "safe-rollout"}, "ramps itself"),
        ({"rampScheduleId": "rs_1"}, "ramps itself"),
    ],
)
async def test_wrong_shapes_in_growthbook_do_not_hide_a_shutdown(growthbook, session, settings, problem):
    growthbook.create_flag("e", **settings)
    switch = switch_for(growthbook, session)
    with pytest.raises(WrongShape, match=problem):
        await switch.read()
    await switch.switch_off(CHANGE)
    assert await switch.read() == FlagState(False, {})


async def test_a_named_rule_may_have_targeted_ones_beside_it(growthbook, session):
    rules = growthbook.create_flag("e")["rules"]
    rules.insert(0, rules[0] | {"id": "fr_staff", "coverage": 1, "condition": '{"staff": true}'})
    with pytest.raises(WrongShape, match="more than one"):
        await switch_for(growthbook, session).read()
    await switch_for(growthbook, session, "rule: fr_1").set_split(FIVE, CHANGE)
    assert [rule["coverage"] for rule in growthbook.flags["e"]["rules"]] == [1, 0.05]


async def test_a_draft_that_cannot_be_published_is_discarded(growthbook, session):
    growthbook.create_flag("e")
    growthbook.needs_approval = True
    await failure_of(switch_for(growthbook, session).set_split(FIVE, CHANGE))
    assert (growthbook.refusals, growthbook.drafts) == ([422], {})


async def test_a_growthbook_experiment_is_read_but_not_ramped(growthbook, session):
    rule = {"variations": [False, True], "weights": [0.5, 0.5], "coverage": 0.2}
    feature = growthbook.create_flag("e", type="experiment-ref")
    feature["environments"]["production"]["definition"] = json.dumps({"rules": [rule]})
    split = {"control": 10, "treatment": 10}
    switch = switch_for(growthbook, session, "outside: excluded", [split])
    assert await switch.read() == FlagState(True, split)
    await switch.set_split(split, CHANGE)
    assert (await failure_of(switch.set_split(HALF, CHANGE))).is_final


async def test_unleash_names_the_permission_that_skips_change_requests(receiver, session):
    receiver.answers.append((403, {}, {"name": "PermissionError", "permissions": ["SKIP_CHANGE_REQUEST"]}))
    plan = parse_plan(plan_text(f"{{kind: unleash, url: '{receiver.origin}', secret_env: T, environment: production}}"))
    failure = await failure_of(open_switch(plan, "e", {"main": b"hunter2"}, session).switch_off(CHANGE))
    assert failure.is_final
    assert "change requests block the write; give the token's user SKIP_CHANGE_REQUEST" in str(failure)


async def test_a_webhook_gets_variants_and_an_id_for_each_command(flag_hook, session):
    switch = switch_for(flag_hook, session, "key: k, variants: {treatment: new}")
    await switch.set_split(FIVE, CHANGE)
    await switch.set_split(FIVE, CHANGE)
    await switch.switch_on(CHANGE)
    first, again, other = (headers["webhook-id"] for _, headers, _ in flag_hook.requests)
    assert first == again != other
    data = {"experiment": "e", "key": "k", "reason": CHANGE.reason, "split": {"control": 95, "new": 5}}
    assert flag_hook.commands[0] == ("set_split", data)
    assert await switch.read() == FlagState(True, FIVE)


@pytest.mark.parametrize(
    ("answer", "state"),
    [
        ((204, {}), None),
        ((200, {}, {"ok": True}), None),
        ((200, {}, {"on": False}), FlagState(False, {})),
        ((200, {}, {"on": True, "split": {"treatment": 5}}), FlagState(True, FIVE)),
    ],
)
async def test_a_webhook_may_report_its_state(flag_hook, session, answer, state):
    flag_hook.answers.append(answer)
    assert await switch_for(flag_hook, session).read() == state


@pytest.mark.parametrize("report", [{"on": "no"}, {"on": True}, {"split": FIVE}, {"on": True, "split": {"blue": 5}}])
async def test_a_webhook_that_reports_nonsense_is_not_taken_for_silent(flag_hook, session, report):
    flag_hook.answers.append((200, {}, report))
    assert isinstance(await failure_of(switch_for(flag_hook, session).read()), WrongShape)


async def test_a_webhook_can_refuse_a_split_for_good(flag_hook, session):
    flag_hook.refuses["set_split"] = 422
    assert (await failure_of(switch_for(flag_hook, session).set_split(FIVE, CHANGE))).is_final
    assert "401" in str(await failure_of(switch_for(flag_hook, session, secret=b"hunter2" * 4).read()))
