"""The stream's own time, which no single client can move."""

from statistics import median_low

from monitor.compiled import Array

_VOTERS = 31
_QUORUM = 5


class StreamClock:
    """The latest time that most of the recently seen units agree on.

    It is a maximum over the last one to two `memory` periods, so that late events do not turn it back,
    and a burst of wrong clocks wears off.
    """

    def __init__(self, memory: int, time: int = 0) -> None:
        self._memory = max(1, memory)
        self._latest: dict[int, int] = {}
        self._period, self._before, self._during = -1, time, time

    @property
    def time(self) -> int:
        return max(self._before, self._during)

    def observe(self, rows: Array, arrived: int) -> None:
        if not len(rows):
            return
        for unit, ts in rows[["unit", "ts"]][-2 * _VOTERS :].tolist():
            self._latest.pop(unit, None)
            self._latest[unit] = ts
        self._latest = dict(list(self._latest.items())[-_VOTERS:])
        if len(self._latest) >= _QUORUM:
            if arrived // self._memory > self._period:
                self._period, self._before, self._during = arrived // self._memory, self._during, 0
            self._during = max(self._during, median_low(self._latest.values()))
