"""Compile or load every kernel before joining the consumer group, which drops a worker that stalls."""

from monitor.evidence import Freshness
from monitor.fold import Fold
from monitor.judge import Judge
from monitor.layout import Layout
from monitor.plan_file import parse_plan
from monitor.quantities import SECOND
from monitor.restoring import Restorer
from monitor.retiming import retime
from monitor.rows import EventCounts
from monitor.snapshot import Snapshot, count_records
from monitor.status import build_status
from streams.events import decode_json
from streams.records import Batch, unpack
from streams.reports import merge_details, merge_sums, pack_details, pack_sums
from streams.selection import Selection

_PLAN = """
metrics: {m: {kind: sum, event: m}}
experiments: {e: {guardrails: {m: {}}, ramp: [{split: {control: 50, treatment: 50}}]}}
"""
_EVENTS = (
    b'{"event": "exposure", "unit": %d, "experiment": "e", "variant": "control", "ts": 1}',
    b'{"event": "m", "unit": %d, "id": 1, "ts": 1}',
)


def warm_up() -> None:
    unpack([Batch(0, 0, 0, 0, b"")], 0)
    layout = Layout(parse_plan(_PLAN))
    # Enough units to make the tables grow.
    decoded = decode_json([event % unit for unit in range(5000) for event in _EVENTS])
    fold = Fold(layout)
    fold.add(Selection(layout, fold.segments).select(decoded).rows, arrived=SECOND)
    retime(fold, Layout(parse_plan(_PLAN.replace("guardrails", "settle: 1s, guardrails"))))
    count_records(fold)
    snapshot = Snapshot(fold, everyone=True, first_event=0)
    restorer = Restorer(layout, snapshot.counters)
    for part in snapshot.parts():
        restorer.add(*part)
    list(restorer.count_in_steps())
    tally, judge = restorer.fold.tally, Judge(layout)
    merge_sums(tally, [pack_sums(tally)])
    merge_details(tally, [pack_details(layout.tables, tally)])
    judge.look(tally, tally.units, SECOND, Freshness())
    build_status(layout, tally, EventCounts(), judge.standings, SECOND, Freshness())
