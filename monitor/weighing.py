"""Run a stage's tests, and note whether there is anything new to decide."""

import math

from monitor.checks import weigh_checks
from monitor.compiled import Array, inner, kernel
from monitor.feeds import weigh_feeds
from monitor.findings import Findings
from monitor.harm import weigh_harm
from monitor.late_harm import weigh_late_harm
from monitor.own_past import DEGRADED_Z, weigh_own_past
from monitor.sample_ratio import weigh_recent_shares, weigh_shares
from monitor.tables import GROSS_HARM, GUARDRAIL, UNCONTROLLED
from monitor.tally import Tally

WINDOWS, TESTS, EVERYTHING = range(3)  # how deep a look goes; each includes the one before
_OWN_PAST_INTERVAL = 30  # seconds


@kernel
def weigh_stages(findings: Findings, tally: Tally, stages: Array, depths: Array, count: int) -> None:
    for position in range(count):
        index, depth = stages[position], depths[position]
        stage, found = findings.tables.stages[index], findings.stages[index]
        # After a stage ends, its units' windows hold what they do under the next one's split.
        is_current = findings.look[0].now < stage.end
        has_past_moved = is_current and tally.clock[0] >= found.past_checked + _OWN_PAST_INTERVAL
        if has_past_moved:
            found.past_checked = tally.clock[0]
        strongest = -math.inf
        for number in range(stage.first_test, stage.first_test + stage.tests):
            test = findings.tables.tests[number]
            findings.late_harms[number].is_established = False
            if test.role != UNCONTROLLED and test.recent >= 0 and is_current:
                weigh_late_harm(findings, tally, index, test, findings.late_harms[number])
            is_guardrail = test.role == GUARDRAIL or test.role == UNCONTROLLED
            if has_past_moved and is_guardrail:
                weigh_feeds(findings.tables, tally, stage, test, findings.checks[number])
                weigh_own_past(findings, tally, index, test, findings.checks[number])
            if depth >= TESTS and test.role != UNCONTROLLED:
                weigh_harm(findings, tally, stage, test, findings.harms[number])
                strongest = max(strongest, findings.harms[number].log_evidence, findings.harms[number].log_typical)
            if depth == EVERYTHING and is_guardrail:
                weigh_checks(findings, tally, index, number)
        if is_current:
            weigh_recent_shares(findings, tally, index)
        if depth >= TESTS:
            weigh_shares(findings, tally, stage, found)
            found.is_quiet = max(strongest, found.log_exact) < 0
        found.signature = _signature(findings, index)


@inner
def _signature(findings: Findings, index: int) -> int:
    """0 while no evidence is past its bar."""
    stage, found, bar = (
        findings.tables.stages[index],
        findings.stages[index],
        findings.tables.stages[index].mismatch_bar,
    )
    bits = found.is_recent_mismatch
    for evidence in (
        found.log_sure,
        found.log_returning,
        found.log_excluded,
        found.log_contaminated,
        found.log_unknown,
    ):
        bits = 2 * bits + (evidence >= bar)
    # What these two lead to depends on counts as well, so they are looked at again as those grow.
    if max(found.log_returning, found.log_unknown) >= bar:
        bits += 64 * int(4 * math.log(max(found.log_returning, found.log_unknown)))
    for number in range(stage.first_test, stage.first_test + stage.tests):
        check, tolerance, own = findings.checks[number], findings.tables.tests[number].tolerance, 0
        for harm in (findings.harms[number], findings.late_harms[number]):
            is_beyond = harm.worse_by > tolerance
            own = 16 * own + harm.is_established * (
                1 + 2 * harm.is_steady + 4 * is_beyond + 8 * (harm.worse_by >= GROSS_HARM)
            )
        harm = findings.harms[number]
        own = 4 * own + (harm.log_typical >= stage.harm_bar) * (1 + 2 * (harm.typical_worse_by > tolerance))
        own = 4 * own + (check.log_limit >= stage.harm_bar) * (1 + 2 * (check.log_control_within >= stage.harm_bar))
        for is_present in (
            check.log_twyman >= stage.check_bar,
            check.log_imbalance >= stage.check_bar,
            check.past_z >= DEGRADED_Z,
            check.outlier_share > 0,
            check.is_unheard != 0,
            check.is_still_exposed != 0,
        ):
            own = 2 * own + is_present
        bits = 1_000_003 * bits + own
    return int(bits)
