"""The status document, which `replay --json` prints and `/api/v1/status` serves."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from monitor.compiled import Array
from monitor.decisions import Standing
from monitor.evidence import Freshness, count_by_arm
from monitor.interval import Arms, ratio_intervals
from monitor.layout import Layout, StageView
from monitor.rows import EventCounts
from monitor.tally import SUMS, Tally, add_sums, means_and_squares

Status = dict[str, Any]


def build_status(
    layout: Layout,
    tally: Tally,
    events: EventCounts,
    standings: Mapping[str, Standing],
    now: int,
    freshness: Freshness,
    with_intervals: bool = True,
) -> Status:
    current = [layout.stage_at(name, now) for name in layout.names]
    units, means, squares = _pool_strata(layout, tally, current)
    experiments = {}
    comparisons: list[tuple[dict[str, Any], int, int, int, float]] = []
    for name, stage in zip(layout.names, current, strict=True):
        arms = count_by_arm(layout, stage, tally.units)
        contaminated = count_by_arm(layout, stage, tally.contaminated)
        control = int(stage.cells[0, 0])
        metrics: dict[str, dict[str, dict[str, Any]]] = {}
        for metric, slot in layout.slot_of[name].items():
            metrics[metric] = {}
            baseline = float(means[control, slot]) if units[control] else None
            for arm in arms:
                cell = control + stage.shape.arms.index(arm)
                mean = float(means[cell, slot]) if units[cell] else None
                entry = metrics[metric][arm] = {"mean": mean}
                if cell != control:
                    lift = (mean - baseline) / abs(baseline) if baseline and mean is not None else None
                    entry |= {"lift": lift, "interval": None}
                    comparisons.append((entry, control, cell, slot, layout.plan.experiments[name].alpha))
        has_units = any(tally.units[each.cells].any() for each in layout.stages_of[name])
        experiments[name] = {
            "state": standings[name].state(stage.number, has_units),
            "stage": stage.number,
            "units": arms,
            "contaminated_units": sum(contaminated.values()),
            "unknown_variant_exposures": int(tally.unknown_variants[layout.index_of[name]]),
            "metrics": metrics,
            "decisions": msgspec.to_builtins(standings[name].decisions),
        }

    if comparisons and with_intervals:
        entries, *columns = zip(*comparisons, strict=True)
        controls, cells, slots, alphas = map(np.array, columns)
        sides = [Arms(units[rows], means[rows, slots], squares[rows, slots]) for rows in (controls, cells)]
        for entry, low, high in zip(entries, *ratio_intervals(sides[0], sides[1], alphas), strict=True):
            entry["interval"] = None if np.isnan(high) else [float(low) - 1, float(high) - 1]
    return {
        "events": {
            "read": events.read,
            "rejected": sum(events.rejected.values()),
            "rejected_by_reason": dict(sorted(events.rejected.items())),
            "duplicates": int(tally.duplicates[0]),
        },
        "data": {"state": freshness.state, "detail": freshness.detail},
        "experiments": experiments,
    }


def _pool_strata(layout: Layout, tally: Tally, stages: list[StageView]) -> tuple[Array, Array, Array]:
    """Units, means and squares of each arm, at the index of its cell in the first stratum."""
    cells = np.concatenate([stage.cells.ravel() for stage in stages])
    targets = np.concatenate([np.tile(stage.cells[0], len(stage.cells)) for stage in stages])
    units = np.bincount(targets, tally.units[cells], len(tally.units))
    sums = np.zeros(tally.sums.shape, SUMS)
    add_sums(sums, targets, tally.sums[cells])
    means, squares = np.empty(sums.shape), np.empty(sums.shape)
    means_and_squares(sums, units, means, squares)
    return units, means, squares
