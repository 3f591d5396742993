"""What a person can tell an experiment to do, as decisions. Pure; a command that changes nothing gives none."""

from collections.abc import Mapping
from datetime import timedelta

from monitor.decisions import Cause, Decision, concern_of
from monitor.flags import WHOLE_WITHIN, inexpressible
from monitor.quantities import iso, micros
from monitor.schedule import are_alike, split_in_words, treated_in
from monitor.section import suggest
from monitor.situation import Situation
from monitor.steering import fulfil, is_forced

OVERRULED_FOR = timedelta(days=1)
# These are facts and not judgements, so they end only when the fact does.
_CURES: dict[Cause, str] = {
    "stale": "the data must be current again",
    "flag_changed": "put the flag back, or report its split with `rampguard split`",
    "flag_failed": "the flag service must work again",
    "failed_shutdown": "the treatment must be off",
}


class Refused(Exception):
    """The command makes no sense now. The message says why, and what would."""


def approve(at: Situation, force: bool = False, stage: int | None = None) -> list[Decision]:
    """Let the next stage start. `stage` guards against approving another than the one that was looked at."""
    _require_live(at)
    following = at.following
    if not following and force and stage is None and not at.experiment.flag:  # for a deployment tool to promote it
        return [at.decision("approve", "manual", f"{at.author} forced the last stage to pass.", force=True, split=None)]
    if not following:
        raise Refused(f"{at.name} is at its last stage")
    if stage not in (None, following.number):
        raise Refused(f"the next stage of {at.name} is {following.number}, not {stage}")
    if following.is_dated:
        raise Refused(f"stage {following.number} starts at {iso(following.start)}; edit its `at` to change that")
    if force and (holds := at.standing.blocking_holds):
        raise Refused(f"{at.name} is held, and only an undecided gate can be forced: {holds[0].reason}")
    if not force and not at.experiment.ramp[following.number].approval:
        raise Refused(f"stage {following.number} needs no approval; force it to start before its gate opens")
    if at.standing.request or (at.approval and is_forced(at) == force):
        return []
    reason = f"{at.author} {'forced' if force else 'approved'} stage {following.number}."
    return [at.decision("approve", "manual", reason, stage=following.number, force=force, split=following.split)]


def hold(at: Situation) -> list[Decision]:
    """Stop the ramp where it is. Harm still aborts."""
    _require_live(at)
    is_held = concern_of("manual") in at.standing.holds
    return [] if is_held else [at.decision("hold", "manual", f"{at.author} holds the ramp.")]


def resume(at: Situation, cause: str | None = None, duration: timedelta = OVERRULED_FOR) -> list[Decision]:
    """Lift holds. Their evidence cannot hold again for `duration`, or until the split changes."""
    _require_live(at)
    holds = [each for each in at.standing.holds.values() if cause in (None, each.cause)]
    if cause and not holds:
        causes = ", ".join(dict.fromkeys(each.cause for each in at.standing.holds.values())) or "none"
        raise Refused(f"{at.name} has no hold with the cause {cause!r}; it has: {causes}")
    if holds and all(each.cause in _CURES for each in holds):
        raise Refused(f"a hold for {holds[0].cause} cannot be lifted by hand: {_CURES[holds[0].cause]}")
    reason, until = f"{at.author} lifted the hold.", iso(at.now + micros(duration))
    return [
        at.lift(each, reason, until=None if each.cause == "manual" else until)
        for each in holds
        if each.cause not in _CURES
    ]


def abort(at: Situation, variant: str | None = None) -> list[Decision]:
    """One treatment, or all."""
    if at.standing.is_retired:
        raise Refused(f"{at.name} is retired, so rampguard no longer touches its flag")
    treatments = at.experiment.arms[1:]
    if variant is not None and variant not in treatments:
        raise Refused(f"{variant!r} is not a treatment of {at.name}; {suggest(variant, treatments)}")
    is_done = all(map(at.standing.is_off, [variant] if variant else treatments))
    # A second abort cancels a restart, and switches off a flag that has been switched on again.
    if is_done and not at.standing.request and not at.standing.has_failed_shutdown:
        return []
    return [at.decision("abort", "manual", f"{at.author} aborted {variant or 'the experiment'}.", variant)]


def restart(at: Situation, stage: int = 0) -> list[Decision]:
    """Forget the evidence and the aborts, and switch the flag on at a stage."""
    split = at.experiment.ramp[_known_stage(at, stage)].split
    request = at.decision("request", "restart", f"{at.author} restarted it.", stage=stage, split=split)
    return _ask(at, request)


def set_split(
    at: Situation, split: Mapping[str, float] | None = None, stage: int | None = None, since: int | None = None
) -> list[Decision]:
    """To a stage's split or any other. A flag is changed unless it has it already; with none, this is a report."""
    if (split is None) == (stage is None):
        raise Refused("give either a split or a stage")
    if at.standing.is_retired or None in at.standing.off_since or (at.standing.aborts and at.experiment.moves_flag):
        raise Refused(f"{at.name} is {'retired' if at.standing.is_retired else 'aborted'}; restart it first")
    split = at.planned_split(_known_stage(at, stage or 0)) if split is None else _checked(at, split)
    control = at.experiment.control
    if at.standing.aborts and not treated_in(split, control):
        raise Refused(f"{at.name} is aborted, and this split has no other treatment; restart it first")
    number, period, request = at.stage_with(split) if stage is None else stage, at.period, at.standing.request
    if request and (request.stage, request.details["split"]) == (number, split):
        return []
    is_as_known = number == period.number and are_alike(split, period.split)
    if is_as_known and not request and concern_of("flag_changed") not in at.standing.holds:
        return []
    if since is not None and not period.start < since <= at.now:
        raise Refused("`since` must lie between the start of the present split and now")
    reason = f"{at.author} set the split."
    details = {"split": split, "since": None if since is None else iso(since)}
    decisions = _ask(at, at.decision("request", "manual", reason, None, None, number, **details))
    is_retreat = treated_in(split, control) < treated_in(period.split, control)
    if is_retreat and at.experiment.moves_flag and concern_of("manual") not in at.standing.holds:
        why = f"{at.author} went back to {split_in_words(split)}, so the ramp waits for `rampguard resume`."
        return [at.decision("hold", "manual", why), *decisions]
    return decisions


def retire(at: Situation) -> list[Decision]:
    """Stop watching it, and leave its flag as it is."""
    if at.standing.aborts and at.experiment.moves_flag and not at.standing.is_flag_off:
        raise Refused(f"the flag of {at.name} is not confirmed off; mend that, or take the experiment out of the plan")
    return [] if at.standing.is_retired else [at.decision("complete", "retired", f"{at.author} retired it.")]


def _ask(at: Situation, request: Decision) -> list[Decision]:
    return [request] if at.experiment.moves_flag else fulfil(at, request)


def _require_live(at: Situation) -> None:
    if at.standing.aborts or not at.is_watched:
        state = "retired" if at.standing.is_retired else "aborted" if at.standing.aborts else "completed"
        raise Refused(f"{at.name} is {state}; restart it first")


def _known_stage(at: Situation, stage: int) -> int:
    if not 0 <= stage < len(at.experiment.ramp):
        raise Refused(f"{at.name} has the stages 0 to {len(at.experiment.ramp) - 1}")
    return stage


def _checked(at: Situation, split: Mapping[str, float]) -> dict[str, float]:
    experiment = at.experiment
    for arm, share in split.items():
        if arm not in experiment.arms:
            raise Refused(f"{arm!r} is not a variant of {at.name}; {suggest(arm, experiment.arms)}")
        if not 0 <= share <= 100:
            raise Refused(f"{arm!r} must have from 0 to 100 percent")
        if share and at.standing.is_off(arm):
            raise Refused(f"{arm!r} is aborted; restart the experiment to bring it back")
    if not 0 < (total := sum(split.values())) <= 100 + WHOLE_WITHIN:
        raise Refused(f"the split adds up to {total:g}; it is in percent of traffic, above 0 and up to 100")
    if experiment.flag and (service := at.plan.flag_service_of(at.name)):
        kind = at.plan.flag_services[service].kind
        if problem := inexpressible(experiment.flag, kind, split, experiment.control):
            raise Refused(f"the split {problem}")
    return {arm: float(split[arm]) for arm in experiment.arms if arm in split}
