"""When each kind of event was last heard, and whether its silence since then is out of character.

Silence is counted in exposures, so a quiet night is none, and it is judged against the gaps that the event
has come back from, so events that are batched or trail their exposures are none either.
"""

from monitor.compiled import Record, inlined, inner, kernel
from monitor.quantities import SECOND
from monitor.tables import Tables
from monitor.tally import EXPOSURES, FIRST_EXPOSED, Tally

_TIMES_THE_USUAL = 3
_STEADY = 10  # an event is steady if its usual gap is under a tenth of the exposures, and its longest under half


@inlined
def note_exposure(tally: Tally, experiment: int) -> None:
    tally.traffic[EXPOSURES] += 1
    tally.traffic[FIRST_EXPOSED] = tally.traffic[FIRST_EXPOSED] or tally.clock[0]
    tally.last_exposed[experiment] = tally.clock[0]


@inlined
def note_event(tally: Tally, selector: int) -> None:
    feed, exposures, now = tally.feeds[selector], tally.traffic[EXPOSURES], tally.clock[0]
    if exposures:
        gap, seconds = exposures - feed.exposures, now - max(feed.second, tally.traffic[FIRST_EXPOSED])
        feed.most_seconds = max(feed.most_seconds, seconds)
        feed.usual_gap = max(feed.usual_gap, min(gap, feed.longest_gap))
        if gap > feed.longest_gap:
            feed.longest_gap, feed.wait = gap, seconds
    feed.exposures, feed.second = exposures, now


@inlined
def note_delay(tally: Tally, selector: int, delay: int) -> None:
    """Each step towards the latest delay is small, so the estimate settles on the median."""
    feed = tally.feeds[selector]
    feed.delay += (1 + (feed.delay >> 5)) * (int(delay > feed.delay * SECOND) - int(0 <= delay < feed.delay * SECOND))


@inner
def _is_silent(tables: Tables, tally: Tally, feed: Record) -> bool:
    is_steady = 0 < _STEADY * feed.usual_gap <= feed.exposures and 2 * feed.longest_gap < feed.exposures
    is_overdue = (tally.clock[0] - feed.second) * SECOND > tables.rules[0].lateness
    exposures_since = (feed.shard_exposures or tally.traffic[EXPOSURES]) - feed.exposures
    return bool(is_steady and is_overdue and exposures_since > _TIMES_THE_USUAL * feed.usual_gap)


@inner
def weigh_feeds(tables: Tables, tally: Tally, stage: Record, test: Record, found: Record) -> None:
    """Of the events that a guardrail counts."""
    found.silent_feed, found.is_still_exposed, found.longest_lull, found.longest_wait = -1, False, 0, 0
    for selector in tables.needs[test.first_need : test.end_need]:
        feed = tally.feeds[selector]
        found.longest_lull = max(found.longest_lull, feed.most_seconds, 4 * feed.delay)
        found.longest_wait = max(found.longest_wait, feed.wait)
        if _is_silent(tables, tally, feed):
            found.silent_feed, found.silent_since = selector, feed.second
            exposed_after = (tally.last_exposed[stage.experiment] - feed.second) * SECOND
            found.is_still_exposed = exposed_after > tables.rules[0].lateness


@kernel
def is_heard(tables: Tables, tally: Tally, index: int, number: int) -> bool:
    """Whether a stage has had any event that a test cannot do without. Having no errors may be health."""
    stage, test = tables.stages[index], tables.tests[number]
    reading = tables.readings[test.plain]
    slot, is_heard = reading.y if reading.y >= 0 else reading.x, reading.y < 0 and test.side > 0
    for cell in range(stage.first_cell, stage.first_cell + stage.strata * stage.arms):
        is_heard |= tally.sums[cell, slot].nonzero > 0
    return bool(is_heard)
