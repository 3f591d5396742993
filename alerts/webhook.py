"""Signed webhooks, as the Standard Webhooks specification gives them."""

from datetime import UTC, datetime

import aiohttp
import msgspec
from standardwebhooks import Webhook as Signer

from alerts.http import post
from monitor.decisions import Decision

_FINAL = {410}


def signed(
    secret: bytes, identity: str, kind: str, timestamp: object, data: object
) -> tuple[msgspec.Raw, dict[str, str]]:
    """A message's body and headers."""
    body, now = msgspec.json.encode({"type": kind, "timestamp": timestamp, "data": data}), datetime.now(UTC)
    return msgspec.Raw(body), {
        "webhook-id": identity,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Signer(secret).sign(identity, now, body.decode()),
    }


class Webhook:
    def __init__(self, url: str, secret: bytes, session: aiohttp.ClientSession) -> None:
        self._url, self._secret, self._session = url, secret, session

    async def send(self, decision: Decision) -> None:
        body, headers = signed(self._secret, decision.id, f"experiment.{decision.action}", decision.ts, decision)
        await post(self._session, self._url, body, _FINAL, headers)
