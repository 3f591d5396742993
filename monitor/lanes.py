"""One number for each window length, which kernels add and multiply at once.

numba leaves short fixed loops as scalar code, which would make windows cost more than the rest of the fold.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from monitor.compiled import Array

LANES = 12
Lanes = Any  # as a kernel sees them; arithmetic with a plain number applies it to every lane

_INDEX = ir.IntType(32)
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)


class _LanesType(types.Type):
    pass


_LANES = _LanesType("Lanes")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _spread(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == _LANES:
        return value
    first = builder.insert_element(_VECTOR(None), context.cast(builder, value, kind, types.float64), _INDEX(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, LANES)(None))


def _binary(instruction: Callable[[Any, Any, Any], Any]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        return instruction(builder, *(_spread(context, builder, value, kind) for value, kind in pairs))

    return generate


def _define_operators() -> None:
    names = {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}
    for name, instruction in names.items():
        for function in (getattr(operator, name), getattr(operator, f"i{name}")):
            type_callable(function)(lambda _: lambda left, right: _LANES if _LANES in (left, right) else None)
            for kinds in ((_LanesType, _LanesType), (_LanesType, types.Number), (types.Number, _LanesType)):
                lower_builtin(function, *kinds)(_binary(getattr(ir.IRBuilder, instruction)))


def _function(instruction: Callable[[Any, Any, Any], Any]) -> Any:
    return intrinsic(lambda _, left, right: (_LANES(left, right), _binary(instruction)))


def _row_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    first = builder.gep(array.data, [builder.mul(arguments[1], builder.extract_value(array.shape, 1))])
    return builder.bitcast(first, ir.VectorType(context.get_data_type(signature.args[0].dtype), LANES).as_pointer())


def _load(_: Any, array: Any, row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fpext(builder.load(_row_pointer(context, builder, signature, arguments), align=4), _VECTOR)

    return _LANES(array, types.int64), generate


def _store(_: Any, array: Any, row: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _row_pointer(context, builder, signature, arguments)
        builder.store(builder.fptrunc(arguments[2], pointer.type.pointee), pointer, align=4)

    return types.void(array, types.int64, _LANES), generate


def _any_positive(_: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(">", arguments[0], _VECTOR(None)), ir.IntType(LANES))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(_LANES), generate


_define_operators()
# These two work on the first LANES columns of a row of a two-dimensional array of floats.
load: Callable[[Array, int], Lanes] = intrinsic(_load)
store: Callable[[Array, int, Lanes], None] = intrinsic(_store)
any_positive: Callable[[Lanes], bool] = intrinsic(_any_positive)
smaller: Callable[[Lanes, Lanes], Lanes] = _function(
    lambda builder, left, right: builder.select(builder.fcmp_ordered("<", right, left), right, left)
)
larger: Callable[[Lanes, Lanes], Lanes] = _function(
    lambda builder, left, right: builder.select(builder.fcmp_ordered(">", right, left), right, left)
)
# 1 where the comparison holds, else 0.
at_most: Callable[[Lanes, Lanes], Lanes] = _function(
    lambda builder, left, right: builder.uitofp(builder.fcmp_ordered("<=", left, right), _VECTOR)
)
