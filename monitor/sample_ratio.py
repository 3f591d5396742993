"""The sample ratio test: an exact e-process for each arm's share. See docs/statistics.md."""

import math

import numpy as np

from monitor.compiled import Array, inlined
from monitor.layout import Tables

_TILTS = 0.005 * 2.0 ** np.arange(10)
_LOG_WEIGHTS = np.log(np.array([4, 6, 6, 6, 4, 2, 1, 1, 1, 1]) / 64)  # for each sign
_PLAUSIBLE_Z = 3.0


@inlined
def log_add(first: float, second: float) -> float:
    if first == -math.inf:
        return second
    return max(first, second) + math.log1p(math.exp(-abs(first - second)))


@inlined
def _surplus_z(count: int, total: int, share: float) -> float:
    return (count - total * share) / math.sqrt(total * share * (1 - share)) if total else 0.0


@inlined
def fits_share(count: int, total: int, share: float) -> bool:
    return abs(_surplus_z(count, total, share)) <= _PLAUSIBLE_Z


@inlined
def _log_evidence(count: int, total: int, share: float, sign: int) -> float:
    """That the arm has more (sign 1) or fewer (sign -1) units than its share."""
    evidence = -math.inf
    for k in range(len(_TILTS)):
        tilt = sign * _TILTS[k]
        log_bet = tilt * count - total * math.log1p(share * math.expm1(tilt))
        evidence = log_add(evidence, _LOG_WEIGHTS[k] + log_bet)
    return evidence


@inlined
def log_mismatch(tables: Tables, stage: int, stratum: int, units: Array, earlier_units: Array) -> float:
    """The mean over arms of the evidence that an arm is off its share.

    An arm is short only against the others' `earlier_units`, and in surplus only by its own. Exposures
    that are merely in flight then prove nothing, and the evidence can only be lower than the exact one.
    """
    first = tables.stages[stage].first_cell + stratum * tables.stages[stage].arms
    end = first + tables.stages[stage].arms
    weight, total, earlier_total, arms = 0.0, 0, 0, 0
    for cell in range(first, end):
        if tables.cells[cell].weight:
            weight += tables.cells[cell].weight
            total += units[cell]
            earlier_total += min(units[cell], earlier_units[cell])
            arms += 1
    evidence = -math.inf
    for cell in range(first, end):
        share = tables.cells[cell].weight / weight
        # Within 1.5 deviations the evidence is nowhere near any bar, so skip the logarithms.
        if 0 < share < 1 and abs(_surplus_z(units[cell], total, share)) > 1.5:
            now, earlier = units[cell], min(units[cell], earlier_units[cell])
            evidence = log_add(evidence, _log_evidence(now, now + earlier_total - earlier, share, -1))
            evidence = log_add(evidence, _log_evidence(earlier, earlier + total - now, share, 1))
    return evidence - math.log(arms)
