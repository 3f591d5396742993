"""Grafana annotations: a mark when an incident begins, and a region once a hold has ended."""

from html import escape

import aiohttp
from pydantic import HttpUrl

from alerts.http import below, post
from alerts.incidents import Incidents
from alerts.paced import PacedDestination
from alerts.pages import Page, clip

_FINAL = {400}
_TAGGED = ("action", "experiment", "owner")
_LONGEST_TAG_VALUE = 100  # keeps the tags within the 500 bytes that they may have together


class Grafana(PacedDestination):
    def __init__(self, incidents: Incidents, url: HttpUrl, token: str, session: aiohttp.ClientSession) -> None:
        super().__init__(incidents)
        self._url, self._session = below(url, "api/annotations"), session
        self._headers = {"authorization": f"Bearer {token}"}

    async def post(self, page: Page) -> None:
        links = [f'<a href="{escape(url)}">{label}</a>' for label, url in page.links.items()]
        # Grafana drops what follows a tag's second colon.
        values = {key: page.facts[key].replace(":", "_") for key in _TAGGED if key in page.facts}
        annotation = {
            "time": round(1000 * page.began.timestamp()),
            "timeEnd": round(1000 * (page.ended or page.began).timestamp()),
            "tags": ["rampguard", *(f"{key}:{clip(value, _LONGEST_TAG_VALUE)}" for key, value in values.items())],
            "text": "<br>".join([f"<b>{escape(page.title)}</b>", *map(escape, page.lines), *links]),
        }
        await post(self._session, self._url, annotation, _FINAL, self._headers)
