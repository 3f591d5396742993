"""What the switches share that call a vendor's API: requests, their rate limit, and failures in plain words."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TypeVar
from urllib.parse import quote

import aiohttp
import msgspec

from alerts.flags.allowance import Allowance, Window
from alerts.flags.target import Target
from alerts.http import Answer, request
from alerts.outbox import DeliveryFailed

MAX_ANSWER_BYTES = 16 << 20
_WORTH_RETRYING = {408, 409, 425}

Document = TypeVar("Document")


class Part(msgspec.Struct, rename="camel"):
    """Of an answer. What it does not name is ignored."""


def path(*segments: object) -> str:
    return "/".join(quote(str(segment), safe="") for segment in segments)


def count_in(answer: Answer, header: str) -> float | None:
    text = answer.headers.get(header, "")
    return float(text) if text.isdecimal() else None


async def ask(
    session: aiohttp.ClientSession, who: str, method: str, url: str, message: object, headers: Mapping[str, str]
) -> Answer:
    try:
        return await request(session, method, url, message, headers, MAX_ANSWER_BYTES)
    except DeliveryFailed as failure:
        raise DeliveryFailed(f"{who} did not answer ({failure})") from None


class ApiSwitch(ABC):
    VENDOR: str
    DEFAULT_URL = ""
    PAUSE_IF_LIMITED = 10.0  # seconds, after a 429 that does not say

    def __init__(self, target: Target, token: str, session: aiohttp.ClientSession, allowance: Allowance) -> None:
        self._target, self._token, self._session, self._allowance = target, token, session, allowance
        self._environment = target.service.environment
        self._base = str(target.service.url or self.DEFAULT_URL).rstrip("/").removesuffix("/api")

    @abstractmethod
    def _headers(self, method: str) -> dict[str, str]: ...

    @abstractmethod
    def _explain(self, answer: Answer) -> str | None:
        """What a refusal means with this vendor, if that is known. No retry will help with it."""

    def _windows(self, answer: Answer) -> list[Window]:
        return []

    def _is_missing(self, answer: Answer) -> bool:
        return answer.status == 404

    async def _call(self, method: str, below_api: str, message: object = None) -> Answer:
        url = f"{self._base}/api/{below_api}"
        answer = await ask(self._session, self.VENDOR, method, url, message, self._headers(method))
        self._allowance.note(self._windows(answer))
        if not answer.is_success:
            raise self._failure(answer)
        return answer

    def _decode(self, body: bytes | str, kind: type[Document]) -> Document:
        try:
            return msgspec.json.decode(body, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise DeliveryFailed(f"the answer is not that of {self.VENDOR}'s API; check the service's `url`") from None

    def _failure(self, answer: Answer) -> DeliveryFailed:
        status = answer.status
        if status == 429:
            resets = [window.seconds_left for window in self._windows(answer) if not window.remaining]
            pause = max([answer.retry_after, *resets, 0]) or self.PAUSE_IF_LIMITED
            self._allowance.rest(pause)
            return DeliveryFailed(f"{self.VENDOR}'s rate limit is used up", pause)
        if status >= 500 or status in _WORTH_RETRYING:
            return DeliveryFailed(f"{self.VENDOR} answered HTTP {status}", answer.retry_after)
        if self._is_missing(answer):
            return self._missing()
        if status == 401:
            return DeliveryFailed(f"{self.VENDOR} does not accept the token; it may have expired", is_final=True)
        hint = "; check the service's `url`" if status < 400 else ""
        reason = self._explain(answer) or f"{self.VENDOR} refused the request with HTTP {status}{hint}"
        return DeliveryFailed(reason, is_final=True)

    def _missing(self) -> DeliveryFailed:
        where = f"{self.VENDOR}'s environment {self._environment!r}"
        return self._target.wrong(f"is not in {where}, or is archived; check its `key` and the service's settings")
