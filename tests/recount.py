"""The totals by definition, from all the events at once. Shares no code with the product."""

import math
from collections import defaultdict

import numpy as np
import pytest


def enrolled(events, experiment, arms, start=-math.inf, end=math.inf):
    """arm -> each unit's events since its exposure, with the seconds since then as `after`. Times are numbers."""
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
    units = {arm: [] for arm in arms}
    for unit, exposure in first.items():
        own = [e | {"after": e["ts"] - exposure["ts"]} for e in by_unit[unit] if exposure["ts"] <= e["ts"] < end]
        units[exposure["variant"]].append(own)
    return units


def totals(units, kind, name, where=lambda event: True):
    values = [[e.get("value", 0) for e in own if e["event"] == name and where(e)] for own in units]
    return [{"conversion": min(1, len(each)), "count": len(each), "sum": math.fsum(each)}[kind] for each in values]


def unit_totals(events, experiment, arms, metrics, start=-math.inf, end=math.inf):
    """arm -> metric -> each unit's total. `metrics` maps names to (kind, event)."""
    by_arm = enrolled(events, experiment, arms, start, end).items()
    return {arm: {name: totals(units, *metric) for name, metric in metrics.items()} for arm, units in by_arm}


def _exactly(total, divisor):
    return pytest.approx(total / divisor, rel=1e-9, abs=1e-9) if divisor else None


# Each of the next four defines a metric, as a function from an arm's units to what should be reported.
def mean(*total):
    return weighted((1, *total))


def weighted(*terms):
    return lambda units: _exactly(sum(weight * sum(totals(units, *total)) for weight, *total in terms), len(units))


def ratio(numerator, denominator):
    return lambda units: _exactly(sum(totals(units, *numerator)), sum(totals(units, *denominator)))


def quantile(q, name, where=lambda event: True):
    def of(units):
        values = [e["value"] for own in units for e in own if e["event"] == name and "value" in e and where(e)]
        # The product's histogram has buckets of up to 1/32.
        return pytest.approx(np.quantile(values, q, method="inverted_cdf"), rel=1 / 32) if values else None

    return of


def assert_levels(reported, metrics, by_arm):
    """An experiment of the status document against `enrolled`."""
    assert reported["units"] == {arm: len(units) for arm, units in by_arm.items()}
    for name, expected in metrics.items():
        for arm, units in by_arm.items():
            assert reported["metrics"][name][arm]["mean"] == expected(units), (name, arm)


def assert_matches(reported, by_arm):
    """An experiment of the status document against `unit_totals`."""
    assert reported["units"] == {arm: len(next(iter(metrics.values()))) for arm, metrics in by_arm.items()}
    for arm, metrics in by_arm.items():
        for name, values in metrics.items():
            expected = pytest.approx(math.fsum(values) / len(values), rel=1e-9, abs=1e-9) if values else None
            assert reported["metrics"][name][arm]["mean"] == expected, (name, arm)
