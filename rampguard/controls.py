"""What one worker can see of the deployment and do to it. Every worker gives the same answers."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import yaml

from alerts.flags.flagd import flagd_definition, served_state
from monitor.commands import Refused
from monitor.decisions import Decision
from monitor.edits import record_edits
from monitor.evidence import Freshness
from monitor.judge import Judge
from monitor.quantities import iso
from monitor.section import suggest
from monitor.situation import Situation, situations
from monitor.standing import Standing
from monitor.status import Status, build_status
from rampguard.live_plan import LivePlan
from streams.board import Board
from streams.decision_log import DecisionLog
from streams.freshness import assess, naming
from streams.pacing import Marks
from streams.runtime import wall_clock

Act = Callable[[Situation], list[Decision]]
_EXPERIMENTS_AT_ONCE = 50


class UnknownExperiment(Exception):
    pass


class Controls:
    def __init__(self, live: LivePlan, board: Board, decisions: DecisionLog) -> None:
        self.live, self.board, self.decisions = live, board, decisions
        self._judge: Judge | None = None
        self._marks, self._problems = Marks(decisions.site), dict[str, str]()

    async def refresh(self) -> None:
        await self.decisions.refresh()
        await self.board.refresh()
        self._problems = {} if self.board.freshness.state == "current" else await self._marks.problems(wall_clock())

    @property
    def freshness(self) -> Freshness:
        """What was current at the last refresh may not be now: Redis or this process may have stood still since."""
        found = self.board.following_plan().freshness
        return naming(self._problems, assess(self.board.progress, wall_clock()) if found.state == "current" else found)

    def status(self, names: list[str] | None = None) -> Status:
        """As of the last `refresh`, like the other methods that do not wait."""
        board, standings = self.board.following_plan(), self.decisions.standings
        status = build_status(board.layout, board.tally, board.events, standings, board.now, self.freshness, names)
        return status | {"plan": {"refused": self.live.problem}}

    async def whole_status(self) -> Status:
        """A part at a time, so that a large plan's status keeps no abort waiting."""
        layout = self.board.following_plan().layout
        status = self.status(layout.names[:_EXPERIMENTS_AT_ONCE])
        for first in range(_EXPERIMENTS_AT_ONCE, len(layout.names), _EXPERIMENTS_AT_ONCE):
            await asyncio.sleep(0)
            if self.board.following_plan().layout is not layout:
                return self.status()
            status["experiments"] |= self.status(layout.names[first : first + _EXPERIMENTS_AT_ONCE])["experiments"]
        return status

    def status_of(self, name: str) -> dict[str, Any] | None:
        """None while it is retired."""
        is_measured = name in self.board.following_plan().layout.index_of
        return self.status([name])["experiments"][name] if is_measured else None

    def require_known(self, name: str) -> None:
        if name not in (experiments := self.live.plan.experiments):
            raise UnknownExperiment(f"there is no experiment {name[:200]!r}; {suggest(name, experiments)}"[:500])

    def situation(self, name: str) -> Situation:
        self.require_known(name)
        board, plan = self.board.following_plan(), self.live.plan
        if name not in board.layout.index_of:
            return Situation.unmeasured(plan, name, self.decisions.standings[name], board.now)
        return self.situations([name])[name]

    def situations(self, names: list[str]) -> dict[str, Situation]:
        board = self.board.following_plan()
        found = situations(board.layout, board.tally, self.decisions.standings, board.now, self.freshness, names)
        return {name: replace(at, objection=partial(self._objection, name, at.now)) for name, at in found.items()}

    def _objection(self, name: str, now: int) -> str | None:
        """This worker's own look, since the leader's may be seconds old, or there may be no leader."""
        if self._judge is None or self._judge.layout is not self.board.layout:
            self._judge = Judge(self.board.layout, self.decisions.standings)
        return self._judge.objection(name, self.board.tally, now)

    def flagd(self) -> dict[str, Any]:
        """Retired experiments keep their flags, or their users would fall back to each app's default."""
        plan, flags = self.live.plan, {}
        for name, experiment in plan.experiments.items():
            if (service := plan.flag_service_of(name)) and plan.flag_services[service].kind == "flagd":
                at = Situation.unmeasured(plan, name, self.decisions.standings[name], self.board.now)
                flags[name] = (experiment, served_state(at))
        return flagd_definition(flags)

    async def act(self, name: str, act: Act) -> list[Decision]:
        """Store what `act` decides about an experiment as it stands. It is asked again if the log grows meanwhile."""
        return await self.decisions.propose(lambda: act(self.situation(name)))

    async def command(self, name: str, act: Act, author: str, note: str = "") -> list[Decision]:
        """Like `act`, for a person. Raises Refused or UnknownExperiment."""

        def signed(at: Situation) -> list[Decision]:
            seen = self.status_of(name) or {}
            evidence: dict[str, Any] = {key: seen[key] for key in ("state", "metrics", "gate") if key in seen}
            return act(replace(at, author=author, note=note, evidence=evidence))

        await self.refresh()
        return await self.act(name, signed)

    async def add(self, name: str, definition: str, author: str, note: str = "") -> list[Decision]:
        """`definition` is what a plan would have under the name, as YAML or JSON. Raises Refused or UsageError."""

        def added() -> list[Decision]:
            standing, text, now = self.decisions.standings.get(name, Standing()), definition, self.board.now
            if name in self.live.file.plan.experiments:
                raise Refused(f"{name} is in the plan's file; edit it there")
            if standing.definition is not None and not standing.is_retired:
                if standing.definition == definition:
                    return []
                raise Refused(f"{name} has been added already; retire it first")
            plan = self.live.check({name: text})
            if standing.decisions and not plan.experiments[name].since:
                # What its units did under the earlier experiment of this name is no clean history.
                text = _with_since(text, now)
                plan = self.live.check({name: text})
            at = replace(Situation.unmeasured(plan, name, Standing(), now), author=author, note=note)
            return [at.decision("add", "manual", f"{author} added it.", definition=text)]

        await self.refresh()
        return await self.decisions.propose(added)

    async def reload(self, author: str, note: str = "") -> list[Decision]:
        """This worker's file. Raises UsageError."""
        await self.refresh()
        self.live.reload()
        return await self.record_edits(author, note)

    async def record_edits(self, author: str, note: str = "") -> list[Decision]:
        live, standings = self.live, self.decisions.standings

        def noted() -> list[Decision]:
            edits = record_edits(live.plan, live.file.source, standings, self.board.now, author)
            return [_with_note(each, note) for each in edits] if note else edits

        return await self.decisions.propose(noted)


def _with_since(definition: str, time: int) -> str:
    """By way of nodes, since loading would retype the values."""
    mapping: Any = yaml.compose(definition, yaml.CSafeLoader)
    since: Any = yaml.compose(f"since: {iso(time)}", yaml.CSafeLoader)
    mapping.value = [*(pair for pair in mapping.value if pair[0].value != "since"), *since.value]
    return str(yaml.serialize(mapping))


def _with_note(decision: Decision, note: str) -> Decision:
    reason, details = f"{decision.reason} Note: {note}", decision.details | {"note": note}
    return msgspec.structs.replace(decision, reason=reason, details=details)
