"""Slack's incoming webhooks: a message when an incident begins, and another when a hold ends."""

import html
import re

import aiohttp

from alerts.http import post
from alerts.incidents import Incidents
from alerts.paced import PacedDestination
from alerts.pages import Page, clip

_FINAL = {400, 403, 404, 410}
_LONGEST_HEADER, _LONGEST_SECTION = 150, 3000
_CUT_ENTITY = re.compile(r"&[a-z]*(?=\.\.\.$)")


class Slack(PacedDestination):
    PAUSE = 1.0

    def __init__(self, incidents: Incidents, url: str, session: aiohttp.ClientSession) -> None:
        super().__init__(incidents)
        self._url, self._session = url, session

    async def post(self, page: Page) -> None:
        links = [f"<{html.escape(url, quote=False)}|{label}>" for label, url in page.links.items()]
        sections = [_plain(line, _LONGEST_SECTION) for line in page.lines]
        sections += [{"type": "mrkdwn", "text": x, "verbatim": True} for x in links if len(x) <= _LONGEST_SECTION]
        blocks = [{"type": "header", "text": _plain(page.title, _LONGEST_HEADER)}]
        blocks += [{"type": "section", "text": each} for each in sections]
        # `text` is what a notification shows.
        message = {"text": _escaped(page.title, _LONGEST_SECTION), "mrkdwn": False, "blocks": blocks}
        await post(self._session, self._url, message, _FINAL)


def _plain(text: str, longest: int) -> dict[str, object]:
    return {"type": "plain_text", "text": _escaped(text, longest), "emoji": False}


def _escaped(text: str, longest: int) -> str:
    return _CUT_ENTITY.sub("", clip(html.escape(text, quote=False), longest))
