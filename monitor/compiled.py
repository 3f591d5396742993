"""How hot loops are compiled.

Kernels never allocate, so numba's reference counting is off: it would otherwise cost two atomic
operations per array on every inner call. Their indices must not be negative.
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from monitor.pipelines import KernelCompiler, callee

Array = NDArray[Any]
Record = Any  # one element of a structured array, as a kernel sees it
Function = TypeVar("Function", bound=Callable[..., Any])

CACHE_LINE = 64
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def _cache_folder() -> str:
    """One folder per version of the source: numba notices edits to a kernel's own file only."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("NUMBA_CACHE_DIR") or user_cache
    return os.path.join(root, "rampguard", hashlib.sha256(sources).hexdigest()[:16])


_CACHE_FOLDER = _cache_folder()


def kernel(function: Function) -> Function:
    """Compile a function that Python calls, and keep the result on disk."""
    others, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _CACHE_FOLDER
    try:
        compiled: Function = numba.njit(cache=True, pipeline_class=KernelCompiler, **_OPTIONS)(function)
    finally:
        numba.config.CACHE_DIR = others
    # Loading would first import all of numba's numpy support and scipy.linalg, which only compiling needs.
    cache = compiled._cache  # type: ignore[attr-defined]
    cache.load_overload = cache._load_overload
    return compiled


def inner(function: Function) -> Function:
    """Compile a function that only other kernels call."""
    return callee(function, _OPTIONS)


def inlined(function: Function) -> Function:
    """Like `inner`, for the paths that every event takes."""
    return callee(function, _OPTIONS | {"forceinline": True})


def outlined(function: Function) -> Function:
    """Like `inner`, for what a hot loop calls now and then, and would otherwise crowd its registers."""
    return callee(function, _OPTIONS | {"forceinline": False}, may_inline=False)


def record_type(integers: str, floats: str = "") -> np.dtype[np.void]:
    return np.dtype([(name, "<i8") for name in integers.split()] + [(name, "<f8") for name in floats.split()])


def _prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Ask the processor to start loading the byte at `offset` of `array`. Any offset is safe."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.gep(builder.bitcast(data, cgutils.voidptr_t), [arguments[1]])
        word = cgutils.int32_t
        shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        hint = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        # The second-level cache can wait for more lines at once than the first.
        for_reading, second_level, data_cache = word(0), word(2), word(1)
        builder.call(hint, [address, for_reading, second_level, data_cache])

    return types.void(array, types.int64), generate


def _bit_cast(source: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(target))

    return intrinsic(lambda _, value: (target(source), generate))


prefetch: Callable[[Array, int], None] = intrinsic(_prefetch)
bits_of: Callable[[float], int] = _bit_cast(types.float64, types.int64)
float_from_bits: Callable[[int], float] = _bit_cast(types.int64, types.float64)
