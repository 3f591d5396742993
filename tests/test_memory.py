"""What is no longer needed gives its memory back."""

import numpy as np
import psutil

from monitor import recent
from monitor.fold import Fold
from monitor.layout import Layout
from monitor.plan_file import parse_plan
from monitor.quantities import SECOND
from tests.helpers import T0, event, exposure, plan, rows_of
from tests.test_snapshot import Stored

MEGABYTE = 1 << 20


def errors(numbers):
    rows = np.repeat(rows_of([event("error", "a", T0, id=1)]), len(numbers))
    rows["unit"], rows["tag"] = 1 + numbers % 1000, 2 + 2 * numbers
    return rows


def test_a_backlog_of_recent_events_is_given_back_once_it_is_forgotten():
    fold, process = Fold(Layout(parse_plan(plan("{errors: {}}")))), psutil.Process()
    fold.add(errors(np.arange(1000)), T0 * SECOND)
    for part in np.split(np.arange(3_000_000), 30):
        fold.add(errors(part), T0 * SECOND)
    full = process.memory_info().rss
    fold.add(errors(np.arange(3_000_000, 3_000_010)), (T0 + 3600) * SECOND)
    fold.forget((T0 + 3600) * SECOND)
    fold.add(errors(np.arange(2_999_990, 3_000_010)), (T0 + 3600) * SECOND)
    assert fold.tally.duplicates[0] == 1000 + 10
    assert full - process.memory_info().rss > 140 * MEGABYTE


def test_a_large_ring_that_has_come_round_keeps_its_live_events(monkeypatch):
    for name, rows in (("_LARGEST_COPIED", 1 << 12), ("_VAST", 1 << 16), ("_RELEASED_TOGETHER", 1 << 13)):
        monkeypatch.setattr(recent, name, rows)
    fold, step = Fold(Layout(parse_plan(plan("{errors: {}}") + "lateness: 20s"))), 2900
    for second in range(100):
        fold.add(errors(np.arange(second * step, (second + 1) * step)), (T0 + second) * SECOND)
        fold.forget((T0 + second) * SECOND)
        live = recent.rows_between(fold.state.recent, *fold.recent_extent())
        np.testing.assert_array_equal(live, errors(np.arange(max(0, second - 20) * step, (second + 1) * step)))
    assert len(fold.state.recent.rows) == 1 << 16


async def test_idle_units_leave_the_shard_and_its_checkpoint_though_no_others_come():
    text = plan("{errors: {}}") + "history: 1h"
    visitors = [event("error", f"v{n}", T0 + n / 100) for n in range(20_000)]
    stored = Stored(text).add([exposure("regular", "control", T0), *visitors]).save()
    crowded = sum(map(len, stored.chunks.values()))
    stored.add([event("error", "regular", T0 + 4000)]).save()
    assert stored.fold.state.units.usage["units"][0] == 1
    assert sum(map(len, stored.chunks.values())) < crowded / 1000
    assert (await stored.restart(text)).experiment()["metrics"]["errors"]["control"]["mean"] == 1
