import re
from datetime import timedelta
from pathlib import Path

import pytest

from monitor.metrics import Metric
from monitor.plan import Experiment, Guardrail, Plan, Receiver, Stage
from monitor.plan_file import PlanError, parse_plan
from monitor.quantities import ALWAYS, NEVER
from monitor.schedule import schedule

PLAN = """\
metrics:
  conversion: {kind: conversion, event: purchase}
  revenue: {kind: sum, event: purchase}
experiments:
  new-checkout:
    control: control
    alpha: 0.05
    guardrails:
      conversion: {tolerance: 5%}
      revenue:
    ramp:
      - {split: {control: 99, treatment: 1}, hold: 1h30m}
      - {split: {control: 95, treatment: 5}, at: 2027-01-04T09:00:00Z}
      - {split: {control: 50%, treatment: 50%}, at: 2027-01-05T10:00:00+01:00}
"""
MONDAY, TUESDAY = 1_799_053_200_000_000, 1_799_139_600_000_000


def experiment(text):
    return parse_plan(text).experiments["new-checkout"]


def spans(experiment):
    return {each.number: (each.start, each.end) for each in schedule(experiment)}


def test_a_plan_is_read_with_its_units():
    read = experiment(PLAN)
    assert {name: each.tolerance for name, each in read.guardrails.items()} == {"conversion": 0.05, "revenue": 0}
    assert read.ramp[0].hold == timedelta(minutes=90)
    assert read.ramp[2].split == {"control": 50, "treatment": 50}
    assert spans(read) == {0: (ALWAYS, MONDAY), 1: (MONDAY, TUESDAY), 2: (TUESDAY, NEVER)}


def test_a_stage_without_a_time_is_passed_over():
    assert spans(experiment(PLAN.replace(", at: 2027-01-04T09:00:00Z", ""))) == {
        0: (ALWAYS, TUESDAY),
        1: (TUESDAY, TUESDAY),
        2: (TUESDAY, NEVER),
    }


def test_adopting_starts_at_since():
    adopted = experiment(PLAN + "    since: 2027-01-04T09:00:01Z\n    start_stage: 1\n")
    assert spans(adopted) == {1: (MONDAY + 1_000_000, TUESDAY), 2: (TUESDAY, NEVER)}


@pytest.mark.parametrize("arms", [["off", "on"], ["no", "yes"], ["false", "true"], ["0", "007"], ["1.0", "1.10"]])
def test_names_that_yaml_would_convert_stay_text(arms):
    text = PLAN.replace("control: control", f"control: {arms[0]}").replace("{control", "{" + arms[0])
    assert experiment(text.replace("treatment", arms[1])).arms == arms


def test_anchors_merge_keys_and_windows_files():
    text = PLAN.replace("new-checkout:", "base: &base") + "  new-checkout: {<<: *base, alpha: 1%}\n"
    read = experiment(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert (read.alpha, len(read.ramp)) == (0.01, 3)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        (
            "tolerance",
            "tolerence",
            r"plan:9:20: experiments.new-checkout.guardrails.conversion.tolerence: .*'tolerance'\?",
        ),
        ("guardrails", "Guardrail", r"plan:8:5: .*did you mean 'guardrails'"),
        ("hold", "wait", r"plan:12:46: .*ramp\[0\].wait: unknown key; choose from: split, hold, at"),
        ("kind: sum", "kind: summ", r"plan:3:13: metrics.revenue.kind: .*did you mean 'sum'"),
        ("kind: sum, ", "", r"plan:3:3: metrics.revenue.kind: is required"),
        ("sum, event: purchase", "sum, event: exposure", r"plan:3:.*cannot be a metric"),
        ("5%}", "0.05}", r"plan:9:20: .*such as 5%"),
        ("5%}", "-5%}", r"plan:9:20: .*from 0 up"),
        ("{tolerance: 5%}", "5%", r"plan:9:7: .*\{tolerance: 5%\}"),
        ("alpha: 0.05", "alpha: 5", r"plan:7:5: .*alpha: must be less than or equal to 0.5"),
        ("alpha: 0.05", "alpha: nan", r"plan:7:5: "),
        ("1h30m", "90", r"plan:12:46: .*15m"),
        ("1h30m", "1 month", r"plan:12:46: .*not a duration"),
        ("treatment: 1}", "treatment: 10}", r"plan:12:10: .*adds up to 109"),
        ("treatment: 1}", "treatment: -1}", r"plan:12:31: .*greater than or equal to 0"),
        ("control: control", "control: contrl", r"plan:6:5: .*did you mean 'control'"),
        ("      revenue:\n", "      revenu:\n", r"plan:10:7: .*did you mean 'revenue'"),
        ("      revenue:\n", "      conversion:\n", r"plan:10:7: .*appears twice"),
        ("T09:00:00Z", "T09:00:00", r"plan:13:46: .*write 2027-01-04T09:00:00Z"),
        ("2027-01-05", "2027-01-03", r"plan:14:49: .*later than the stage before"),
        ("alpha: 0.05", "start_stage: 3", r"plan:7:5: .*the last is 2"),
        ("    alpha", "\talpha", r"plan:7:1: not valid YAML: indent with spaces"),
        (PLAN, f"```yaml\n{PLAN}```\n", r"plan:1:1: not valid YAML: remove the Markdown code fence"),
        ("alpha: 0.05", "alpha:\xa00.05", r"plan:[78]:\d+: .*no-break space"),
        ("alpha: 0.05", "alpha\xa0: 0.05", r"plan:7:5: .*no-break space"),
        ("guardrails:", "guardrails:\xa0", r"plan:[89]:\d+: .*no-break space"),
        ("treatment: 1}", "treatment:\xa01}", r"plan:12:31: .*no-break space"),
        ("control: control", "control: @home", r"plan:6:14: .*quote a value"),
        ("kind: sum", "kind: ", r"plan:3:13: metrics.revenue.kind: is empty; choose from: conversion"),
        ("alpha: 0.05", "settle:", r"plan:7:5: .*settle: is empty"),
        ("kind: sum", "kind: sum, where: {country: {not: []}}", r"plan:3:.*needs at least one entry"),
        ("kind: sum", "kind: sum, where: {status: {min: }}", r"plan:3:.*give a value"),
        ("kind: sum", "kind: sum, where: {status: {above: 1}}", r"plan:3:.*choose from: in, not, contains"),
        ("metrics:", "exclude: {where: {staff: }}\nmetrics:", r"plan:1:19: .*is empty; .*\[null\]"),
        ("kind: sum", "kind: quantile", r"plan:3:3: metrics.revenue.q: is required for a quantile"),
        ("kind: sum", "kind: quantile, q: 95", r"plan:3:.*q: must be less than 1"),
        ("kind: conversion", "kind: conversion, cap: 5", r"plan:2:.*cap: does not apply to a conversion"),
        ("sum, event: purchase", "ratio, numerator: {kind: avg, event: a}, denominator: b", r"choose from: conv"),
        ("sum, event: purchase", "oec, parts: {revenue: 1}", r"a part must be a conversion, count or sum"),
        ("alpha: 0.05", "invariants: [revenue]", r"plan:7:18: .*is a guardrail too"),
        ("metrics:", "defaults: {guardrails: {revenu: {}}}\nmetrics:", r"^plan:1:25: defaults.*'revenue'\?$"),
        ("metrics:", "exclude: {rate: 600}\nmetrics:", r"plan:1:11: .*such as 600/1m"),
        ("metrics:", "receivers: {a: {kind: webhook, url: 'http://127.0.0.1/'}}\nmetrics:", r"plan:1:13: .*secret_env"),
        (PLAN, "", r"plan: a plan is a mapping"),
        (PLAN, "a: &a [*a]", r"past the limits"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_refused_with_its_place_and_the_fix(right, wrong, message):
    with pytest.raises(PlanError, match=message):
        parse_plan(PLAN.replace(right, wrong))


def test_every_mistake_is_listed_and_no_secret_is_repeated():
    receivers = """receivers:
  a: {kind: webhook, url: hooks/T0P-SECRET, secret_env: A}
  b: {kind: webhook, url: 'http://127.0.0.1/', secret_env: whsec_T0P-SECRET}
  c: {kind: webhook, url: 'http://127.0.0.1/', secret_file: whsec_T0P-SECRET}
"""
    with pytest.raises(PlanError) as refusal:
        parse_plan(PLAN.replace("5%}", "five}") + receivers)
    assert [line.split(":")[1] for line in str(refusal.value).splitlines()] == ["9", "16", "17", "18"]
    assert "T0P-SECRET" not in str(refusal.value)


def test_an_experiment_can_follow_few_of_many_metrics():
    many = PLAN.replace(
        "metrics:\n", "metrics:\n" + "".join(f"  m{n}: {{kind: count, event: m{n}}}\n" for n in range(70))
    )
    with pytest.raises(PlanError, match="limit is 64"):
        parse_plan(many)
    narrowed = parse_plan(many + "    metrics: [m3]\n")
    assert narrowed.metrics_of(narrowed.experiments["new-checkout"]) == ["conversion", "revenue", "m3"]


def test_the_manual_has_valid_examples_and_every_key():
    manual = (Path(__file__).parents[1] / "docs" / "plan.md").read_text()
    examples = re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)
    kinds = {metric.kind for each in examples for metric in parse_plan(each).metrics.values()}
    assert kinds == {"conversion", "count", "sum", "ratio", "quantile", "oec"}
    keys = {key for model in (Plan, Metric, Experiment, Guardrail, Stage, Receiver) for key in model.model_fields}
    assert {key for key in keys if f"`{key}`" not in manual} == set()


def test_a_plan_nested_too_deep_for_the_parser_is_refused():
    with pytest.raises(PlanError, match="maximum nesting depth"):
        parse_plan("experiments:\n" + "- " * 1_000_000)
