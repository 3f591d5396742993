"""The visitors: six hours of history, then live traffic that follows the flags, with repeats and disorder."""

import heapq
import itertools
import random
import threading
import time
from collections.abc import Iterator, Mapping, Sequence

from chaos.cast import BACKLOG, EVEN, HOUR, STAGED, STEADY, Cast
from chaos.feed import Feed
from chaos.recount import Event, Exposure, Purchase
from devtools.flag_hook import HookedFlag

_TICK = 0.1  # seconds
_STEADY_VISITS, _HARMFUL_VISITS = 40, 15  # in each tick; a ramp has one
_VETERANS, _BACKLOG_UNITS = 10_000, 3000
_CONVERSION, _HARMED_CONVERSION = 0.5, 0.15


class Load:
    def __init__(self, cast: Cast, feed: Feed, flags: Mapping[str, HookedFlag], seed: int) -> None:
        self._cast, self._feed, self._flags, self._seed = cast, feed, flags, seed
        self.harming: list[str] = []
        self._rng, self._numbers = random.Random(f"{seed} load"), itertools.count()
        self._veterans: list[Exposure] = []
        self._backlog: Sequence[Event] = []
        self._due: list[tuple[float, int, Event]] = []
        self._withheld: dict[str, list[Event]] = {}  # by topic
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run)

    def write_history(self) -> None:
        start = self._cast.history_start
        # Alone and on one partition, so that the ramps' first holds run from exactly this time.
        pioneers = [self._exposure(name, start, self._flags[name].split) for name in self._cast.ramps * 100]
        self._feed.send_old(pioneers, wait=60, partition=0)
        self._veterans = self._cohort(_VETERANS, start + HOUR / 2)
        purchases = [
            each for buyer in self._veterans for each in self._purchases(buyer.unit, buyer.ts + 1, _CONVERSION)
        ]
        self._feed.send_old([*self._veterans, *purchases], wait=60)
        self._feed.flush()

    def begin_harm(self) -> None:
        self.harming = self._cast.harmful[: len(self.harming) + 1]

    def withhold(self, topic: str) -> None:
        """As if nothing had got through for six hours."""
        with self._lock:
            now, self._withheld[topic] = time.time(), []
            if topic == self._feed.exposures:
                self._backlog = self._cohort(_BACKLOG_UNITS, now - BACKLOG - 1)
                # These buy before their exposures arrive. A purchase from before `lateness` may or may not count.
                for late in self._backlog:
                    for purchase in self._purchases(late.unit, now, _HARMED_CONVERSION):
                        self._feed.send(purchase)
            else:
                buyers = self._rng.sample(self._veterans, _BACKLOG_UNITS)
                times = ((buyer.unit, now - self._rng.uniform(0, BACKLOG)) for buyer in buyers)
                self._backlog = [each for unit, ts in times for each in self._purchases(unit, ts, 1)]

    def release_backlog(self, topic: str) -> None:
        """Six hours of old events, then the live ones that waited behind them."""
        with self._lock:
            self._feed.send_old(self._backlog, wait=0.002)
            for event in self._withheld.pop(topic):
                self._feed.send(event)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        while not self._stopping.wait(_TICK):
            with self._lock:
                now = time.time()
                for event in self._visits(now):
                    delay = self._rng.uniform(0, 1) if self._rng.random() < 0.1 else 0
                    heapq.heappush(self._due, (now + delay, next(self._numbers), event))
                while self._due and self._due[0][0] <= now:
                    event = heapq.heappop(self._due)[2]
                    if (waiting := self._withheld.get(self._feed.topic_of(event))) is None:
                        self._feed.send(event)
                    else:
                        waiting.append(event)
            self._feed.poll()

    def _visits(self, now: float) -> Iterator[Event]:
        for _ in range(_STEADY_VISITS):
            yield (exposure := self._exposure(STEADY, now, EVEN))
            yield self._exposure(STAGED, now, EVEN)._replace(unit=exposure.unit)
            if self._rng.random() < 0.1:
                yield exposure._replace(ts=exposure.ts + 0.5)
            # A few are from before the exposure, and must not count.
            yield from self._purchases(exposure.unit, now + (-1 if self._rng.random() < 0.05 else 0.01), _CONVERSION)
        for name in self._cast.ramps + self.harming * _HARMFUL_VISITS:
            if (flag := self._flags[name]).on:
                yield (exposure := self._exposure(name, now, flag.split))
                is_harmed = name in self.harming and exposure.variant == "treatment"
                yield from self._purchases(exposure.unit, now + 0.01, _HARMED_CONVERSION if is_harmed else _CONVERSION)

    def _cohort(self, size: int, start: float) -> list[Exposure]:
        return [self._exposure(STEADY, start + self._rng.uniform(0, BACKLOG), EVEN) for _ in range(size)]

    def _exposure(self, experiment: str, ts: float, split: Mapping[str, float]) -> Exposure:
        [variant] = self._rng.choices(list(split), list(split.values()))
        return Exposure(f"{self._seed}-{next(self._numbers)}", round(ts, 3), experiment, variant)

    def _purchases(self, unit: str, ts: float, chance: float) -> Iterator[Purchase]:
        for _ in range(self._rng.randint(1, 3) if self._rng.random() < chance else 0):
            purchase = Purchase(unit, round(ts, 3), next(self._numbers), self._rng.randint(1, 9999) / 100)
            yield from [purchase] * (2 if self._rng.random() < 0.1 else 1)
