"""From evidence to decisions. Pure: the same arguments give the same decisions, ids included."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from monitor import reasons, symptoms
from monitor.decisions import Cause, Concern, Decision, concern_of, identity
from monitor.evidence import Evidence
from monitor.plan import Action, Experiment
from monitor.quantities import NEVER, SECOND, iso
from monitor.reasons import Reason
from monitor.schedule import completion_time, split_in_words
from monitor.standing import Standing
from monitor.tables import GROSS_HARM, GUARDRAIL, UNCONTROLLED

SHORTEST_HOLD = 300 * SECOND  # so that evidence in a window that has just closed does not lift it


class _Verdict(NamedTuple):
    action: Action
    cause: Cause
    reason: Reason
    variant: str | None = None
    metric: str | None = None
    stage: int | None = None  # if not the current one


def decide(name: str, experiment: Experiment, standing: Standing, evidence: Evidence, now: int) -> list[Decision]:
    if standing.completed_stage == evidence.period.number:
        return []
    verdicts = list(_aborts(experiment, standing, evidence)) if evidence.freshness.comparable else []
    if not verdicts and not standing.aborts:
        verdicts += _staleness(standing, evidence)
        if evidence.freshness.comparable:
            verdicts += _stage_change(standing, evidence)
            verdicts += _holds_and_warnings(experiment, standing, evidence, now)
            verdicts += [] if verdicts or standing.blocking_holds else _completion(experiment, evidence, now)

    decisions = []
    for sequence, (action, cause, reason, variant, metric, own_stage) in enumerate(verdicts, len(standing.decisions)):
        stage = evidence.stage if own_stage is None else own_stage
        own_id = identity(name, sequence, now, action, cause, variant, metric)
        about = (action, cause, variant, metric, evidence.units[stage], *reason)
        decisions.append(Decision(own_id, iso(now), name, evidence.periods[stage].number, *about))
    return decisions


def _aborts(experiment: Experiment, standing: Standing, evidence: Evidence) -> Iterator[_Verdict]:
    """At most one per treatment, for its strongest evidence."""
    aborted = set()
    for _, verdict in sorted(_grounds_to_abort(experiment, evidence), key=lambda each: -each[0]):
        if verdict.variant not in aborted and not standing.is_off(str(verdict.variant)):
            aborted.add(verdict.variant)
            yield verdict
    if experiment.on_srm == "abort" and not (aborted or standing.aborts or standing.request):
        mismatch = symptoms.mismatch(evidence)
        if mismatch.is_present:
            yield _Verdict("abort", "srm", mismatch.explain(), mismatch.variant)


def _grounds_to_abort(experiment: Experiment, evidence: Evidence) -> Iterator[tuple[float, _Verdict]]:
    """Finished stages count too: alpha is spent on them, and events come late."""
    bar = evidence.bars.harm_bar
    for tested in evidence.tested:
        if tested.role not in (GUARDRAIL, UNCONTROLLED):
            continue
        guardrail, about = experiment.guardrails[tested.metric], (tested.variant, tested.metric, tested.stage)
        for harm in (tested.harm, tested.late_harm):
            is_trusted = harm.is_steady or harm.worse_by >= GROSS_HARM
            if harm.is_established and is_trusted and harm.worse_by > guardrail.tolerance:
                reason = reasons.effect(tested, harm, bar, reasons.against_tolerance("beyond", guardrail.tolerance))
                yield harm.log_evidence, _Verdict("abort", "guardrail", reason, *about)
        # A limit that the control breaks as well says nothing against the treatment.
        if tested.check.log_limit >= bar and (tested.role == UNCONTROLLED or tested.check.log_control_within >= bar):
            reason = reasons.past_limit(tested, guardrail.limit, bar)
            yield tested.check.log_limit, _Verdict("abort", "limit", reason, *about)


def _staleness(standing: Standing, evidence: Evidence) -> Iterator[_Verdict]:
    is_held = ("stale", None, None) in standing.holds
    if evidence.freshness.state == "stale" and not is_held:
        yield _Verdict("hold", "stale", Reason(f"Harm could go unseen: {evidence.freshness.detail}."))
    elif evidence.freshness.state == "current" and is_held:
        yield _Verdict("resume", "stale", Reason("The data is current again."))


def _stage_change(standing: Standing, evidence: Evidence) -> Iterator[_Verdict]:
    was_watching = any(any(units.values()) for stage, units in evidence.units.items() if stage < evidence.stage)
    period = evidence.period
    if period.is_dated and period.start > standing.advanced_at and was_watching:
        reason = Reason(f"Stage {period.number} began as scheduled: {split_in_words(period.split)}.")
        yield _Verdict("advance", "schedule", reason)


def _holds_and_warnings(experiment: Experiment, standing: Standing, evidence: Evidence, now: int) -> Iterator[_Verdict]:
    signs: dict[tuple[str, Concern], list[symptoms.Symptom]] = defaultdict(list)
    for each in symptoms.symptoms(experiment, evidence):
        # An arm that has just been dropped is in the stage until the next period starts.
        if not (each.metric and each.variant and standing.is_off(each.variant)):
            signs[each.action, concern_of(each.cause, each.variant, each.metric)].append(each)
    stage = evidence.period.number
    # The flag may already have the next split.
    excused = ("srm", "contamination") if standing.request else ("contamination",) * (now >= evidence.bars.closing)
    for (action, concern), alike in signs.items():
        is_new = standing.may_hold(concern, now) if action == "hold" else (stage, concern) not in standing.warned
        if is_new and concern[0] not in excused and (first := next((each for each in alike if each.is_present), None)):
            yield _Verdict(first.action, first.cause, first.explain(), first.variant, first.metric)

    for concern, hold in standing.holds.items():
        about = (hold.variant if hold.metric else None, hold.metric)
        if hold.metric and hold.metric not in (*experiment.guardrails, *experiment.invariants):
            yield _Verdict("resume", hold.cause, Reason(f"{hold.metric} is no longer watched."), *about)
        elif ("hold", concern) in signs and all(each.has_gone for each in signs["hold", concern]):
            # No evidence from a handful of units is not a reason to lift a hold.
            has_seen_as_much = sum(evidence.units[evidence.stage].values()) >= sum(hold.units.values())
            if (has_seen_as_much or hold.cause == "silent") and now - hold.time >= SHORTEST_HOLD:
                yield _Verdict("resume", hold.cause, Reason(f"The data no longer shows this: {hold.reason}"), *about)


def _completion(experiment: Experiment, evidence: Evidence, now: int) -> Iterator[_Verdict]:
    is_last = evidence.period.end == NEVER and evidence.period.number == len(experiment.ramp) - 1
    end = completion_time(experiment, evidence.period) if is_last else None
    if end is not None and now >= end and evidence.freshness.state == "current":
        yield _Verdict(
            "complete", "schedule", Reason("The last stage has nothing to compare, so monitoring has ended.")
        )
