"""The shapes of a plan as compiled code reads it. Every index is -1 where there is nothing.

A *cell* is the units of one arm in one stratum of one stage. A *slot* is a column of per-unit totals; each
experiment has its own use for the columns. A *reading* says which slots make up a metric, and a *test* is
one reading of one treatment in one stage.
"""

from dataclasses import dataclass

from monitor.bundle import Bundle
from monitor.compiled import Array, record_type

NEW, RETURNING, SETTLING, SETTLING_RETURNING = range(4)
STRATA = 4
CONTROL = 0  # its arm
# A test's role. UNCONTROLLED is a guardrail with no control, and DENOMINATOR that of a guardrail's ratio or quantile.
GUARDRAIL, INVARIANT, UNCONTROLLED, DENOMINATOR = range(4)
NO_CAP, CAP_HOLDS, CAP_ABORTS = range(3)  # what evidence from capped totals may do
GROSS_HARM = 0.5  # aborts even while the flag is settling; a denominator that falls this much is lost

RULES = record_type("history rate_limit rate_period lateness")
SUBJECT = record_type("key experiment selector")
SELECTOR = record_type("first_step end_step first_update end_update")
MEASURE = record_type("kind window track feeds_track first_term end_term values", "ceiling q")
TERM = record_type("measure", "weight")
# `rows` is how many rows of window sums it takes: 1 if binary, 2 or 3 for a total, 9 for a ratio.
SERIES = record_type("x y rows")
EXPERIMENT = record_type(
    "first_stage stages slots first_pair end_pair first_series end_series window_rows",
    "contamination twyman degradation",
)
SLOT = record_type("measure histogram values has_prior is_paired")
PAIR = record_type("x y histogram x_size y_size")
READING = record_type("x y pair values", "q")
# Units that enrol before `settled`, or from `closing` on, are settling. An exposure that says when its flag was
# assigned is settling if that was before `fresh_from`.
STAGE = record_type(
    "experiment start fresh_from settled closing end first_cell arms strata first_test tests first_values",
    "harm_bar mismatch_bar check_bar",
)
CELL = record_type("end stage experiment arm stratum variant first_bin first_window_row", "weight old_weight")
# `tested` and `plain` are readings. `recent` and `trend` are rows among a cell's window sums.
# A unit has had its chance to act once it has been enrolled for `maturity` seconds.
TEST = record_type(
    "role arm tested plain capping is_binary is_whole recent trend maturity first_need end_need",
    "side tested_side tolerance limit bar",
)


@dataclass(frozen=True)
class Tables(Bundle):
    rules: Array  # [1]
    subjects: Array
    selectors: Array
    steps: Array  # the measures that each selector's events change, parts before their weighted sums
    updates: Array  # the series that they change
    measures: Array
    terms: Array
    series: Array
    experiments: Array
    slot_of: Array  # [experiment, measure]
    slots: Array  # [experiment, slot]
    window_row_of: Array  # [experiment, series]
    followed: Array  # each experiment's series
    needs: Array  # the selectors without which each test is blind
    pairs: Array
    readings: Array
    stages: Array
    cells: Array
    first_bins: Array  # [cell times width, plus slot]: where its histogram starts
    tests: Array
