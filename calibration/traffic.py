"""When units come, and what they do. Each function returns rows in time order."""

import csv
import gzip
from functools import cache
from pathlib import Path

import numpy as np
from numpy.random import Generator

from calibration.events import START, events, merged
from calibration.populations import Population
from monitor.compiled import Array
from monitor.quantities import SECOND

DAY = 86_400
USUAL_RATE = 100  # units a second
_MEAN_DELAY = 30  # seconds from an exposure to each of its events


def newcomers(rng: Generator, count: int, population: Population) -> Array:
    """Units that come once. Their events trail them, so totals are revised between looks."""
    units = np.arange(count)
    acts = population.act(rng, units, units / USUAL_RATE)
    for rows in acts:
        rows["ts"] += rng.exponential(_MEAN_DELAY * SECOND, len(rows)).astype(np.int64)
    return merged(events(None, units, units / USUAL_RATE), *acts)


def affected(rng: Generator, harmed: Array, rate: float, healthy: Population, harmful: Population) -> Array:
    """Units that come once and act at once, as the oracle needs."""
    units = np.arange(len(harmed))
    seconds = units / rate + rng.uniform(0, 30 * DAY)  # windows are on the clock, so its phase matters
    acts = [*healthy.act(rng, units[~harmed], seconds[~harmed]), *harmful.act(rng, units[harmed], seconds[harmed])]
    return merged(events(None, units, seconds), *acts)


def _visits(rng: Generator, count: int, visits: int, first_day: float, days: float) -> tuple[Array, Array]:
    activity = rng.lognormal(0, 1.5, count)
    units = rng.permutation(np.arange(count).repeat(rng.multinomial(visits, activity / activity.sum())))
    return units, DAY * (first_day + days * np.sort(rng.random(visits)))


def _some(rng: Generator, units: Array, seconds: Array, rate: float) -> tuple[Array, Array]:
    """The visits in which something happens. Each unit has its own rate, from a Beta of shape 0.5."""
    happens = rng.random(len(units)) < rng.beta(0.5, 0.5 / rate - 0.5, units.max() + 1)[units]
    return units[happens], seconds[happens] + rng.exponential(_MEAN_DELAY, happens.sum())


def returning_buyers(rng: Generator, count: int) -> Array:
    """Two weeks, with seven visits a unit on average and an exposure in each."""
    units, seconds = _visits(rng, count, 20 * count // 3, 0, 14)
    buyers, times = _some(rng, units, seconds, 0.01)
    baskets = rng.lognormal(np.log(32), 1.5, len(buyers))
    return merged(events(None, units, seconds), events("purchase", buyers, times, baskets))


def shop(rng: Generator, count: int) -> Array:
    """Two days of history, then four of exposures, while purchases become twice as common."""
    units, seconds = _visits(rng, count, 5 * count, -2, 6)
    speed = rng.normal(np.log(100), 0.4, count)
    parts = [
        events(None, units[seconds >= 0], seconds[seconds >= 0]),
        events("request", units, seconds, rng.lognormal(speed[units], 0.5)),
        *(events(name, *_some(rng, units, seconds, rate)) for name, rate in (("error", 0.01), ("crash", 0.001))),
        events("cart", *_some(rng, units, seconds, 0.2)),
    ]
    buyers, times = _some(rng, units, seconds, 0.06)
    buys = rng.random(len(times)) < 0.5 + times.clip(0) / (8 * DAY)
    return merged(*parts, events("purchase", buyers[buys], times[buys], rng.lognormal(np.log(32), 1.5, buys.sum())))


def regulars(rng: Generator, factors: Array) -> Array:
    """Poisson visits at a unit's own Gamma(1, 3) rate, before its exposure and at it: a correlation of 0.75."""
    units, rates = np.arange(len(factors)), rng.gamma(1, 3, len(factors))
    seconds, before, after = units / USUAL_RATE, rng.poisson(rates), rng.poisson(rates * factors)
    history = events("visit", units.repeat(before), seconds.repeat(before) - DAY)
    return merged(history, events(None, units, seconds), events("visit", units.repeat(after), seconds.repeat(after)))


@cache
def online_retail(path: Path, first_day: int) -> Array:
    """A shop's invoice lines. From `first_day` on, each invoice exposes its customer."""
    with gzip.open(path, "rt") as file:
        lines = [line for line in csv.DictReader(file) if line["CustomerID"]]
    units = np.unique([line["CustomerID"] for line in lines], return_inverse=True)[1]
    seconds = np.array([line["InvoiceDate"] for line in lines], "datetime64[s]").astype(np.int64)
    values = np.array([float(line["Quantity"]) * float(line["UnitPrice"]) for line in lines])
    firsts = np.unique([line["InvoiceNo"] for line in lines], return_index=True)[1]
    firsts = firsts[seconds[firsts] >= seconds.min() + first_day * DAY]
    return merged(
        events(None, units[firsts], seconds[firsts] - START), events("purchase", units, seconds - START, values)
    )
