"""Turn a batch of decoded events into rows in one kernel, several times faster than Python reads their fields."""

import math
from datetime import datetime
from enum import IntEnum

import msgspec
import numpy as np

from monitor.compiled import Array, Record, inlined, kernel, outlined
from monitor.keys import key_of_bytes, mix
from monitor.metrics import EXPOSURE
from monitor.objects import Address, float_of, list_item, microseconds_of, new_text, release, type_of, utf8_of, word_at
from monitor.quantities import SECOND
from monitor.rows import IS_COPY

LARGEST_VALUE = 1e15
_YEAR_10000 = 253_402_300_800 * SECOND
_NO_TIME = -(2**63)
_NOT_TEXT = -1  # in place of a key
_EXPOSURE = np.frombuffer(EXPOSURE.encode(), np.uint8)
_EVENT, _UNIT, _EXPERIMENT, _VARIANT, _ID, _TS, _VALUE, _FIRST_PROPERTY = range(8)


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
def fill_rows(events: Address, offsets: Array, known_objects: Array, rows: Array, faults: Array) -> None:
    """`events` is a list of one class of Event, whose fields and then properties lie at `offsets`."""
    exposure, known = key_of_bytes(_EXPOSURE, len(_EXPOSURE)), known_objects[0]
    for index in range(len(rows)):
        item = list_item(events, index)
        event, unit = _key(word_at(item, offsets[_EVENT]), known), _key(word_at(item, offsets[_UNIT]), known)
        ts, value = _time(word_at(item, offsets[_TS]), known), 0.0
        if event == exposure:
            experiment = _key(word_at(item, offsets[_EXPERIMENT]), known)
            subject, tag = ~experiment, _key(word_at(item, offsets[_VARIANT]), known)
        else:
            experiment, subject, tag = event, event, _key(word_at(item, offsets[_ID]), known)
            number = word_at(item, offsets[_VALUE])
            value = float_of(number) + 0.0 if type_of(number) == known.number else -0.0
        is_garbled = event == _NOT_TEXT or unit == _NOT_TEXT or experiment == _NOT_TEXT or tag == _NOT_TEXT
        for offset in offsets[_FIRST_PROPERTY:]:
            is_garbled |= type_of(word_at(item, offset)) == known.text and utf8_of(word_at(item, offset))[1] < 0
        if is_garbled:
            faults[index] = Fault.NOT_UTF8.value
        elif event == 0:
            faults[index] = Fault.MISSING_EVENT.value
        elif unit == 0:
            faults[index] = Fault.MISSING_UNIT.value
        elif ts == _NO_TIME:
            faults[index] = Fault.MISSING_TS.value
        elif not 0 <= ts < _YEAR_10000:
            faults[index] = Fault.INVALID_TS.value
        elif experiment == 0:
            faults[index] = Fault.MISSING_EXPERIMENT.value
        elif event == exposure and tag == 0:
            faults[index] = Fault.MISSING_VARIANT.value
        elif not abs(value) <= LARGEST_VALUE:
            faults[index] = Fault.INVALID_VALUE.value
        else:
            if event != exposure and tag:
                # Ids such as order numbers are unique only within one unit's events of one name.
                tag = mix(mix(mix(unit) ^ event) ^ tag) & ~IS_COPY
            row = rows[index]
            row.unit, row.ts, row.subject, row.tag, row.value = unit, ts, subject, tag, value


@inlined
def _key_of_text(text: Address) -> int:
    data, size = utf8_of(text)
    return key_of_bytes(data, size) if size > 0 else size


@outlined
def _key_of_integer(number: Address) -> int:
    """That of its decimal text, so that 42 and "42" are one unit."""
    text = new_text(number)
    key = _key_of_text(text)
    release(text)
    return key


@inlined
def _key(item: Address, known: Record) -> int:
    """0 for None or an empty string."""
    if type_of(item) == known.text:
        return _key_of_text(item)
    return _key_of_integer(item) if type_of(item) == known.integer else 0


@inlined
def _time(item: Address, known: Record) -> int:
    if type_of(item) == known.time:
        return microseconds_of(item, known.utc)
    return from_epoch(float_of(item)) if type_of(item) == known.number else _NO_TIME


@kernel
def from_epoch(number: float) -> int:
    """Seconds, milliseconds, microseconds or nanoseconds: for dates from 1974 to 5000 the size tells which."""
    if not 0 <= number < 1e20:
        return -1
    scale = 1e6 if number < 1e11 else 1e3 if number < 1e14 else 1.0 if number < 1e17 else 1e-3
    return math.floor(number * scale + 0.5)
