"""How an error rate is shared between a stage and its endless windows, and what a live window must allow for."""

import math

from monitor.compiled import inner
from monitor.findings import Findings
from monitor.lanes import LANES
from monitor.tally import Tally
from monitor.windows import LENGTHS

LOG_STAGE_SHARE = math.log(0.8)
_LANE_SHARE = 0.2 / LANES
_HALF_LIFE = 16  # three times this many windows use half of a lane's share
JITTER = 5  # seconds by which one arm's events may trail another's


@inner
def log_window_share(tally: Tally, stage: int, lane: int) -> float:
    """For a window that began after the stage. Over all of a lane's windows these add up to its share."""
    earlier = (tally.window_starts[0, lane] - tally.opened[stage] - 1) // LENGTHS[lane]
    share = math.sqrt(_HALF_LIFE / (_HALF_LIFE + earlier)) - math.sqrt(_HALF_LIFE / (_HALF_LIFE + earlier + 1))
    return math.log(_LANE_SHARE * share)


@inner
def age_of(tally: Tally, lane: int) -> float:
    return float(tally.clock[0] + 1 - tally.window_starts[0, lane])


@inner
def in_flight_share(findings: Findings, tally: Tally, lane: int) -> float:
    """Of a window's events, those that one arm may have and the other not."""
    return min(1.0, (JITTER + _unforeseen(tally, lane)) / age_of(tally, lane)) if findings.look[0].patience else 0.0


@inner
def _unforeseen(tally: Tally, lane: int) -> float:
    """Doubled, since traffic may have been heavier in those seconds."""
    return float(2 * tally.displaced[lane] if tally.displaced[lane] > JITTER else 0.0)


@inner
def is_swamped(tally: Tally, lane: int) -> bool:
    """By a source that was read late. Its partition may hold one arm only."""
    return _unforeseen(tally, lane) > age_of(tally, lane)


@inner
def enclosing_lane(tally: Tally, lane: int) -> int:
    """The youngest window that began well before this one, or -1.

    A burst that straddles a window's start can leave one arm's events outside it, but not outside this one.
    """
    starts, youngest = tally.window_starts[0], -1
    for other in range(LANES):
        if starts[other] <= starts[lane] - JITTER and (youngest < 0 or starts[other] > starts[youngest]):
            youngest = other
    return youngest
