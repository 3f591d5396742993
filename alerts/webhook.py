"""Signed webhooks, as the Standard Webhooks specification gives them."""

import base64
import binascii
import os
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from pathlib import Path

import aiohttp
import msgspec
from standardwebhooks import Webhook as Signer

from alerts.outbox import DeliveryFailed
from monitor.decisions import Decision
from monitor.plan import Receiver

TIMEOUT = aiohttp.ClientTimeout(total=15, sock_connect=3)
MIN_SECRET_BYTES = 24
_GONE = 410
_HOW_TO_MAKE_ONE = 'make one with: echo "whsec_$(openssl rand -base64 32)"'


class SecretError(Exception):
    pass


def load_secret(name: str, receiver: Receiver, plan_folder: Path) -> bytes:
    place = receiver.secret_env or str(plan_folder / str(receiver.secret_file))
    try:
        text = os.environ[place].encode() if receiver.secret_env else Path(place).read_bytes()
    except (KeyError, OSError):
        missing = "is not set" if receiver.secret_env else "cannot be read"
        raise SecretError(f"receiver {name}: its secret {place} {missing}; {_HOW_TO_MAKE_ONE}") from None
    encoded = text.strip().removeprefix(b"whsec_").rstrip(b"=")
    try:
        secret = base64.b64decode(encoded + b"=" * (-len(encoded) % 4), validate=True)
    except binascii.Error:
        secret = b""
    if len(secret) < MIN_SECRET_BYTES:
        form = f"whsec_ and at least {MIN_SECRET_BYTES} bytes in base64"
        raise SecretError(f"receiver {name}: {place} must hold {form}; {_HOW_TO_MAKE_ONE}")
    return secret


class Webhook:
    def __init__(self, url: str, secret: bytes, session: aiohttp.ClientSession) -> None:
        self._url, self._signer, self._session = url, Signer(secret), session

    async def send(self, decision: Decision) -> None:
        body = msgspec.json.encode(
            {"type": f"experiment.{decision.action}", "timestamp": decision.ts, "data": decision}
        )
        now = datetime.now(UTC)
        headers = {
            "content-type": "application/json",
            "webhook-id": decision.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(decision.id, now, body.decode()),
        }
        try:
            request = self._session.post(self._url, data=body, headers=headers, allow_redirects=False, timeout=TIMEOUT)
            async with request as response:
                status, retry_after = response.status, response.headers.get("retry-after", "")
        except (aiohttp.ClientError, OSError, UnicodeError) as error:
            # Only the kind of error: its text can hold the URL, which can be a secret.
            raise DeliveryFailed(type(error).__name__) from None
        if not 200 <= status < 300:
            raise DeliveryFailed(f"HTTP {status}", _seconds_to_wait(retry_after), is_final=status == _GONE)


def _seconds_to_wait(retry_after: str) -> float:
    try:
        if retry_after.isdigit():
            return float(retry_after)
        return (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds()
    except (ValueError, TypeError, OverflowError):
        return 0
