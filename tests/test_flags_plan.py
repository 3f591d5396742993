import re
from pathlib import Path

import pytest

from monitor.flags import Flag, FlagService
from monitor.plan_file import PlanError, parse_plan
from tests.flag_plans import FIVE, HALF, plan_text

FLAGD = "{kind: flagd}"
UNLEASH = "{kind: unleash, url: 'http://127.0.0.1', secret_env: TOKEN, environment: production}"
LAUNCHDARKLY = "{kind: launchdarkly, secret_env: TOKEN, environment: production}"
GROWTHBOOK = "{kind: growthbook, secret_env: TOKEN, environment: production}"
RAMP = f"ramp: [{{split: {HALF}}}]"


def small(percent):
    return [{"control": 100 - percent, "treatment": percent}]


def test_a_flag_merges_with_the_default_and_off_drops_it():
    plan = parse_plan(f"""
flag_services: {{main: {FLAGD}}}
defaults: {{flag: {{ramps_by: weights}}}}
experiments:
  plain: {{{RAMP}}}
  own: {{flag: {{key: other}}, {RAMP}}}
  none: {{flag: off, {RAMP}}}
""")
    flags = [each.flag for each in plan.experiments.values()]
    assert flags == [Flag(ramps_by="weights"), Flag(ramps_by="weights", key="other"), None]
    assert [plan.flag_service_of(name) for name in plan.experiments] == ["main", "main", None]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (plan_text(FLAGD, "service: mian"), "flag.service: 'mian' is not under `flag_services`; did you mean 'main'?"),
        (plan_text(f"{FLAGD}\n  other: {UNLEASH}"), "flag.service: is required; choose from: main, other"),
        (f"experiments: {{e: {{flag: {{}}, {RAMP}}}}}", "e.flag: needs a service"),
        (plan_text(FLAGD) + f"  f: {{flag: {{key: e}}, {RAMP}}}", "f.flag: e uses the flag 'e' too"),
        (
            plan_text(f"{UNLEASH}\n  twin: {UNLEASH}", "service: main")
            + f"  f: {{flag: {{service: twin, key: e}}, {RAMP}}}",
            "f.flag: e uses the flag 'e' too",
        ),
        (plan_text(UNLEASH, "url: 'http://127.0.0.1'"), "flag.url: unknown key"),
        (plan_text(UNLEASH, "key: '..'"), "flag.key: cannot be or contain"),
        (plan_text(UNLEASH, "rule: a/../b"), "flag.rule: cannot be or contain"),
        (plan_text(UNLEASH, name="'.'"), "name cannot be a flag's key; add `key`"),
        (plan_text(FLAGD, "rule: r"), "flag.rule: is not used for flagd"),
        (plan_text(FLAGD, "variants: {tretment: x}"), "did you mean 'treatment'?"),
        (plan_text(FLAGD, "variants: {treatment: control}"), "gives two arms the same variant"),
        (plan_text(FLAGD, splits=[{"control": 50, "not-enrolled": 50}]), "rename that arm"),
        (plan_text(FLAGD, splits=[{"control": 5, "treatment": 5}]), "or write `outside: excluded`"),
        (plan_text(FLAGD, "outside: excluded"), "ramp[1].split: changes the proportions within the rollout"),
        (plan_text(UNLEASH, splits=small(0.5)), "ramp[0].split: needs a rollout of 0.5%, and Unleash has whole"),
        (plan_text(UNLEASH, "ramps_by: weights", small(0.25)), "0.25% of the rollout, and Unleash has tenths"),
        (plan_text(LAUNCHDARKLY, splits=small(0.0005)), "in steps of 0.001%"),
        (plan_text(LAUNCHDARKLY, "outside: excluded"), "flag.outside: a LaunchDarkly rollout leaves nobody out"),
        (plan_text(GROWTHBOOK, "ramps_by: weights"), "GrowthBook can be ramped only by a rollout rule"),
        (plan_text("{kind: unleash, secret_env: T, environment: p}"), "main.url: is required"),
        (plan_text("{kind: growthbook, secret_env: T}"), "main.environment: is required"),
        (plan_text("{kind: growthbook, environment: p}"), "say where the API token is"),
        (plan_text("{kind: flagd, project: p}"), "main.project: is not used for flagd"),
        (plan_text("{kind: flagd, secret_env: T}"), "flagd needs no secret"),
        (plan_text(UNLEASH.replace("//", "//me:hunter2@")), "must be the server's address alone"),
        (plan_text(UNLEASH.replace("TOKEN", "'user:hunter2'")), "not the secret itself"),
    ],
)
def test_a_problem_is_refused_with_its_place_and_fix(text, problem):
    with pytest.raises(PlanError, match=re.escape(problem)) as error:
        parse_plan(text)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("service", "flag", "splits"),
    [
        (UNLEASH, "ramps_by: weights", [*small(0.1), {"treatment": 100}]),
        (UNLEASH, "ramps_by: weights", [{"control": 33.34, "a": 33.33, "b": 33.33}]),
        (UNLEASH, "outside: excluded", [dict.fromkeys(("control", "a", "b"), each) for each in (1, 33.33)]),
        (UNLEASH, "", [{"control": 100}, {"control": 98, "a": 1, "b": 1}, {"a": 50, "b": 50}, {"a": 100}]),
        (LAUNCHDARKLY, "", [*small(0.125), FIVE]),
        (GROWTHBOOK, "ramps_by: weights", [HALF]),
    ],
)
def test_what_a_flag_can_express_is_accepted(service, flag, splits):
    assert [stage.split for stage in parse_plan(plan_text(service, flag, splits)).experiments["e"].ramp] == splits


def test_the_manual_has_valid_examples_and_every_key():
    manual = (Path(__file__).parents[1] / "docs" / "flags.md").read_text()
    assert [parse_plan(each) for each in re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)]
    assert [key for model in (Flag, FlagService) for key in model.model_fields if f"`{key}`" not in manual] == []
