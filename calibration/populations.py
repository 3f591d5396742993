"""How simulated units behave: their events, the metric on those, and the likelihood that the oracle knows."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.random import Generator
from scipy import stats

from calibration.events import events
from monitor.compiled import Array
from monitor.keys import key_of


class Totals(NamedTuple):
    """What events add to a unit's numerator and denominator, or the sums of that. A mean has no `y`."""

    x: Array
    y: Array | None = None


class Population(Protocol):
    metric: str  # as a plan defines it

    def act(self, rng: Generator, units: Array, seconds: Array) -> list[Array]: ...

    def amounts(self, rows: Array) -> Totals: ...

    def log_likelihood(self, totals: Totals) -> Array: ...


@dataclass(frozen=True)
class Binary:
    rate: float
    better: str = "higher"

    @property
    def metric(self) -> str:
        return f"{{kind: conversion, event: act, better: {self.better}}}"

    def act(self, rng: Generator, units: Array, seconds: Array) -> list[Array]:
        acts = rng.random(len(units)) < self.rate
        return [events("act", units[acts], seconds[acts])]

    def amounts(self, rows: Array) -> Totals:
        return Totals(1.0 * (rows["subject"] == key_of("act")))

    def log_likelihood(self, totals: Totals) -> Array:
        return np.where(totals.x, np.log(self.rate), np.log1p(-self.rate))


@dataclass(frozen=True)
class Revenue:
    """Lognormal baskets with a median of 32 times `basket`. `whales` scales how often one exceeds 640."""

    buyers: float = 0.03
    basket: float = 1.0
    whales: float = 1.0
    metric: str = "{kind: sum, event: purchase}"

    def act(self, rng: Generator, units: Array, seconds: Array) -> list[Array]:
        buyers = np.flatnonzero(rng.random(len(units)) < self.buyers)
        values = rng.lognormal(np.log(32 * self.basket), 1.5, len(buyers))
        kept = (values <= 640) | (rng.random(len(buyers)) < self.whales)
        return [events("purchase", units[buyers[kept]], seconds[buyers[kept]], values[kept])]

    def amounts(self, rows: Array) -> Totals:
        return Totals(rows["value"])

    def log_likelihood(self, totals: Totals) -> Array:
        basket, spent = stats.lognorm(1.5, scale=32 * self.basket), totals.x[totals.x > 0]
        likelihood = np.full(len(totals.x), np.log1p(-self.buyers * (1 - (1 - self.whales) * basket.sf(640))))
        likelihood[totals.x > 0] = np.log(self.buyers * np.where(spent > 640, self.whales, 1)) + basket.logpdf(spent)
        return likelihood


_PEOPLE, _BOTS, _STORMS = (1.0, 1.2), (6.5, 1.0), (5.0, 1.2)  # lognormal requests per unit


def _requests(rng: Generator, count: int, bots: float, storms: float = 0.0) -> tuple[Array, Array]:
    """Each unit's requests, and whether it is in a retry storm."""
    kind = rng.choice(3, count, p=[(1 - bots) * (1 - storms), bots * (1 - storms), storms])
    mean, spread = np.array([_PEOPLE, _BOTS, _STORMS])[kind].T
    return np.maximum(1, np.rint(rng.lognormal(mean, spread))).astype(np.int64), kind == 2


def _chance_of_requests(requests: Array, shape: tuple[float, float]) -> Array:
    law = stats.lognorm(shape[1], scale=np.exp(shape[0]))
    return law.sf(np.where(requests > 1, requests - 0.5, 0)) - law.sf(requests + 0.5)


@dataclass(frozen=True)
class Errors:
    """Each unit fails at its own rate, from a Beta of shape 0.5. In a retry storm every request fails."""

    rate: float = 0.01
    bots: float = 1e-3
    storms: float = 2e-4
    metric = "{kind: ratio, numerator: error, denominator: request, better: lower}"

    def act(self, rng: Generator, units: Array, seconds: Array) -> list[Array]:
        requests, storms = _requests(rng, len(units), self.bots, self.storms)
        failed = rng.binomial(requests, np.where(storms, 1, rng.beta(0.5, 0.5 / self.rate - 0.5, len(units))))
        counts = {"request": requests, "error": failed}
        return [events(name, units.repeat(count), seconds.repeat(count)) for name, count in counts.items()]

    def amounts(self, rows: Array) -> Totals:
        return Totals(*(1.0 * (rows["subject"] == key_of(name)) for name in ("error", "request")))

    def log_likelihood(self, totals: Totals) -> Array:
        (failed, requests), where = np.unique(totals, axis=1, return_inverse=True)
        calm = (1 - self.bots) * _chance_of_requests(requests, _PEOPLE)
        calm += self.bots * _chance_of_requests(requests, _BOTS)
        calm *= (1 - self.storms) * stats.betabinom.pmf(failed, requests, 0.5, 0.5 / self.rate - 0.5)
        return np.log(calm + self.storms * _chance_of_requests(requests, _STORMS) * (failed == requests) + 1e-300)[
            where
        ]


_UNIT_SPREAD, _REQUEST_SPREAD = 0.4, 0.5  # of log latency
_LOG_P95 = stats.norm.ppf(0.95) * np.hypot(_UNIT_SPREAD, _REQUEST_SPREAD)


@dataclass(frozen=True)
class Latency:
    """The peers have no quantiles. They and the oracle get the share of requests above the true p95."""

    factor: float = 1.0
    metric = "{kind: quantile, event: request, q: 0.95, better: lower}"

    def act(self, rng: Generator, units: Array, seconds: Array) -> list[Array]:
        requests, _ = _requests(rng, len(units), Errors.bots)
        own = rng.normal(np.log(100 * self.factor), _UNIT_SPREAD, len(units)).repeat(requests)
        return [
            events("request", units.repeat(requests), seconds.repeat(requests), rng.lognormal(own, _REQUEST_SPREAD))
        ]

    def amounts(self, rows: Array) -> Totals:
        return Totals(1.0 * (rows["value"] > 100 * np.exp(_LOG_P95)), 1.0 * (rows["subject"] == key_of("request")))

    def log_likelihood(self, totals: Totals) -> Array:
        (slow, requests), where = np.unique(totals, axis=1, return_inverse=True)
        nodes = np.linspace(-5, 5, 201)
        chance = stats.norm.sf(_LOG_P95, np.log(self.factor) + _UNIT_SPREAD * nodes, _REQUEST_SPREAD)
        return np.log(stats.binom.pmf(slow[:, None], requests[:, None], chance) @ stats.norm.pdf(nodes) + 1e-300)[where]
