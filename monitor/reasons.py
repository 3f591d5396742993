"""The sentences that explain decisions, each with the same facts as data."""

import math
from typing import Any, NamedTuple

from monitor.census import Diagnosis
from monitor.evidence import Evidence, Found, Tested
from monitor.findings import ADJUSTED, CAPPED, PLAIN
from monitor.quantities import SECOND, finite, iso

_METHODS = {PLAIN: "plain", ADJUSTED: "cuped", CAPPED: "capped"}
_QUALIFIERS = {PLAIN: "", ADJUSTED: ", allowing for the units' history", CAPPED: ", with the largest units capped"}


class Reason(NamedTuple):
    text: str
    details: dict[str, Any] = {}  # noqa: RUF012


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _time(micros: int) -> str:
    return iso(micros - micros % SECOND)


def _odds(log_evidence: float, log_bar: float) -> str:
    evidence = "over a billion" if log_evidence > math.log(1e9) else f"{math.exp(log_evidence):,.0f}"
    return f"The evidence is {evidence} to 1, past the bar of {math.exp(log_bar):,.0f}."


def effect(tested: Tested, harm: Found, log_bar: float, remark: str = "") -> Reason:
    """What a test found, over the stage or in a window."""
    since = _time(harm.since * SECOND) if harm is tested.late_harm else None
    details = {"control": finite(harm.control), "treated": finite(harm.treated), "since": since}
    if since and tested.kind == "quantile":
        shares = f"{harm.treated:.1%} of its values are in the tail, against {harm.control:.1%} in the control"
        text = f"{tested.variant} worsens {tested.metric} since {since} ({shares}){remark}."
        return Reason(f"{text} {_odds(harm.log_evidence, log_bar)}", details | {"method": "tail"})
    verb = "raises" if harm.treated > harm.control else "lowers"
    size = f" by {abs(harm.worse_by):.1%}" if math.isfinite(harm.worse_by) else ""
    qualifier = "" if tested.kind == "quantile" else _QUALIFIERS[harm.method]  # a quantile's levels are always plain
    if since and tested.kind != "ratio":
        qualifier = ", for each enrolled unit in that time"
    levels = f"{number(harm.treated)} against {number(harm.control)} in the control{qualifier}"
    text = f"{tested.variant} {verb} {tested.metric}{size}{f' since {since}' if since else ''} ({levels}){remark}."
    return Reason(f"{text} {_odds(harm.log_evidence, log_bar)}", details | {"method": _METHODS[harm.method]})


def against_tolerance(word: str, tolerance: float) -> str:
    return f", {word} the tolerance of {100 * tolerance:g}%" if tolerance else ""


WHILE_SETTLING = ", but this rests on units enrolled while the flag was settling, when the arms may not be alike"
INVARIANT_MOVED = ", though it is an invariant, so the other results cannot be trusted"


def typical_units_worse(tested: Tested, log_bar: float) -> Reason:
    means = f"{number(tested.harm.treated)} against {number(tested.harm.control)} in the control"
    return Reason(
        f"Typical units in {tested.variant} are {tested.harm.typical_worse_by:.1%} worse off on {tested.metric}, "
        f"though the plain mean ({means}) is not proven worse. {_odds(tested.harm.log_typical, log_bar)}"
    )


def past_limit(tested: Tested, limit: float | None, log_bar: float, remark: str = "") -> Reason:
    level = f"{tested.metric} is {number(tested.check.level)} in {tested.variant}"
    text = f"{level}, past the limit of {limit:g}{remark}. {_odds(tested.check.log_limit, log_bar)}"
    return Reason(text, {"treated": tested.check.level, "limit": limit})


def _times(ratio: float) -> str:
    if ratio == 0 or not math.isfinite(ratio):
        return "0, unlike the control's" if ratio == 0 else "above 0, unlike the control's"
    return f"{ratio:.3g} times the control's"


def too_good(tested: Tested) -> Reason:
    return Reason(
        f"{tested.metric} in {tested.variant} is {_times(tested.check.improved_ratio)}. "
        "An improvement this large is more often a fault in the logging than real."
    )


def imbalance(tested: Tested) -> Reason:
    return Reason(
        f"Before the experiment, {tested.metric} among the units in {tested.variant} was already "
        f"{_times(tested.check.prior_ratio)}. Does the assignment repeat an earlier experiment's?"
    )


def degraded(tested: Tested, has_control: bool) -> Reason:
    since, ratio = _time(tested.check.past_since * SECOND), tested.check.past_ratio
    # For a quantile the ratio is of how often its tail is reached, which says little about its value.
    size = f"at least {ratio:.2g} times" if ratio < 99.5 and tested.kind != "quantile" else "far"
    where = "in both arms" if has_control else f"in {tested.variant}"
    advice = "Look for a cause that they share." if has_control else "There is no control to tell why."
    return Reason(f"Since {since}, {tested.metric} is {size} worse than before {where}. {advice}", {"since": since})


def silent_feed(tested: Tested) -> Reason:
    since = _time(tested.check.silent_since * SECOND)
    return Reason(
        f"No {tested.silent_event!r} event has come since {since}, though exposures go on and it used to come "
        f"steadily. Harm to {tested.metric} could go unseen.",
        {"event": tested.silent_event, "since": since},
    )


def unheard(tested: Tested) -> Reason:
    return Reason(f"No unit has had an event that {tested.metric} needs, so it guards nothing. Is a name misspelt?")


def lost_denominator(tested: Tested, harm: Found, log_bar: float) -> Reason:
    since = f" since {_time(harm.since * SECOND)}" if harm is tested.late_harm else ""
    return Reason(
        f"Units in {tested.variant} send {harm.worse_by:.0%} fewer of the events that {tested.metric} is measured "
        f"on{since}, so harm to it could go unseen. {_odds(harm.log_evidence, log_bar)}"
    )


def outlier(tested: Tested, arm: str) -> Reason:
    check, key = tested.check, f"{tested.check.outlier_unit % 2**64:016x}"
    return Reason(
        f"One unit in {arm} (key {key}) has a total of {number(check.outlier_total)}, {check.outlier_share:.0%} "
        f"of all that {tested.metric} counts. If it is a bot, the plan's `exclude` can leave it out.",
        {"unit_key": key, "total": check.outlier_total, "share": check.outlier_share},
    )


def short_arm(counts: dict[str, int], weights: dict[str, float]) -> Diagnosis:
    """The arm furthest below its share."""
    per_weight = sum(counts.values()) / sum(weights.values())
    arm = min(weights, key=lambda arm: (counts[arm] - per_weight * weights[arm]) / math.sqrt(weights[arm]))
    return Diagnosis(arm, counts[arm], sum(counts.values()), per_weight * weights[arm])


def mismatch(evidence: Evidence, found: Diagnosis) -> Reason:
    since = None if found.since is None else _time(found.since)
    scope = f" with {found.segment} {found.label}" if found.segment else ""
    scope += f" since about {since}" if since else ""
    unknown, shares = evidence.unknown_variants, evidence.shares
    strays = f" {unknown:,} exposures name a variant that is not in the plan." if unknown else ""
    return Reason(
        f"Sample ratio mismatch: {found.variant} has {found.units:,} of {found.total:,} new units{scope} where the "
        f"split gives it {found.expected:,.0f}, {1 - found.units / found.expected:.1%} short. "
        f"{_odds(max(shares.log_sure, shares.log_recent), evidence.bars.mismatch_bar)}{strays}",
        {
            "units": found.units,
            "expected": found.expected,
            "since": since,
            "segment": found.segment,
            "value": found.label,
        },
    )


def no_control(evidence: Evidence) -> Reason:
    short = short_arm(evidence.returning_units, evidence.split)
    return Reason(
        f"Harm cannot be judged: {short.variant} has {short.units:,} returning units where the split gives "
        f"it {short.expected:,.0f}, and too few units are new. Is each variant's exposure logged only once?"
    )


def contamination(evidence: Evidence) -> Reason:
    units = sum(evidence.new_units.values()) + sum(evidence.returning_units.values())
    return Reason(
        f"{evidence.contaminated_units:,} of {units:,} units saw more than one variant in this stage, which hides "
        "harm. Is the unit the id that the flag hashes?"
    )


def unknown_variants(evidence: Evidence) -> Reason:
    return Reason(f"{evidence.unknown_variants:,} exposures name a variant other than {', '.join(evidence.arms)}.")


def uneven_exclusion(evidence: Evidence) -> Reason:
    counts = ", ".join(f"{count:,} in {arm}" for arm, count in evidence.excluded_units.items())
    return Reason(f"The rate limit excludes units unevenly ({counts}), so it may be hiding harm such as retry storms.")
