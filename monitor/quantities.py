"""Durations, percentages and instants, as a plan writes them and as the code counts them."""

import math
import re
from datetime import UTC, datetime, timedelta
from typing import Annotated

from pydantic import BeforeValidator, Field

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)
SECOND = 1_000_000  # all times in the code are microseconds since the epoch
ALWAYS = -(2**62)
NEVER = 2**62

_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_NUMBER = r"(\d{1,9}(?:\.\d+)?|\.\d+)"
_DURATION_PART = re.compile(_NUMBER + r"\s*(ms|s|m|h|d|w)\s*")
_PERCENT = re.compile(_NUMBER + r"\s*%")
_LONGEST = timedelta(days=3650)


def micros(moment: datetime | timedelta) -> int:
    return (moment - EPOCH if isinstance(moment, datetime) else moment) // MICROSECOND


def iso(time: int) -> str:
    return (EPOCH + time * MICROSECOND).isoformat().replace("+00:00", "Z")


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def in_words(seconds: float) -> str:
    """As a plan would write it, to the two largest units."""
    parts, rest = list[str](), math.ceil(seconds)
    for unit in "dhms":
        count, rest = divmod(rest, int(_SECONDS_IN[unit]))
        if count or parts:
            parts.append(f"{count:,}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"


def _duration(written: object) -> timedelta:
    text = str(written).strip()
    if text != "0" and (not text or _DURATION_PART.sub("", text)):
        raise ValueError(f"{text!r} is not a duration; write a number and its unit: 90s, 15m, 1h30m or 2d")
    seconds = sum(float(number) * _SECONDS_IN[unit] for number, unit in _DURATION_PART.findall(text))
    if seconds > _LONGEST.total_seconds():
        raise ValueError(f"{text} is longer than the limit of {_LONGEST.days}d")
    return timedelta(seconds=seconds)


def _fraction(written: object) -> float:
    text = str(written).strip()
    if match := _PERCENT.fullmatch(text):
        return float(match[1]) / 100
    if re.fullmatch(r"0(\.0*)?", text):
        return 0.0
    raise ValueError(f"{text!r} is not a percentage; write a size from 0 up with the sign, such as 5% or 0.5%")


def _probability(written: object) -> object:
    return _fraction(written) if str(written).endswith("%") else written


def _rate(written: object) -> tuple[int, timedelta]:
    count, _, period = (part.strip() for part in str(written).partition("/"))
    if not count.isdecimal() or not 0 < int(count) < 10**9 or not period:
        raise ValueError(f"{written!r} is not a rate; write events per period, such as 600/1m")
    duration = _duration(period if period[0].isdigit() else f"1{period}")
    if duration < timedelta(seconds=1):
        raise ValueError("the period must be at least 1s")
    return int(count), duration


def _instant(written: object) -> datetime:
    try:
        moment = datetime.fromisoformat(str(written))
    except ValueError:
        raise ValueError(f"{written!r} is not a time; write it like 2027-01-05T09:00:00Z") from None
    if moment.tzinfo is None:
        raise ValueError(f"{written} has no time zone; write {moment.isoformat()}Z for UTC, or add an offset")
    return moment


Duration = Annotated[timedelta, BeforeValidator(_duration)]
Fraction = Annotated[float, BeforeValidator(_fraction)]
ErrorRate = Annotated[float, BeforeValidator(_probability), Field(gt=0, le=0.5)]
TrafficPercent = Annotated[float, BeforeValidator(lambda text: str(text).rstrip("% ")), Field(ge=0, le=100)]
Instant = Annotated[datetime, BeforeValidator(_instant)]
Rate = Annotated[tuple[int, timedelta], BeforeValidator(_rate)]
Share = Annotated[float, BeforeValidator(_probability)]
