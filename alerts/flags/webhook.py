"""A flag behind a team's own endpoint, which takes signed commands and may report the flag's state."""

import uuid
from datetime import UTC, datetime
from typing import Annotated

import aiohttp
import msgspec

from alerts.flags.api import ask
from alerts.flags.switch import Change, Finding
from alerts.flags.target import Target
from alerts.outbox import DeliveryFailed
from alerts.webhook import signed
from monitor.flags import FlagState, Rollout, Split

_FINAL = {410, 422}


class _Report(msgspec.Struct):
    on: bool
    split: dict[str, Annotated[float, msgspec.Meta(ge=0, le=100)]] | None = None


class WebhookSwitch:
    read_gap = 0.5

    def __init__(self, target: Target, secret: bytes, session: aiohttp.ClientSession) -> None:
        self._target, self._secret, self._session = target, secret, session

    async def read(self) -> FlagState | None:
        body = await self._send("read", f"msg_{uuid.uuid4().hex}", {})
        try:
            document = msgspec.json.decode(body)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return None
        if not isinstance(document, dict) or not document.keys() & {"on", "split"}:
            return None
        try:
            report = msgspec.convert(document, _Report)
        except msgspec.ValidationError:
            raise self._target.wrong("is reported wrongly: `on` is true or false, and `split` has percents") from None
        return self._target.state(report.on, lambda: self._rollout(report))

    async def set_split(self, split: Split, change: Change) -> None:
        by_variant = {self._target.flag.variant_of(arm): percent for arm, percent in split.items() if percent}
        await self._command("set_split", change, split=by_variant)

    async def switch_off(self, change: Change) -> None:
        await self._command("switch_off", change)

    async def switch_on(self, change: Change) -> None:
        await self._command("switch_on", change)

    async def probe(self) -> list[Finding]:
        reports = await self.read() is not None
        return [
            Finding(True, "the webhook accepts a signed read" + ", and reports the flag's state" * reports),
            Finding(False, "that the webhook carries out commands: none was sent"),
        ]

    def _rollout(self, report: _Report) -> Rollout:
        if not report.split:
            raise self._target.wrong("is reported as on, but with no `split`")
        arms = {self._target.flag.variant_of(arm): arm for arm in self._target.arms}
        served = {variant: percent for variant, percent in report.split.items() if percent}
        if served.keys() - arms.keys():
            raise self._target.unknown_variant()
        total = sum(served.values())
        return Rollout(total, {arms[variant]: percent / total for variant, percent in served.items()})

    async def _command(self, command: str, change: Change, **more: object) -> None:
        # One decision can lead to several commands, and the specification allows no dot in an id.
        await self._send(command, f"{change.id.replace('.', '_')}_{command}", {"reason": change.reason, **more})

    async def _send(self, command: str, identity: str, details: dict[str, object]) -> bytes:
        target = self._target
        given = target.service.model_dump(include={"project", "environment"}, exclude_unset=True)
        data = {"experiment": target.experiment, "key": target.key, **given, **details}
        body, headers = signed(self._secret, identity, f"flag.{command}", datetime.now(UTC), data)
        answer = await ask(self._session, "the flag's webhook", "POST", str(target.service.url), body, headers)
        if not answer.is_success:
            reason = f"the flag's webhook answered HTTP {answer.status}"
            raise DeliveryFailed(reason, answer.retry_after, is_final=answer.status in _FINAL)
        return answer.body
