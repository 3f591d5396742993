"""PagerDuty, Slack and Grafana, against the stand-ins on loopback."""

import json
import re

import pytest

from alerts import outbox
from alerts.outbox import DeliveryFailed
from alerts.pagerduty import PagerDuty
from alerts.slack import Slack
from devtools.receiver import KEY
from tests.courier import courier_of
from tests.helpers import EVEN
from tests.made_up import decision

HOLD, ABORT = decision("hold"), decision("abort", cause="guardrail")
RESUME = decision("resume", ts="2027-01-04T10:10:00Z")
KINDS = ["pagerduty", "slack", "grafana"]


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(outbox, "FIRST_RETRY", 0.01)


@pytest.fixture
def unpaced(monkeypatch, slack):
    monkeypatch.setattr(Slack, "PAUSE", 0)
    monkeypatch.setattr(PagerDuty, "PAUSE", 0)
    slack.least_gap = 0


@pytest.fixture
def servers(pagerduty, slack, grafana):
    return dict(zip(KINDS, (pagerduty, slack, grafana), strict=True))


@pytest.fixture
def courier(servers, receiver):
    def start(*kinds, experiments=("e",), owner="shop", earlier_decisions=()):
        entries = {kind: server.in_plan() for kind, server in servers.items()}
        entries["flags"] = f"{{kind: webhook, url: '{receiver.url}', secret_env: S}}"
        text = f"""
defaults: {{owner: {json.dumps(owner)}, link: 'https://ab.example/?e={{experiment}}&x=|', runbook: 'https://wiki.example/'}}
experiments: {{{", ".join(f"{json.dumps(name)}: {{ramp: [{EVEN}]}}" for name in experiments)}}}
receivers: {{{", ".join(f"{kind}: {entries[kind]}" for kind in kinds)}}}
"""
        secrets = {kind: server.secret.encode() for kind, server in servers.items()}
        return courier_of(text, secrets | {"flags": KEY}, earlier_decisions)

    return start


def headers(slack):
    return [message["blocks"][0]["text"]["text"] for message in slack.accepted]


async def test_a_hold_is_told_and_resolved_at_each_services_own_pace(courier, pagerduty, slack, grafana):
    async with courier(*KINDS) as leader:
        await leader.decide(HOLD)
        [trigger] = pagerduty.open.values()
        await leader.decide(RESUME)
    assert (trigger["payload"]["severity"], trigger["payload"]["source"]) == ("error", "shop-prod")
    assert "1,000 users" in trigger["payload"]["custom_details"]["description"]
    assert [link["text"] for link in trigger["links"]] == ["Experiment", "Runbook"]
    assert pagerduty.open == {}
    assert headers(slack) == ["Hold: e (srm, treatment)", "Resolved. Hold: e (srm, treatment)"]
    assert [each["timeEnd"] - each["time"] for each in grafana.accepted] == [0, 600_000]
    assert grafana.accepted[0]["tags"] == ["rampguard", "action:hold", "experiment:e", "owner:shop"]
    assert pagerduty.refusals == slack.refusals == grafana.refusals == []
    assert 60 / PagerDuty.PAUSE <= 120


async def test_after_a_restart_an_abort_pages_and_resolves_the_hold(unpaced, courier, pagerduty):
    async with courier("pagerduty") as leader:
        await leader.decide(HOLD)
    async with courier("pagerduty", earlier_decisions=[HOLD]) as successor:
        await successor.decide(ABORT)
    assert [(key, each["payload"]["severity"]) for key, each in pagerduty.open.items()] == [(ABORT.id, "critical")]


async def test_a_retried_hold_does_not_reopen_what_has_ended(unpaced, courier, pagerduty):
    async with courier("pagerduty", earlier_decisions=[HOLD, ABORT]) as successor:
        await successor.work(("pagerduty", ABORT))
        await successor.work(("pagerduty", HOLD))
    assert list(pagerduty.open) == [ABORT.id]


async def test_a_stale_feed_is_one_incident_for_300_experiments(unpaced, courier, servers, pagerduty, slack):
    names = [f"e{number}" for number in range(300)]
    async with courier(*KINDS, experiments=names) as leader:
        await leader.decide(*(decision("hold", name, name, "stale") for name in names))
        assert len(pagerduty.open) == 1
        await leader.decide(*(decision("resume", name, name, "stale") for name in names))
    assert [len(server.requests) for server in servers.values()] == [2, 2, 2]
    assert pagerduty.open == {}
    assert headers(slack)[0] == "Hold: stale data in 300 experiments"
    assert "e9 and 290 more" in json.dumps(slack.accepted[0])


async def test_names_stay_plain_text_and_fit_every_limit(unpaced, courier, servers, slack, grafana):
    name = "<!channel> *a:b* <img src=x> " + "&é" * 85
    reason = "browser <@U1> <http://evil.example|here> " + "<é" * 300_000
    async with courier(*KINDS, experiments=[name], owner=name) as leader:
        await leader.decide(decision("abort", experiment=name, variant=name, metric=name, reason=reason))
    assert [(len(server.accepted), server.refusals) for server in servers.values()] == [(1, [])] * 3

    [message], [annotation] = slack.accepted, grafana.accepted
    *prose, experiment, runbook = (block["text"] for block in message["blocks"])
    assert {(each["type"], each["emoji"]) for each in prose} == {("plain_text", False)}
    assert message["mrkdwn"] is False
    for text in (message["text"], *(each["text"] for each in prose)):
        assert not re.search(r"[<>]|&(?!amp;|lt;|gt;)", text)
    assert re.fullmatch(r"<https://ab\.example/\?e=[\w%]+&amp;x=%7C\|Experiment>", experiment["text"])
    assert runbook == {"type": "mrkdwn", "text": "<https://wiki.example/|Runbook>", "verbatim": True}
    assert set(re.findall(r"</?([^\s>]+)", annotation["text"])) == {"b", "br", "a"}
    assert [tag.count(":") for tag in annotation["tags"]] == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("kind", "final", "retried"),
    [
        ("pagerduty", [400], [403, 500, 503]),
        ("slack", [400, 403, 404, 410], [429, 500]),
        ("grafana", [400], [401, 500]),
    ],
)
async def test_each_service_has_its_own_final_statuses(unpaced, courier, servers, caplog, kind, final, retried):
    server = servers[kind]
    server.answers = [(status, {}) for status in final + retried]
    async with courier(kind) as leader:
        for number in range(len(final) + 1):
            await leader.decide(decision("abort", number))
    outcomes = {"refused": len(final), "failed": len(retried), "delivered": 1}
    assert leader.outbox.attempts == {(kind, outcome): count for outcome, count in outcomes.items()}
    assert f"did not reach {kind} (HTTP 400); giving up" in caplog.text
    assert server.secret not in caplog.text


async def test_a_limited_pagerduty_is_left_alone_for_30_seconds(courier, pagerduty):
    pagerduty.answers = [(429, {})]
    async with courier("pagerduty", earlier_decisions=[ABORT]) as leader:
        with pytest.raises(DeliveryFailed) as failed:
            await leader.outbox.destinations["pagerduty"].send(ABORT)
    assert (failed.value.retry_after, failed.value.is_final) == (30, False)


async def test_an_abort_goes_ahead_of_waiting_holds(unpaced, courier, slack):
    names = [f"e{number}" for number in range(20)]
    slack.answering.clear()
    async with courier("slack", experiments=["e", *names]) as leader:
        await leader.decide(*(decision("hold", name, name) for name in names), ABORT, until=lambda: slack.requests)
        slack.answering.set()
        await leader.work()
    assert [header.split(":")[0] for header in headers(slack)] == ["Hold", "Abort"] + ["Hold"] * 19


async def test_the_webhook_gets_an_abort_while_one_pager_hangs_and_another_is_limited(
    unpaced, courier, pagerduty, slack, receiver
):
    pagerduty.answering.clear()
    slack.answers = [(429, {"Retry-After": "600"})]
    async with courier("pagerduty", "slack", "flags") as leader:
        attempts = leader.outbox.attempts
        await leader.decide(HOLD, until=lambda: pagerduty.requests and attempts["slack", "failed"] and leader.done)
        await leader.decide(ABORT, until=lambda: ("flags", ABORT) in leader.done)
        assert [each["action"] for each in receiver.decisions()] == ["hold", "abort"]
        # PagerDuty's first request is still open, and Slack's Retry-After holds for every message.
        assert attempts == {("slack", "failed"): 1, ("flags", "delivered"): 2}
        assert (len(pagerduty.requests), len(slack.requests)) == (1, 1)
