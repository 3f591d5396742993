"""What a ramp waits for, and the decisions that move it on. Pure, like `decide`."""

from typing import Literal, NamedTuple

from msgspec.structs import replace

from monitor.decisions import Decision, concern_of, time_of
from monitor.quantities import ALWAYS, SECOND, in_words, iso, micros
from monitor.schedule import are_alike, split_in_words, treated_in
from monitor.situation import Situation

Obstacle = Literal["restart", "flag", "hold", "data", "gate", "schedule", "approval", "hours"]


class Step(NamedTuple):
    """At the last stage, whether that stage has passed."""

    waits_for: Obstacle | None
    reason: str


def next_step(at: Situation) -> Step:
    standing, following = at.standing, at.following
    if standing.request:
        return Step("flag", f"The flag has not confirmed {split_in_words(standing.request.details['split'])}.")
    if standing.aborts:
        return Step("restart", standing.aborts[-1].reason)
    if holds := standing.blocking_holds:
        return Step("hold", holds[0].reason)
    if at.freshness.state != "current":
        return Step("data", f"The data is not current: {at.freshness.detail}.")
    if following and following.is_dated:
        return Step("schedule", f"Stage {following.number} starts at {iso(following.start)}.")
    if is_forced(at) and at.approval:
        return _unless_objected(at, f"{at.approval.author} forced the step.")
    is_open, reason = _gate(at)
    if not is_open:
        return Step("gate", reason)
    if following and at.experiment.ramp[following.number].approval and not at.approval:
        return Step("approval", f"{reason} Stage {following.number} needs approval.")
    if following and (hours := at.experiment.advance_during) and not hours.include(at.now):
        return Step("hours", f"{reason} The ramp advances only on {hours.in_words()}.")
    return _unless_objected(at, reason)


def _unless_objected(at: Situation, reason: str) -> Step:
    objection = at.objection()
    return Step("hold", f"A verdict may be on its way. {objection}") if objection else Step(None, reason)


def is_forced(at: Situation) -> bool:
    return bool(at.approval and at.approval.details["force"])


def _gate(at: Situation) -> tuple[bool, str]:
    if at.period.start > at.now:
        return False, "The stage has not begun."
    if at.gate:
        return at.gate["verdict"] == "open", at.gate["reason"]
    if treated_in(at.period.split, at.experiment.control) and not are_alike(
        at.period.split, at.planned_split(at.period.number)
    ):
        return False, "This split has no control, so nothing can be shown."
    if at.running_since is None:
        return False, "Too few units have enrolled."
    if at.now < at.running_since + _hold(at):
        return False, "The stage has not run its hold."
    return True, "The stage compares nothing, and its hold passed quietly."


def _hold(at: Situation) -> int:
    return micros(at.plan.least_hold(at.experiment, at.period.number, at.period.is_change))


def steer(at: Situation) -> list[Decision]:
    following, standing = at.following, at.standing
    if standing.request and not at.experiment.moves_flag:
        return [at.decision("withdraw", "plan", "The plan no longer lets rampguard move the flag.")]
    if outdated := [hold for hold in standing.holds.values() if _has_lost_its_subject(at, hold)]:
        return [at.lift(hold, "The plan no longer lets rampguard move or read the flag.") for hold in outdated]
    step = next_step(at)
    decisions = _deadline(at, step)
    if not following or not at.is_watched:
        return decisions
    warned = {concern[0] for stage, concern in standing.warned if stage == at.period.number}
    goal = f"stage {following.number} ({split_in_words(following.split)})"
    if step.waits_for == "approval" and "approval" not in warned:
        reason = f"{step.reason} To start {goal}, run `rampguard approve`."
        decisions.append(at.decision("warn", "approval", reason, gate=at.gate))
    elif step.waits_for is None and at.experiment.moves_flag:
        details = {"split": following.split, "gate": at.gate}
        decisions.append(at.decision("request", "gate", step.reason, None, None, following.number, **details))
    elif step.waits_for is None and at.experiment.mode == "observe" and "gate" not in warned:
        reason = f"{step.reason} Outside `mode: observe`, the ramp would now go on to {goal}."
        decisions.append(at.decision("warn", "gate", reason, gate=at.gate))
    return decisions


def _has_lost_its_subject(at: Situation, hold: Decision) -> bool:
    experiment = at.experiment
    if hold.cause == "failed_shutdown" and hold.variant:  # found from its exposures
        return experiment.mode == "observe" or hold.variant not in experiment.arms
    if hold.cause in ("failed_shutdown", "flag_changed"):
        return not experiment.moves_flag
    return hold.cause == "flag_failed" and not experiment.flag


def _deadline(at: Situation, step: Step) -> list[Decision]:
    stage, concern = at.experiment.ramp[at.period.number], concern_of("deadline")
    since = at.running_since or at.period.start
    allowed = _hold(at) + micros(stage.deadline or at.experiment.deadline)
    is_late = bool(at.following) and since != ALWAYS and at.now >= since + allowed
    if hold := at.standing.holds.get(concern):
        is_over = not is_late or step.waits_for not in ("gate", "data", "hold")
        return [at.lift(hold, "The stage is no longer overdue for a verdict.")] if is_over else []
    if is_late and step.waits_for == "gate" and at.standing.may_hold(concern, at.now):
        seconds = at.gate and at.gate["seconds_needed"]
        outlook = f" At this pace it needs {in_words(seconds)} more." if seconds else ""
        reason = (
            f"Stage {at.period.number} has no verdict after {in_words((at.now - since) / SECOND)}. "
            f"{step.reason}{outlook} Wait, abort, or run `rampguard approve --force`."
        )
        return [at.decision("hold", "deadline", reason, gate=at.gate)]
    return []


def fulfil(at: Situation, request: Decision) -> list[Decision]:
    """The flag has the split that was asked for, or there is no flag to ask."""
    split, since = request.details["split"], request.details.get("since")
    verb = "begins afresh" if request.cause == "restart" else "begins"
    reason = f"Stage {request.stage} {verb}: {split_in_words(split)}. {request.reason}"
    advance = at.advance(request.cause, reason, request.stage, split, request.time, since and time_of(since))
    advance = replace(advance, author=request.author, details=request.details | advance.details)
    # These come of a split that rampguard did not know of.
    explained = (
        "flag_changed",
        "flag_failed",
        "failed_shutdown",
        *("srm", "contamination") * (request.cause != "gate"),
    )
    holds = [hold for hold in at.standing.holds.values() if hold.cause in explained and request.cause != "restart"]
    return [*(at.lift(hold, "A new split has begun.") for hold in holds), advance]
