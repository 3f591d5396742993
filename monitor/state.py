"""Everything that the fold's kernels read and write."""

from dataclasses import dataclass

import numpy as np

from monitor import recent, units
from monitor.bundle import Bundle
from monitor.compiled import Array, inlined, record_type
from monitor.lanes import LANES
from monitor.layout import Layout
from monitor.memory import aligned_zeros
from monitor.moves import Moves, empty_moves
from monitor.quantiles import CUT
from monitor.tables import Tables
from monitor.tally import MOMENTS, Tally, empty_tally

# A stage is due for a look once it has had `units_due` enrolments or `events_due` counted events.
PACE = record_type("units events units_due events_due due")
NOT_DUE = -1
# The clock follows the rows' times up to `clock_limit`. `next_second` is when it next moves.
SIGNALS = record_type("is_paced due_stages clock_limit next_second")


@dataclass(frozen=True)
class State(Bundle):
    tables: Tables
    units: units.Units
    recent: recent.Recent
    tally: Tally
    moves: Moves
    cuts: Array  # [row of values]
    pace: Array  # [stage]
    due_stages: Array
    signals: Array  # [1]
    window_changes: Array  # scratch: [series and moment, lane]


def empty_state(layout: Layout) -> State:
    stages = len(layout.stages)
    pace = np.zeros(stages, PACE)
    pace["units_due"] = pace["events_due"] = NOT_DUE
    return State(
        layout.tables,
        units.empty_units(layout.width, len(layout.catalogue.tracks)),
        recent.empty_recent(),
        empty_tally(layout),
        empty_moves(),
        np.zeros(layout.value_rows, CUT),
        pace,
        np.zeros(stages, np.int64),
        np.zeros(1, SIGNALS),
        aligned_zeros((MOMENTS * len(layout.catalogue.series), LANES), np.float64),
    )


@inlined
def needs_tidying(state: State) -> bool:
    return not (units.has_room(state.units) and recent.has_room(state.recent))


@inlined
def make_due(state: State, stage: int) -> None:
    if not state.pace[stage].due:
        state.pace[stage].due = 1
        state.due_stages[state.signals[0].due_stages] = stage
        state.signals[0].due_stages += 1
