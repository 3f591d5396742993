"""The status document, which `replay --json` prints and `/api/v1/status` serves."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from monitor.decisions import Standing
from monitor.effects import lift_and_interval
from monitor.evidence import Freshness, count_by_arm
from monitor.gate import assess_gates
from monitor.interval import ESTIMATE, fill_estimates
from monitor.layout import Layout
from monitor.rows import EventCounts
from monitor.tally import Tally

Status = dict[str, Any]


def build_status(
    layout: Layout,
    tally: Tally,
    events: EventCounts,
    standings: Mapping[str, Standing],
    now: int,
    freshness: Freshness,
) -> Status:
    gates = assess_gates(layout, tally, standings, now, freshness)
    experiments: dict[str, Any] = {}
    entries: list[dict[str, Any]] = []
    asked = []
    for name in layout.names:
        stage = layout.stage_at(name, now)
        arms, log_bar = count_by_arm(layout, stage, tally.units), -math.log(layout.plan.experiments[name].alpha)
        metrics: dict[str, Any] = {metric: {arm: {} for arm in arms} for metric in layout.reading_of[name]}
        for metric, reading in layout.reading_of[name].items():
            entries += metrics[metric].values()
            asked += [(stage.index, reading, stage.shape.arms.index(arm), log_bar, 0, 0, 0, 0) for arm in arms]
        has_units = any(tally.units[each.cells].any() for each in layout.stages_of[name])
        experiments[name] = {
            "state": standings[name].state(stage.number, has_units),
            "stage": stage.number,
            "units": arms,
            "contaminated_units": int(tally.contaminated[stage.cells].sum()),
            "excluded_units": count_by_arm(layout, stage, tally.excluded),
            "unknown_variant_exposures": int(tally.unknown_variants[layout.index_of[name]]),
            "metrics": metrics,
            "gate": gates[name],
            "decisions": msgspec.to_builtins(standings[name].decisions),
        }

    estimates = np.array(asked, ESTIMATE)
    fill_estimates(layout.tables, tally, estimates)
    for entry, (_, _, arm, _, level, lift, low, high) in zip(entries, estimates.tolist(), strict=True):
        entry["mean"] = _known(level)
        if arm:
            entry |= lift_and_interval(lift, low, high)
    for experiment in experiments.values():
        _add_parts(layout, experiment["metrics"])
    return {
        "events": {
            "read": events.read,
            "rejected": sum(events.rejected.values()),
            "rejected_by_reason": dict(sorted(events.rejected.items())),
            "duplicates": int(tally.duplicates[0]),
            "excluded": events.excluded,
        },
        "data": {"state": freshness.state, "detail": freshness.detail},
        "experiments": experiments,
    }


def _known(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _add_parts(layout: Layout, metrics: dict[str, Any]) -> None:
    """What each part adds to an OEC's mean."""
    for metric, arms in metrics.items():
        if parts := layout.plan.metrics[metric].parts:
            for arm, entry in arms.items():
                means = {part: metrics[part][arm]["mean"] for part in parts}
                entry["parts"] = {part: None if mean is None else parts[part] * mean for part, mean in means.items()}
