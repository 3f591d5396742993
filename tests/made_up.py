"""Decisions and progress reports for the tests of what carries them."""

from msgspec.structs import replace

from monitor.decisions import Decision
from monitor.rows import EventCounts
from streams.shard import Progress


def decision(action, number=0, experiment="e", cause="srm", **changes):
    usual = Decision(
        id=f"dec_{action}{number}",
        ts="2027-01-04T10:00:00Z",
        experiment=experiment,
        stage=0,
        action=action,
        cause=cause,
        variant="treatment",
        metric=None,
        units={"control": 600, "treatment": 400},
        reason="A sentence.",
    )
    return replace(usual, **changes)


def progress(oldest, newest=None, is_past_history=True, missing_topics=()):
    return Progress(
        events=EventCounts(),
        oldest=oldest,
        newest=oldest if newest is None else newest,
        slowest_source="events/3",
        is_past_history=is_past_history,
        missing_topics=list(missing_topics),
        lost=0,
        stream_time=0,
    )
