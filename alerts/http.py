"""The one HTTP request that every receiver makes, and what its answer means."""

from collections.abc import Container, Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus

import aiohttp
import msgspec
from pydantic import HttpUrl

from alerts.outbox import DeliveryFailed

TIMEOUT = aiohttp.ClientTimeout(total=15, sock_connect=3)


def below(base: HttpUrl, path: str) -> str:
    """The URL of an API on a server that may have a path prefix."""
    return f"{str(base).rstrip('/')}/{path}"


async def post(
    session: aiohttp.ClientSession,
    url: str,
    message: object,
    final_statuses: Container[int],
    headers: Mapping[str, str] | None = None,
    pause_if_limited: float = 0,
) -> None:
    """Post JSON, or raise DeliveryFailed. `pause_if_limited` is for a 429 without Retry-After."""
    body, headers = msgspec.json.encode(message), {"content-type": "application/json", **(headers or {})}
    try:
        async with session.post(url, data=body, headers=headers, allow_redirects=False, timeout=TIMEOUT) as response:
            status, pause = response.status, _seconds_to_wait(response.headers.get("retry-after", ""))
    except (aiohttp.ClientError, OSError, UnicodeError) as error:
        # Only the kind of error: its text can hold the URL, which can be a secret.
        raise DeliveryFailed(type(error).__name__) from None
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        pause = pause or pause_if_limited
    if not 200 <= status < 300:
        raise DeliveryFailed(f"HTTP {status}", pause, is_final=status in final_statuses)


def _seconds_to_wait(retry_after: str) -> float:
    try:
        if retry_after.isdigit():
            return float(retry_after)
        return (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds()
    except (ValueError, TypeError, OverflowError):
        return 0
