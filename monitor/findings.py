"""What the tests found, kept where both compiled code and Python can read it."""

from dataclasses import dataclass

import numpy as np

from monitor.bundle import Bundle
from monitor.compiled import Array, Record, inner, record_type
from monitor.lanes import LANES
from monitor.layout import Layout
from monitor.scores import Scores, empty_scores
from monitor.tables import Tables
from monitor.tally import MOMENTS, YY

PLAIN, ADJUSTED, CAPPED = range(3)  # which scores gave the most evidence

# Log evidence is already weighted by its share of alpha. `since` is the start of a window, in seconds.
HARM = record_type(
    "is_established is_steady first_seen method since",
    "log_evidence log_steady log_typical control treated worse_by typical_worse_by plain_ratio",
)
CHECK = record_type(
    "outlier_unit outlier_arm past_since is_unheard "
    "silent_feed silent_since is_still_exposed longest_lull longest_wait",
    "log_limit log_control_within level log_twyman improved_ratio log_imbalance prior_ratio "
    "outlier_total outlier_share past_z past_ratio",
)
# `signature` changes with whatever `decide` might act on, and `decided` is the last one that it passed over.
STAGE_FINDING = record_type(
    "is_quiet is_recent_mismatch first_seen past_checked signature decided",
    "log_sure log_exact log_returning log_recent log_excluded log_contaminated log_unknown",
)
# A live judge has `patience` for events that are still in flight; a file has none in flight.
LOOK = record_type("now patience")
# The rows of `pooled` are a series' window sums, then these.
JOINED, UNITS, POOLED_ROWS = range(YY + 1, YY + 4)


@dataclass(frozen=True)
class Findings(Bundle):
    tables: Tables
    look: Array  # [1]
    earlier_units: Array  # [cell], as they stood `patience` ago
    harms: Array  # [test], over the whole stage
    late_harms: Array  # [test], in the window with the most evidence
    checks: Array  # [test]
    stages: Array
    scores: Scores  # scratch, like the rest
    moments: Array  # [arm, moment]
    counts: Array  # [now or earlier, cell]
    pooled: Array  # [control, treated or both, row, lane]


def empty_findings(layout: Layout) -> Findings:
    tests, cells = len(layout.tables.tests), len(layout.tables.cells)
    harms, checks, stages = (
        np.zeros((2, tests), HARM),
        np.zeros(tests, CHECK),
        np.zeros(len(layout.stages), STAGE_FINDING),
    )
    for table in (harms, checks, stages):
        for name in table.dtype.names or ():
            if name.startswith("log_"):
                table[name] = -np.inf
    checks["silent_feed"] = -1
    scratch = (
        empty_scores(),
        np.zeros((2, MOMENTS)),
        np.zeros((2, cells), np.int64),
        np.zeros((3, POOLED_ROWS, LANES)),
    )
    look, earlier_units = np.zeros(1, LOOK), np.zeros(cells, np.int64)
    return Findings(layout.tables, look, earlier_units, harms[0], harms[1], checks, stages, *scratch)


@inner
def has_lasted(findings: Findings, found: Record, is_seen: bool) -> bool:
    """Whether it has been seen at every look for longer than events stay in flight."""
    look = findings.look[0]
    found.first_seen = (found.first_seen or look.now) if is_seen else 0
    return is_seen and look.now - found.first_seen >= look.patience
