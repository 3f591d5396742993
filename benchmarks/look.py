"""`make bench-look`: one look at 300 experiments with five mixed guardrails each, as the leader takes it."""

import sys
import time
from collections.abc import Callable

import numpy as np

from calibration import traffic
from calibration.product import assign, layout_of
from calibration.tables import SHOP_METRICS
from monitor.evidence import Freshness
from monitor.fold import Fold
from monitor.history import in_steps
from monitor.judge import Judge
from monitor.keys import shard_of
from monitor.quantities import SECOND
from monitor.rows import EventCounts
from monitor.status import build_status
from monitor.tally import empty_tally
from streams.reports import merge_details, merge_sums, pack_details, pack_sums

EXPERIMENTS, UNITS, SHARDS, LOOKS, TARGET_MS = 300, 10_000, 4, 100, 50
GUARDRAILS = ", ".join(f"{name}: {{tolerance: 5%}}" for name in ("conversion", "orders", "revenue", "errors", "p95"))


def main() -> int:
    rng, names = np.random.default_rng(1), f"guardrails: {{{GUARDRAILS}}}, metrics: []"
    layout = layout_of(SHOP_METRICS, f"{{{names}, ramp: [{{split: {{control: 50, treatment: 50}}}}]}}", EXPERIMENTS)
    positions, keys = rng.random((EXPERIMENTS, UNITS)), rng.integers(-(2**63), 2**63, UNITS)
    folds = [Fold(layout) for _ in range(SHARDS)]
    for step in in_steps(traffic.shop(rng, UNITS), 500):
        rows, now = assign(layout, step, positions), int(step["ts"][-1])
        rows["unit"] = keys[rows["unit"]]
        for shard, fold in enumerate(folds):
            fold.add(rows[shard_of(rows["unit"], SHARDS) == shard], now)
    sums, details = [pack_sums(f.tally) for f in folds], [pack_details(layout.tables, f.tally) for f in folds]
    tally, judge = empty_tally(layout), Judge(layout)

    def look() -> None:
        judge.findings.stages["past_checked"] = 0  # or most looks would skip that check
        for decision in judge.look(tally, tally.units, now + SECOND, Freshness()):
            judge.standings[decision.experiment].extend([decision])

    def timed(name: str, action: Callable[[], object]) -> float:
        action()
        milliseconds = []
        for _ in range(LOOKS):
            started = time.process_time()
            action()
            milliseconds.append(1000 * (time.process_time() - started))
        print(f"{name:<40}median {np.median(milliseconds):5.1f} ms, worst {max(milliseconds):5.1f} ms")
        return float(np.median(milliseconds))

    timed(f"merging {SHARDS} shards' sums", lambda: merge_sums(tally, sums))
    timed("merging their histograms and windows", lambda: merge_details(tally, details))
    median = timed(f"one look (target {TARGET_MS} ms)", look)
    timed("the status document", lambda: build_status(layout, tally, EventCounts(), judge.standings, now, Freshness()))
    return 0 if median < TARGET_MS else 1


if __name__ == "__main__":
    sys.exit(main())
