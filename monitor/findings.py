"""Run every test of a stage, and keep the results where both compiled code and Python can read them."""

from typing import NamedTuple

import numpy as np

from monitor.compiled import Array, kernel
from monitor.harm import FINDING, Scores, empty_scores, weigh_harm
from monitor.layout import RETURNING, Layout, Tables
from monitor.sample_ratio import log_mismatch
from monitor.tally import Tally

RATIO_FINDING = np.dtype([("log_sure", "f8"), ("log_exact", "f8"), ("log_returning", "f8")])


class Findings(NamedTuple):
    harms: Array  # [test]
    ratios: Array  # [stage]
    notable: Array  # [stage]: some evidence is past its bar
    scores: Scores


def empty_findings(layout: Layout) -> Findings:
    stages = len(layout.stages)
    harms = np.zeros(len(layout.tables.tests), FINDING)
    return Findings(harms, np.zeros(stages, RATIO_FINDING), np.zeros(stages, bool), empty_scores())


@kernel
def weigh_stages(
    tables: Tables, tally: Tally, earlier_units: Array, stages: Array, count: int, findings: Findings
) -> None:
    """Weigh the first `count` of `stages`."""
    for position in range(count):
        index = stages[position]
        stage, ratio, notable = tables.stages[index], findings.ratios[index], False
        for test in range(stage.first_test, stage.first_test + stage.tests):
            found = findings.harms[test]
            weigh_harm(tables, tally, stage, tables.tests[test], findings.scores, found)
            notable |= max(found.log_raw, found.log_capped) >= stage.harm_bar
        ratio.log_exact = ratio.log_sure = log_mismatch(tables, index, 0, tally.units, tally.units)
        if ratio.log_exact >= stage.mismatch_bar:
            ratio.log_sure = log_mismatch(tables, index, 0, tally.units, earlier_units)
        if stage.strata > RETURNING:
            ratio.log_returning = log_mismatch(tables, index, RETURNING, tally.units, earlier_units)
        findings.notable[index] = notable or max(ratio.log_sure, ratio.log_returning) >= stage.mismatch_bar
