"""Whether one arm's units enrolled later than the other's, and how much of a difference that could explain.

It happens when a flag moves early, late or gradually. Younger units have had less time to act.
"""

import math

from monitor.compiled import Record, inner
from monitor.findings import Findings
from monitor.quantities import SECOND
from monitor.tally import TIME_ORIGIN, Tally

_PLAUSIBLE_Z = 3.0
_STEEPEST = 2.0  # totals are taken to grow no faster than the square of a unit's age


@inner
def head_start(tally: Tally, control: int, treated: int) -> float:
    """Seconds by which the treated units are older on average; 0 if chance explains it."""
    n0, n1 = float(tally.units[control]), float(tally.units[treated])
    first, second = tally.times[control], tally.times[treated]
    mean, gap = (first[0] + second[0]) / (n0 + n1), first[0] / n0 - second[0] / n1
    variance = max((first[1] + second[1]) / (n0 + n1) - mean * mean, 1e-14 * mean * mean)
    return float(gap) if gap * gap > _PLAUSIBLE_Z**2 * variance * (1 / n0 + 1 / n1) else 0.0


@inner
def age_margin(findings: Findings, tally: Tally, stage: Record, test: Record, control: int, window: float) -> float:
    """The relative harm that age could explain, over the stage or, if `window` is finite, in that many seconds."""
    treated = control + test.arm
    gap = head_start(tally, control, treated)
    # Over the stage the older arm has more of everything. In a window, either may.
    if gap == 0 or (gap * test.tested_side < 0 and window == math.inf):
        return 0.0
    enrolled = (tally.times[control, 0] + tally.times[treated, 0]) / (tally.units[control] + tally.units[treated])
    age = (min(findings.look[0].now, stage.end) - TIME_ORIGIN) / SECOND - enrolled - abs(gap) / 2
    # Until its events have had time to come, an arm's total can be any multiple of a younger one's.
    settled_age = min(age - test.maturity, window)
    return _STEEPEST * abs(gap) / settled_age if settled_age > _STEEPEST * abs(gap) else math.inf
