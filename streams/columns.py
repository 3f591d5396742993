"""Turn a batch of events into rows, without touching each from Python.

msgspec writes the batch as MessagePack in a single call, several times faster than reading the fields
one by one, and a kernel walks that. It reads only msgspec's own output, so it trusts the structure.
"""

import math
from datetime import datetime
from enum import IntEnum

import msgspec
import numpy as np

from monitor.compiled import Array, Record, float_from_bits, inlined, inner, kernel
from monitor.keys import key_of_bytes, key_of_integer, mix
from monitor.metrics import EXPOSURE
from monitor.quantities import SECOND
from monitor.rows import IS_COPY

LARGEST_VALUE = 1e15
_YEAR_10000 = 253_402_300_800 * SECOND
_NO_TIME = -(2**63)
_EXPOSURE = np.frombuffer(EXPOSURE.encode(), np.uint8)
_FALSE, _TRUE, _LARGE_MAP = 0xC2, 0xC3, 0xDE
_NIL, _FLOAT, _TIME_32, _TIME_64, _TIME_96 = 0xC0, 0xCB, 0xD6, 0xD7, 0xC7


class Event(msgspec.Struct, gc=False):
    """The kernel expects the fields in this order."""

    event: str | int | None = None
    unit: str | int | None = None
    experiment: str | int | None = None
    variant: str | int | None = None
    id: str | int | None = None
    ts: datetime | float | None = None
    value: float | None = None


class Fault(IntEnum):
    """Why an event was rejected. Users see the names, in lower case."""

    INVALID_JSON = 1
    NOT_AN_OBJECT = 2
    MISSING_EVENT = 3
    MISSING_UNIT = 4
    MISSING_TS = 5
    MISSING_EXPERIMENT = 6
    MISSING_VARIANT = 7
    INVALID_EVENT = 8
    INVALID_UNIT = 9
    INVALID_TS = 10
    INVALID_EXPERIMENT = 11
    INVALID_VARIANT = 12
    INVALID_ID = 13
    INVALID_VALUE = 14
    NOT_UTF8 = 15
    INVALID_CSV_ROW = 16


@kernel
def fill_rows(packed: Array, properties: int, rows: Array, faults: Array) -> None:
    """Each event has the fields of Event, then so many scalar `properties`."""
    exposure = key_of_bytes(_EXPOSURE, 0, len(_EXPOSURE))
    at = 1 if packed[0] < 0xA0 else 3 if packed[0] == 0xDC else 5
    for index in range(len(rows)):
        event, at = _read_key(packed, _skip_name(packed, at + (3 if packed[at] == _LARGE_MAP else 1)))
        unit, at = _read_key(packed, _skip_name(packed, at))
        experiment, at = _read_key(packed, _skip_name(packed, at))
        variant, at = _read_key(packed, _skip_name(packed, at))
        identity, at = _read_key(packed, _skip_name(packed, at))
        ts, at = _read_time(packed, _skip_name(packed, at))
        value, at = _read_float(packed, _skip_name(packed, at))
        for _ in range(2 * properties):
            at = _skip_scalar(packed, at)
        if event == 0:
            faults[index] = Fault.MISSING_EVENT.value
        elif unit == 0:
            faults[index] = Fault.MISSING_UNIT.value
        elif ts == _NO_TIME:
            faults[index] = Fault.MISSING_TS.value
        elif not 0 <= ts < _YEAR_10000:
            faults[index] = Fault.INVALID_TS.value
        elif event == exposure and experiment == 0:
            faults[index] = Fault.MISSING_EXPERIMENT.value
        elif event == exposure and variant == 0:
            faults[index] = Fault.MISSING_VARIANT.value
        elif event == exposure:
            _set(rows[index], unit, ts, ~experiment, variant, 0.0)
        elif not abs(value) <= LARGEST_VALUE:
            faults[index] = Fault.INVALID_VALUE.value
        else:
            # Ids such as order numbers are unique only within one unit's events of one name.
            tag = mix(mix(mix(unit) ^ event) ^ identity) & ~IS_COPY if identity else 0
            _set(rows[index], unit, ts, event, tag, value)


@inlined
def _set(row: Record, unit: int, ts: int, subject: int, tag: int, value: float) -> None:
    row.unit, row.ts, row.subject, row.tag, row.value = unit, ts, subject, tag, value


@inlined
def _skip_name(packed: Array, at: int) -> int:
    return at + 1 + (_integer(packed, at, 1) & 0x1F)


@inner
def _skip_scalar(packed: Array, at: int) -> int:
    if packed[at] == _FALSE or packed[at] == _TRUE:
        return at + 1
    return at + 9 if packed[at] == _FLOAT else _read_key(packed, at)[1]


@inlined
def _integer(packed: Array, at: int, size: int) -> int:
    number = 0
    for index in range(size):
        number = (number << 8) | packed[np.uint64(at + index)]
    return number


@inlined
def _read_key(packed: Array, at: int) -> tuple[int, int]:
    """The key of a string or an integer; 0 for nil or an empty string."""
    tag = _integer(packed, at, 1)
    if tag == _NIL:
        return 0, at + 1
    if 0xA0 <= tag <= 0xBF or 0xD9 <= tag <= 0xDB:
        header = 0 if tag <= 0xBF else 1 << (tag - 0xD9)
        start = at + 1 + header
        end = start + (_integer(packed, at + 1, header) if header else tag & 0x1F)
        return (key_of_bytes(packed, start, end) if end > start else 0), end
    if tag < 0x80 or tag >= 0xE0:
        return key_of_integer(tag if tag < 0x80 else 0x100 - tag, tag >= 0xE0), at + 1
    size = 1 << (tag & 3)
    number, unused_bits = _integer(packed, at + 1, size), 64 - 8 * size
    negative = tag >= 0xD0 and (number << unused_bits) < 0
    magnitude = ~((number << unused_bits) >> unused_bits) + 1 if negative else number
    return key_of_integer(magnitude, negative), at + 1 + size


@inlined
def _read_float(packed: Array, at: int) -> tuple[float, int]:
    if packed[at] == _NIL:
        return -0.0, at + 1
    return float_from_bits(_integer(packed, at + 1, 8)) + 0.0, at + 9


@inlined
def _read_time(packed: Array, at: int) -> tuple[int, int]:
    tag = _integer(packed, at, 1)
    if tag == _TIME_64:
        both = _integer(packed, at + 2, 8)
        return (both & (2**34 - 1)) * SECOND + ((both >> 34) & (2**30 - 1)) // 1000, at + 10
    if tag == _TIME_32:
        return _integer(packed, at + 2, 4) * SECOND, at + 6
    if tag == _TIME_96:
        return _integer(packed, at + 7, 8) * SECOND + _integer(packed, at + 3, 4) // 1000, at + 15
    if tag == _NIL:
        return _NO_TIME, at + 1
    if tag == _FLOAT:
        epoch, end = _read_float(packed, at)
        return from_epoch(epoch), end
    return _from_zoneless(packed, at + 1, tag & 0x1F), at + 1 + (tag & 0x1F)


@kernel
def from_epoch(number: float) -> int:
    """Seconds, milliseconds, microseconds or nanoseconds: for dates from 1974 to 5000 the size tells which."""
    if not 0 <= number < 1e20:
        return -1
    scale = 1e6 if number < 1e11 else 1e3 if number < 1e14 else 1.0 if number < 1e17 else 1e-3
    return math.floor(number * scale + 0.5)


@inlined
def _digits(packed: Array, at: int, count: int) -> int:
    number = 0
    for index in range(count):
        number = 10 * number + _integer(packed, at + index, 1) - ord("0")
    return number


@inlined
def _from_zoneless(packed: Array, at: int, length: int) -> int:
    """A time with no zone, which msgspec writes as YYYY-MM-DDTHH:MM:SS[.ffffff], taken as UTC."""
    year, month, day = _digits(packed, at, 4), _digits(packed, at + 5, 2), _digits(packed, at + 8, 2)
    # Counting years from March puts the leap day last.
    year, month = (year - 1, month + 9) if month <= 2 else (year, month - 3)
    days = 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day - 719_469
    minutes = (days * 24 + _digits(packed, at + 11, 2)) * 60 + _digits(packed, at + 14, 2)
    fraction = _digits(packed, at + 20, 6) if length > 19 else 0
    return (minutes * 60 + _digits(packed, at + 17, 2)) * SECOND + fraction
