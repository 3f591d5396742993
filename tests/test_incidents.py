"""Routing, the incidents that decisions add up to, and what their pages say."""

import re
from pathlib import Path

import pytest

from alerts.incidents import Incidents
from alerts.pages import write_page
from alerts.secrets import SecretError, load_secret
from monitor.levels import MIN_UNITS
from monitor.plan_file import PlanError, parse_plan
from rampguard.check import caveats
from tests.helpers import EVEN, judged, plan, visitors
from tests.made_up import decision

URL = "url: 'http://127.0.0.1/'"
PAGER = f"kind: alertmanager, {URL}"
LATER = "2027-01-04T11:00:00Z"


def shop(receiver=PAGER, others=""):
    return parse_plan(f"""
defaults: {{owner: shop, link: 'https://ab.example/{{experiment}}?q={{experiment}}', runbook: 'https://wiki.example/ab'}}
experiments:
  e: {{ramp: [{EVEN}], runbook: 'https://wiki.example/e'}}
  a/b c: {{ramp: [{EVEN}], owner: search}}
receivers: {{it: {{{receiver}}}, {others}}}
""")


def pages(*decisions, plan=None):
    plan = plan or shop()
    return [write_page(plan, each) for each in Incidents(plan, plan.receivers["it"], decisions).all()]


@pytest.mark.parametrize(
    ("receiver", "told"),
    [
        (PAGER, "hold abort"),
        (f"kind: pagerduty, {URL}, secret_env: S", "hold abort"),
        (f"{PAGER}, severities: [critical, warning]", "warn abort"),
        (f"{PAGER}, owners: [shop]", "hold abort"),
        (f"{PAGER}, owners: [search]", ""),
        ("kind: slack, secret_env: S", "warn advance hold complete abort"),
        (f"kind: grafana, {URL}, secret_env: S, severities: [info]", "advance complete"),
    ],
)
def test_decisions_are_routed_by_severity_and_owner(receiver, told):
    everything = map(decision, ["warn", "advance", "hold", "resume", "complete", "abort"])
    assert [page.facts["action"] for page in pages(*everything, plan=shop(receiver))] == told.split()


@pytest.mark.parametrize(
    ("later", "ends"),
    [
        (decision("resume", variant=None), True),
        (decision("abort", cause="guardrail"), True),
        (decision("complete", cause="schedule"), True),
        (decision("advance", cause="schedule"), False),
        (decision("resume", cause="contamination"), False),
        (decision("abort", experiment="a/b c"), False),
    ],
)
def test_what_ends_a_hold(later, ends):
    assert bool(pages(decision("hold"), later, plan=shop(f"{PAGER}, severities: [error]"))[0].ended) == ends


def test_an_abort_never_ends_and_a_paged_warning_ends_with_its_stage():
    decisions = [decision("warn"), decision("advance"), decision("warn", 1)]
    warned = shop(f"{PAGER}, severities: [warning]")
    assert [bool(page.ended) for page in pages(*decisions, plan=warned)] == [True, False]
    later = [decision("abort", 1, variant="other"), decision("resume"), decision("complete")]
    assert [page.ended for page in pages(decision("abort"), *later)] == [None, None]


def test_stale_data_is_one_incident_until_its_last_experiment_leaves_it():
    holds = [decision("hold", number, name, "stale") for number, name in enumerate(["e", "a/b c"])]
    resume = decision("resume", cause="stale")
    [page] = pages(*holds, resume)
    assert (page.title, page.ended) == ("Hold: stale data in 2 experiments", None)
    assert (page.facts, page.links) == ({"action": "hold", "cause": "stale"}, {"Runbook": "https://wiki.example/ab"})
    again = decision("hold", 2, cause="stale", ts=LATER)
    over, _, second = pages(*holds, resume, decision("abort", experiment="a/b c"), again)
    assert (over.id, bool(over.ended), second.ended) == (page.id, True, None)
    assert second.id != page.id


def test_a_silent_event_is_one_incident_over_experiments_and_metrics():
    places = [("e", "conversion", "purchase"), ("e", "revenue", "purchase"), ("a/b c", "orders", "purchase")]
    holds = [
        decision("hold", number, name, "silent", metric=metric, variant=None, details={"event": event})
        for number, (name, metric, event) in enumerate([*places, ("e", "errors", "error")])
    ]
    resumes = [decision("resume", 0, name, "silent", metric=metric, variant=None) for name, metric, _ in places]
    purchases, errors = pages(*holds, *resumes[::2])
    assert (purchases.title, purchases.ended) == ("Hold: no purchase events in 2 experiments", None)
    assert (errors.title, errors.id != purchases.id) == ("Hold: no error events in e", True)
    assert "Exposed: 2,000 users, counted once in each experiment." in purchases.lines
    assert [bool(page.ended) for page in pages(*holds, *resumes)] == [True, False]


def test_an_experiment_that_left_the_plan_neither_renames_nor_prolongs_a_stale_incident():
    removed, kept = decision("hold", 0, "a/b c", "stale"), decision("hold", 1, "e", "stale")
    [before] = pages(removed, kept)
    [after] = pages(
        removed, kept, decision("resume", cause="stale"), plan=parse_plan(plan() + f"receivers: {{it: {{{PAGER}}}}}")
    )
    assert (after.id, bool(after.ended)) == (before.id, True)


def test_a_page_says_what_happened_how_much_to_whom_and_what_was_done():
    hook = f"kind: webhook, {URL}, secret_env: S"
    hooks = f"flags: {{{hook}, actions: [abort]}}, theirs: {{{hook}, owners: [shop]}}"
    details = {"lift": -0.315, "interval": [-0.5, -0.1]}
    abort = decision("abort", 0, "a/b c", "guardrail", metric="conversion", details=details, reason="One\nline.")
    page, hold = pages(abort, decision("hold", 0, "a/b c", metric="errors"), plan=shop(others=hooks))
    assert (page.title, page.severity) == ("Abort: a/b c (guardrail, conversion, treatment)", "critical")
    assert page.lines == [
        "One line.",
        "Effect on conversion over stage 0: -31.5% (interval -50.0% to -10.0%).",
        "Exposed in stage 0: 1,000 users (600 in control, 400 in treatment).",
        "rampguard sent this decision to the webhook flags.",
        "The plan gives this experiment no flag to switch, so check that the treatment is off.",
    ]
    assert page.links == {
        "Experiment": "https://ab.example/a%2Fb%20c?q=a%2Fb%20c",
        "Runbook": "https://wiki.example/ab",
    }
    assert hold.lines[1] == "Effect on errors over stage 0: unknown (no interval)."
    assert hold.lines[-1] == "The ramp waits. No flag was changed."


def test_a_decision_about_a_metric_has_the_lift_and_interval_of_its_moment():
    events = visitors(6000, {"control": 0.3, "treatment": 0.15}, seed=2)
    [abort] = judged(plan(), events)["decisions"]
    details = abort["details"]
    assert details["lift"] == pytest.approx(details["treated"] / details["control"] - 1, abs=0.02)
    assert details["interval"][0] < min(details["lift"], -0.5) <= max(details["lift"], -0.5) < details["interval"][1]
    assert sum(abort["units"].values()) < 3000


def test_an_abort_on_a_handful_of_units_has_a_lift_and_no_interval():
    [abort] = judged(plan(), visitors(6000, {"control": 0.3, "treatment": 0.15}, seed=1))["decisions"]
    assert abort["units"]["treatment"] < MIN_UNITS
    assert abort["details"]["lift"] < 0
    assert abort["details"]["interval"] is None


@pytest.mark.parametrize(
    ("receiver", "notes"),
    [
        (PAGER, []),
        (f"{PAGER}, owners: [shop]", ["aborts of a/b c would page nobody"]),
        ("kind: slack, secret_env: S", ["aborts of e, a/b c would page nobody"]),
        (f"{PAGER}, severities: [error]", ["no receiver takes aborts, so they would page nobody"]),
        (
            f"{PAGER}, owners: [shop, serch]",
            ["aborts of a/b c would", "receiver it lists owners that no experiment has"],
        ),
    ],
)
def test_check_says_whose_aborts_would_page_nobody(receiver, notes):
    found = [note for note in caveats(shop(receiver)) if "guardrails" not in note]
    assert [each[: len(start)] for each, start in zip(found, notes, strict=True)] == notes


@pytest.mark.parametrize(
    ("receiver", "message"),
    [
        ("kind: pagerduty", "where the integration key is"),
        ("kind: pagerdty, secret_env: S", "did you mean 'pagerduty'"),
        ("kind: grafana, secret_env: S", "url: is required"),
        ("kind: slack, url: 'http://127.0.0.1/hunter2', secret_env: S", "a Slack URL is a secret"),
        ("kind: slack, secret_env: 'http://127.0.0.1/hunter2'", "not the secret itself"),
        (f"kind: slack, secret_env: {'hunter2' * 30}", "at most 200 characters"),
        ("kind: alertmanager, replicas: ['http://me:hunter2@127.0.0.1/']", "credentials in a URL"),
        ("kind: alertmanager, replicas: [hunter2]", r"replicas\[0\]: must be a valid URL"),
        (f"{PAGER}, replicas: ['http://127.0.0.1/']", "takes the place of `url`"),
        ("kind: grafana, replicas: ['http://127.0.0.1/'], secret_env: S", "for alertmanager only"),
        (f"{PAGER}, actions: [hold]", "for webhooks only"),
        (f"{PAGER}, severities: [info]", "nothing would resolve"),
        (f"{PAGER}, severities: [critcal]", "did you mean 'critical'"),
    ],
)
def test_a_receiver_that_cannot_work_is_refused_without_repeating_a_secret(receiver, message):
    with pytest.raises(PlanError, match=message) as refusal:
        shop(receiver)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("kind", [PAGER, f"kind: pagerduty, {URL}", "kind: slack", f"kind: grafana, {URL}"])
@pytest.mark.parametrize("place", ["secret_env: hunter2", "secret_file: hunter2", "secret_file: malformed"])
def test_a_missing_or_malformed_secret_is_refused_and_not_repeated(tmp_path, kind, place):
    (tmp_path / "malformed").write_text("hunter2\nhunter2")
    with pytest.raises(SecretError, match=r"receiver it: .* must hold") as refusal:
        load_secret("it", shop(f"{kind}, {place}").receivers["it"], tmp_path)
    assert "hunter2" not in str(refusal.value)


def test_the_manuals_example_has_every_kind_and_pages_for_every_abort():
    manual = (Path(__file__).parents[1] / "docs" / "paging.md").read_text()
    [example] = map(parse_plan, re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL))
    assert len({receiver.kind for receiver in example.receivers.values()}) == 5
    assert list(caveats(example)) == []
