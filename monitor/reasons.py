"""The sentences that explain decisions."""

import math

from monitor.evidence import Harm, SampleRatio


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def short_arm(counts: dict[str, int], weights: dict[str, float]) -> tuple[str, float]:
    """The arm furthest below its share, and the units it should have."""
    per_weight = sum(counts.values()) / sum(weights.values())
    arm = min(weights, key=lambda arm: (counts[arm] - per_weight * weights[arm]) / math.sqrt(weights[arm]))
    return arm, per_weight * weights[arm]


def _odds(log_evidence: float, log_bar: float) -> str:
    evidence = "over a billion" if log_evidence > math.log(1e9) else f"{math.exp(log_evidence):,.0f}"
    return f"The evidence is {evidence} to 1, past the bar of {math.exp(log_bar):,.0f}."


def _effect(harm: Harm) -> str:
    verb = "raises" if harm.treated > harm.control else "lowers"
    size = f" by {abs(harm.worse_by):.1%}" if math.isfinite(harm.worse_by) else ""
    means = f"{number(harm.treated)} against {number(harm.control)} in the control"
    return f"{harm.variant} {verb} {harm.metric}{size} ({means})"


def harm_beyond_tolerance(harm: Harm, tolerance: float) -> str:
    beyond = f", beyond the tolerance of {100 * tolerance:g}%" if tolerance else ""
    return f"{_effect(harm)}{beyond}. {_odds(harm.log_raw, harm.log_bar)}"


def harm_within_tolerance(harm: Harm, tolerance: float) -> str:
    return f"{_effect(harm)}, within the tolerance of {100 * tolerance:g}%. {_odds(harm.log_raw, harm.log_bar)}"


def harm_while_settling(harm: Harm) -> str:
    caveat = "but this rests on units enrolled while the flag was settling, when the arms may not be alike"
    return f"{_effect(harm)}, {caveat}. {_odds(harm.log_raw, harm.log_bar)}"


def typical_units_worse(harm: Harm) -> str:
    means = f"{number(harm.treated)} against {number(harm.control)} in the control"
    return (
        f"Typical units in {harm.variant} are worse off on {harm.metric}, though the plain mean ({means}) "
        f"is not proven worse. {_odds(harm.log_capped, harm.log_bar)}"
    )


def harm_faded(variant: str | None, metric: str | None) -> str:
    return f"The evidence that {variant} harms {metric} has faded."


def mismatch(ratio: SampleRatio, unknown_variants: int) -> str:
    arm, expected = short_arm(ratio.new_units, ratio.split)
    count, total = ratio.new_units[arm], sum(ratio.new_units.values())
    strays = f" {unknown_variants:,} exposures name a variant that is not in the plan." if unknown_variants else ""
    return (
        f"Sample ratio mismatch: {arm} has {count:,} of {total:,} new units where the split gives it "
        f"{expected:,.0f}, {1 - count / expected:.1%} short. {_odds(ratio.log_sure, ratio.log_bar)}{strays}"
    )


def no_control(ratio: SampleRatio) -> str:
    arm, expected = short_arm(ratio.returning_units, ratio.split)
    return (
        f"Harm cannot be judged: {arm} has {ratio.returning_units[arm]:,} returning units where the split gives "
        f"it {expected:,.0f}, and too few units are new. Is each variant's exposure logged only once?"
    )
