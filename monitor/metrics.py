"""How a plan defines a metric."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from monitor.quantities import Duration, Share
from monitor.section import Name, Place, Section

EXPOSURE = "exposure"
PER_UNIT_KINDS = ("conversion", "count", "sum")
_TRUTHS = {"true": 1, "false": 0}

Scalar = str | int | float | bool | None


def comparable(value: Scalar) -> Scalar:
    """One form for what JSON, CSV and YAML spell differently: 500 and "500", true and "TRUE"."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text.lower() in _TRUTHS:
        return _TRUTHS[text.lower()]
    for kind in (int, float):
        try:
            # Only the usual spelling, so that the version 1.10 is not 1.1, nor the code 007 a 7.
            if str(number := kind(text)) == text and math.isfinite(number):
                return number
        except (ValueError, OverflowError):
            pass
    return text or None


def _listed(given: object) -> object:
    return given if isinstance(given, list | dict) else [given]


class Condition(Section):
    among: Annotated[list[str | None] | None, BeforeValidator(_listed)] = Field(None, alias="in", min_length=1)
    outside: Annotated[list[str | None], BeforeValidator(_listed)] = Field([], alias="not", min_length=1)
    contains: Annotated[list[Name], BeforeValidator(_listed)] = Field([], min_length=1)
    min: float | None = None
    max: float | None = None

    def holds(self, value: Scalar) -> bool:
        plain = comparable(value)
        if self.among is not None and plain not in map(comparable, self.among):
            return False
        # False, 0 and 0.0 share one key where results are remembered, so they must give one result.
        text = "" if value is None else str(int(value) if value in (0, 1) else value).lower()
        if self.contains and not any(each.lower() in text for each in self.contains):
            return False
        if self.min is not None or self.max is not None:
            try:
                number = float(plain)  # type: ignore[arg-type]
            except (TypeError, ValueError, OverflowError):
                return False
            if not ((self.min is None or number >= self.min) and (self.max is None or number <= self.max)):
                return False
        return plain not in map(comparable, self.outside)

    def contradictions(self) -> Iterator[tuple[Place, str]]:
        if not self.model_dump(exclude_defaults=True):
            yield (), "give a value, a list of values, or one of: in, not, contains, min, max"
        elif self.min is not None and self.max is not None and self.min > self.max:
            yield ("max",), "is below min, so nothing would match"


def _condition(given: object) -> object:
    if given is None:  # more often forgotten than meant, and under `exclude` it would drop nearly everything
        raise ValueError("is empty")
    return given if isinstance(given, dict) else {"in": given}


Where = dict[Name, Annotated[Condition, BeforeValidator(_condition)]]


def _refuse_exposures(event: str | None) -> Iterator[tuple[Place, str]]:
    if event == EXPOSURE:
        yield ("event",), "exposures enrol units and cannot be a metric; name another event"


class Part(Section):
    """A ratio's numerator or denominator."""

    kind: Literal["conversion", "count", "sum"] = "count"
    event: Name
    where: Where = {}

    def contradictions(self) -> Iterator[tuple[Place, str]]:
        return _refuse_exposures(self.event)


def _cap(written: object) -> object:
    try:
        if written == "auto" or 0 < float(str(written)) < math.inf:
            return written
    except ValueError:
        pass
    raise ValueError(f"{written!r} is not a cap; write `auto`, or the most that one unit may count for")


_EventOrPart = Annotated[Part, BeforeValidator(lambda given: {"event": given} if isinstance(given, str) else given)]
_KEYS = {  # required, then optional
    "conversion": ("event", "where window"),
    "count": ("event", "where window cap"),
    "sum": ("event", "where window cap"),
    "ratio": ("numerator denominator", "where window"),
    "quantile": ("event q", "where"),
    "oec": ("parts", ""),
}


class Metric(Section):
    kind: Literal["conversion", "count", "sum", "ratio", "quantile", "oec"]
    better: Literal["higher", "lower"] = "higher"
    event: Name | None = None
    where: Where = {}
    window: Duration | None = None
    cap: Annotated[Literal["auto"] | float | None, BeforeValidator(_cap)] = None
    numerator: _EventOrPart | None = None
    denominator: _EventOrPart | None = None
    q: Annotated[Share, Field(gt=0, lt=1)] | None = None
    parts: dict[Name, float] = {}

    @property
    def side(self) -> int:
        """The direction of harm."""
        return 1 if self.better == "lower" else -1

    @property
    def starts_from_nothing(self) -> bool:
        """Whether it is low for as long as the units have not had time to act."""
        if self.numerator and self.denominator:
            return self.numerator.event != self.denominator.event
        return self.kind != "quantile"

    def contradictions(self) -> Iterator[tuple[Place, str]]:
        required, optional = (keys.split() for keys in _KEYS[self.kind])
        for key in required:
            if not getattr(self, key):
                yield (key,), f"is required for a {self.kind}; add it"
        for key in sorted(self.model_fields_set - {"kind", "better", *required, *optional}):
            yield (key,), f"does not apply to a {self.kind}, which takes: {', '.join(required + optional)}"
        if self.window is not None and not self.window:
            yield ("window",), "must be longer than 0; leave it out to count every event"
        if self.numerator and self.numerator == self.denominator:
            yield ("denominator",), "equals the numerator, so the ratio would always be 1"
        yield from _refuse_exposures(self.event)
