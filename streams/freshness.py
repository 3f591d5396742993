"""Whether the shards' published statistics describe the present, and can be compared across arms."""

from collections.abc import Mapping
from dataclasses import replace

from monitor.evidence import Freshness
from monitor.quantities import SECOND
from streams.shard import Progress

MAX_SKEW = 2 * SECOND
MAX_LAG = 5 * SECOND


def assess(shards: list[Progress | None], now: int) -> Freshness:
    reported = [progress for progress in shards if progress]
    if len(reported) < len(shards):
        return Freshness("lagging", f"shard {shards.index(None)} has not reported under this plan", comparable=False)
    if not all(progress.is_past_history for progress in reported):
        return Freshness("catching_up", "the topics' history has not been read to its end", comparable=False)
    uneven = max(reported, key=lambda progress: progress.newest - progress.oldest)
    if uneven.newest - uneven.oldest > MAX_SKEW:
        return Freshness("skewed", f"{uneven.slowest_source} is behind the other partitions", comparable=False)
    if missing := [topic for progress in reported for topic in progress.missing_topics]:
        return Freshness("lagging", f"the topic {missing[0]} does not exist")
    # Shards hold random units, so one that lags leaves the arms comparable.
    if (lag := now - min(progress.oldest for progress in reported)) > MAX_LAG:
        return Freshness("lagging", f"the statistics are {lag // SECOND:,} s old")
    return Freshness()


def naming(problems: Mapping[str, str], freshness: Freshness) -> Freshness:
    """With the source partitions that cannot be read, which are the likeliest reason for data that is not current."""
    if not problems or freshness.state == "current":
        return freshness
    (source, problem), others = next(iter(problems.items())), len(problems) - 1
    named = f"{source} and {others:,} more" if others else source
    return replace(freshness, detail=f"{named} cannot be read ({problem})")


class Watchdog:
    """Calls the data stale once it has not been current for `limit`. Reading history is not a fault."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._well_at: int | None = None
        self._events = 0

    def check(self, freshness: Freshness, events: int, now: int) -> Freshness:
        is_well = freshness.state == "current" or (freshness.state == "catching_up" and events > self._events)
        if is_well or self._well_at is None:
            self._well_at = now
        self._events = events
        return replace(freshness, state="stale") if now - self._well_at > self.limit else freshness
