"""The one HTTP request that every receiver and switch makes, and what its answer means."""

from collections.abc import Container, Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import NamedTuple

import aiohttp
import msgspec
from pydantic import HttpUrl

from alerts.outbox import DeliveryFailed

TIMEOUT = aiohttp.ClientTimeout(total=15, sock_connect=3)


def below(base: HttpUrl, path: str) -> str:
    """The URL of an API on a server that may have a path prefix."""
    return f"{str(base).rstrip('/')}/{path}"


class Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    @property
    def retry_after(self) -> float:
        return _seconds_to_wait(self.headers.get("retry-after", ""))


async def request(
    session: aiohttp.ClientSession,
    method: str,
    url: str,
    message: object = None,
    headers: Mapping[str, str] | None = None,
    most_bytes: int = 0,
) -> Answer:
    """Send JSON, and read the answer's body up to `most_bytes`. Raises DeliveryFailed if there is no answer."""
    sent = None if message is None else msgspec.json.encode(message)
    headers = {"content-type": "application/json", **(headers or {})}
    body = bytearray()
    try:
        async with session.request(
            method, url, data=sent, headers=headers, allow_redirects=False, timeout=TIMEOUT
        ) as response:
            while len(body) < most_bytes and (more := await response.content.read(most_bytes - len(body))):
                body += more
            return Answer(response.status, response.headers, bytes(body))
    except (aiohttp.ClientError, OSError, UnicodeError) as error:
        # Only the kind of error: its text can hold the URL, which can be a secret.
        raise DeliveryFailed(type(error).__name__) from None


async def post(
    session: aiohttp.ClientSession,
    url: str,
    message: object,
    final_statuses: Container[int],
    headers: Mapping[str, str] | None = None,
    pause_if_limited: float = 0,
) -> None:
    """Post JSON, or raise DeliveryFailed. `pause_if_limited` is for a 429 without Retry-After."""
    answer = await request(session, "POST", url, message, headers)
    if not answer.is_success:
        pause = answer.retry_after or pause_if_limited * (answer.status == HTTPStatus.TOO_MANY_REQUESTS)
        raise DeliveryFailed(f"HTTP {answer.status}", pause, is_final=answer.status in final_statuses)


def _seconds_to_wait(retry_after: str) -> float:
    try:
        if retry_after.isdigit():
            return float(retry_after)
        return (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds()
    except (ValueError, TypeError, OverflowError):
        return 0
