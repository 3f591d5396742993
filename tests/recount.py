"""The totals by definition, from all the events at once. Shares no code with the product."""

import math
from collections import defaultdict

import pytest


def unit_totals(events, experiment, arms, metrics, start=-math.inf, end=math.inf):
    """arm -> metric -> each unit's total. `metrics` maps names to (kind, event); times are numbers."""
    first, by_unit, ids = {}, defaultdict(list), set()
    for event in sorted(events, key=lambda event: event["ts"]):
        unit = str(event["unit"])
        if event["event"] != "exposure":
            identity = (unit, event["event"], event.get("id"))
            if identity[2] is None or identity not in ids:
                by_unit[unit].append(event)
            ids.add(identity)
        elif event["experiment"] == experiment and event["variant"] in arms and start <= event["ts"] < end:
            first.setdefault(unit, event)
    totals = {arm: {name: [] for name in metrics} for arm in arms}
    for unit, exposure in first.items():
        for name, (kind, wanted) in metrics.items():
            values = [
                e.get("value", 0) for e in by_unit[unit] if e["event"] == wanted and exposure["ts"] <= e["ts"] < end
            ]
            total = {"conversion": min(1, len(values)), "count": len(values), "sum": math.fsum(values)}[kind]
            totals[exposure["variant"]][name].append(total)
    return totals


def assert_matches(reported, totals):
    """An experiment of the status document against `unit_totals`."""
    assert reported["units"] == {arm: len(next(iter(metrics.values()))) for arm, metrics in totals.items()}
    for arm, metrics in totals.items():
        for name, values in metrics.items():
            expected = pytest.approx(math.fsum(values) / len(values), rel=1e-9, abs=1e-9) if values else None
            assert reported["metrics"][name][arm]["mean"] == expected, (name, arm)
