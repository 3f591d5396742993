"""Always-valid intervals for the ratio of two means: the ratios that neither one-sided test rejects."""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from monitor.compiled import Array
from monitor.harm import BET_LOG_WEIGHTS, BET_SIZES

MIN_UNITS = 30  # per arm, since the variances are estimated
_OUTWARD_STEPS = 1.5 ** np.arange(2, 14)  # in standard errors
_HALVINGS = 12


class Arms(NamedTuple):
    """One side of many comparisons."""

    units: Array
    mean: Array
    squares: Array  # around the mean


def ratio_intervals(control: Arms, treated: Arms, alpha: Array) -> tuple[Array, Array]:
    """The lower and upper ends, or NaN where the data cannot bound the ratio yet."""
    known = (np.minimum(control.units, treated.units) >= MIN_UNITS) & (control.mean > 0) & (treated.mean >= 0)
    low, high = np.full((2, len(known)), np.nan)
    if known.any():
        pair = [Arms(*(values[known] for values in arms)) for arms in (control, treated)]
        with np.errstate(all="ignore"):
            low[known], high[known] = (_end(pair[0], pair[1], -np.log(alpha[known]), side) for side in (-1, 1))
    return np.where(np.isnan(high), np.nan, np.nan_to_num(low)), high


def _end(control: Arms, treated: Arms, log_bar: Array, side: int) -> Array:
    """Step away from the estimate to the first rejected ratio, then halve the gap."""
    estimate = treated.mean / control.mean
    spread = np.sqrt(_variance(control, treated, np.maximum(estimate, 0.1))) / control.mean
    spread = np.maximum(spread, 1e-12)
    kept, rejected = estimate, np.full_like(estimate, np.nan)
    for step in _OUTWARD_STEPS:
        ratio = np.maximum(0, estimate + side * step * spread)
        searching, rejects = np.isnan(rejected), _log_evidence(control, treated, ratio, side) >= log_bar
        kept, rejected = np.where(searching & ~rejects, ratio, kept), np.where(searching & rejects, ratio, rejected)
        if not np.isnan(rejected).any():
            break
    for _ in range(_HALVINGS):
        ratio = (kept + rejected) / 2
        rejects = _log_evidence(control, treated, ratio, side) >= log_bar
        kept, rejected = np.where(rejects, kept, ratio), np.where(rejects, ratio, rejected)
    return rejected


def _shrink(control: Arms, treated: Arms, ratio: Array) -> Array:
    """What turns the pooled mean into the control's, if `ratio` is the truth."""
    shrink: Array = (control.units + treated.units) / (control.units + ratio * treated.units)
    return shrink


def _variance(control: Arms, treated: Arms, ratio: Array) -> Array:
    """Of treated - ratio * control: the observed one, or the one that `ratio` implies if that is larger."""
    n0, n1 = control.units, treated.units
    observed = treated.squares / (n1 - 1) / n1 + ratio**2 * control.squares / (n0 - 1) / n0
    between = (treated.mean - control.mean) ** 2 * n0 * n1 / (n0 + n1)
    pooled = (control.squares + treated.squares + between) / (n0 + n1 - 1)
    variance: Array = np.maximum(observed, _shrink(control, treated, ratio) * pooled * (ratio / n1 + ratio**2 / n0))
    return variance


def _log_evidence(control: Arms, treated: Arms, ratio: Array, side: int) -> Array:
    """That the true ratio is below (side 1) or above (side -1) `ratio`."""
    pooled_mean = (control.units * control.mean + treated.units * treated.mean) / (control.units + treated.units)
    effects = np.outer(BET_SIZES, _shrink(control, treated, ratio) * pooled_mean)
    gap = side * (ratio * control.mean - treated.mean)
    log_bets = (effects * gap - effects**2 / 2) / _variance(control, treated, ratio)
    evidence: Array = logsumexp(log_bets + BET_LOG_WEIGHTS[:, None], axis=0)
    return evidence
