"""Decode events into rows. A bad event is set aside with its reason and costs its neighbours nothing.

Well-formed events go from msgspec straight to columns. Whatever msgspec refuses gets a second, slower
reading that either tidies it or says what is wrong.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec
import numpy as np

from monitor.compiled import Array
from monitor.metrics import EXPOSURE, Scalar
from monitor.objects import KNOWN, slot_offsets
from monitor.quantities import micros
from monitor.rows import ROW
from streams import columns
from streams.columns import Event, Fault

Raw = TypeVar("Raw")
UNDECODABLE = (msgspec.DecodeError, UnicodeError, RecursionError)

_read_anything = msgspec.json.Decoder(float_hook=float).decode


@dataclass(frozen=True)
class Decoded:
    rows: Array  # one for each record; a rejected record's is all zeros, which no plan wants
    rejects: dict[int, str]  # position -> reason
    events: list[Event]


class EventType:
    """Events with the properties that a plan uses. Any other is skipped unread."""

    def __init__(self, properties: Iterable[str] = (), numeric: Collection[str] = ()) -> None:
        names = dict.fromkeys(properties)
        self.extras = {name: f"property{n}" for n, name in enumerate(names) if name not in Event.__struct_fields__}
        self.numeric = [name for name in self.extras if name in numeric]  # compared by size
        self.attributes = {name: self.extras.get(name, name) for name in names}
        fields = [(attribute, Scalar, None) for attribute in self.extras.values()]
        rename = {attribute: name for name, attribute in self.extras.items()}
        self.struct: type[Event] = msgspec.defstruct("Event", fields, bases=(Event,), rename=rename)  # type: ignore[assignment]
        self.offsets = slot_offsets(self.struct, self.struct.__struct_fields__)
        self.json = msgspec.json.Decoder(self.struct, strict=False)
        self.line_decoders = (msgspec.json.Decoder(self.struct), self.json)  # the strict one is quicker


PLAIN_EVENTS = EventType()


class Malformed(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


def decode_json(records: Sequence[bytes], kind: EventType = PLAIN_EVENTS) -> Decoded:
    return decode(records, kind, kind.json.decode, _json_fields)


def decode_clean_lines(text: bytes | memoryview, lines: int, kind: EventType) -> Decoded | None:
    """The quick way through JSON Lines, or None unless every line is one object of the expected types."""
    for decoder in kind.line_decoders:
        with suppress(*UNDECODABLE):
            events = decoder.decode_lines(text)
            return to_rows(events, kind, {}) if len(events) == lines else None
    return None


def decode(
    records: Sequence[Raw], kind: EventType, read: Callable[[Raw], Event], fields: Callable[[Raw], Mapping[str, Any]]
) -> Decoded:
    """`read` is the quick way to an event; where it refuses, `fields` gives what to tidy."""
    faults: dict[int, Fault] = {}

    def read_slowly(position: int) -> Event:
        try:
            return _tidy(fields(records[position]), kind)
        except Malformed as error:
            faults[position] = error.fault
            return kind.struct()

    events: list[Event] = []
    remaining = iter(records)
    while len(events) < len(records):
        try:
            events.extend(map(read, remaining))  # keeps what came before an exception
        except UNDECODABLE:
            events.append(read_slowly(len(events)))
    return to_rows(events, kind, faults)


def to_rows(events: list[Event], kind: EventType, faults: dict[int, Fault]) -> Decoded:
    """Every event must be of the class `kind.struct`. `faults` are known already, by position."""
    rows, codes = np.zeros(len(events), ROW), np.zeros(len(events), np.uint8)
    columns.fill_rows(id(events), kind.offsets, KNOWN, rows, codes)
    rejected = np.flatnonzero(codes).tolist()
    return Decoded(rows, {at: faults.get(at, Fault(codes[at])).name.lower() for at in rejected}, events)


def _json_fields(record: bytes) -> Mapping[str, Any]:
    try:
        fields = _read_anything(record.decode())
    except UnicodeDecodeError:
        raise Malformed(Fault.NOT_UTF8) from None
    except UNDECODABLE:
        raise Malformed(Fault.INVALID_JSON) from None
    if not isinstance(fields, dict):
        raise Malformed(Fault.NOT_AN_OBJECT)
    return fields


def _tidy(fields: Mapping[str, Any], kind: EventType) -> Event:
    event = kind.struct(
        event=_text(fields.get("event"), Fault.INVALID_EVENT),
        unit=_text(fields.get("unit"), Fault.INVALID_UNIT),
        ts=_time(fields.get("ts")),
    )
    if event.event == EXPOSURE:
        event.experiment = _text(fields.get("experiment"), Fault.INVALID_EXPERIMENT)
        event.variant = _text(fields.get("variant"), Fault.INVALID_VARIANT)
    else:
        event.id = _text(fields.get("id"), Fault.INVALID_ID)
        event.value = _number(fields.get("value"))
    for name, attribute in kind.extras.items():
        setattr(event, attribute, _property(fields.get(name)))
    return event


def _property(given: object) -> Scalar:
    """A list or an object counts as missing."""
    if isinstance(given, bool | float):
        return given
    return _text(given, Fault.NOT_UTF8) if isinstance(given, str | int) else None


def _text(given: object, fault: Fault) -> str | None:
    if given is None:
        return None
    if isinstance(given, str):
        try:
            return given.encode().decode()
        except UnicodeEncodeError:
            raise Malformed(Fault.NOT_UTF8) from None
    if isinstance(given, bool) and fault == Fault.INVALID_VARIANT:
        return "true" if given else "false"
    if type(given) is int:
        return str(given)
    # A larger or fractional float has lost digits, and could merge two units.
    if isinstance(given, float) and given.is_integer() and abs(given) <= 2**53:
        return str(int(given))
    raise Malformed(fault)


def _number(given: Any) -> float | None:
    try:
        return None if given in (None, "", "null") else float(given)
    except (TypeError, ValueError, OverflowError):
        raise Malformed(Fault.INVALID_VALUE) from None


def _time(given: Any) -> datetime | float | None:
    if given is None or given == "":
        return None
    try:
        return msgspec.convert(given, float, strict=False)
    except msgspec.ValidationError:
        pass
    try:
        moment = datetime.fromisoformat(given.strip().removesuffix(" UTC"))
        return moment.astimezone(UTC) if moment.tzinfo else moment
    except (AttributeError, ValueError, OverflowError):
        raise Malformed(Fault.INVALID_TS) from None


def read_time(given: Scalar) -> int:
    """A property that is written like `ts`, or 0 if it is no time."""
    try:
        moment = _time(given)
    except Malformed:
        return 0
    if isinstance(moment, datetime):
        return micros(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
    return max(0, columns.from_epoch(moment or 0.0))
