"""Lets a kernel read Python objects, given their addresses, as a C extension would.

Kernels hold the interpreter's lock, and the caller keeps the objects alive. Check an object's type before reading it.
"""

import ctypes
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from monitor.compiled import Array, inlined, record_type

Address = int
_WORD = ir.IntType(64)
_HEADER = object.__basicsize__  # its last word is the type
# From CPython's datetime.h: after the hash, whether it has a zone, then the fields, big-endian.
_HAS_ZONE, _FIELDS, _ZONE = _HEADER + 8, _HEADER + 9, datetime.__basicsize__ - 8
# Addresses differ from run to run, so cached kernels take these as an argument.
KNOWN = np.array([tuple(map(id, (UTC, str, int, float, datetime)))], record_type("utc text integer number time"))


def slot_offsets(kind: type, names: Sequence[str]) -> Array:
    """Where instances of a class with slots keep these attributes."""
    markers = {name: object() for name in names}
    sample = kind(**markers)
    words = list((ctypes.c_int64 * (kind.__basicsize__ // 8)).from_address(id(sample)))
    return np.array([8 * words.index(id(marker)) for marker in markers.values()], np.int64)


def _operation(result: Any, emit: Callable[..., Any]) -> Any:
    """`emit` gets numba's wrapper of the C API, the builder, the object and a number."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        target = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        return emit(context.get_python_api(builder), builder, target, arguments[1])

    return intrinsic(lambda _, address, number: (result(types.int64, types.int64), generate))


def _load(bits: int) -> Callable[..., Any]:
    def emit(_: Any, builder: Any, target: Any, offset: Any) -> Any:
        place = builder.bitcast(builder.gep(target, [offset]), ir.IntType(bits).as_pointer())
        return builder.zext(builder.load(place), _WORD)

    return emit


def _utf8(api: Any, builder: Any, text: Any, _: Any) -> Any:
    is_encodable, data, size = api.string_as_string_and_size(text)
    with builder.if_then(builder.not_(is_encodable), likely=False):
        api.err_clear()
    return cgutils.make_anonymous_struct(builder, [data, builder.select(is_encodable, size, _WORD(-1))])


def _timestamp(api: Any, _: Any, moment: Any, __: Any) -> Any:
    seconds = api.call_method(moment, "timestamp")
    number = api.float_as_double(seconds)
    api.decref(seconds)
    return number


word_at: Callable[[Address, int], int] = _operation(types.int64, _load(64))
_byte_at = _operation(types.int64, _load(8))
list_item: Callable[[Address, int], Address] = _operation(
    types.int64, lambda api, builder, items, index: builder.ptrtoint(api.list_getitem(items, index), _WORD)
)
_utf8_of = _operation(types.Tuple([types.CPointer(types.uint8), types.int64]), _utf8)  # type: ignore[attr-defined]
_float_of = _operation(types.float64, lambda api, _, number, __: api.float_as_double(number))
_timestamp_of = _operation(types.float64, _timestamp)
_new_text = _operation(types.int64, lambda api, builder, item, _: builder.ptrtoint(api.object_str(item), _WORD))
_release = _operation(types.void, lambda api, _, item, __: api.decref(item))


@inlined
def type_of(item: Address) -> Address:
    return word_at(item, _HEADER - 8)


@inlined
def utf8_of(text: Address) -> tuple[Array, int]:
    """A string's bytes and their count, which is -1 if it has a lone surrogate."""
    return _utf8_of(text, 0)  # type: ignore[no-any-return]


@inlined
def float_of(number: Address) -> float:
    return float(_float_of(number, 0))


@inlined
def new_text(number: Address) -> Address:
    """`str(number)`, which the caller must `release`."""
    return int(_new_text(number, 0))


@inlined
def release(item: Address) -> None:
    _release(item, 0)


@inlined
def _field(moment: Address, first: int, size: int) -> int:
    number = 0
    for index in range(first, first + size):
        number = number << 8 | _byte_at(moment, _FIELDS + index)
    return number


@inlined
def microseconds_of(moment: Address, utc: Address) -> int:
    """Since 1970. A datetime with no zone is taken as UTC."""
    if _byte_at(moment, _HAS_ZONE) and word_at(moment, _ZONE) != utc:
        return int(np.rint(_timestamp_of(moment, 0) * 1e6))
    year, month, day = _field(moment, 0, 2), _field(moment, 2, 1), _field(moment, 3, 1)
    # Counting years from March puts the leap day last.
    year, month = (year - 1, month + 9) if month <= 2 else (year, month - 3)
    days = 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day - 719_469
    minutes = (days * 24 + _field(moment, 4, 1)) * 60 + _field(moment, 5, 1)
    return (minutes * 60 + _field(moment, 6, 1)) * 1_000_000 + _field(moment, 7, 3)
