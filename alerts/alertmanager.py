"""Prometheus Alertmanager: an alert for each incident, posted to every replica and renewed while it fires."""

import asyncio
import base64
import logging
import time
from datetime import UTC, datetime, timedelta
from typing import Any

import aiohttp
from pydantic import HttpUrl

from alerts.http import below, post
from alerts.incidents import Incident, Incidents
from alerts.outbox import DeliveryFailed
from alerts.pages import write_page
from monitor.decisions import Decision

log = logging.getLogger(__name__)

RESEND_SECONDS = 30.0
LIFETIME = timedelta(minutes=15)  # how long rampguard may be down before its alerts look resolved
_FINAL = {400, 422}
_LINK_ANNOTATIONS = {"Experiment": "experiment_url", "Runbook": "runbook_url"}


class Alertmanager:
    def __init__(
        self,
        name: str,
        incidents: Incidents,
        replicas: list[HttpUrl],
        credentials: bytes,
        deployment: str,
        session: aiohttp.ClientSession,
    ) -> None:
        self._name, self._incidents, self._deployment, self._session = name, incidents, deployment, session
        self._urls = [below(each, "api/v2/alerts") for each in replicas]
        self._headers = {"authorization": f"Basic {base64.b64encode(credentials).decode()}"} if credentials else {}
        self._resending: asyncio.Task[None] | None = None
        self._resend_at = 0.0

    async def send(self, decision: Decision) -> None:
        """Delivered once any replica has it; resending brings the others up to date."""
        failures = await self._post(self._incidents.touched_by(decision))
        if len(failures) == len(self._urls):
            raise min(failures.values(), key=lambda failure: failure.is_final)
        self._report(failures)

    def resend_if_due(self) -> None:
        """For the leader to call often. It does not wait for the answers."""
        if time.monotonic() >= self._resend_at and (self._resending is None or self._resending.done()):
            self._resend_at = time.monotonic() + RESEND_SECONDS
            self._resending = asyncio.create_task(self.resend())

    async def resend(self) -> None:
        """What fires, and what a replica that missed the end could still take to be firing."""
        since = datetime.now(UTC) - LIFETIME
        live = [each for each in self._incidents.all() if not each.end or datetime.fromisoformat(each.end.ts) > since]
        self._report(await self._post(live))

    async def _post(self, incidents: list[Incident]) -> dict[int, DeliveryFailed]:
        """The failures, by replica."""
        alerts, failures = [self._alert(each) for each in incidents], {}

        async def post_to(replica: int, url: str) -> None:
            try:
                await post(self._session, url, alerts, _FINAL, self._headers)
            except DeliveryFailed as failure:
                failures[replica] = failure

        if alerts:
            await asyncio.gather(*(post_to(*each) for each in enumerate(self._urls, 1)))
        return failures

    def _report(self, failures: dict[int, DeliveryFailed]) -> None:
        for replica, failure in failures.items():
            log.warning("alerts did not reach replica %d of %s (%s); will resend", replica, self._name, failure)

    def _alert(self, incident: Incident) -> dict[str, Any]:
        page = write_page(self._incidents.plan, incident)
        name = f"Rampguard{incident.first.action.title()}"
        identity = {"alertname": name, "severity": page.severity, "deployment": self._deployment, "incident": page.id}
        links = {_LINK_ANNOTATIONS[label]: url for label, url in page.links.items()}
        return {
            "labels": identity | page.facts,
            "annotations": {"summary": page.title, "description": "\n".join(page.lines), **links},
            "startsAt": page.began,
            "endsAt": page.ended or max(page.began, datetime.now(UTC)) + LIFETIME,
            "generatorURL": page.links.get("Experiment", ""),
        }
