"""From evidence to decisions. Pure: the same arguments give the same decisions, ids included."""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

from monitor import reasons
from monitor.decisions import Cause, Decision, Standing
from monitor.evidence import Evidence, Harm
from monitor.plan import Action, Experiment
from monitor.quantities import ALWAYS, iso, micros

GROSS_HARM = 0.5  # aborts even if seen only while the flag was settling
ENOUGH_NEW_UNITS = 30  # per arm, to judge a stage whose returning units cannot be used


class _Verdict(NamedTuple):
    action: Action
    cause: Cause
    reason: str
    variant: str | None = None
    metric: str | None = None
    stage: int | None = None  # if not the current one


def decide(name: str, experiment: Experiment, standing: Standing, evidence: Evidence, now: int) -> list[Decision]:
    if standing.completed_stage == evidence.stage:
        return []
    verdicts = list(_aborts(experiment, standing, evidence)) if evidence.freshness.comparable else []
    if not verdicts and not standing.aborts:
        verdicts += _staleness(standing, evidence)
        if evidence.freshness.comparable:
            verdicts += _stage_change(experiment, standing, evidence)
            verdicts += _sample_ratio(standing, evidence)
            verdicts += _lesser_harms(experiment, standing, evidence)
            verdicts += _completion(experiment, evidence, now)

    decisions = []
    for sequence, (action, cause, reason, variant, metric, own_stage) in enumerate(verdicts, len(standing.decisions)):
        stage = evidence.stage if own_stage is None else own_stage
        digest = hashlib.sha256(repr((name, sequence, now, action, cause, variant, metric)).encode()).hexdigest()
        about = (action, cause, variant, metric, evidence.units[stage], reason)
        decisions.append(Decision(f"dec_{digest[:24]}", iso(now), name, stage, *about))
    return decisions


def completion_time(experiment: Experiment) -> int | None:
    """When a last stage that compares nothing has run its hold."""
    number, (start, _) = list(experiment.schedule().items())[-1]
    if number < len(experiment.ramp) - 1 or experiment.treatments(number) or start == ALWAYS:
        return None
    return start + micros(experiment.ramp[number].hold)


def _is_established(harm: Harm) -> bool:
    return harm.log_raw >= harm.log_bar


def _is_mismatch(evidence: Evidence) -> bool:
    return evidence.ratio.log_sure >= evidence.ratio.log_bar


def _mismatch_verdict(action: Action, evidence: Evidence) -> _Verdict:
    arm, _ = reasons.short_arm(evidence.ratio.new_units, evidence.ratio.split)
    return _Verdict(action, "srm", reasons.mismatch(evidence.ratio, evidence.unknown_variants), arm)


def _aborts(experiment: Experiment, standing: Standing, evidence: Evidence) -> Iterator[_Verdict]:
    """At most one per treatment. Finished stages count too: alpha is spent on them, and events come late."""
    aborted = set()
    for harm in sorted(filter(_is_established, evidence.harms), key=lambda harm: -harm.log_raw):
        tolerance = experiment.guardrails[harm.metric].tolerance
        trusted = harm.log_steady >= harm.log_bar or harm.worse_by >= GROSS_HARM
        if trusted and harm.worse_by > tolerance and harm.variant not in aborted and not standing.is_off(harm.variant):
            aborted.add(harm.variant)
            reason = reasons.harm_beyond_tolerance(harm, tolerance)
            yield _Verdict("abort", "guardrail", reason, harm.variant, harm.metric, harm.stage)
    if experiment.on_srm == "abort" and _is_mismatch(evidence) and not aborted and not standing.aborts:
        yield _mismatch_verdict("abort", evidence)


def _staleness(standing: Standing, evidence: Evidence) -> Iterator[_Verdict]:
    is_held = ("stale", None, None) in standing.holds
    if evidence.freshness.state == "stale" and not is_held:
        yield _Verdict("hold", "stale", f"Harm could go unseen: {evidence.freshness.detail}.")
    elif evidence.freshness.state == "current" and is_held:
        yield _Verdict("resume", "stale", "The data is current again.")


def _stage_change(experiment: Experiment, standing: Standing, evidence: Evidence) -> Iterator[_Verdict]:
    was_watching = any(any(units.values()) for stage, units in evidence.units.items() if stage < evidence.stage)
    if evidence.stage > standing.announced_stage and was_watching:
        split = experiment.ramp[evidence.stage].split_in_words()
        yield _Verdict("advance", "schedule", f"Stage {evidence.stage} began as scheduled: {split}.")


def _has_seen_as_much(hold: Decision, evidence: Evidence) -> bool:
    """No evidence from a handful of units is not a reason to lift a hold."""
    return sum(evidence.units[evidence.stage].values()) >= sum(hold.units.values())


def _sample_ratio(standing: Standing, evidence: Evidence) -> Iterator[_Verdict]:
    ratio = evidence.ratio
    if hold := standing.holds.get(("srm", None, None)):
        if ratio.log_exact < 0 and _has_seen_as_much(hold, evidence):
            yield _Verdict("resume", "srm", "The units fit the split again.")
    elif _is_mismatch(evidence):
        yield _mismatch_verdict("hold", evidence)

    lacks_newcomers = min(ratio.new_units.values()) < ENOUGH_NEW_UNITS
    is_mostly_returning = sum(ratio.returning_units.values()) >= 10 * max(10, sum(ratio.new_units.values()))
    if hold := standing.holds.get(("no_control", None, None)):
        if not lacks_newcomers or (ratio.log_returning < 0 and _has_seen_as_much(hold, evidence)):
            yield _Verdict("resume", "no_control", "There are comparable units in every arm again.")
    elif lacks_newcomers and ratio.log_returning >= ratio.log_bar and is_mostly_returning:
        yield _Verdict("hold", "no_control", reasons.no_control(ratio))


def _lesser_harms(experiment: Experiment, standing: Standing, evidence: Evidence) -> Iterator[_Verdict]:
    """Harm that does not abort: it warns if it is tolerated, and otherwise asks for a person."""
    current = {(harm.variant, harm.metric): harm for harm in evidence.harms if harm.stage == evidence.stage}
    for (variant, metric), harm in current.items():
        tolerance = experiment.guardrails[metric].tolerance
        is_held = ("guardrail", variant, metric) in standing.holds
        if _is_established(harm) and harm.worse_by <= tolerance:
            if (harm.stage, ("guardrail", variant, metric)) not in standing.warned:
                yield _Verdict("warn", "guardrail", reasons.harm_within_tolerance(harm, tolerance), variant, metric)
        elif _is_established(harm) and not is_held:
            yield _Verdict("hold", "guardrail", reasons.harm_while_settling(harm), variant, metric)
        elif harm.log_capped >= harm.log_bar and not is_held:
            yield _Verdict("hold", "guardrail", reasons.typical_units_worse(harm), variant, metric)

    for hold in standing.holds.values():
        if hold.cause != "guardrail":
            continue
        if hold.metric not in experiment.guardrails:
            yield _Verdict("resume", "guardrail", f"{hold.metric} is no longer a guardrail.", hold.variant, hold.metric)
        elif watched := current.get((str(hold.variant), hold.metric)):
            has_faded = max(watched.log_raw, watched.log_capped) < 0
            if has_faded and _has_seen_as_much(hold, evidence):
                yield _Verdict(
                    "resume", "guardrail", reasons.harm_faded(hold.variant, hold.metric), hold.variant, hold.metric
                )


def _completion(experiment: Experiment, evidence: Evidence, now: int) -> Iterator[_Verdict]:
    end = completion_time(experiment)
    if end is not None and now >= end and evidence.freshness.state == "current":
        yield _Verdict("complete", "schedule", "The last stage has nothing to compare, so monitoring has ended.")
