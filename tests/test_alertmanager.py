"""Pages through a real Alertmanager."""

import asyncio
import base64
import json
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from alerts import alertmanager as client
from devtools.deployment import eventually, fetch
from devtools.receiver import Recorder
from devtools.servers import free_port, start_alertmanager, temporary
from tests.courier import courier_of
from tests.helpers import EVEN, METRICS_YAML, messages, plan, visitors
from tests.made_up import decision


@pytest.fixture
def on_call():
    with closing(Recorder()) as recorder:
        yield recorder


@pytest.fixture
def alertmanager(on_call):
    """Starts one that knows nothing, on a given port or any."""
    return partial(temporary, partial(start_alertmanager, notify=on_call.url))


def firing(server):
    alerts = json.loads(fetch(f"{server.address}/api/v2/alerts"))
    return sorted(alerts, key=lambda alert: alert["labels"]["alertname"])


def names(server):
    return [alert["labels"]["alertname"] for alert in firing(server)]


def notified(on_call):
    return [(each["commonLabels"]["alertname"], each["status"]) for each in on_call.bodies()]


def now():
    return datetime.now(UTC).isoformat()


def with_pager(addresses, text=None):
    return (text or plan()) + f"receivers: {{pager: {{kind: alertmanager, replicas: {addresses}}}}}"


async def test_every_replica_receives_keeps_and_resolves_a_page(alertmanager, on_call, caplog):
    name, late_port = 'größe {a="b"} <i>', free_port()
    text = f"experiments: {{'{name}': {{ramp: [{EVEN}], owner: shop, runbook: 'https://wiki.example/'}}}}\n"
    with alertmanager() as first:
        async with courier_of(with_pager([first.address, f"http://127.0.0.1:{late_port}"], text), {}) as leader:
            await leader.decide(decision("hold", experiment=name, ts=now()))
            assert "did not reach replica 2 of pager" in caplog.text
            [alert] = firing(first)
            assert alert["labels"] == {
                "alertname": "RampguardHold",
                "severity": "error",
                "deployment": "shop-prod",
                "incident": "dec_hold0",
                "action": "hold",
                "cause": "srm",
                "experiment": name,
                "owner": "shop",
                "variant": "treatment",
            }
            assert alert["annotations"]["runbook_url"] == "https://wiki.example/"
            await asyncio.to_thread(eventually, lambda: notified(on_call))

            with alertmanager(late_port) as second:
                await leader.outbox.destinations["pager"].resend()
                [kept], [caught_up] = firing(first), firing(second)
                assert kept["fingerprint"] == caught_up["fingerprint"] == alert["fingerprint"]
                assert (kept["startsAt"], kept["endsAt"] > alert["endsAt"]) == (alert["startsAt"], True)

                await leader.decide(decision("abort", experiment=name, ts=now()))
                await leader.outbox.destinations["pager"].resend()
                assert names(first) == names(second) == ["RampguardAbort"]
                await asyncio.to_thread(eventually, lambda: ("RampguardHold", "resolved") in notified(on_call))


async def test_what_is_resent_and_when(on_call, monkeypatch):
    monkeypatch.setattr(client, "RESEND_SECONDS", 600)
    long_ago = (datetime.now(UTC) - timedelta(days=30)).isoformat()
    earlier = [decision(action, ts=long_ago) for action in ("hold", "resume")]
    earlier += [decision("hold", 1, ts=long_ago), decision("resume", 1, ts=now()), decision("abort", ts=long_ago)]
    async with courier_of(with_pager([on_call.origin]), {"pager": b"me:hunter2"}, earlier) as leader:
        for _ in range(3):
            leader.outbox.destinations["pager"].resend_if_due()
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
    [alerts], [(_, headers, _)] = on_call.bodies(), on_call.requests
    is_firing = {
        each["labels"]["incident"]: datetime.fromisoformat(each["endsAt"]) > datetime.now(UTC) for each in alerts
    }
    assert is_firing == {"dec_hold1": False, "dec_abort0": True}
    assert headers["authorization"] == "Basic " + base64.b64encode(b"me:hunter2").decode()


async def test_a_page_is_given_up_only_if_every_replica_refuses_it(on_call, receiver):
    on_call.answers, receiver.answers = [(400, {}), (400, {})], [(500, {}), (400, {})]
    async with courier_of(with_pager([on_call.origin, receiver.origin]), {}) as leader:
        await leader.decide(decision("abort"))
    assert leader.outbox.attempts == {("pager", "failed"): 1, ("pager", "refused"): 1}


def test_serve_keeps_its_pages_across_a_kill(deployment, alertmanager, on_call, receiver, pagerduty, slack):
    port, topic = free_port(), deployment.add_topic("events", 1)
    text = f"""{METRICS_YAML}
stale_after: 3s
defaults: {{guardrails: {{conversion: {{}}}}, link: 'https://ab.example/{{experiment}}'}}
experiments: {{e: {{ramp: [{EVEN}]}}, idle: {{ramp: [{EVEN}]}}, unused: {{ramp: [{EVEN}]}}}}
{receiver.in_plan()}
  pager: {{kind: alertmanager, url: 'http://127.0.0.1:{port}'}}
  limited: {slack.in_plan()}
  duty: {pagerduty.in_plan()}
"""
    deployment.environment |= {"PAGERDUTY_KEY": pagerduty.secret, "SLACK_URL": slack.secret}
    deployment.topics.append(f"{deployment.name}-missing")  # the data is stale until this exists
    slack.answers = [(429, {"Retry-After": "600"})]
    events = visitors(3000, {"control": 0.3, "treatment": 0.1}, seed=1, start=time.time() - 400)
    deployment.produce(messages(events, topic, topic))

    with alertmanager(port) as server:
        first = deployment.serve(text)
        eventually(lambda: names(server) == ["RampguardAbort", "RampguardHold"], explain=first.log)
        abort, hold = firing(server)
        # Stored as delivered, so only resending can bring the pages back.
        eventually(lambda: 'rampguard_undelivered_decisions{receiver="pager"} 0.0' in first.get("/metrics"))
        eventually(lambda: len(pagerduty.open) == 2 and receiver.decisions("abort"), explain=first.log)
        scraped = first.get("/metrics")
        first.kill()
    details = receiver.decisions("abort")[0]["details"]
    assert f"{details['lift']:+.1%} (interval {details['interval'][0]:+.1%} to" in abort["annotations"]["description"]
    assert "to the webhook flags" in abort["annotations"]["description"]
    assert abort["generatorURL"] == "https://ab.example/e"
    assert not slack.accepted

    with alertmanager(port) as server:
        second = deployment.serve(text)
        kept = eventually(lambda: firing(server), explain=second.log)
        assert [(x["labels"], x["startsAt"]) for x in kept] == [(x["labels"], x["startsAt"]) for x in (abort, hold)]
        deployment.add_topic("missing", 1)
        eventually(lambda: ("RampguardHold", "resolved") in notified(on_call), explain=second.log)
        assert names(server) == ["RampguardAbort"]
    eventually(lambda: list(pagerduty.open) == [abort["labels"]["incident"]], explain=second.log)
    eventually(lambda: any(each["text"].startswith("Abort: e") for each in slack.accepted), explain=second.log)
    assert second.stop() == 0
    for unwanted in (pagerduty.secret, slack.path, "Traceback"):
        assert unwanted not in first.log() + second.log() + scraped
