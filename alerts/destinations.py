"""Make the destination that each of a plan's receivers stands for."""

from collections.abc import Mapping, Sequence

import aiohttp

from alerts.alertmanager import Alertmanager
from alerts.grafana import Grafana
from alerts.incidents import Incidents
from alerts.outbox import Destination
from alerts.pagerduty import DEFAULT_URL, PagerDuty
from alerts.slack import Slack
from alerts.webhook import Webhook
from monitor.decisions import Decision
from monitor.plan import Plan


def open_session() -> aiohttp.ClientSession:
    # Unlimited, so that deliveries that hang cannot keep an abort waiting for a connection.
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar())


def destinations_of(
    plan: Plan, secrets: Mapping[str, bytes], log: Sequence[Decision], deployment: str, session: aiohttp.ClientSession
) -> dict[str, Destination]:
    """`log` is every stored decision, and grows."""

    def destination(name: str) -> Destination:
        receiver, secret = plan.receivers[name], secrets[name]
        incidents = Incidents(plan, receiver, log)
        match receiver.kind:
            case "webhook":
                return Webhook(str(receiver.url), secret, session)
            case "alertmanager":
                return Alertmanager(name, incidents, receiver.urls, secret, deployment, session)
            case "pagerduty":
                return PagerDuty(incidents, str(receiver.url or DEFAULT_URL), secret.decode(), deployment, session)
            case "slack":
                return Slack(incidents, secret.decode(), session)
            case "grafana":
                return Grafana(incidents, receiver.urls[0], secret.decode(), session)

    return {name: destination(name) for name in plan.receivers}
