"""A treatment's lift and interval, as the status document and decisions give them."""

import math
from typing import Any

import msgspec
import numpy as np

from monitor.decisions import Decision
from monitor.interval import ESTIMATE, fill_estimates
from monitor.layout import Layout
from monitor.quantities import finite
from monitor.tally import Tally


def lift_and_interval(lift: float, low: float, high: float) -> dict[str, Any]:
    return {"lift": finite(lift), "interval": None if math.isnan(high) else [low, high]}


def with_effect(decision: Decision, layout: Layout, tally: Tally) -> Decision:
    """If it is about a metric, add to its details how that metric stands in its stage."""
    if decision.metric is None:
        return decision
    name, effect = decision.experiment, dict.fromkeys(("lift", "interval"))
    begun = layout.stages_of[name][: 1 + layout.stage_at(name, decision.time).index - layout.stages_of[name][0].index]
    stage = next(each for each in reversed(begun) if each.number == decision.stage)
    # A resume can name a metric or a variant that the plan has since lost.
    if decision.metric in layout.reading_of[name] and decision.variant in stage.shape.arms[1:]:
        asked = (stage.index, layout.reading_of[name][decision.metric], stage.shape.arms.index(decision.variant))
        estimates = np.array([(*asked, -math.log(layout.plan.experiments[name].alpha), 0, 0, 0, 0)], ESTIMATE)
        fill_estimates(layout.tables, tally, estimates)
        effect = lift_and_interval(*estimates[["lift", "low", "high"]].item())
    return msgspec.structs.replace(decision, details=decision.details | effect)
