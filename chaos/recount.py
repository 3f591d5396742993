"""What the status should say, from the list of all that was produced. Shares no code with the product."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class Exposure(NamedTuple):
    unit: str
    ts: float
    experiment: str
    variant: str


class Purchase(NamedTuple):
    unit: str
    ts: float
    id: int
    value: float


Event = Exposure | Purchase


class Arm(NamedTuple):
    units: int
    means: dict[str, float]


class Recount(NamedTuple):
    read: int
    duplicates: int
    arms: dict[tuple[str, str], Arm]  # by experiment and variant


def recount(events: Sequence[Event], starts: dict[str, float]) -> Recount:
    """`starts` names the experiments to count, each with the start of its last stage."""
    purchases: dict[str, dict[int, Purchase]] = defaultdict(dict)
    first: dict[tuple[str, str], Exposure] = {}
    duplicates = 0
    for event in events:
        if isinstance(event, Purchase):
            duplicates += event.id in purchases[event.unit]
            purchases[event.unit].setdefault(event.id, event)
        elif event.ts >= starts.get(event.experiment, math.inf):
            key = (event.experiment, event.unit)
            first[key] = min(first.get(key, event), event, key=lambda each: each.ts)

    baskets: dict[tuple[str, str], list[list[float]]] = defaultdict(list)
    for exposure in first.values():
        own = purchases[exposure.unit].values()
        claimed = [each.value for each in own if each.ts >= exposure.ts]
        baskets[exposure.experiment, exposure.variant].append(claimed)
    return Recount(len(events), duplicates, {key: _arm(units) for key, units in baskets.items()})


def _arm(units: list[list[float]]) -> Arm:
    totals = {
        "conversion": sum(map(bool, units)),
        "orders": sum(map(len, units)),
        "revenue": math.fsum(value for values in units for value in values),
    }
    return Arm(len(units), {metric: total / len(units) for metric, total in totals.items()})
