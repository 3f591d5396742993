"""Whether a stage has shown enough for the ramp to take its next step, and what it still lacks."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from monitor.evidence import Freshness
from monitor.feeds import is_heard
from monitor.layout import Layout, StageView
from monitor.proof import PROOF, fill_proofs
from monitor.quantities import SECOND, micros
from monitor.standing import Standing
from monitor.tables import GUARDRAIL, SETTLING
from monitor.tally import TOTAL_BEGAN, Tally

Gate = dict[str, Any]
VERDICTS = ("waiting", "open", "closed")
_FULL_RISK_PERCENT = 50


def assess_gates(
    layout: Layout,
    tally: Tally,
    standings: Mapping[str, Standing],
    now: int,
    freshness: Freshness,
    names: Iterable[str],
) -> dict[str, Gate | None]:
    """For each experiment's current stage. One that compares nothing has no gate."""
    stages = [layout.stage_at(name, now) for name in names]
    asked = [row for stage in stages for row in _proofs_needed(layout, stage)]
    proofs = np.array(asked, PROOF)
    fill_proofs(layout.tables, tally, proofs)
    found: dict[int, list[tuple[int, float, float]]] = {stage.index: [] for stage in stages}
    for stage, test, tolerance, _, growth in proofs.tolist():
        found[stage].append((test, tolerance, growth))
    return {
        name: _gate(layout, tally, stage, found[stage.index], standings[name], now, freshness)
        for stage in stages
        for name in [stage.shape.experiment]
    }


def running_since(layout: Layout, stage: StageView, tally: Tally) -> int | None:
    """Or since an edit gave a guardrail new totals. None until it has units."""
    opened, began = int(tally.opened[stage.index]), tally.began[stage.index, :, TOTAL_BEGAN]
    if opened and began.any():
        slots = layout.tables.readings["x"][layout.tables.tests["tested"][list(stage.tests)]]
        opened = int(began[slots].max(initial=opened))
    return max(opened * SECOND, stage.shape.start) if opened else None


def _proofs_needed(layout: Layout, stage: StageView) -> list[tuple[int, int, float, float, float]]:
    experiment, rows = layout.plan.experiments[stage.shape.experiment], []
    following = [each.period for each in layout.stages_of[stage.shape.experiment] if each.index > stage.index]
    for test, (role, variant, metric) in stage.tests.items():
        if role == GUARDRAIL and (tolerance := experiment.guardrails[metric].tolerance):
            percent = following[0].split.get(variant) if following else _FULL_RISK_PERCENT
            if percent:
                scaled = tolerance * max(1, _FULL_RISK_PERCENT / percent)
                rows.append((stage.index, test, scaled, -math.log(experiment.alpha), math.nan))
    return rows


def _unheard(layout: Layout, tally: Tally, stage: StageView) -> list[str]:
    guarded = ((test, metric) for test, (role, _, metric) in stage.tests.items() if role == GUARDRAIL)
    return list(dict.fromkeys(name for test, name in guarded if not is_heard(layout.tables, tally, stage.index, test)))


def _gate(
    layout: Layout,
    tally: Tally,
    stage: StageView,
    proofs: list[tuple[int, float, float]],
    standing: Standing,
    now: int,
    freshness: Freshness,
) -> Gate | None:
    experiment = layout.plan.experiments[stage.shape.experiment]
    if not stage.period.treatments(experiment.control):
        return None
    settled_units = dict(zip(stage.shape.arms, tally.units[stage.cells[:SETTLING]].sum(0).tolist(), strict=True))
    units, opened = sum(settled_units.values()), running_since(layout, stage, tally)
    elapsed = max(0, now - opened) if opened else 0
    hold_left = max(0, micros(layout.plan.least_hold(experiment, stage.number, stage.period.is_change)) - elapsed)
    own_least = experiment.ramp[stage.number].min_units
    least_units = experiment.min_units if own_least is None else own_least
    fewest_units = min(settled_units[arm] for arm in stage.shape.split)
    enrolling = min(elapsed, now - int(layout.tables.stages["settled"][stage.index]))

    guardrails: dict[str, dict[str, Any]] = {}
    for test, tolerance, growth in proofs:
        _, variant, metric = stage.tests[test]
        needed = None if math.isnan(growth) else math.ceil(units * (growth - 1))
        guardrails.setdefault(metric, {})[variant] = {"tolerance": tolerance, "units_needed": needed}
    unproven = list(dict.fromkeys(stage.tests[test].metric for test, _, growth in proofs if growth != 1))
    is_proven = bool(proofs) and not unproven
    growth = 1 if experiment.gate == "soak" else float(np.max([each for *_, each in proofs] or math.nan))
    growth = max(growth, least_units / max(1, fewest_units))  # NaN stays
    is_closed, has_every_arm = standing.aborts or standing.blocking_holds, opened and fewest_units
    is_known = has_every_arm and not is_closed and not math.isnan(growth)

    if is_closed:
        verdict, reason = "closed", f"The experiment is {'aborted' if standing.aborts else 'held'}."
    elif freshness.state != "current":
        verdict, reason = "waiting", f"The data is not current: {freshness.detail}."
    elif not has_every_arm:
        verdict, reason = "waiting", f"Too few units have enrolled{' since the flag settled' * stage.period.is_change}."
    elif unheard := _unheard(layout, tally, stage):
        verdict, reason = "waiting", f"No unit has had an event that {', '.join(unheard)} needs."
    elif not proofs and experiment.gate == "proof":
        verdict, reason = "waiting", "No guardrail has a tolerance, so nothing can be proven; give one or `gate: soak`."
    elif unproven and experiment.gate == "proof":
        verdict, reason = "waiting", f"Harm beyond the tolerance is not ruled out for {', '.join(unproven)}."
    elif fewest_units < least_units:
        verdict, reason = "waiting", f"An arm has {fewest_units:,} units, and each needs {least_units:,}."
    elif hold_left:
        verdict, reason = "waiting", "The stage has not run its hold."
    elif is_proven:
        verdict, reason = "open", "Every guardrail rules out harm beyond its tolerance."
    else:
        verdict, reason = "open", "The hold passed quietly. Safety is unproven."
    return {
        "verdict": verdict,
        "proven": is_proven,
        "reason": reason,
        "units_needed": math.ceil(units * (growth - 1)) if is_known else None,
        "seconds_needed": math.ceil(max(hold_left, enrolling * (growth - 1)) / SECOND) if is_known else None,
        "guardrails": guardrails,
    }
