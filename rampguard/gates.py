"""What to tell a deployment tool that moves the traffic itself, and what to record of its moves. Pure.

A rollout takes one revision through the stages. The log's entries carry that revision, so any worker can answer.
"""

from datetime import timedelta
from typing import Literal, NamedTuple

from msgspec.structs import replace

from monitor import commands
from monitor.commands import Refused
from monitor.decisions import Decision, concern_of
from monitor.quantities import micros
from monitor.situation import Situation
from monitor.steering import fulfil, next_step


class Ruling(NamedTuple):
    verdict: Literal["pass", "wait", "abort"]
    stage: int | None
    reason: str
    decisions: tuple[Decision, ...] = ()


OBSERVING = "Under `mode: observe`, every check passes."
_PASSED = "The rollout has passed its last stage."


def read(at: Situation) -> Ruling:
    """On the present stage."""
    stage, standing = at.period.number, at.standing
    if _only_observes(at):
        return Ruling("pass", stage, OBSERVING)
    if standing.aborts:
        return Ruling("abort", stage, standing.aborts[-1].reason)
    if standing.is_retired:
        return Ruling(
            "wait", stage, "It is retired, so nothing is measured until `rampguard restart` or a new revision."
        )
    step = next_step(at)
    return Ruling("wait" if step.waits_for else "pass", stage, step.reason)


def report_stage(at: Situation, revision: str, stage: int) -> Ruling:
    """Argo Rollouts has moved the traffic to `stage`, and asks whether it may go on."""
    _require_no_flag(at)
    if at.standing.aborts:
        return read(at)
    if _has_passed(at, revision) and stage == at.period.number:
        return Ruling("pass", stage, _PASSED)
    if not _is_under_way(at, revision):
        return _unless_observing(at, _begin(at, revision, stage, "wait"))
    if at.standing.is_retired:
        return read(at)
    if stage != at.period.number:
        moved = _of(revision, commands.set_split(at, stage=stage))
        return _unless_observing(at, Ruling("wait", stage, f"Stage {stage} begins.", moved))
    ruling = read(at)
    return _end(at, revision, has_passed=True) if ruling.verdict == "pass" and not at.following else ruling


def ask_to_increase(at: Situation, revision: str, retries_within: timedelta | None) -> Ruling:
    """Flagger does not say where it is, and takes one step for each pass: from weight 0, and at last to promotion."""
    _require_no_flag(at)
    if at.standing.aborts:
        return read(at)
    if _has_passed(at, revision):
        return Ruling("pass", at.period.number, _PASSED)
    if not _is_under_way(at, revision):
        if at.freshness.state != "current" and not _only_observes(at):
            return Ruling("wait", None, f"The data is not current: {at.freshness.detail}.")
        return _unless_observing(at, _begin(at, revision, 0, "pass"))
    if at.standing.is_retired:
        return read(at)
    last = _last_of_rollout(at)
    is_retry = last and retries_within and at.now < last.time + micros(retries_within)
    if is_retry and not at.standing.blocking_holds:
        return Ruling("pass", at.period.number, "This repeats a call that has passed.")
    if (ruling := read(at)).verdict != "pass":
        return ruling
    if not (following := at.following):
        return _end(at, revision, has_passed=True)
    step = at.decision("request", "gate", ruling.reason, stage=following.number, split=following.split, gate=at.gate)
    return ruling._replace(decisions=_of(revision, fulfil(at, step)))


def report_end(at: Situation, revision: str) -> Ruling:
    """Flagger has promoted the revision or rolled it back, perhaps for reasons of its own."""
    _require_no_flag(at)
    standing = at.standing
    if standing.aborts or standing.is_retired or _is_held_by_hand(at) or not _is_under_way(at, revision):
        return Ruling("pass", None, "There is nothing to record.")
    return _end(at, revision, has_passed=False)


def _begin(at: Situation, revision: str, stage: int, verdict: Literal["pass", "wait"]) -> Ruling:
    """A restart forgets aborts and holds, and a tool must not undo what only a person may."""
    if at.standing.off_since:
        return Ruling("wait", None, "A variant is aborted, so a new rollout needs `rampguard restart`.")
    if _is_held_by_hand(at):
        return Ruling("wait", None, "A person holds the ramp, so a new rollout needs `rampguard resume`.")
    return Ruling(verdict, stage, f"A rollout begins at stage {stage}.", _of(revision, commands.restart(at, stage)))


def _end(at: Situation, revision: str, has_passed: bool) -> Ruling:
    """Once the traffic is all on one side, watching on would find a mismatch."""
    reason = f"{_PASSED if has_passed else 'The rollout has ended.'} Nothing is watched until the next."
    end = at.decision("complete", "retired", reason, revision=revision, has_passed=has_passed)
    return Ruling("pass", at.period.number, reason, (end,))


def _last_of_rollout(at: Situation) -> Decision | None:
    return next((each for each in reversed(at.standing.decisions) if "revision" in each.details), None)


def _is_under_way(at: Situation, revision: str) -> bool:
    last = _last_of_rollout(at)
    return bool(last and last.details["revision"] == revision and last.action == "advance")


def _has_passed(at: Situation, revision: str) -> bool:
    last = _last_of_rollout(at)
    return at.standing.is_retired and bool(
        last and last.details["revision"] == revision and last.details.get("has_passed")
    )


def _of(revision: str, decisions: list[Decision]) -> tuple[Decision, ...]:
    marked = {"revision": revision}
    return tuple(replace(d, details=d.details | marked) if d.action == "advance" else d for d in decisions)


def _only_observes(at: Situation) -> bool:
    return at.experiment.mode == "observe"


def _unless_observing(at: Situation, ruling: Ruling) -> Ruling:
    return ruling._replace(verdict="pass", reason=OBSERVING) if _only_observes(at) else ruling


def _is_held_by_hand(at: Situation) -> bool:
    return concern_of("manual") in at.standing.holds


def _require_no_flag(at: Situation) -> None:
    if at.experiment.moves_flag:
        raise Refused(
            f"{at.name} has a flag that rampguard ramps; give it `flag: off` to let a deployment tool do that"
        )
