"""Pathway: one stateful reducer for each unit's totals, and one that sums their changes for each arm."""

import gc
import os
import signal
import sys
from array import array

import numpy as np
import pathway as pw

# Its experiments and its variants as words, and each enrolment's orders, revenue, errors and clicks as doubles.
# Packed, since a state is converted between Rust and Python at every call.
Unit = tuple[str, str, bytes]


class Event(pw.Schema):
    ts: str
    unit: str
    event: str
    experiment: str = pw.column_definition(default_value="")
    variant: str = pw.column_definition(default_value="")
    value: float = pw.column_definition(default_value=0.0)


@pw.reducers.stateful_many
def enrol(unit: Unit | None, rows: list) -> Unit:
    """A batch comes in any order. Read from its end, the running totals at an exposure are those that follow it."""
    orders, revenue, errors, clicks, exposures = 0, 0.0, 0, 0, {}
    for _, name, experiment, variant, value in sorted([row for row, _ in rows], reverse=True):
        if name == "exposure":
            exposures[experiment] = (variant, (orders, revenue, errors, clicks))
        elif name == "purchase":
            orders += 1
            revenue += value
        elif name == "error":
            errors += 1
        else:
            clicks += 1
    experiments, variants, totals = unit or ("", "", b"")
    if totals:
        totals = (np.frombuffer(totals).reshape(-1, 4) + np.array([orders, revenue, errors, clicks])).tobytes()
    known = experiments.split()
    for experiment, (variant, since) in exposures.items():
        if experiment not in known:
            experiments, variants = f"{experiments} {experiment}", f"{variants} {variant}"
            totals += array("d", since).tobytes()
    return experiments, variants, totals


@pw.reducers.stateful_many
def sum_up(arms: list | None, rows: list) -> list:
    """A unit that changed comes twice: as it was with the sign -1, and as it is."""
    units, sums = [unit for (unit,), _ in rows], {(name, variant): own for name, variant, own in arms or ()}
    experiments, variants = ("".join([unit[field] for unit in units]).split() for field in (0, 1))
    numbers: dict[tuple[str, str], int] = {}
    cells = np.array([numbers.setdefault(arm, len(numbers)) for arm in zip(experiments, variants, strict=True)], int)
    totals = np.frombuffer(b"".join([unit[2] for unit in units])).reshape(-1, 4).T
    signs = np.repeat([float(sign) for _, sign in rows], [len(unit[2]) // 32 for unit in units])
    changes = [np.bincount(cells, signs), np.bincount(cells, signs * (totals[0] > 0))]
    for total in totals:
        term = signs
        for _ in range(3):
            changes.append(np.bincount(cells, term := term * total))
    for arm, change in zip(numbers, np.transpose(changes), strict=True):
        sums[arm] = (change + sums.get(arm, 0)).tolist()
    return [(*arm, own) for arm, own in sums.items()]


def reports_of(events: pw.Table) -> pw.Table:
    this = pw.this
    units = events.groupby(this.unit).reduce(own=enrol(this.ts, this.event, this.experiment, this.variant, this.value))
    summed, counted = units.reduce(arms=sum_up(this.own)), events.reduce(events=pw.reducers.count())
    return summed.join(counted).select(pw.left.arms, pw.right.events, part="all")


if __name__ == "__main__":
    kafka, _, name, seconds, batches = sys.argv[1:]
    # It sends telemetry only under a licence key or to a monitoring server.
    pw.set_license_key(None)
    pw.set_monitoring_config(server_endpoint=None)
    servers = {"bootstrap.servers": kafka}
    events = pw.io.kafka.read(
        servers | {"group.id": name, "auto.offset.reset": "earliest"},
        f"{name}-events",
        schema=Event,
        format="json",
        **{"default": {}, "long": {"autocommit_duration_ms": 1000 * int(seconds)}}[batches],
    )
    pw.io.kafka.write(reports_of(events), servers, f"{name}-sums")
    # It has nothing to store, and should not be charged for taking its graph apart.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    gc.disable()
    pw.run(monitoring_level=pw.MonitoringLevel.NONE)
