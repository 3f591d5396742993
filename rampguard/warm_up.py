"""Compile or load every kernel before joining the consumer group, which drops a worker that stalls."""

from monitor import recent
from monitor.evidence import Freshness
from monitor.fold import Fold, is_wanted
from monitor.judge import Judge
from monitor.layout import Layout
from monitor.plan_file import parse_plan
from monitor.rows import EventCounts
from monitor.snapshot import Restorer, take_enrolments
from monitor.status import build_status
from streams.events import decode_json

_PLAN = """
metrics: {m: {kind: sum, event: m}}
experiments: {e: {guardrails: {m: {}}, ramp: [{split: {control: 50, treatment: 50}}]}}
"""
_EVENTS = (
    b'{"event": "exposure", "unit": %d, "experiment": "e", "variant": "control", "ts": 1}',
    b'{"event": "m", "unit": %d, "id": 1, "ts": 1}',
)


def warm_up() -> None:
    layout = Layout(parse_plan(_PLAN))
    # Enough units to make the tables grow.
    rows = decode_json([event % unit for unit in range(3000) for event in _EVENTS]).rows
    fold = Fold(layout)
    fold.add(rows.compress(is_wanted(layout, rows)), arrived=0)
    restorer = Restorer(layout, layout.shapes)
    restorer.add_enrolments(*take_enrolments(fold, everyone=True))
    restorer.add_recent(recent.rows_from(fold.state.recent, 0), arrived=0)
    tally, judge = restorer.finish().tally, Judge(layout)
    judge.look(tally, tally.units, 0, Freshness())
    build_status(layout, tally, EventCounts(), judge.standings, 0, Freshness())
