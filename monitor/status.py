"""The status document, which `replay --json` prints and `/api/v1/status` serves."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import numpy as np

from monitor.effects import lift_and_interval
from monitor.evidence import Freshness, count_by_arm
from monitor.interval import ESTIMATE, fill_estimates
from monitor.layout import Layout
from monitor.quantities import finite
from monitor.receivers import SEVERITY_OF
from monitor.rows import EventCounts
from monitor.situation import Situation, situations
from monitor.standing import Standing
from monitor.steering import next_step
from monitor.tally import Tally

Status = dict[str, Any]


def build_status(
    layout: Layout,
    tally: Tally,
    events: EventCounts,
    standings: Mapping[str, Standing],
    now: int,
    freshness: Freshness,
    names: Iterable[str] | None = None,
) -> Status:
    experiments: dict[str, Any] = {}
    entries: list[dict[str, Any]] = []
    asked = []
    for name, at in situations(
        layout, tally, standings, now, freshness, layout.names if names is None else names
    ).items():
        stage = layout.stage_at(name, now)
        arms, log_bar = at.units, -math.log(layout.plan.experiments[name].alpha)
        metrics: dict[str, Any] = {metric: {arm: {} for arm in arms} for metric in layout.reading_of[name]}
        for metric, reading in layout.reading_of[name].items():
            entries += metrics[metric].values()
            asked += [(stage.index, reading, stage.shape.arms.index(arm), log_bar, 0, 0, 0, 0) for arm in arms]
        has_units = any(tally.units[each.cells].any() for each in layout.stages_of[name])
        experiments[name] = {
            "state": standings[name].state(stage.number, has_units),
            "stage": stage.number,
            "split": stage.period.split,
            "units": arms,
            "contaminated_units": int(tally.contaminated[stage.cells].sum()),
            "excluded_units": count_by_arm(stage, tally.excluded),
            "unknown_variant_exposures": int(tally.unknown_variants[layout.index_of[name]]),
            "metrics": metrics,
            "gate": at.gate,
            "ramp": _ramp(at),
            "decisions": msgspec.to_builtins([each for each in at.standing.decisions if each.action in SEVERITY_OF]),
        }

    estimates = np.array(asked, ESTIMATE)
    fill_estimates(layout.tables, tally, estimates)
    for entry, (_, _, arm, _, level, lift, low, high) in zip(entries, estimates.tolist(), strict=True):
        entry["mean"] = finite(level)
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


def _ramp(at: Situation) -> dict[str, Any]:
    return {
        "mode": at.experiment.mode,
        "next_stage": at.following and at.following.number,
        **next_step(at)._asdict(),
        "holds": list(dict.fromkeys(hold.cause for hold in at.standing.holds.values())),
        "aborted_variants": list(filter(at.standing.is_off, at.experiment.arms[1:])),
    }


def _add_parts(layout: Layout, metrics: dict[str, Any]) -> None:
    """What each part adds to an OEC's mean."""
    for metric, arms in metrics.items():
        if parts := layout.plan.metrics[metric].parts:
            for arm, entry in arms.items():
                means = {part: metrics[part][arm]["mean"] for part in parts}
                entry["parts"] = {part: None if mean is None else parts[part] * mean for part, mean in means.items()}
