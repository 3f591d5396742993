"""Every kind of metric: what it reports, and what it aborts for."""

import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monitor.evidence import Freshness
from monitor.fold import Fold
from monitor.judge import Judge
from monitor.keys import shard_of
from monitor.layout import Layout
from monitor.plan_file import parse_plan
from monitor.quantities import SECOND
from monitor.tally import empty_tally
from streams.files import read_file
from streams.reports import merge_details, merge_sums, pack_details, pack_sums
from streams.selection import Selection
from tests.helpers import (
    ARMS,
    EVEN,
    T0,
    actions,
    at,
    crowd,
    event,
    exposure,
    json_lines,
    judged,
    plan,
    reported,
    selected,
)
from tests.recount import assert_levels, enrolled
from tests.shop import KINDS, bot, shop_plan, shoppers


def aborts(experiment):
    return [each for each in experiment["decisions"] if each["action"] == "abort"]


def test_every_kind_equals_the_recount_and_no_change_decides_nothing():
    events = shoppers(6000, seed=1)
    experiment = judged(shop_plan(), events)
    assert_levels(experiment, KINDS, enrolled(events, "e", ARMS))
    assert experiment["decisions"] == []
    for name, arms in experiment["metrics"].items():
        low, high = arms["treatment"]["interval"]
        assert -0.4 < low < min(0, arms["treatment"]["lift"]) <= max(0, arms["treatment"]["lift"]) < high < 0.6, name


@pytest.mark.parametrize(
    ("metric", "harm", "lift", "benefit"),
    [
        ("failure_rate", {"fails": 0.1}, 1, {"fails": 0.035}),
        ("failures", {"fails": 0.1}, 1, {"fails": 0.035}),
        ("basket", {"price": 0.8}, -0.2, {"price": 1.2, "buys": 0.3}),
        ("checkout", {"buys": 0.35}, -0.3, {"buys": 0.7}),
        ("p50", {"latency": 1.2}, 0.2, {"latency": 0.8}),
        ("p95", {"latency": 1.3}, 0.3, {"latency": 0.8}),
        ("p99", {"latency": 1.5}, 0.5, {"latency": 0.8}),
        ("worth", {"price": 0.6}, -0.41, {"price": 1.3}),
        ("capped", {"price": 0.6}, -0.4, {"price": 1.3}),
        ("robust", {"price": 0.6}, -0.4, {"price": 1.3}),
        ("dutch", {"dutch_price": 0.4}, -0.6, {"price": 0.4, "dutch_price": 2.5}),
        ("quick", {"delay": 60}, -0.42, {"delay": 10}),
    ],
)
def test_harm_aborts_with_its_size_in_the_interval_and_benefit_does_not(metric, harm, lift, benefit):
    experiment = judged(shop_plan([metric]), shoppers(4000, seed=2, **harm))
    assert [each["metric"] for each in aborts(experiment)] == [metric]
    assert f"treatment {'raises' if lift > 0 else 'lowers'} {metric} by" in aborts(experiment)[0]["reason"]
    low, high = experiment["metrics"][metric]["treatment"]["interval"]
    assert low < lift < high
    assert low * high > 0
    assert judged(shop_plan([metric]), shoppers(4000, seed=3, **benefit))["decisions"] == []


def test_a_slow_tail_aborts_the_high_quantile_and_not_the_median():
    events = shoppers(4000, seed=4, stalls=0.02)
    assert [judged(shop_plan([name]), events)["state"] for name in ("p50", "p99")] == ["running", "aborted"]


@pytest.mark.parametrize(("factor", "state"), [(0.7, "aborted"), (1.3, "running")])
def test_a_low_quantile_where_higher_is_better(factor, state):
    events = crowd(3000, lambda rng, treated: [("play", 0, {"value": rng.uniform(30, 60) * factor**treated})], seed=5)
    metrics = "metrics: {fps: {kind: quantile, event: play, q: 0.1}}\n"
    assert judged(plan("{fps: {}}", metrics=metrics), events)["state"] == state


def test_an_oec_shows_what_each_part_adds_and_lets_them_trade():
    experiment = judged(shop_plan(["worth"]), shoppers(4000, seed=6, fails=0.15, price=1.2))
    assert experiment["decisions"] == []
    for arm in ARMS:
        means = {name: arms[arm]["mean"] for name, arms in experiment["metrics"].items()}
        parts = experiment["metrics"]["worth"][arm]["parts"]
        assert parts == pytest.approx({"capped": means["capped"], "failures": -2 * means["failures"]})
        assert sum(parts.values()) == pytest.approx(means["worth"])


@pytest.mark.parametrize(("metric", "is_aborted"), [("revenue", False), ("capped", True), ("robust", True)])
def test_a_cap_keeps_a_whale_from_hiding_harm_and_leaves_the_mean_alone(metric, is_aborted):
    whale = [exposure("whale", "treatment", T0), event("purchase", "whale", T0, value=50_000, country="NL")]
    events = whale + shoppers(4000, seed=7, buys=0.3)
    experiment = judged(shop_plan([metric]), events)
    # A window that begins after the whale can find the harm without a cap.
    assert any(not each["details"]["since"] for each in aborts(experiment)) == is_aborted
    assert experiment["metrics"][metric]["treatment"]["lift"] > 1
    assert_levels(experiment, KINDS, enrolled(events, "e", ARMS))


@pytest.mark.parametrize("seed", range(3))
def test_harm_to_a_sum_within_its_tolerance_leaves_it_running(seed):
    experiment = judged(plan("{revenue: {tolerance: 99%}}"), shoppers(3000, seed, buys=0.3))
    assert (experiment["state"], actions(experiment)) == ("running", [("warn", "guardrail")])


def test_a_ratio_is_judged_by_unit_so_one_bot_is_reported_and_does_not_abort():
    events = [*shoppers(2000, seed=8), exposure("bot", "treatment", T0 + 900), *bot("bot", T0 + 900, 50_000)]
    experiment = judged(shop_plan(["failure_rate", "p95"]), events)
    assert set(actions(experiment)) == {("warn", "outlier")}


def test_an_event_without_a_value_is_no_sample_of_a_quantile():
    values = [{"value": 0}, {"value": 0}, {"value": 80}, {}, {}, {}, {}]
    events = [exposure(1, "control", T0), *(event("request", 1, T0, status=200, **each) for each in values)]
    assert_levels(judged(shop_plan(), events), KINDS, enrolled(events, "e", ARMS))


PROPERTIES = [200, "200", 500, 503.5, "NL", "nl", " NL ", "Googlebot/2.1", True, "TRUE", "false", "1.10", 1.1, None, 0]


@pytest.mark.parametrize(
    ("condition", "matches"),
    [
        ("200", [200, "200"]),
        ("NL", ["NL", " NL "]),
        ("[nl, 500]", [500, "nl"]),
        ("true", [True, "TRUE"]),
        ("false", ["false", 0]),
        ("1.10", ["1.10"]),
        ("[null]", [None]),
        ("{min: 500}", [500, 503.5]),
        ("{min: 2, max: 500, not: 200}", [500]),
        ("{contains: [BOT, crawler]}", ["Googlebot/2.1"]),
        ("{contains: '0'}", [200, "200", 500, 503.5, "1.10", 0]),
        ("{not: [NL, null]}", [each for each in PROPERTIES if each not in ("NL", " NL ", None)]),
    ],
    ids=str,
)
def test_a_filter_matches_alike_in_json_and_csv(tmp_path, condition, matches):
    # Each event is worth its own bit, so the sum says which ones matched.
    events = [exposure(1, "control", T0)]
    events += [event("hit", 1, T0, value=2**index, Trait=each) for index, each in enumerate(PROPERTIES)]
    (tmp_path / "events.jsonl").write_text(json_lines(events))
    with (tmp_path / "events.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, [*events[0], "value", "Trait"])
        writer.writeheader()
        writer.writerows(events)
    metrics = f"metrics: {{hits: {{kind: sum, event: hit, where: {{Trait: {condition}}}}}}}\n"
    for path in tmp_path.iterdir():
        fold = Fold(Layout(parse_plan(plan("{}", metrics=metrics))))
        for batch in read_file(path, Selection(fold.layout, fold.segments), lambda _: None):
            fold.add(batch.rows, 0)
        bits = int(reported(fold.layout, fold.tally)["experiments"]["e"]["metrics"]["hits"]["control"]["mean"])
        assert [each for index, each in enumerate(PROPERTIES) if bits >> index & 1] == matches, path.name


TWO_STAGES = Layout(parse_plan(shop_plan(ramp=f"{EVEN}, {{split: {{control: 50, treatment: 50}}, at: {at(50)}}}")))
units, times = st.sampled_from("abcd"), st.integers(0, 99)
exposures = st.lists(
    st.builds(exposure, units, st.sampled_from(ARMS), times), max_size=12, unique_by=lambda each: each["ts"]
)
fields = {"value": [0, 0.25, 3, 39, 250.75], "status": [200, 500], "country": ["NL", "DE"]}
measured = st.builds(
    event,
    st.sampled_from(["purchase", "request", "cart"]),
    units,
    times,
    **{name: st.sampled_from(values) for name, values in fields.items()},
)


@settings(max_examples=150)
@given(exposures, st.lists(measured, max_size=30), st.integers(1, 3), st.randoms(use_true_random=False))
def test_any_split_order_or_duplication_gives_the_recount(exposed, happened, shards, rng):
    events = exposed + [each | {"id": index} for index, each in enumerate(happened)]
    repeats = [each for each in events if rng.random() < 0.3]
    arriving = rng.sample(events + repeats, len(events + repeats))
    folds, cut = [Fold(TWO_STAGES) for _ in range(shards)], rng.randint(0, len(arriving))
    for batch in (arriving[:cut], arriving[cut:]):
        rows = selected(folds[0], batch)
        for shard, fold in enumerate(folds):
            fold.add(rows[shard_of(rows["unit"], shards) == shard], arrived=0)
    merged = empty_tally(TWO_STAGES)
    merge_sums(merged, [pack_sums(fold.tally) for fold in folds])
    merge_details(merged, [pack_details(TWO_STAGES.tables, fold.tally) for fold in folds])
    for start, end in ((0, 50), (50, 100)):
        status = reported(TWO_STAGES, merged, start)
        assert_levels(status["experiments"]["e"], KINDS, enrolled(events, "e", ARMS, start, end))
    assert status["events"]["duplicates"] == sum("id" in each for each in repeats)


def judged_one_arm_at_a_time(events, first_arm):
    """As when exposures are keyed by variant, and a backlog of them is read after its metrics."""
    fold = Fold(Layout(parse_plan(shop_plan(["p95"]))))
    in_order = sorted(events, key=lambda each: ("variant" in each, each.get("variant") != first_arm, each["ts"]))
    fold.add(selected(fold, in_order), arrived=T0 * SECOND)
    judge = Judge(fold.layout)
    judge.weigh(fold.tally, [0], T0 * SECOND)
    return [each.action for each in judge.decide(["e"], fold.tally, T0 * SECOND, Freshness())]


@pytest.mark.parametrize("first_arm", ARMS)
@pytest.mark.parametrize("drift", [-1, 1])
def test_a_quantile_is_not_swayed_by_which_arm_is_read_first(first_arm, drift):
    def traffic(seed, slowdown):
        clock = iter(range(8000))

        def behave(rng, is_treated):
            latency = rng.lognormvariate(5 + drift * next(clock) / 8000, 0.5)
            yield "request", 0, {"value": latency * (slowdown if is_treated else 1), "status": 200}

        return crowd(8000, behave, seed, gap=0.01)

    assert [seed for seed in range(6) if "abort" in judged_one_arm_at_a_time(traffic(seed, 1), first_arm)] == []
    assert "abort" in judged_one_arm_at_a_time(traffic(0, 1.5), first_arm)
