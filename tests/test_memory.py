"""What is no longer needed gives its memory back."""

import numpy as np
import psutil

from devtools.deployment import eventually
from monitor import recent
from monitor.fold import Fold
from monitor.layout import Layout
from monitor.plan_file import parse_plan
from monitor.quantities import SECOND
from tests.helpers import ARMS, EVEN, T0, event, exposure, messages, plan, rows_of, visitors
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


def test_experiments_that_come_and_go_and_invented_variants_leave_nothing_behind(deployment):
    topic, lasting, read = deployment.add_topic("events", 2), plan() + "lateness: 1s\nhistory: 0s\n", 0
    deployment.environment["RAMPGUARD_CHECKPOINT_SECONDS"] = "1"
    worker = deployment.serve(lasting)
    process, prefix = psutil.Process(worker.process.pid), f"{{{deployment.name}}}:"

    def run(text, events):
        nonlocal read
        (deployment.folder / "plan.yaml").write_text(text)
        worker.post("/api/v1/reload")
        worker.status_after(read)
        deployment.produce(messages(events, topic, topic))
        return worker.status_after(read := read + len(events))

    def wave(number):
        names = [f"w{number}-{n}" for n in range(250)]
        added = "".join(f"  {name}: {{guardrails: {{revenue: {{}}}}, ramp: [{EVEN}]}}\n" for name in names)
        events = [exposure(f"{number}-{n}", ARMS[n % 2], T0, name) for name in names for n in range(200)]
        events += [exposure("stray", f"invented-{number}-{n}", T0) for n in range(2500)]
        status = run(lasting.replace("experiments:\n", f"experiments:\n{added}"), events)
        assert status["experiments"][names[-1]]["units"] == dict.fromkeys(ARMS, 100)
        eventually(lambda: stored_bytes() > 200_000)
        run(lasting, [])
        eventually(lambda: stored_bytes() < 50_000)

    def stored_bytes():
        return sum(deployment.redis.memory_usage(key, 0) or 0 for key in deployment.redis.keys(f"{prefix}shard:*"))

    def series():
        return {line.rpartition(" ")[0] for line in worker.get("/metrics").splitlines() if "hold_open" not in line}

    def keys():
        return set(deployment.redis.keys(f"{prefix}*")) - {f"{prefix}inquiry".encode()}

    worker.status_after(0)
    run(lasting, visitors(400, dict.fromkeys(ARMS, 0), seed=1))
    eventually(lambda: len(deployment.redis.keys(f"{prefix}shard:*:chunks")) == 4)
    before = series(), keys()
    resident = []
    for number in range(4):
        wave(number)
        resident.append(process.memory_info().rss)
    assert worker.status()["experiments"]["e"]["unknown_variant_exposures"] == 10_000
    assert (series(), keys()) == before
    assert resident[3] - resident[1] < 25 * MEGABYTE  # the allocator keeps what the first took, for the next
