"""Whether one arm's units enrolled later than the other's, and how much of a difference that could explain.

It happens when a flag moves early, late or gradually. Younger units have had less time to act.
"""

import math

from monitor.compiled import Record, inner
from monitor.findings import Findings
from monitor.lanes import LANES
from monitor.quantities import SECOND
from monitor.sample_ratio import ENOUGH_NEWCOMERS, PLAUSIBLE_Z, fits_share, planned_share
from monitor.tally import TIME_ORIGIN, Tally
from monitor.window_budget import age_of

_SHORTEST_WAIT, _DELAYS_TO_WAIT = 120, 4  # seconds, and median delays, for a unit's events to come
_STEEPEST = 2.0  # totals are taken to grow no faster than the square of a unit's age


@inner
def head_start(tally: Tally, control: int, treated: int) -> float:
    """Seconds by which the treated units are older on average; 0 if chance explains it."""
    n0, n1 = float(tally.units[control]), float(tally.units[treated])
    first, second = tally.times[control], tally.times[treated]
    mean, gap = (first[0] + second[0]) / (n0 + n1), first[0] / n0 - second[0] / n1
    variance = max((first[1] + second[1]) / (n0 + n1) - mean * mean, 1e-14 * mean * mean)
    return float(gap) if gap * gap > PLAUSIBLE_Z**2 * variance * (1 / n0 + 1 / n1) else 0.0


@inner
def age_margin(findings: Findings, tally: Tally, stage: Record, test: Record, control: int, window: float) -> float:
    """The relative harm that age could explain, over the stage or, if `window` is finite, in that many seconds."""
    tables, treated = findings.tables, control + test.arm
    gap = head_start(tally, control, treated)
    # Over the stage the older arm has more of everything. A ratio, or a window, may lean either way.
    if gap == 0 or (gap * test.tested_side < 0 and window == math.inf and tables.readings[test.tested].y < 0):
        return 0.0
    wait = _SHORTEST_WAIT
    for selector in tables.needs[test.first_need : test.end_need]:
        wait = max(wait, _SHORTEST_WAIT + _DELAYS_TO_WAIT * tally.feeds[selector].delay)
    wait = min(wait, test.maturity)
    if _has_been_even_for(findings, tally, control, treated, window + wait):
        return 0.0
    enrolled = (tally.times[control, 0] + tally.times[treated, 0]) / (tally.units[control] + tally.units[treated])
    age = (min(findings.look[0].now, stage.end) - TIME_ORIGIN) / SECOND - enrolled - abs(gap) / 2
    # Until its events have had time to come, an arm's total can be any multiple of a younger one's.
    settled_age = min(age - wait, window)
    return _STEEPEST * abs(gap) / settled_age if settled_age > _STEEPEST * abs(gap) else math.inf


@inner
def _has_been_even_for(findings: Findings, tally: Tally, control: int, treated: int, seconds: float) -> bool:
    """Whether some window at least this old has enrolled units by the split, so that the gap is older."""
    tables = findings.tables
    for lane in range(LANES):
        joined = tally.windows[tables.cells[treated].first_window_row, lane]
        total = joined + tally.windows[tables.cells[control].first_window_row, lane]
        is_recent = ENOUGH_NEWCOMERS <= total < tally.detail_units[control] + tally.detail_units[treated]
        if (
            age_of(tally, lane) >= seconds
            and is_recent
            and fits_share(joined, total, planned_share(tables, control, treated))
        ):
            return True
    return False
