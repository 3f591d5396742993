"""Arrays for kernels. Pages cost memory only once they are written, so spare capacity is nearly free."""

import math
import mmap
from contextlib import suppress
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from monitor.compiled import Array

_HUGE_PAGE = 2 << 20


def aligned_zeros(shape: tuple[int, ...], kind: DTypeLike) -> Array:
    """On pages of their own, which go back to the system with the array."""
    memory = mmap.mmap(-1, max(1, math.prod(shape) * np.dtype(kind).itemsize), mmap.MAP_PRIVATE)
    if len(memory) > _HUGE_PAGE:
        with suppress(AttributeError, OSError):  # only Linux has them, and not every build
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, kind, memory)


def next_capacity(needed: int, bytes_each: int) -> int:
    """Generous while that is cheap, since copying is not."""
    return max(2 * needed, min(64 * needed, (1 << 30) // bytes_each))


def release(array: Array, first: int, count: int) -> None:
    """Rows of `aligned_zeros` that make up whole pages. What they held is lost."""
    cast(mmap.mmap, array.base).madvise(mmap.MADV_DONTNEED, first * array.itemsize, count * array.itemsize)
