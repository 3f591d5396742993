"""What an experiment's decisions add up to."""

from collections.abc import Iterable
from typing import Literal

from monitor.decisions import Concern, Decision, time_of
from monitor.quantities import ALWAYS
from monitor.schedule import Start

ExperimentState = Literal["waiting", "running", "held", "aborted", "completed"]


class Standing:
    def __init__(self, decisions: Iterable[Decision] = ()) -> None:
        self.decisions: list[Decision] = []
        self.revision = 0  # rises with each decision that bears on the layout
        self.definition: str | None = None  # if it was added by command
        self.digest: str | None = None  # of its settings, as last recorded
        self.guardrails: dict[str, tuple[str, int]] = {}  # each one's digest, and the epoch of its totals
        self.recovered_at = ALWAYS  # when the log was last brought back, or this was held for that
        self.lost_records = 0  # of the whole plan: as many as have been answered with holds
        self._begin_afresh()
        self.extend(decisions)

    def _begin_afresh(self) -> None:
        self.starts: list[Start] = []
        self.aborts: list[Decision] = []  # until a split without their arms begins
        self.off_since: dict[str | None, int] = {}  # by aborted arm; None stands for all
        self.is_flag_off = self.is_retired = False
        self.holds: dict[Concern, Decision] = {}
        self.warned: set[tuple[int, Concern]] = set()  # with the stage
        self.advanced_at = ALWAYS
        self._begin_period()

    def _begin_period(self) -> None:
        self.overruled: dict[Concern, int] = {}  # holds that a person lifted, and until when
        self.request: Decision | None = None  # a change of the flag that it has not confirmed
        self.approval: Decision | None = None
        self.completed_stage: int | None = None

    def extend(self, decisions: Iterable[Decision]) -> None:
        for decision in decisions:
            self.decisions.append(decision)
            if decision.cause == "recovered":
                self.recovered_at = decision.time
            match decision.action:
                case "abort":
                    self._abort(decision)
                case "hold":
                    self.holds[decision.concern] = decision
                    self.overruled.pop(decision.concern, None)
                case "resume":
                    self.holds.pop(decision.concern, None)
                    if until := decision.details.get("until"):
                        self.overruled[decision.concern] = time_of(until)
                case "warn":
                    self.warned.add((decision.stage, decision.concern))
                case "advance":
                    self._advance(decision)
                case "complete":
                    self.completed_stage, self.request, self.holds = decision.stage, None, {}
                    self.is_retired = decision.cause == "retired"
                    self.revision += self.is_retired
                case "request" | "withdraw":
                    self.request = decision if decision.action == "request" else None
                case "confirm":
                    self.is_flag_off = True
                    self.off_since |= {_arm_of(each): decision.time for each in self.aborts}
                case "recover":
                    self.lost_records = decision.details.get("records", 0)
                case "approve":
                    self.approval = decision
                case "add":
                    self._begin_afresh()
                    self.definition, self.revision = decision.details["definition"], self.revision + 1
                case "reload":
                    self.digest, self.revision = decision.details["digest"], self.revision + 1
                    self.guardrails = {name: tuple(each) for name, each in decision.details["guardrails"].items()}
                    if self.digest is None:
                        self.is_retired, self.completed_stage = False, None

    def _abort(self, abort: Decision) -> None:
        self.aborts.append(abort)
        self.off_since[_arm_of(abort)] = abort.time
        self.request = self.approval = None
        self.is_flag_off = False
        self.holds = {concern: hold for concern, hold in self.holds.items() if outlasts_abort(hold)}

    def _advance(self, advance: Decision) -> None:
        details, is_restart = advance.details, advance.cause == "restart"
        if is_restart:
            self._begin_afresh()
        self._begin_period()
        self.advanced_at = advance.time
        if "start" in details:
            times = (time_of(details["start"]), time_of(details["requested"]))
            self.starts.append(Start(advance.stage, details["split"], *times, self.dropped_arms, is_restart))
            self.off_since |= {_arm_of(each): advance.time for each in self.aborts}
            self.aborts, self.warned, self.revision = [], set(), self.revision + 1

    @property
    def dropped_arms(self) -> frozenset[str]:
        return frozenset(filter(None, self.off_since))

    @property
    def blocking_holds(self) -> list[Decision]:
        """A missed deadline only asks for attention: the gate may still open."""
        return [hold for hold in self.holds.values() if hold.cause != "deadline"]

    @property
    def has_failed_shutdown(self) -> bool:
        return any(hold.cause == "failed_shutdown" for hold in self.holds.values())

    def is_off(self, variant: str) -> bool:
        return variant in self.off_since or None in self.off_since

    def may_hold(self, concern: Concern, now: int) -> bool:
        return concern not in self.holds and now >= self.overruled.get(concern, ALWAYS)

    def state(self, stage: int, has_units: bool) -> ExperimentState:
        if self.aborts:
            return "aborted"
        if self.completed_stage == stage:
            return "completed"
        if self.holds:
            return "held"
        return "running" if has_units else "waiting"


def _arm_of(abort: Decision) -> str | None:
    """None for all. A mismatch names the arm that is short, which need not be at fault."""
    return None if abort.cause == "srm" else abort.variant


def outlasts_abort(hold: Decision) -> bool:
    return hold.cause in ("manual", "recovered", "lost", "failed_shutdown")
