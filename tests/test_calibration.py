"""A quick slice of `make calibrate`, and checks of the peers that it compares with."""

import math

import numpy as np
import pytest

from calibration import traffic
from calibration.peers import peer_aborts
from calibration.populations import Binary, Errors, Latency, Revenue, Totals
from calibration.run import measure, misses
from calibration.tables import Row, tables, units_of
from calibration.trials import ABORT, PROOF, Proof
from tests.test_real_data import DATA

RETAIL = DATA / "online_retail.csv.gz"
ROWS = {row.trial.name: row for table in tables(scale=0.05, retail=RETAIL) for row in table.rows}


@pytest.mark.parametrize(
    ("name", "runs"),
    [
        ("Conversion 2%, 50%", 200),
        ("Revenue, 1%", 200),
        ("Errors, 1%", 200),
        ("p95, 1%", 200),
        ("Returning revenue, 1%", 200),
        ("Visits with history, 50%", 200),
        ("Online Retail with history, 1%", 120),
        ("Whole plan", 400),
        ("srm_alpha 0.05, 5%", 400),
        ("Conversion 20%, -20%", 200),
        ("Crashes 0.1% to 1%", 200),
        ("Late, -50%, 10 a minute", 100),
        ("Late, -50%, 10,000 a second", 100),
        ("Buyers -20%, baskets +25%", 200),
        ("Conversion 20%, tolerance 5%, 50%", 200),
    ],
)
def test_targets_are_met(name, runs):
    if "Retail" in name and not RETAIL.exists():
        pytest.skip(f"{RETAIL} is absent")
    assert ROWS[name].targets
    assert misses(ROWS[name], measure(ROWS[name], runs)) == []


def test_a_whole_plan_seldom_pages_when_nothing_is_wrong():
    outcomes = measure(ROWS["Whole plan"], 200)
    assert np.isfinite(units_of(outcomes, "other hold")).mean() <= 0.05


def test_a_harmless_treatment_proves_its_gate():
    outcomes = measure(Row(Proof("harmless", Binary(0.2), Binary(0.2), 40_000)), 20)
    assert np.median(units_of(outcomes, PROOF)) < 8000


def test_targets_can_be_missed():
    assert misses(ROWS["Whole plan"], [{ABORT: 10}] * 20 + [{}] * 80) == ["Whole plan: rampguard in over 5.0%"]
    assert misses(ROWS["Conversion 20%, -20%"], [{ABORT: 23, "oracle": 10}])


def test_growthbook_aborts_where_its_interval_first_leaves_out_zero():
    rng = np.random.default_rng(1)
    treated = rng.random(6000) < 0.5
    rows = traffic.affected(rng, treated, 100, Binary(0.2), Binary(0.15))
    amounts = Binary(0.2).amounts(rows)
    totals, rho_squared = np.bincount(rows["unit"], amounts.x), (math.log(100) + math.log(math.log(100) + 1)) / 5000
    for units in range(200, 6000):
        control, treatment = (totals[:units][treated[:units] == arm] for arm in (False, True))
        variance = units * (control.var(ddof=1) / len(control) + treatment.var(ddof=1) / len(treatment))
        odds = math.log(1 + math.sqrt(1 + units * rho_squared) / 0.1)
        if control.mean() - treatment.mean() > math.sqrt(
            variance * 2 * (units * rho_squared + 1) / (units**2 * rho_squared) * odds
        ):
            break
    assert len(treatment) <= peer_aborts(rows, amounts, treated, -1)["GrowthBook"] <= 1.1 * len(treatment)


@pytest.mark.parametrize(
    ("healthy", "harmful"),
    [
        (Binary(0.2), Binary(0.1)),
        (Revenue(0.3), Revenue(0.25, 0.8, 0.35)),
        (Errors(), Errors(0.02, storms=4e-4)),
        (Latency(), Latency(1.1)),
    ],
)
def test_the_oracle_knows_the_populations(healthy, harmful):
    """A true likelihood ratio averages 1."""
    rows = traffic.affected(np.random.default_rng(2), np.zeros(100_000, bool), 100, healthy, harmful)
    totals = Totals(*(np.bincount(rows["unit"], each) for each in healthy.amounts(rows) if each is not None))
    ratios = np.exp(harmful.log_likelihood(totals) - healthy.log_likelihood(totals))
    assert ratios.mean() == pytest.approx(1, abs=0.01)
    assert ratios.std() > 0.1
