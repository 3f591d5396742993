"""The tests that rampguard is compared with, on the same events. docs/calibration.md has their sources."""

import numba
import numpy as np

from calibration.events import EXPOSURE
from calibration.populations import Population, Totals
from monitor.compiled import Array

PEERS = ("GrowthBook", "Safe Rollouts", "mSPRT")
ALPHA = 0.05
_MIN_UNITS = 30  # per arm
_TUNING_UNITS = 5000
_MIN_METRIC_TOTAL = 150
_PRIOR_LIFT = 0.1


@numba.njit(cache=True)
def _running_sums(units, is_exposure, xs, ys, treated):
    """At each look, for each arm: units, and the sums of x, y, xx, xy and yy over their totals."""
    totals, is_enrolled = np.zeros((len(treated), 2)), np.zeros(len(treated), np.bool_)
    sums, looks, count, due = np.zeros((2, 6)), np.empty((len(units) // 256 + 600, 2, 6)), 0, 0
    for row, unit in enumerate(units):
        arm, dx, dy = int(treated[unit]), xs[row], ys[row]
        if is_exposure[row]:
            # A look comes before an exposure, so that it never parts a unit from events of the same instant.
            if row >= due:
                looks[count], count, due = sums, count + 1, row + min(256, 1 + row // 50)
            if is_enrolled[unit]:
                continue
            is_enrolled[unit] = True
            sums[arm, 0] += 1
        if is_enrolled[unit]:
            x, y = totals[unit, 0], totals[unit, 1]
            totals[unit, 0], totals[unit, 1] = x + dx, y + dy
            for index, change in enumerate((dx, dy, dx * (2 * x + dx), dx * y + dy * (x + dx), dy * (2 * y + dy))):
                sums[arm, 1 + index] += change
    looks[count] = sums
    return looks[: count + 1]


def _first(is_past: Array, treated_units: Array) -> float:
    return float(treated_units[is_past.argmax()]) if is_past.any() else np.inf


@np.errstate(all="ignore")  # empty arms give NaN, which passes no bar
def peer_aborts(rows: Array, amounts: Totals, treated: Array, side: int) -> dict[str, float]:
    """Treated units at each peer's abort, or infinity."""
    is_exposure = rows["subject"] == EXPOSURE
    ys = 1.0 * is_exposure if amounts.y is None else amounts.y
    n, x, y, xx, xy, yy = _running_sums(rows["unit"], is_exposure, amounts.x, ys, treated).T
    mean, units = x / y, n.sum(0)
    spread = (xx - 2 * mean * xy + mean**2 * yy) / (n - 1) * (n / y) ** 2  # by the delta method
    variance = (spread / n).sum(0)
    z = np.where(((n >= _MIN_UNITS) & (spread > 1e-12)).all(0), side * (mean[1] - mean[0]) / np.sqrt(variance), 0)

    surprise = -2 * np.log(2 * ALPHA)
    information = units * (surprise + np.log1p(surprise)) / _TUNING_UNITS
    growthbook = z > np.sqrt(2 * (1 + 1 / information) * np.log1p(np.sqrt(1 + information) / (2 * ALPHA)))
    information = (_PRIOR_LIFT * mean[0]) ** 2 / variance
    msprt = z > np.sqrt((1 + 1 / information) * (np.log1p(information) + surprise))
    verdicts = (growthbook, growthbook & (x.max(0) >= _MIN_METRIC_TOTAL), msprt)
    return {name: _first(is_past, n[1]) for name, is_past in zip(PEERS, verdicts, strict=True)}


def oracle_abort(
    rows: Array, treated: Array, share: float, onset: int, healthy: Population, harmful: Population
) -> float:
    """Wald's test, told both populations and when the harm begins, against the common one closest to them."""
    totals = Totals(*(np.bincount(rows["unit"], each)[onset:] for each in healthy.amounts(rows) if each is not None))
    gain = harmful.log_likelihood(totals) - healthy.log_likelihood(totals)
    evidence = np.cumsum(treated[onset:] * gain - np.logaddexp(np.log(share) + gain, np.log1p(-share)))
    return _first(evidence >= -np.log(ALPHA), treated.cumsum()[onset:])
