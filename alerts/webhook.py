"""Signed webhooks, as the Standard Webhooks specification gives them."""

from datetime import UTC, datetime

import aiohttp
import msgspec
from standardwebhooks import Webhook as Signer

from alerts.http import post
from monitor.decisions import Decision

_FINAL = {410}


class Webhook:
    def __init__(self, url: str, secret: bytes, session: aiohttp.ClientSession) -> None:
        self._url, self._signer, self._session = url, Signer(secret), session

    async def send(self, decision: Decision) -> None:
        body = msgspec.json.encode(
            {"type": f"experiment.{decision.action}", "timestamp": decision.ts, "data": decision}
        )
        now = datetime.now(UTC)
        headers = {
            "webhook-id": decision.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(decision.id, now, body.decode()),
        }
        await post(self._session, self._url, msgspec.Raw(body), _FINAL, headers)
