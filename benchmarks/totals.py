"""What every contender must arrive at: for each experiment and arm, the units and each metric's mean."""

from typing import Any

import numpy as np

from benchmarks.workload import METRICS

Totals = dict[tuple[str, str], list[float]]


def totals_in(status: Any) -> Totals:
    return {
        (name, arm): [units, *(experiment["metrics"][metric][arm]["mean"] for metric in METRICS)]
        for name, experiment in status["experiments"].items()
        for arm, units in experiment["units"].items()
    }


def check(totals: Totals, expected: Totals) -> None:
    np.testing.assert_allclose([totals[key] for key in expected], list(expected.values()), rtol=1e-8)
