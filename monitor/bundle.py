"""Many arrays that kernels take as one pointer.

numba passes a tuple of arrays by value, seven words or more apiece. With dozens of arrays that
multiplies both the time to compile and the cost of each call.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import typeof
from numba.core import cgutils, types
from numba.core.imputils import lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import NativeValue, models, register_model, unbox

_WORD = ir.IntType(64)


class Bundle:
    """The base of frozen dataclasses whose fields are contiguous arrays or other bundles."""

    address: int

    def __post_init__(self) -> None:
        words: list[int] = []
        members = []
        for name, value in vars(self).items():
            members.append((name, typeof(value), len(words)))
            if isinstance(value, Bundle):
                words.append(value.address)
            elif value.flags.c_contiguous:
                words += [value.ctypes.data, *value.shape]
            else:
                raise TypeError(f"{name} is not contiguous")
        table, kind = np.array(words, np.int64), _type_of(type(self).__name__, tuple(members))
        vars(self).update(_table=table, address=table.ctypes.data, _numba_type_=kind)


class _BundleType(types.Type):
    def __init__(self, name: str, members: tuple[tuple[str, Any, int], ...]) -> None:
        self.members = {member: (kind, word) for member, kind, word in members}
        super().__init__(name)


_type_of = cache(_BundleType)
register_model(_BundleType)(models.OpaqueModel)


class _Members(AttributeTemplate):  # type: ignore[misc]
    key = _BundleType

    def generic_resolve(self, bundle: Any, name: str) -> Any:
        return bundle.members[name][0] if name in bundle.members else None


def _unbox(_: Any, bundle: Any, c: Any) -> Any:
    boxed = c.pyapi.object_getattr_string(bundle, "address")
    address = c.pyapi.long_as_voidptr(boxed)
    c.pyapi.decref(boxed)
    return NativeValue(address)


def _load_member(context: Any, builder: Any, bundle: Any, address: Any, name: str) -> Any:
    from numba.np.arrayobj import populate_array

    kind, first = bundle.members[name]

    def word(index: int) -> Any:
        loaded = builder.load(builder.gep(builder.bitcast(address, _WORD.as_pointer()), [_WORD(first + index)]))
        loaded.set_metadata("invariant.load", builder.module.add_metadata([]))
        return loaded

    if isinstance(kind, _BundleType):
        return builder.inttoptr(word(0), cgutils.voidptr_t)
    array, shape = context.make_array(kind)(context, builder), [word(1 + axis) for axis in range(kind.ndim)]
    strides = [_WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    populate_array(array, builder.inttoptr(word(0), array.data.type), shape, strides, strides[-1], meminfo=None)
    return array._getvalue()


infer_getattr(_Members)
unbox(_BundleType)(_unbox)
lower_getattr_generic(_BundleType)(_load_member)
