"""Everything short of an abort that asks for a person's attention: when it is present, and when it has gone."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

from monitor import reasons
from monitor.decisions import Cause
from monitor.evidence import Evidence, Tested
from monitor.own_past import DEGRADED_Z
from monitor.plan import Experiment
from monitor.reasons import Reason
from monitor.tables import DENOMINATOR, GROSS_HARM, GUARDRAIL, INVARIANT

_RETURNING_THAT_BLIND = 10  # for each new unit, where they cannot be used
_STRAYS_THAT_BLIND = 100


class Symptom(NamedTuple):
    action: Literal["hold", "warn"]
    cause: Cause
    is_present: bool
    explain: Callable[[], Reason]
    has_gone: bool = False  # far stricter than not being present, so that holds do not flap
    variant: str | None = None
    metric: str | None = None


def symptoms(experiment: Experiment, evidence: Evidence) -> Iterator[Symptom]:
    yield mismatch(evidence)
    yield from _enrolment(evidence)
    for tested in evidence.tested:
        if tested.stage == evidence.stage:
            own = {INVARIANT: _invariant, DENOMINATOR: _denominator}.get(tested.role, _guardrail)
            for symptom in own(experiment, evidence, tested):
                variant = None if symptom.cause in ("degraded", "silent") else symptom.variant or tested.variant
                yield symptom._replace(variant=variant, metric=tested.metric)


def mismatch(evidence: Evidence) -> Symptom:
    shares = evidence.shares
    found = evidence.diagnosis or reasons.short_arm(evidence.new_units, evidence.split)
    is_present = (shares.log_sure >= evidence.bars.mismatch_bar or shares.is_recent_mismatch) and found.expected > 0
    has_gone = shares.log_exact < 0 and shares.log_recent == float("-inf")
    return Symptom("hold", "srm", is_present, partial(reasons.mismatch, evidence, found), has_gone, found.variant)


def _enrolment(evidence: Evidence) -> Iterator[Symptom]:
    shares, bar = evidence.shares, evidence.bars.mismatch_bar
    returning_per_new = sum(evidence.returning_units.values()) / max(10, sum(evidence.new_units.values()))
    is_blind = shares.log_returning >= bar and returning_per_new >= _RETURNING_THAT_BLIND
    has_gone = shares.log_returning < 0 or returning_per_new < _RETURNING_THAT_BLIND / 2
    yield Symptom("hold", "no_control", is_blind, partial(reasons.no_control, evidence), has_gone)

    for cause, found, explain in (
        ("contamination", shares.log_contaminated, reasons.contamination),
        ("excluded", shares.log_excluded, reasons.uneven_exclusion),
    ):
        yield Symptom("hold", cause, found >= bar, partial(explain, evidence), found < 0)  # type: ignore[arg-type]

    has_units, explain_strays = (
        any(evidence.units[evidence.stage].values()),
        partial(reasons.unknown_variants, evidence),
    )
    has_only_strays = evidence.unknown_variants >= _STRAYS_THAT_BLIND and not any(
        any(units.values()) for units in evidence.units.values()
    )
    yield Symptom("hold", "unknown_variant", has_only_strays, explain_strays, has_units)
    yield Symptom("warn", "unknown_variant", has_units and shares.log_unknown >= bar, explain_strays)


def _invariant(_: Experiment, evidence: Evidence, tested: Tested) -> Iterator[Symptom]:
    explain = partial(reasons.effect, tested, tested.harm, evidence.bars.check_bar, reasons.INVARIANT_MOVED)
    yield Symptom("hold", "invariant", tested.harm.is_steady, explain, tested.harm.log_evidence < 0)


def _denominator(_: Experiment, evidence: Evidence, tested: Tested) -> Iterator[Symptom]:
    has_gone = not tested.harm.worse_by > GROSS_HARM / 2 and tested.late_harm.log_evidence < 0
    for harm in (tested.harm, tested.late_harm):
        explain = partial(reasons.lost_denominator, tested, harm, evidence.bars.check_bar)
        is_lost = harm.is_established and harm.is_steady and harm.worse_by > GROSS_HARM
        yield Symptom("hold", "denominator", is_lost, explain, has_gone)


def _guardrail(experiment: Experiment, evidence: Evidence, tested: Tested) -> Iterator[Symptom]:
    guardrail, check, bars = experiment.guardrails[tested.metric], tested.check, evidence.bars
    has_faded = max(tested.harm.log_evidence, tested.harm.log_typical, tested.late_harm.log_evidence) < 0
    looks_tolerable = 0 < tested.harm.worse_by <= guardrail.tolerance
    is_late_beyond = tested.late_harm.is_established and tested.late_harm.worse_by > guardrail.tolerance
    has_faded |= tested.harm.is_established and looks_tolerable and not is_late_beyond
    for harm in (tested.harm, tested.late_harm):
        effect = partial(reasons.effect, tested, harm, bars.harm_bar)
        is_beyond = harm.worse_by > guardrail.tolerance
        # Had it not rested on settling units, it would have aborted.
        yield Symptom(
            "hold", "guardrail", harm.is_established and is_beyond, partial(effect, reasons.WHILE_SETTLING), has_faded
        )
        within = partial(effect, reasons.against_tolerance("within", guardrail.tolerance))
        yield Symptom("warn", "guardrail", harm.is_established and 0 < harm.worse_by <= guardrail.tolerance, within)
    is_typical_only = tested.harm.log_typical >= bars.harm_bar and not tested.harm.is_established
    typical = partial(reasons.typical_units_worse, tested, bars.harm_bar)
    is_beyond = tested.harm.typical_worse_by > guardrail.tolerance
    yield Symptom("hold" if is_beyond else "warn", "guardrail", is_typical_only, typical, has_faded)

    limit = partial(reasons.past_limit, tested, guardrail.limit, bars.harm_bar, ", but the control may be too")
    yield Symptom("hold", "limit", check.log_limit >= bars.harm_bar, limit, check.log_limit < 0)
    twyman = partial(reasons.too_good, tested)
    yield Symptom("hold", "twyman", check.log_twyman >= bars.check_bar, twyman, check.log_twyman < 0)
    degraded = partial(reasons.degraded, tested, tested.role == GUARDRAIL)
    yield Symptom("hold", "degraded", check.past_z >= DEGRADED_Z, degraded, check.past_z <= 0)
    is_heard = tested.silent_event is None
    yield Symptom("hold", "silent", check.is_still_exposed, partial(reasons.silent_feed, tested), is_heard)
    yield Symptom("warn", "silent", check.is_unheard, partial(reasons.unheard, tested))
    yield Symptom("warn", "imbalance", check.log_imbalance >= bars.check_bar, partial(reasons.imbalance, tested))
    arm = evidence.arms[check.outlier_arm]
    yield Symptom("warn", "outlier", check.outlier_share > 0, partial(reasons.outlier, tested, arm), variant=arm)
