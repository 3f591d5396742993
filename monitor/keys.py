"""64-bit keys for names and ids, and the open-addressing tables that hold them.

Keys are stored and choose shards, so the algorithm is part of the storage format: FNV-1a, then the
SplitMix64 finaliser. A key is never 0, which marks an empty slot or an absent id.
"""

import numpy as np

from monitor.compiled import Array, inlined, kernel

_FNV_OFFSET = np.uint64(0xCBF29CE484222325)
_FNV_PRIME = np.uint64(0x100000001B3)
_MIX_1 = np.uint64(0xBF58476D1CE4E5B9)
_MIX_2 = np.uint64(0x94D049BB133111EB)


@inlined
def mix(number: int) -> int:
    state = np.uint64(number)
    state = (state ^ (state >> np.uint64(30))) * _MIX_1
    state = (state ^ (state >> np.uint64(27))) * _MIX_2
    key = np.int64(state ^ (state >> np.uint64(31)))
    return key if key != 0 else 1  # type: ignore[return-value]


@kernel
def key_of_bytes(data: Array, size: int) -> int:
    state = _FNV_OFFSET
    for index in range(size):
        state = (state ^ np.uint64(data[index])) * _FNV_PRIME
    return mix(state)  # type: ignore[arg-type]


def key_of(text: str) -> int:
    data = np.frombuffer(text.encode(), np.uint8)
    return key_of_bytes(data, len(data))


@kernel
def find(table: Array, key: int) -> int:
    """The slot that holds `key`, or the empty one where it belongs."""
    mask = len(table) - 1
    slot = key & mask
    while table[slot].key != key and table[slot].key != 0:
        slot = (slot + 1) & mask
    return slot


def table_size(entries: int) -> int:
    """A power of two that leaves a table at most half full."""
    return 1 << max(4, (2 * entries).bit_length())


def shard_of(units: Array, shards: int) -> Array:
    """Uses the high bits, since tables use the low ones."""
    return (((units >> 48) & 0xFFFF) * shards >> 16).astype(np.uint8)
