"""The flagd definition, as the OpenFeature flagd provider evaluates it."""

import json
from collections import Counter
from itertools import pairwise

import pytest
from openfeature.contrib.provider.flagd import FlagdProvider
from openfeature.contrib.provider.flagd.config import ResolverType
from openfeature.evaluation_context import EvaluationContext

from alerts.flags.flagd import flagd_definition
from monitor.flags import NOT_ENROLLED, FlagState
from monitor.plan_file import parse_plan
from tests.flag_plans import FIVE, HALF, plan_text

USERS = [f"u{number}" for number in range(3000)]
TWO_TREATMENTS = [{"control": 100 - 2 * each, "a": each, "b": each} for each in (5, 15, 40)]


@pytest.fixture
def evaluate(tmp_path):
    def evaluate(flag, splits, state, users=USERS, resolve="resolve_string_details"):
        experiment = parse_plan(plan_text("{kind: flagd}", f"key: k, {flag}", splits)).experiments["e"]
        (file := tmp_path / "flags.json").write_text(json.dumps(flagd_definition({"e": (experiment, state)})))
        provider = FlagdProvider(resolver_type=ResolverType.FILE, offline_flag_source_path=str(file))
        provider.initialize(EvaluationContext())
        try:
            return [getattr(provider, resolve)("k", "the app's default", EvaluationContext(user)) for user in users]
        finally:
            provider.shutdown()

    return evaluate


@pytest.mark.parametrize(
    ("flag", "splits", "served"),
    [
        ("", [FIVE, HALF, {"treatment": 100}], None),
        ("", [FIVE], [FIVE, HALF]),
        ("", [*TWO_TREATMENTS, {"b": 100}], None),
        ("ramps_by: weights", [{"control": 80, "a": 15, "b": 5}, {"control": 30, "a": 20, "b": 50}], None),
        ("outside: excluded", [dict.fromkeys(("control", "a", "b"), each) for each in (5, 15, 33.33)], None),
        ("ramps_by: weights, outside: excluded", [{"control": 10, "a": 10}, HALF | {"a": 40, "treatment": 0}], None),
        ("", TWO_TREATMENTS, [TWO_TREATMENTS[1], {"control": 85, "b": 15}, {"control": 60, "b": 40}]),
        ("", TWO_TREATMENTS, [TWO_TREATMENTS[0], {"control": 80, "a": 10, "b": 10}, TWO_TREATMENTS[1]]),
    ],
    ids=["one", "past the plan", "two", "uneven", "excluded", "excluded weights", "an abort", "between stages"],
)
def test_shares_are_right_and_nobody_leaves_an_arm_that_does_not_shrink(evaluate, flag, splits, served):
    served = served or splits
    variants = [[each.variant for each in evaluate(flag, splits, FlagState(True, split))] for split in served]
    for split, got in zip(served, variants, strict=True):
        expected = {
            arm: share for arm, share in {**split, NOT_ENROLLED: 100 - sum(split.values())}.items() if share > 1
        }
        assert {arm: count / 30 for arm, count in Counter(got).items() if count > 2} == pytest.approx(expected, abs=2.5)
    for (earlier, before), (later, after) in pairwise(zip(served, variants, strict=True)):
        moved = {was for was, now in zip(before, after, strict=True) if was != now} - {NOT_ENROLLED}
        assert all(later.get(arm, 0) < earlier[arm] for arm in moved)


def test_off_gives_everybody_the_control_and_enrols_nobody(evaluate):
    results = evaluate("variants: {control: old}", [HALF], FlagState(False, {"treatment": 100}))
    assert {(each.value, each.variant) for each in results} == {("old", NOT_ENROLLED)}


def test_users_outside_or_without_a_key_get_the_control_unenrolled(evaluate):
    split = {"control": 10, "treatment": 10}
    results = evaluate("outside: excluded", [split], FlagState(True, split), [None, *USERS])
    assert (results[0].value, results[0].variant) == ("control", NOT_ENROLLED)
    assert {each.value for each in results if each.variant == NOT_ENROLLED} == {"control"}


def test_true_and_false_make_a_boolean_flag(evaluate):
    flag = "variants: {control: false, treatment: true}"
    results = evaluate(flag, [HALF], FlagState(True, HALF), resolve="resolve_boolean_details")
    assert {(each.variant, each.value) for each in results} == {("control", False), ("treatment", True)}
