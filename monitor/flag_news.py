"""What follows from what a flag service says, or fails to. Pure."""

from monitor.decisions import Cause, Decision, concern_of
from monitor.flags import FlagState
from monitor.quantities import SECOND, micros
from monitor.schedule import split_in_words, without
from monitor.situation import Situation
from monitor.steering import fulfil, is_forced

_AROUND_A_DATE = 60 * SECOND  # at least, for whoever else moves the flag


def in_words(state: FlagState) -> str:
    return f"on, with {split_in_words(state.split)}" if state.is_on else "off"


def remaining_split(at: Situation, split: dict[str, float]) -> dict[str, float] | None:
    """Without the aborted arms. None if that leaves no treatment."""
    experiment = at.experiment
    remaining = without(split, list(filter(at.standing.is_off, experiment.arms[1:])), experiment.control)
    return remaining if any(map(remaining.get, experiment.arms[1:])) else None


def serves_aborted(at: Situation, state: FlagState) -> bool:
    return state.is_on and any(state.split.get(arm) and at.standing.is_off(arm) for arm in at.experiment.arms[1:])


def trouble(at: Situation, cause: Cause, reason: str, **details: object) -> list[Decision]:
    return [] if concern_of(cause) in at.standing.holds else [at.decision("hold", cause, reason, **details)]  # type: ignore[arg-type]


def mended(at: Situation, cause: Cause, reason: str) -> list[Decision]:
    hold = at.standing.holds.get(concern_of(cause))
    return [at.lift(hold, reason)] if hold else []


def shutdown_failed(at: Situation, why: str) -> list[Decision]:
    advice = "Switch the treatment off by hand, or if it should be on, run `rampguard restart`."
    is_known = at.standing.has_failed_shutdown  # perhaps from its exposures
    return [] if is_known else trouble(at, "failed_shutdown", f"Failed shutdown: {why}. {advice}")


def switched_off(at: Situation) -> list[Decision]:
    confirmation = [] if at.standing.is_flag_off else [at.decision("confirm", "flag", "The flag is off.")]
    return [*confirmation, *mended(at, "failed_shutdown", "The treatment is off.")]


def arm_dropped(at: Situation, split: dict[str, float]) -> list[Decision]:
    gone = ", ".join(str(each.variant) for each in at.standing.aborts)
    reason = f"The flag no longer serves {gone}. The rest goes on afresh: {split_in_words(split)}."
    advance = at.advance("dropped_arm", reason, at.period.number, split, at.standing.aborts[0].time)
    return [*mended(at, "failed_shutdown", "The treatment is off."), advance]


def must_withdraw(at: Situation, request: Decision) -> bool:
    """Whether what opened the gate has been overtaken. A person's request stands."""
    hours, following = at.experiment.advance_during, at.following
    return request.cause == "gate" and (
        any(hold.cause != "flag_failed" for hold in at.standing.blocking_holds)
        or any(each.action == "reload" and each.time > request.time for each in at.standing.decisions)
        or not following
        or (following.number, following.split) != (request.stage, request.details["split"])
        or bool(hours and not is_forced(at) and not hours.include(at.now))
    )


def withdrawn(at: Situation, why: str) -> list[Decision]:
    return [at.decision("withdraw", "flag", f"The flag stays as it is, since {why}.")]


def seen(at: Situation, state: FlagState | None) -> list[Decision]:
    """The flag has been read while nothing is asked of it."""
    decisions = mended(at, "flag_failed", "The flag service answers again.")
    if state and serves_aborted(at, state):
        return decisions + _undone(at, state)
    decisions += mended(at, "failed_shutdown", "The treatment is off.")
    if state is None or state.serves(at.period.split) or not at.is_watched:
        return decisions + mended(at, "flag_changed", "The flag has the stage's split again.")
    if _is_around_a_date(at):
        return decisions
    has_begun = at.running_since is not None or at.period.is_change
    is_treating = state.is_on and remaining_split(at, state.split) and at.period.start <= at.now
    if not has_begun and not is_treating:
        return decisions  # a person switches it on
    reason = (
        f"The flag is {in_words(state)}, but stage {at.period.number} is {split_in_words(at.period.split)}. "
        "rampguard will not move it. Put it back, or run `rampguard split` or `rampguard abort`."
    )
    return decisions + trouble(at, "flag_changed", reason, is_on=state.is_on, split=state.split)


def seen_after_abort(at: Situation, state: FlagState | None) -> list[Decision]:
    """A flag that is on again is left so: a person may have had a reason."""
    return _undone(at, state) if state and serves_aborted(at, state) else switched_off(at)


def _undone(at: Situation, state: FlagState) -> list[Decision]:
    return shutdown_failed(at, f"somebody has changed the flag, and it is {in_words(state)}")


def _is_around_a_date(at: Situation) -> bool:
    leeway = max(_AROUND_A_DATE, micros(at.experiment.settle))
    return any(each.is_dated and abs(at.now - each.start) < leeway for each in at.periods)


def unreadable(at: Situation, why: str, is_own: bool) -> list[Decision]:
    """`is_own` if the fault is in this flag, and not in its service."""
    if not at.is_watched or at.standing.aborts:
        return []
    reason = f"The flag cannot be read, so an abort might not switch it off: {why}."
    return trouble(at, "flag_failed", reason, service=None if is_own else at.plan.flag_service_of(at.name))


def observed(at: Situation, state: FlagState | None) -> list[Decision]:
    """Under `mode: observe` the team moves the flag, and the stages follow it."""
    decisions = mended(at, "flag_failed", "The flag service answers again.")
    if state is None or not state.is_on or state.serves(at.period.split) or at.standing.aborts:
        return decisions
    numbers = range(len(at.experiment.ramp))
    split = next((at.planned_split(n) for n in numbers if state.serves(at.planned_split(n))), state.split)
    if _is_around_a_date(at) or (at.running_since is None and not remaining_split(at, split)):
        return decisions
    reason = "Somebody changed the flag."
    return decisions + fulfil(at, at.decision("request", "flag", reason, stage=at.stage_with(split), split=split))
