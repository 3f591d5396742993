"""The compiled tests against the formulas of docs/statistics.md, and their error rates through the real fold."""

import itertools
import math

import numpy as np
import pytest
from scipy import stats

from monitor.evidence import Freshness
from monitor.fold import Fold
from monitor.history import History
from monitor.judge import Judge
from monitor.keys import key_of
from monitor.layout import Layout
from monitor.plan_file import parse_plan
from monitor.rows import ROW, EventCounts
from monitor.standing import Standing
from monitor.status import build_status
from tests.helpers import plan

THETAS = 2.0 ** np.arange(-9, 3)
WEIGHTS = np.array([1, 1, 2, 4, 6, 8, 8, 8, 8, 8, 8, 2]) / 64


def layout_for(metric, percent):
    return Layout(
        parse_plan(plan(f"{{{metric}: {{}}}}", f"{{split: {{control: {100 - percent}, treatment: {percent}}}}}"))
    )


def as_rows(treated, totals, name="purchase"):
    """Unit i is exposed at time i, with an event of its total unless that is 0."""
    rows = np.zeros((len(totals), 2), ROW)
    rows["unit"] = np.random.default_rng(0).integers(1, 2**62, len(totals))[:, None]
    rows["ts"], rows["subject"] = np.arange(len(totals))[:, None], [~key_of("e"), key_of(name)]
    rows["tag"][:, 0], rows["value"][:, 1] = np.where(treated, key_of("treatment"), key_of("control")), totals
    return rows[np.c_[np.ones(len(totals), bool), totals != 0]]


def findings(layout, rows):
    fold, judge = Fold(layout), Judge(layout)
    fold.add(rows, arrived=0)
    judge.weigh(fold.tally, [0], 0)
    return judge.findings


def mixture(treated_score, scores, counts, p):
    stakes = THETAS * (counts @ np.abs(scores)) / (2 * counts @ scores**2)
    return WEIGHTS @ np.exp(stakes * treated_score - np.log(1 - p + p * np.exp(np.outer(stakes, scores))) @ counts)


def revenue(rng, treated, drop=0.0, buyers=0.1):
    buys = rng.random(len(treated)) < buyers * (1 - drop * treated)
    return buys * rng.lognormal(3.5, 1.5, len(treated))


@pytest.mark.parametrize("percent", [50, 10])
@pytest.mark.parametrize(("metric", "name", "side"), [("conversion", "purchase", -1), ("errors", "error", 1)])
def test_binary_evidence_is_the_per_unit_formula(metric, name, side, percent):
    rng = np.random.default_rng(1)
    treated = rng.random(5000) < percent / 100
    totals = 1.0 * (rng.random(5000) < 0.2 + 0.09 * side * treated)
    scores = side * (totals - totals.mean())
    expected = mixture(scores[treated].sum(), scores, np.ones(5000), percent / 100)
    found = findings(layout_for(metric, percent), as_rows(treated, totals, name)).harms[0]
    assert expected > 5
    assert math.exp(found["log_evidence"]) == pytest.approx(0.8 * expected, rel=1e-6)


@pytest.mark.parametrize(("better", "refunds"), [("higher", False), ("higher", True), ("lower", False)])
def test_raw_and_capped_evidence_for_sums(better, refunds):
    rng, side = np.random.default_rng(2), 1 if better == "lower" else -1
    treated = rng.random(20_000) < 0.5
    totals = revenue(rng, treated, drop=-0.4 * side) * np.where(refunds & (rng.random(20_000) < 0.02), -1, 1)
    text = plan("{revenue: {}}").replace("kind: sum,", f"kind: sum, better: {better},")
    found = findings(Layout(parse_plan(text)), as_rows(treated, totals)).harms[0]

    scores = side * (totals - totals.mean())
    variance, skew = np.mean(scores**2), np.sum(scores**3) / np.sum(scores**2)
    if refunds:
        skew = max(skew, -np.sum(totals.clip(max=0) ** 3) / np.sum(scores**2))
    elif skew < 0:
        skew = min(0, totals.mean() - variance / totals.mean())
    span = math.sqrt(skew**2 + 4 * variance)
    bins = np.array([skew - span, skew + span]) / 2
    raw = mixture(scores[treated].sum(), bins, 20_000 * np.abs(bins[::-1]) / span, 0.5)
    assert math.exp(found["log_evidence"]) == pytest.approx(0.8 * raw, rel=1e-6)

    sizes = np.where(totals != 0, 2 ** (np.round(2 * np.log2(np.abs(totals) + 1e-300)) / 2), 0)
    capped = np.sign(totals) * np.minimum(sizes, np.quantile(sizes[sizes > 0], 0.9, method="inverted_cdf"))
    scores = side * (capped - capped.mean())
    assert math.exp(found["log_typical"]) == pytest.approx(mixture(scores[treated].sum(), scores, np.ones(20_000), 0.5))


def test_evidence_averages_at_most_one_over_all_assignments():
    layout, totals = layout_for("revenue", 50), np.array([0, 0, 0, 0, 0, 0, 1, 2, 4, 64, 4096.0])
    assignments = itertools.product([False, True], repeat=len(totals))
    evidence = [
        math.exp(findings(layout, as_rows(np.array(each), totals)).harms[0]["log_typical"]) for each in assignments
    ]
    assert 0 < np.mean(evidence) <= 1


@pytest.mark.parametrize("percent", [1, 50, 90])
@pytest.mark.parametrize("better", ["higher", "lower"])
def test_a_ratio_with_two_long_tails_averages_at_most_one_over_all_assignments(better, percent):
    ratio = "{kind: ratio, numerator: {kind: sum, event: purchase}, denominator: {kind: sum, event: items}"
    metrics = f"metrics: {{price: {ratio}, better: {better}}}}}\n"
    split = f"{{split: {{control: {100 - percent}, treatment: {percent}}}}}"
    layout, p = Layout(parse_plan(plan("{price: {}}", split, metrics=metrics))), percent / 100
    # A crowd that fits the split and has no say, and a few units whose cubes cancel.
    crowd = np.arange(1000) < 10 * percent
    spent, items = np.r_[np.ones(1000), 90, 80, 70, 1, 1, 1], np.r_[np.ones(1000), 1, 1, 1, 90, 80, 70]
    mean = 0
    for few in map(np.array, itertools.product([False, True], repeat=6)):
        rows = np.r_[as_rows(np.r_[crowd, few], spent), as_rows(np.r_[crowd, few], items, "items")]
        mean += np.where(few, p, 1 - p).prod() * math.exp(findings(layout, rows).harms[0]["log_evidence"])
    assert 0 < mean <= 1


@pytest.mark.parametrize(("percent", "treated", "total"), [(50, 4800, 10_000), (50, 5200, 10_000), (5, 400, 10_000)])
def test_mismatch_evidence_is_the_binomial_likelihood_ratio(percent, treated, total):
    p, tilts = percent / 100, np.sign(treated - total * percent / 100) * 0.005 * 2.0 ** np.arange(10)
    shares = p * np.exp(tilts) / (1 - p + p * np.exp(tilts))
    ratios = stats.binom.pmf(treated, total, shares) / stats.binom.pmf(treated, total, p)
    expected = np.array([4, 6, 6, 6, 4, 2, 1, 1, 1, 1]) / 64 @ ratios
    found = findings(layout_for("conversion", percent), as_rows(np.arange(total) < treated, np.zeros(total))).stages[0]
    assert math.exp(found["log_sure"]) == pytest.approx(0.8 * expected, rel=1e-6)


def watch(layout, treated, totals):
    history = History(layout)
    decisions = history.add(as_rows(treated, totals)) + history.finish()
    return {(each.action, each.cause): each for each in decisions}, history


@pytest.mark.parametrize(("planned", "actual"), [(50, 50), (1, 1), (1, 10)])
@pytest.mark.parametrize("metric", ["conversion", "revenue"])
def test_false_aborts_stay_within_alpha_even_under_a_mismatch(metric, planned, actual):
    rng, layout, runs = np.random.default_rng(3), layout_for(metric, planned), 300
    aborts = mismatches = 0
    for _ in range(runs):
        treated = rng.random(20_000) < actual / 100
        decisions, _ = watch(layout, treated, revenue(rng, treated))
        aborts += ("abort", "guardrail") in decisions
        mismatches += ("hold", "srm") in decisions
    assert aborts <= stats.binom.ppf(0.99, runs, 0.05)
    assert mismatches <= stats.binom.ppf(0.99, runs, 0.001) if planned == actual else mismatches == runs


def test_a_fifth_fewer_conversions_abort_near_1500_treated_units():
    rng, layout, units = np.random.default_rng(4), layout_for("conversion", 50), []
    for _ in range(200):
        treated = rng.random(30_000) < 0.5
        decisions, _ = watch(layout, treated, revenue(rng, treated, drop=0.2, buyers=0.2))
        units.append(decisions["abort", "guardrail"].units["treatment"])
    assert 1200 < np.median(units) < 1800


def test_replay_aborts_within_two_percent_of_a_look_after_every_unit():
    rng, layout, delays = np.random.default_rng(5), layout_for("conversion", 50), []
    for _ in range(21):
        treated = rng.random(6000) < 0.5
        totals = revenue(rng, treated, drop=0.4, buyers=0.2)
        rows, fold, judge = as_rows(treated, totals), Fold(layout), Judge(layout)
        for instant in np.split(rows, np.flatnonzero(np.diff(rows["ts"])) + 1):
            fold.add(instant, arrived=0)
            if judge.look(fold.tally, fold.tally.units, 0, Freshness()):
                break
        replayed = watch(layout, treated, totals)[0]["abort", "guardrail"]
        delays.append(sum(replayed.units.values()) / fold.tally.units.sum() - 1)
    assert min(delays) >= 0
    assert np.median(delays) <= 0.02


@pytest.mark.parametrize(("lift", "percent"), [(0, 50), (-0.3, 50), (0.5, 5)])
def test_intervals_cover_the_lift_at_every_look(lift, percent):
    rng, layout, ends = np.random.default_rng(6), layout_for("conversion", percent), []
    for _ in range(200):
        treated = rng.random(40_000) < percent / 100
        rows, fold = as_rows(treated, 1.0 * (rng.random(40_000) < 0.2 * (1 + lift * treated))), Fold(layout)
        ends.append([])
        for part in np.split(rows, np.searchsorted(rows["ts"], np.geomspace(200, 30_000, 15))):
            fold.add(part, arrived=0)
            status = build_status(layout, fold.tally, EventCounts(), {"e": Standing()}, 0, Freshness())
            ends[-1].append(status["experiments"]["e"]["metrics"]["conversion"]["treatment"]["interval"] or [-1, 99])
    low, high = np.moveaxis(np.array(ends), 2, 0)
    assert (low > lift).any(1).mean() <= 0.05
    assert (high < lift).any(1).mean() <= 0.05
    assert np.all(high[:, -1] - low[:, -1] < 0.45)


def test_an_interval_is_unknown_for_few_units_and_reaches_minus_one_for_no_events():
    treated = np.arange(2000) % 2 == 1
    for units, expected in ((40, None), (2000, -1)):
        _, history = watch(layout_for("conversion", 50), treated[:units], 1.0 * (np.arange(units) % 4 == 0))
        result = history.status(EventCounts())["experiments"]["e"]["metrics"]["conversion"]["treatment"]
        assert result["lift"] == -1
        assert (result["interval"] and result["interval"][0]) == expected
