"""Simulated events as rows. Units are numbered from 0, and an exposure has no variant until a run assigns one."""

import numpy as np

from monitor.compiled import Array
from monitor.history import in_time_order
from monitor.keys import key_of
from monitor.quantities import SECOND
from monitor.rows import ROW

START = 1_790_000_000  # seconds; 2026-09-21
EXPOSURE = 0  # its subject


def events(name: str | None, units: Array, seconds: Array, values: Array | float = 0.0) -> Array:
    """Exposures, if there is no name."""
    rows = np.zeros(len(units), ROW)
    rows["unit"], rows["ts"], rows["value"] = units, (START + seconds) * SECOND, values
    rows["subject"] = key_of(name) if name else EXPOSURE
    return rows


def merged(*parts: Array) -> Array:
    return in_time_order(np.concatenate([part.view(np.int64) for part in parts]).view(ROW))
