"""Move a fold to a layout that differs only in its stages' times, without copying its units."""

from dataclasses import replace

import numpy as np

from monitor.compiled import Array, kernel
from monitor.counting import count_enrolment
from monitor.enrolling import relate_stages
from monitor.fold import Fold
from monitor.layout import Layout
from monitor.moves import apply_moves
from monitor.state import State


def retime(fold: Fold, layout: Layout) -> bool:
    """False, and nothing is changed, if more differs than that or a stage with units has another start."""
    if layout.structure != fold.layout.structure:
        return False
    old, new, tally = fold.layout.tables.stages, layout.tables.stages, fold.tally
    has_units = np.bincount(layout.tables.cells["stage"], tally.units + tally.excluded, len(new)) > 0
    if (has_units & (old["start"] != new["start"])).any():
        return False
    fold.layout, fold.state = layout, replace(fold.state, tables=layout.tables)
    if (is_affected := has_units & (old != new)).any():
        _place_again(fold.state, is_affected)
        fold.tidy()
    return True


@kernel
def _place_again(state: State, is_affected: Array) -> None:
    tables, store = state.tables, state.units
    for place in range(len(store.table)):
        unit = store.table[place]
        for index in range(unit.block, unit.block + unit.enrolments):
            enrolment = store.enrolments[index]
            cell = tables.cells[enrolment.cell]
            if not is_affected[cell.stage]:
                continue
            stage = cell.stage
            while enrolment.since >= tables.stages[stage].end:
                stage += 1
            if stage != cell.stage:
                count_enrolment(state, unit, index, -1)
                enrolment.cell = tables.stages[stage].first_cell + cell.arm
                count_enrolment(state, unit, index, 1)
                store.changed[place] = True
            if tables.stages[stage].strata > 1:
                relate_stages(state, unit, cell.experiment)
    apply_moves(tables, state.tally, state.moves)
