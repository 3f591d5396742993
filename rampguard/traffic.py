"""Simulated shop visitors, as JSON events."""

import json
from dataclasses import dataclass

import numpy as np

from monitor.quantities import SECOND, iso


@dataclass
class Feature:
    """An experiment's flag, and what its treatment really does."""

    name: str
    treated_share: float
    purchase_factor: float = 1.0
    lost_exposures: float = 0.0  # the treatment crashes this often before it can log one
    is_on: bool = True
    treated_visitors: int = 0


class Shop:
    PURCHASE_RATE = 0.2

    def __init__(self, features: list[Feature], visitors_per_second: int, seed: int) -> None:
        self.features = features
        self._rate = visitors_per_second
        self._random = np.random.default_rng(seed)
        self._visitors = 0

    def second(self, start: int) -> list[bytes]:
        """One second of traffic. Each feature is on a page of its own, with its own visitors."""
        events: list[dict[str, object]] = []
        for feature in self.features:
            for offset in self._random.integers(0, SECOND // 2, self._rate).tolist():
                events += self._visit(feature, start + offset)
        return [json.dumps(event).encode() for event in events]

    def _visit(self, feature: Feature, time: int) -> list[dict[str, object]]:
        self._visitors += 1
        unit, (assignment, crash, purchase) = f"visitor-{self._visitors}", self._random.random(3).tolist()
        is_treated = feature.is_on and assignment < feature.treated_share
        feature.treated_visitors += is_treated
        if is_treated and crash < feature.lost_exposures:
            return []
        events: list[dict[str, object]] = []
        if feature.is_on:
            variant = "treatment" if is_treated else "control"
            events.append(
                {"event": "exposure", "unit": unit, "ts": iso(time), "experiment": feature.name, "variant": variant}
            )
        if purchase < self.PURCHASE_RATE * (feature.purchase_factor if is_treated else 1):
            value = round(self._random.lognormal(3.5, 0.8), 2)
            events.append({"event": "purchase", "unit": unit, "ts": iso(time + SECOND // 2), "value": value})
        return events
