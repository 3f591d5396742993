"""The Unleash switch against a real server, with users assigned by the real SDK."""

import asyncio
import itertools
from collections import Counter

import aiohttp
import pytest

from alerts.flags.switch import WrongShape
from alerts.outbox import DeliveryFailed
from devtools.unleash import SDK_TOKEN
from monitor.flags import FlagState
from tests.flag_plans import CHANGE, FIVE, HALF, switch_for

USERS = [f"u{number}" for number in range(4000)]
STAFF = [{"contextName": "userId", "operator": "IN", "values": ["staff"]}]
_markers = itertools.count()


@pytest.fixture
def assigned(unleash, unleash_sdk):
    async def assigned(key):
        """Each user's variant, or whether the flag is enabled if it has none, once the SDK is up to date."""
        unleash.create_flag(marker := f"marker-{next(_markers)}", 100)
        async with asyncio.timeout(60):
            while not unleash_sdk.is_enabled(marker, {"userId": "any"}):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        variants = {user: unleash_sdk.get_variant(key, {"userId": user}) for user in USERS}
        return {user: each["name"] if each["enabled"] else each["feature_enabled"] for user, each in variants.items()}

    return assigned


def shares(arms):
    return pytest.approx({arm: 100 * count / len(arms) for arm, count in Counter(arms.values()).items()}, abs=2.5)


async def test_a_rollout_climbs_keeps_its_users_and_is_switched_off(unleash, session, assigned):
    unleash.create_flag("plain")
    switch = switch_for(unleash, session, "key: plain")
    assert await switch.read() == FlagState(True, {"control": 100})
    await switch.set_split(FIVE, CHANGE)
    before = await assigned("plain")
    await switch.set_split(HALF, CHANGE)
    after = await assigned("plain")
    assert shares(before) == {False: 95, True: 5}
    assert shares(after) == {False: 50, True: 50}
    assert all(after[user] for user in USERS if before[user])
    await switch.switch_off(CHANGE)
    await switch.switch_off(CHANGE)
    await switch.set_split(FIVE, CHANGE)
    assert await switch.read() == FlagState(False, FIVE)
    assert set((await assigned("plain")).values()) == {False}
    await switch.switch_on(CHANGE)
    assert await assigned("plain") == before


async def test_a_rollout_that_excludes_the_rest_moves_nobody(unleash, session, assigned):
    splits = [dict.fromkeys(("control", "a", "b"), share) for share in (10, 33.33)]
    unleash.create_flag("thirds", variants=("a", "b", "control"))
    switch = switch_for(unleash, session, "key: thirds, outside: excluded", splits)
    await switch.set_split(splits[0], CHANGE)
    before = await assigned("thirds")
    await switch.set_split(splits[1], CHANGE)
    after = await assigned("thirds")
    assert shares(before) == {False: 70, **splits[0]}
    assert shares(after) == splits[1]
    assert all(after[user] == before[user] for user in USERS if before[user])
    assert (await switch.read()).serves(splits[1])


async def test_weights_follow_the_plan_and_keep_payloads(unleash, session, assigned):
    splits = [{"control": 99.5, "treatment": 0.5}, {"control": 70, "treatment": 30}, {"treatment": 100}]
    strategy = unleash.create_flag("weighted", variants=("new", "old"))
    payload = {"type": "string", "value": "blue"}
    edit = [{"op": "add", "path": "/variants/0/payload", "value": payload}]
    unleash.change("weighted", f"strategies/{strategy}", edit, "PATCH")
    flag = "key: weighted, ramps_by: weights, variants: {control: old, treatment: new}"
    switch = switch_for(unleash, session, flag, splits)
    for split in splits:
        await switch.set_split(split, CHANGE)
        assert await switch.read() == FlagState(True, split)
        names = {"control": "old", "treatment": "new"}
        assert shares(await assigned("weighted")) == {names[arm]: share for arm, share in split.items()}
    assert unleash.change("weighted", f"strategies/{strategy}", method="GET")["variants"][0]["payload"] == payload


@pytest.mark.parametrize("aborted", ["a", "b"])
async def test_one_of_two_treatments_is_taken_out_of_a_rollout(unleash, session, assigned, aborted):
    key, kept = f"without-{aborted}", "ab".replace(aborted, "")
    unleash.create_flag(key, 40, ("a", "b"))
    switch = switch_for(unleash, session, f"key: {key}", [{"control": 60, "a": 20, "b": 20}])
    await switch.set_split({"control": 80, kept: 20}, CHANGE)
    assert await switch.read() == FlagState(True, {"control": 80, kept: 20})
    assert shares(await assigned(key)) == {False: 80, kept: 20}


async def test_half_a_percent_needs_a_control_variant(unleash, session):
    splits, left = [{"control": 99, "a": 0.5, "b": 0.5}], {"control": 99.5, "a": 0.5}
    unleash.create_flag("bare", 1, ("a", "b"))
    with pytest.raises(DeliveryFailed, match="cannot serve") as failure:
        await switch_for(unleash, session, "key: bare", splits).set_split(left, CHANGE)
    assert failure.value.is_final
    unleash.create_flag("padded", 1, ("a", "b", "control"))
    switch = switch_for(unleash, session, "key: padded", splits)
    await switch.set_split(left, CHANGE)
    assert await switch.read() == FlagState(True, left)


async def test_other_strategies_need_a_named_rule_and_targeting(unleash, session):
    ours = unleash.create_flag("several", 5)
    unleash.add_strategy("several", 100, disabled=True)
    assert (await switch_for(unleash, session, "key: several").read()).serves(FIVE)
    unleash.add_strategy("several", 100, constraints=STAFF)
    with pytest.raises(WrongShape, match="more than one enabled strategy"):
        await switch_for(unleash, session, "key: several").read()
    named = switch_for(unleash, session, f"key: several, rule: {ours}")
    assert (await named.read()).serves(FIVE)
    unleash.add_strategy("several", 100)
    with pytest.raises(WrongShape, match="for all users"):
        await named.read()
    await named.switch_off(CHANGE)
    assert await named.read() == FlagState(False, {})


async def test_a_flag_with_no_strategy_is_not_switched_on_for_everybody(unleash, session):
    unleash.create_flag("idle", is_on=False, disabled=True)
    switch = switch_for(unleash, session, "key: idle")
    with pytest.raises(WrongShape, match="no enabled strategy"):
        await switch.switch_on(CHANGE)
    assert not (await switch.read()).is_on


async def test_wrong_shapes_are_named(unleash, session):
    unleash.create_flag("misnamed", 5, ("blue",))
    unleash.create_flag("boolean", 5)
    unleash.create_flag("random", parameters={"rollout": "5", "stickiness": "random"})
    for flag, problem in {
        "key: absent": "is not in Unleash",
        "key: misnamed": "no arm of the plan",
        "key: boolean, ramps_by: weights": "has no variant 'control'",
        "key: random": "random stickiness",
    }.items():
        with pytest.raises(WrongShape, match=problem):
            await switch_for(unleash, session, flag).read()
    with pytest.raises(WrongShape, match="is not in Unleash"):
        await switch_for(unleash, session, "key: absent").switch_off(CHANGE)


@pytest.mark.parametrize("is_on", [True, False])
async def test_a_probe_changes_nothing(unleash, session, is_on):
    unleash.create_flag(key := f"probed-{is_on}", 5, ("treatment",), is_on, constraints=STAFF)
    before = unleash.call("GET", f"projects/default/features/{key}")
    findings = await switch_for(unleash, session, f"key: {key}").probe()
    assert [finding.is_proven for finding in findings] == [True, False, True, True]
    assert unleash.call("GET", f"projects/default/features/{key}") == before


async def personal_token(unleash, role):
    account = {"username": role, "password": "Only-4-these-tests!"}
    unleash.call("POST", "user-admin", {**account, "rootRole": role})
    async with aiohttp.ClientSession(unleash.address, cookie_jar=aiohttp.CookieJar(unsafe=True)) as browser:
        await browser.post("/auth/simple/login", json=account, raise_for_status=True)
        token = {"description": "rampguard", "expiresAt": "2999-01-01T00:00:00Z"}
        answer = await browser.post("/api/admin/user/tokens", json=token, raise_for_status=True)
        return (await answer.json())["secret"].encode()


async def test_each_kind_of_token_is_told_what_it_lacks(unleash, session):
    unleash.create_flag("guarded", 5)
    editor, viewer = [await personal_token(unleash, role) for role in ("Editor", "Viewer")]
    for token, call, problem in [
        (b"user:wrong", lambda switch: switch.read(), "does not accept the token"),
        (SDK_TOKEN.encode(), lambda switch: switch.read(), "not an SDK's"),
        (viewer, lambda switch: switch.probe(), "UPDATE_FEATURE_STRATEGY"),
        (viewer, lambda switch: switch.switch_off(CHANGE), "UPDATE_FEATURE_ENVIRONMENT"),
    ]:
        with pytest.raises(DeliveryFailed, match=problem) as failure:
            await call(switch_for(unleash, session, "key: guarded", secret=token))
        assert failure.value.is_final
    switch = switch_for(unleash, session, "key: guarded", secret=editor)
    assert all(finding.is_proven for finding in await switch.probe())
    await switch.switch_off(CHANGE)
    assert not (await switch.read()).is_on
