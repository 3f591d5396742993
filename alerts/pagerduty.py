"""PagerDuty's Events API v2: an alert for each incident, triggered and then resolved."""

from typing import Any

import aiohttp

from alerts.http import post
from alerts.incidents import Incidents
from alerts.paced import PacedDestination
from alerts.pages import Page, clip

DEFAULT_URL = "https://events.pagerduty.com/v2/enqueue"
PAUSE_IF_LIMITED = 30.0
_FINAL = {400}
_LONGEST_SUMMARY = 1024
_LONGEST_LINE = 10_000  # keeps an event far below its 512 KB


class PagerDuty(PacedDestination):
    PAUSE = 0.5  # a key takes 120 events a minute

    def __init__(self, incidents: Incidents, url: str, key: str, source: str, session: aiohttp.ClientSession) -> None:
        super().__init__(incidents)
        self._url, self._key, self._source, self._session = url, key, source, session

    async def post(self, page: Page) -> None:
        event = {"routing_key": self._key, "dedup_key": page.id}
        event |= {"event_action": "resolve"} if page.ended else self._trigger(page)
        await post(self._session, self._url, event, _FINAL, pause_if_limited=PAUSE_IF_LIMITED)

    def _trigger(self, page: Page) -> dict[str, Any]:
        description = "\n".join(clip(line, _LONGEST_LINE) for line in page.lines)
        return {
            "event_action": "trigger",
            "payload": {
                "summary": clip(f"{page.title}. {page.lines[0]}", _LONGEST_SUMMARY),
                "source": self._source,
                "severity": page.severity,
                "timestamp": page.began.isoformat(timespec="milliseconds"),
                "class": page.facts["cause"],
                "custom_details": {"description": description, **page.facts},
            },
            "links": [{"href": url, "text": label} for label, url in page.links.items()],
        }
