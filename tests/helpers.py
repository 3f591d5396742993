"""Events, plans and short ways to run them."""

import json
import random
import subprocess
import sys
from datetime import UTC, datetime

import numpy as np

from monitor.evidence import Freshness
from monitor.history import History, in_time_order
from monitor.layout import Layout
from monitor.plan_file import parse_plan
from monitor.quantities import SECOND
from monitor.rows import EventCounts
from monitor.standing import Standing
from monitor.status import build_status
from streams.events import decode_json
from streams.frames import ARRIVAL, FORMAT, SOURCE_INDEX, Frame, Position, Span, make_frames
from streams.selection import Selection

T0 = 1_790_000_000  # 2026-09-21
METRICS = {
    "conversion": ("conversion", "purchase"),
    "orders": ("count", "purchase"),
    "revenue": ("sum", "purchase"),
    "errors": ("count", "error"),
}
METRICS_YAML = """
metrics:
  conversion: {kind: conversion, event: purchase}
  orders: {kind: count, event: purchase}
  revenue: {kind: sum, event: purchase}
  errors: {kind: count, event: error, better: lower}
"""
EVEN = "{split: {control: 50, treatment: 50}}"
ARMS = ["control", "treatment"]


def at(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def plan(guardrails="{conversion: {}}", ramp=EVEN, extra="", metrics=METRICS_YAML):
    return f"{metrics}experiments:\n  e: {{guardrails: {guardrails}, ramp: [{ramp}], {extra}}}\n"


def exposure(unit, variant, ts, experiment="e"):
    return {"event": "exposure", "unit": unit, "experiment": experiment, "variant": variant, "ts": ts}


def event(name, unit, ts, **more):
    return {"event": name, "unit": unit, "ts": ts, **more}


def visitors(count, rates, seed, start=T0, prefix="u", weights=None, name="purchase", experiment="e", gap=0.1):
    """New units, each converting at its arm's rate."""
    rng, events = random.Random(seed), []
    for index, arm in enumerate(rng.choices(list(rates), weights, k=count)):
        unit, ts = f"{prefix}{index}", round(start + index * gap, 3)
        events.append(exposure(unit, arm, ts, experiment))
        if rng.random() < rates[arm]:
            events.append(event(name, unit, ts, value=round(rng.lognormvariate(3, 1), 2)))
    return events


def crowd(count, behave, seed, start=T0, gap=0.1, prefix="u", treated_share=0.5):
    """New units. `behave(rng, is_treated)` yields each one's events as (name, seconds after exposure, fields)."""
    rng, events = random.Random(seed), []
    for index in range(count):
        unit, ts, is_treated = f"{prefix}{index}", round(start + index * gap, 3), rng.random() < treated_share
        events.append(exposure(unit, ARMS[is_treated], ts))
        events += [event(name, unit, round(ts + delay, 3), **more) for name, delay, more in behave(rng, is_treated)]
    return events


def rows_of(events):
    decoded = decode_json([json.dumps(each).encode() for each in events])
    assert not decoded.rejects
    return decoded.rows


def selected(fold, events):
    """The rows that the fold's plan wants, after its filters and exclusions."""
    selection = Selection(fold.layout, fold.segments)
    decoded = decode_json([json.dumps(each).encode() for each in events], selection.event_type)
    assert not decoded.rejects
    return selection.select(decoded).rows


def frames_of(rows, now, offset=0, source=0, sources=1, labels=None, arrivals=None):
    """For a single shard, from one partition of the topic `t`, read up to the second `now`."""
    span = Span(f"t/{source}", offset, Position(offset + len(rows)), int(now * SECOND))
    indices, arrivals = np.zeros(len(rows), SOURCE_INDEX), np.full(len(rows), now if arrivals is None else arrivals)
    columns = (rows, indices, offset + np.arange(len(rows)), arrivals.astype(ARRIVAL))
    return make_frames(Frame(FORMAT, "", {"t": sources}, [span], labels or {}), 1, indices, *columns)


def next_offset(shard, source=0):
    return shard.sources.positions.get(f"t/{source}", Position()).offset


def reported(layout, tally, now=0):
    """The status of statistics that no judge has seen."""
    standings = {name: Standing() for name in layout.names}
    return build_status(layout, tally, EventCounts(), standings, now * SECOND, Freshness())


def judged(plan_text, events):
    """Experiment `e` after the events have been judged in event time."""
    history = History(Layout(parse_plan(plan_text)))
    history.add(in_time_order(selected(history.fold, events)))
    history.finish()
    return history.status(EventCounts())["experiments"]["e"]


def actions(experiment):
    return [(each["action"], each["cause"]) for each in experiment["decisions"]]


def rampguard(*arguments, **options):
    command = [sys.executable, "-m", "rampguard", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def json_lines(events):
    return "".join(json.dumps(each) + "\n" for each in events)


def replayed(folder, plan_text, events):
    (folder / "replay.yaml").write_text(plan_text)
    (folder / "events.jsonl").write_text(json_lines(events))
    result = rampguard("replay", folder / "replay.yaml", folder / "events.jsonl", "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def messages(events, exposures_topic, metrics_topic):
    """Exposures keyed by variant, the worst case for balance, and metrics by unit."""
    for each in events:
        topic, key = (exposures_topic, each["variant"]) if "variant" in each else (metrics_topic, each["unit"])
        yield topic, str(key).encode(), json.dumps(each).encode()
