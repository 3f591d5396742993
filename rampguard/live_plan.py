"""The plan as it stands: its file, what commands have added, and the stages that the log has begun."""

import asyncio
import logging
from collections.abc import Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from alerts.secrets import SecretError, load_secret
from monitor.layout import Layout
from monitor.plan import Plan
from monitor.standing import Standing
from rampguard.inputs import UsageError, parse_source, read_source

log = logging.getLogger(__name__)

WATCH_INTERVAL = 1.0  # seconds


@dataclass(frozen=True)
class PlanFile:
    path: Path
    source: bytes
    plan: Plan
    receiver_secrets: dict[str, bytes]
    flag_secrets: dict[str, bytes]

    @staticmethod
    def read(path: Path) -> "PlanFile":
        """Raises UsageError."""
        return PlanFile.with_secrets(path, source := read_source(path), parse_source(source, path))

    @staticmethod
    def with_secrets(path: Path, source: bytes, plan: Plan) -> "PlanFile":
        try:
            secrets = [
                {name: load_secret(name, each, path.parent) for name, each in holders.items()}
                for holders in (plan.receivers, plan.flag_services)
            ]
        except SecretError as error:
            raise UsageError(str(error)) from None
        return PlanFile(path, source, plan, *secrets)


class LivePlan:
    """`plan` and `layout` follow `standings` as they are read, so neither is ever behind the log."""

    def __init__(self, file: PlanFile, standings: Mapping[str, Standing], log: Sized) -> None:
        """`standings` must change only as `log` grows."""
        self.file, self._standings, self._log = file, standings, log
        self._plan_at = self._layout_at = -1  # the log's length
        self.problem: str | None = None  # why the file on disk is not in force
        self._plan, self._added = file.plan, dict[str, str]()
        self._layout: Layout | None = None
        self._revision = 0

    @property
    def plan(self) -> Plan:
        """With the retired experiments, whose pages must still be resolved."""
        has_grown, self._plan_at = self._plan_at != len(self._log), len(self._log)
        if has_grown and (added := self._definitions()) != self._added:
            self._added = added
            try:
                self._plan = self._combined(self.file, added)
            except UsageError as error:  # another worker, with another file, accepted it
                self._refuse(error)
        return self._plan

    @property
    def layout(self) -> Layout:
        plan, revision = self.plan, self._revision
        if self._layout_at != len(self._log):
            self._layout_at, revision = len(self._log), sum(each.revision for each in self._standings.values())
        if self._layout is None or self._layout.plan is not plan or revision != self._revision:
            layout, self._revision = Layout(plan, self._standings), revision
            if not self._layout or self._layout.plan is not plan or self._layout.fingerprint != layout.fingerprint:
                self._layout = layout
        return self._layout

    def check(self, more: Mapping[str, str] | None = None) -> Plan:
        """The plan with more experiments added. Raises UsageError."""
        return self._combined(self.file, self._definitions() | dict(more or {}))

    def reload(self) -> None:
        """Take up the file and its secrets, if they have changed. Raises UsageError, and the old plan stays."""
        try:
            file, added = PlanFile.read(self.file.path), self._definitions()
            plan = self._combined(file, added)
        except UsageError as error:
            self._refuse(error)
            raise
        was_refused, self.problem = self.problem, None
        if file == self.file and not was_refused:
            return
        self.file, self._plan, self._added = file, plan, added
        log.info("the plan has been reloaded")

    def try_reloading(self) -> None:
        with suppress(UsageError):
            self.reload()

    async def watch(self) -> None:
        """Reload once the file has changed and then stayed the same, so that half of a write is never read."""
        tried = last = self.file.source
        while True:
            await asyncio.sleep(WATCH_INTERVAL)
            try:
                source = read_source(self.file.path)
            except UsageError:
                source = b""
            if source == last != tried:
                tried = source
                self.try_reloading()
            last = source

    def _definitions(self) -> dict[str, str]:
        return {name: each.definition for name, each in self._standings.items() if each.definition is not None}

    def _combined(self, file: PlanFile, added: Mapping[str, str]) -> Plan:
        if not added:
            return file.plan
        try:
            return parse_source(file.source, file.path, added)
        except UsageError:
            # A retired experiment must not keep its metrics or its flag from being used otherwise.
            live = {name: each for name, each in added.items() if not self._is_retired(name, each)}
            return parse_source(file.source, file.path, live)

    def _is_retired(self, name: str, definition: str) -> bool:
        standing = self._standings.get(name)
        return bool(standing and standing.is_retired and standing.definition is definition)

    def _refuse(self, error: UsageError) -> None:
        self.problem = str(error)
        log.error("the plan is refused, and the old one stays in force:\n%s", error)
