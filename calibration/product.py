"""Run simulated rows through rampguard's fold and judge."""

from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.random import Generator

from calibration.events import EXPOSURE
from monitor.compiled import Array
from monitor.decisions import Decision
from monitor.evidence import Freshness
from monitor.gate import assess_gates
from monitor.history import History, in_steps
from monitor.keys import key_of
from monitor.layout import Layout
from monitor.plan_file import parse_plan


@cache
def layout_of(metrics: str, experiment: str, copies: int, settings: str = "") -> Layout:
    """Copies of one experiment, which share the events and assign the units independently."""
    experiments = ", ".join(f"e{number}: {experiment}" for number in range(copies))
    return Layout(parse_plan(f"metrics: {metrics}\nexperiments: {{{experiments}}}\n{settings}"))


def assign(layout: Layout, rows: Array, positions: Array) -> Array:
    """An exposure to every experiment in place of each bare one, by the unit's position from 0 to 1 in each."""
    is_exposure = rows["subject"] == EXPOSURE
    copies = np.where(is_exposure, len(positions), 1)
    places, assigned = (copies.cumsum() - copies)[is_exposure], rows.take(np.arange(len(rows)).repeat(copies))
    units, times = rows["unit"][is_exposure], rows["ts"][is_exposure]
    for number, name in enumerate(layout.names):
        assigned["subject"][places + number] = ~key_of(name)
        for stage in layout.stages_of[name]:
            arms, first = list(reversed(stage.shape.split)), np.searchsorted(times, stage.shape.start)
            limits = np.cumsum([stage.shape.split[arm] / 100 for arm in arms[:-1]])
            chosen = np.searchsorted(limits, positions[number][units[first:]], "right")
            assigned["tag"][places[first:] + number] = np.array([key_of(arm) for arm in arms])[chosen]
    return assigned


def _feed(rng: Generator, history: History, steps: Iterator[Array], positions: Array) -> Iterator[None]:
    keys = rng.integers(1, 2**63, positions.shape[1])
    for step in steps:
        assigned = assign(history.layout, step, positions)
        assigned["unit"] = keys[assigned["unit"]]
        history.add(assigned)
        yield
    history.finish()
    yield


def decisions(rng: Generator, layout: Layout, rows: Array, positions: Array) -> list[list[Decision]]:
    """Each experiment's, until all are aborted or the rows end."""
    history = History(layout)
    standings = history.judge.standings.values()
    for _ in _feed(rng, history, in_steps(rows, 16_384), positions):
        if all(standing.aborts for standing in standings):
            break
    return [standing.decisions for standing in standings]


def units_at_proof(rng: Generator, layout: Layout, rows: Array, positions: Array) -> float:
    """Treated units when the gate first calls safety proven, whatever else would keep it shut; or infinity."""
    history = History(layout)
    ends = np.geomspace(50, len(rows), int(np.log(len(rows) / 50) / 0.03)).astype(np.int64)
    ends = np.unique(np.searchsorted(np.ascontiguousarray(rows["ts"]), rows["ts"][ends - 1], "right"))
    for _ in _feed(rng, history, iter(np.split(rows, ends)), positions):
        [gate] = assess_gates(
            layout, history.fold.tally, history.judge.standings, history.now, Freshness(), layout.names
        ).values()
        if gate and gate["proven"]:
            return float(history.fold.tally.units[1])
    return np.inf
