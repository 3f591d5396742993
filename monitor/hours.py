"""The days and hours in which a ramp may advance."""

import re
from datetime import time
from typing import Annotated
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator, BeforeValidator

from monitor.quantities import EPOCH, MICROSECOND
from monitor.section import Section, suggest

_DAYS = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
_DASH = re.compile(r"\s*[-\u2013]\s*")
_CLOCK = re.compile(r"(\d\d?)(?::([0-5]\d))?")


def _day(word: str) -> int:
    for number, name in enumerate(_DAYS):
        if len(word) >= 3 and name.startswith(word.lower()):
            return number
    raise ValueError(f"{word!r} is not a day; write days like mon-fri or [mon, wed]")


def _days(written: object) -> frozenset[int]:
    days = set()
    for part in written if isinstance(written, list) and written else str(written).split(","):
        first, *others = map(_day, _DASH.split(str(part).strip(), 1))
        days |= {(first + step) % 7 for step in range(((others or [first])[0] - first) % 7 + 1)}
    return frozenset(days)


def _hours(written: object) -> tuple[time, time]:
    ends = [_CLOCK.fullmatch(part) for part in _DASH.split(str(written).strip())]
    minutes = [60 * int(end[1]) + int(end[2] or 0) for end in ends if end]
    if len(ends) != 2 or len(minutes) != 2 or max(minutes) > 24 * 60 or minutes[0] == minutes[1]:
        raise ValueError(f"{written!r} is not a range of hours; write it like 09:00-17:00, on the 24-hour clock")
    first, end = (time(each // 60 % 24, each % 60) for each in minutes)
    return first, end


def _zone(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except (KeyError, ValueError, OSError):
        hint = suggest(name, available_timezones())
        advice = hint if hint.startswith("did") else "write it like Europe/Amsterdam or UTC"
        raise ValueError(f"{name!r} is not a time zone; {advice}") from None


class Hours(Section):
    zone: Annotated[str, AfterValidator(_zone)]
    days: Annotated[frozenset[int], BeforeValidator(_days)] = frozenset(range(7))
    hours: Annotated[tuple[time, time], BeforeValidator(_hours)] = (time(), time())

    def include(self, moment: int) -> bool:
        """A range that passes midnight belongs to the day on which it begins."""
        local, (first, end) = (EPOCH + moment * MICROSECOND).astimezone(ZoneInfo(self.zone)), self.hours
        if local.time() >= first:
            return local.weekday() in self.days and (end <= first or local.time() < end)
        return (local.weekday() - 1) % 7 in self.days and local.time() < end <= first

    def in_words(self) -> str:
        days = ", ".join(_DAYS[day][:3] for day in sorted(self.days)) if len(self.days) < 7 else "every day"
        return f"{days}, {self.hours[0]:%H:%M} to {self.hours[1]:%H:%M} in {self.zone}"
