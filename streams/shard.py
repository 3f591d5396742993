"""A shard: its share of the units, and how far each source has been folded into them."""

import msgspec
import numpy as np

from monitor.clock import StreamClock
from monitor.fold import Fold
from monitor.quantities import NEVER, SECOND, micros
from monitor.rows import ROW, EventCounts
from monitor.snapshot import Snapshot
from monitor.windows import note_displaced
from streams.frames import ARRIVAL, OFFSET, SOURCE_INDEX, Frame, Position, source_name


class Progress(msgspec.Struct, frozen=True):
    """What the judge needs in order to trust a shard's statistics."""

    events: EventCounts
    oldest: int  # every source has been folded up to this broker time
    newest: int
    slowest_source: str
    is_past_history: bool
    missing_topics: list[str]
    lost: int
    stream_time: int
    layout: str = ""  # its fingerprint


class Sources(msgspec.Struct):
    partitions: dict[str, int] = {}
    positions: dict[str, Position] = {}
    as_of: dict[str, int] = {}

    def names(self) -> list[str]:
        return [source_name(topic, number) for topic, count in self.partitions.items() for number in range(count)]


class Shard:
    def __init__(self, fold: Fold, sources: Sources, stream_time: int = 0) -> None:
        self.fold = fold
        self.sources = sources
        self.clock = StreamClock(micros(fold.layout.plan.lateness), stream_time)
        self.snapshot: Snapshot | None = None  # one that is being taken
        self.changes = 0  # rises whenever the statistics may have changed

    def apply(self, frame: Frame) -> dict[str, Position]:
        """Fold the rows not had before. Returns where to rewind each source that would leave a hole."""
        holes = {}
        first_unseen = np.empty(len(frame.spans), OFFSET)
        read_until = np.array([self.sources.as_of.get(span.source, 0) for span in frame.spans])
        for index, span in enumerate(frame.spans):
            known = self.sources.positions.get(span.source, Position())
            first_unseen[index] = known.offset
            if span.start > known.offset:
                holes[span.source], first_unseen[index] = known, NEVER
            elif span.end.offset >= known.offset:
                self.sources.positions[span.source] = span.end
                self.sources.as_of[span.source] = max(span.as_of, self.sources.as_of.get(span.source, 0))
        self.sources.partitions = frame.partitions or self.sources.partitions

        if frame.rows:
            rows, arrivals = np.frombuffer(frame.rows, ROW), np.frombuffer(frame.arrivals, ARRIVAL)
            sources = np.frombuffer(frame.sources, SOURCE_INDEX)
            unseen = np.frombuffer(frame.offsets, OFFSET) >= first_unseen[sources]
            if not unseen.all():
                rows, arrivals, sources = rows.compress(unseen), arrivals.compress(unseen), sources.compress(unseen)
            if len(rows) and read_until.min() < self.fold.tally.window_starts.max() * SECOND:
                # A producer's slow clock makes arrivals early, but cannot turn its source's progress back.
                note_displaced(self.fold.tally, np.maximum(arrivals, read_until[sources] // SECOND).min())
            arrived = max(self.sources.as_of.get(span.source, span.as_of) for span in frame.spans)
            if frame.labels:
                exposures = np.isin(rows["subject"], self.fold.layout.exposure_subjects)
                rows["value"][exposures] = self.fold.segments.recode(rows["value"][exposures], frame.labels)
            if self.snapshot:
                self.snapshot.preserve(rows["unit"])
            self.fold.add(rows, arrived, arrivals)
            self.changes += 1
            self.clock.observe(rows, arrived)
        if any(frame.partitions.values()) and not self.snapshot:
            self.fold.forget(min(self.sources.as_of.get(name, 0) for name in self.sources.names()))
        return holes

    def progress(self) -> Progress:
        names = self.sources.names()
        times = {name: self.sources.as_of.get(name, 0) for name in names}
        return Progress(
            events=sum((position.counts for position in self.sources.positions.values()), EventCounts()),
            oldest=min(times.values(), default=0),
            newest=max(times.values(), default=0),
            slowest_source=min(names, key=times.__getitem__, default=""),
            is_past_history=all(self.sources.positions.get(name, Position()).is_past_history for name in names),
            missing_topics=[topic for topic, count in self.sources.partitions.items() if not count],
            lost=sum(position.lost for position in self.sources.positions.values()),
            stream_time=self.clock.time,
            layout=self.fold.layout.fingerprint,
        )
