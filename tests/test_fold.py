import random
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monitor.buckets import BUCKET_VALUES, BUCKETS_PER_SIGN
from monitor.fold import Fold
from monitor.keys import key_of, shard_of
from monitor.layout import Layout
from monitor.plan_file import parse_plan
from monitor.quantities import SECOND
from monitor.tables import NEW, RETURNING, SETTLING
from monitor.tally import empty_tally
from streams.reports import merge_sums, pack_sums
from tests.helpers import ARMS, EVEN, METRICS, METRICS_YAML, at, event, exposure, plan, reported, rows_of, visitors
from tests.recount import assert_matches, unit_totals

ONE_STAGE = Layout(parse_plan(plan("{revenue: {}, orders: {}}")))
RAMP = f"{EVEN}, {{split: {{control: 50, treatment: 50}}, at: {at(50)}}}"
TWO_STAGES = Layout(parse_plan(plan("{revenue: {}, orders: {}}", RAMP, "settle: 10s")))


def folded(layout, *batches):
    fold = Fold(layout)
    for batch in batches:
        fold.add(rows_of(batch), arrived=0)
    return fold


def status(fold, now=0):
    return reported(fold.layout, fold.tally, now)


def moments(tally):
    """Each cell's and slot's mean, and squares around it."""
    sums, units = tally.sums, np.maximum(1, tally.units)[:, None]
    nonzero, first, second = sums["nonzero"], *(sums[name] * (sums["nonzero"] > 0) for name in ("s1", "s2"))
    means = (first + nonzero * sums["shift"]) / units
    gap = sums["shift"] - means
    return means, second + gap * (2 * first + nonzero * gap) + (units - nonzero) * means**2


def slot(metric):
    return ONE_STAGE.tables.readings["x"][ONE_STAGE.reading_of["e"][metric]]


units, times = st.sampled_from("abc"), st.integers(0, 99)
exposures = st.builds(exposure, units, st.sampled_from([*ARMS, "stray"]), times)
amounts = st.sampled_from([0, 0.1, 3, 4, -3, 250.75])
metric_events = st.builds(event, st.sampled_from(["purchase", "error", "other"]), units, times, value=amounts)


@given(st.lists(exposures | metric_events, max_size=40), st.randoms(use_true_random=False))
def test_order_batching_and_duplicates_change_nothing(events, rng):
    events = [each | {"id": index} for index, each in enumerate(events)]
    in_order = folded(TWO_STAGES, sorted(events, key=lambda each: each["ts"])).tally
    shuffled = events + [each for each in events if rng.random() < 0.3]
    rng.shuffle(shuffled)
    cut = rng.randint(0, len(shuffled))
    out_of_order = folded(TWO_STAGES, shuffled[:cut], shuffled[cut:]).tally
    for name in ("units", "contaminated", "bins"):
        assert (getattr(in_order, name) == getattr(out_of_order, name)).all(), name
    for name in ("p", "pp", "xp"):
        np.testing.assert_allclose(in_order.sums[name], out_of_order.sums[name], rtol=1e-5, atol=0.05)
    np.testing.assert_allclose(moments(in_order), moments(out_of_order), atol=1e-7)


@given(
    st.lists(exposures, max_size=12, unique_by=lambda each: each["ts"]), st.lists(metric_events, max_size=25), st.data()
)
def test_totals_equal_the_recount_in_every_stage(exposed, measured, data):
    events = data.draw(st.permutations(exposed + measured))
    fold = folded(TWO_STAGES, events)
    assert_matches(status(fold, 0)["experiments"]["e"], unit_totals(events, "e", ARMS, METRICS, end=50))
    assert_matches(status(fold, 50)["experiments"]["e"], unit_totals(events, "e", ARMS, METRICS, start=50))


def test_totals_stay_exact_while_every_table_grows():
    names = [f"e{index}" for index in range(40)]
    layout = Layout(
        parse_plan(METRICS_YAML + "experiments:\n" + "".join(f"  {n}: {{ramp: [{EVEN}]}}\n" for n in names))
    )
    rng = random.Random(1)
    events = [exposure(rng.randrange(2500), rng.choice(ARMS), ts, rng.choice(names)) for ts in range(40_000)]
    purchases = [event("purchase", rng.randrange(4000), ts, value=rng.random(), id=ts) for ts in range(0, 40_000, 2)]
    events += purchases + purchases[::7]
    rng.shuffle(events)
    result = status(folded(layout, events))
    assert result["events"]["duplicates"] == len(purchases[::7])
    for name in names[::8]:
        assert_matches(result["experiments"][name], unit_totals(events, name, ARMS, METRICS))


def test_squares_are_of_unit_totals_not_of_events():
    batches = [exposure("a", "control", 0), exposure("b", "control", 0), event("purchase", "a", 1, value=3)]
    means, squares = moments(folded(ONE_STAGE, batches, [event("purchase", "a", 2, value=4)]).tally)
    revenue = slot("revenue")
    assert squares[0, revenue] + 2 * means[0, revenue] ** 2 == 49


@pytest.mark.parametrize("outlier_first", [True, False])
@pytest.mark.parametrize("centre", [1e9, 20])
def test_variance_survives_large_values_and_a_refunded_outlier(centre, outlier_first):
    rng = random.Random(2)
    values = [centre + rng.gauss(0, 1) for _ in range(2000)]
    enrol = [exposure(unit, "control", 0) for unit in range(len(values))]
    buy = [event("purchase", unit, 1, value=value) for unit, value in enumerate(values)]
    outlier, refund = ([event("purchase", "x", 1, value=value)] for value in (1e15, -1e15))
    steps = [outlier, buy] if outlier_first else [buy, outlier]
    fold = folded(
        ONE_STAGE, [*enrol, exposure("x", "control", 0)], *steps, refund, [event("purchase", "x", 2, value=centre)]
    )
    _, squares = moments(fold.tally)
    expected = statistics.pvariance([*values, centre]) * (len(values) + 1)
    assert squares[0, slot("revenue")] == pytest.approx(expected, rel=1e-6)


def test_shards_merge_to_the_whole():
    rng = random.Random(3)
    events = [exposure(unit, "control", 0) for unit in range(3000)]
    events += [event("purchase", unit, 1, value=1e9 + rng.gauss(0, 1)) for unit in range(3000)]
    rows, whole = rows_of(events), folded(ONE_STAGE, events).tally
    merged, packed = empty_tally(ONE_STAGE), []
    for shard in range(4):  # the last is empty
        fold = Fold(ONE_STAGE)
        fold.add(rows[shard_of(rows["unit"], 3) == shard], arrived=0)
        assert 900 < fold.tally.units[0] < 1100 or shard == 3
        packed.append(pack_sums(fold.tally))
    merge_sums(merged, packed)
    np.testing.assert_allclose(moments(merged), moments(whole), rtol=1e-9)


@pytest.mark.parametrize("total", [0.01, 1, 1.18, 1.2, 3, 1000.5, -7, 1e12])
def test_a_total_joins_the_nearest_bucket_in_log_scale(total):
    fold = folded(ONE_STAGE, [exposure("a", "control", 0), event("purchase", "a", 1, value=total)])
    [bucket] = np.flatnonzero(fold.tally.bins[ONE_STAGE.tables.first_bins[slot("revenue")] :][: 2 * BUCKETS_PER_SIGN])
    assert bucket == np.abs(np.log(BUCKET_VALUES / abs(total))).argmin() + BUCKETS_PER_SIGN * (total < 0)


def test_a_unit_in_two_arms_stays_in_its_first_and_is_counted():
    events = [exposure("a", "control", 30), event("purchase", "a", 20), exposure("a", "treatment", 10)]
    experiment = status(folded(ONE_STAGE, events, [exposure("b", "Treatment", 1)]))["experiments"]["e"]
    assert experiment["units"] == {"control": 0, "treatment": 1}
    assert experiment["metrics"]["orders"]["treatment"]["mean"] == 1
    assert (experiment["contaminated_units"], experiment["unknown_variant_exposures"]) == (1, 1)


def test_later_stages_keep_new_returning_and_settling_units_apart():
    events = [exposure("new", "control", 70), exposure("back", "treatment", 70), exposure("early", "treatment", 55)]
    fold = folded(TWO_STAGES, events, [exposure("back", "control", 5)])
    counts = fold.tally.units[TWO_STAGES.stages[1].cells]
    assert (counts[NEW].tolist(), counts[RETURNING].tolist(), counts[SETTLING].tolist()) == ([1, 0], [0, 1], [0, 1])


@pytest.mark.parametrize(("read_until", "orders", "duplicates"), [(600, 2, 1), (601, 2, 0)])
def test_events_are_remembered_for_the_lateness_and_no_longer(read_until, orders, duplicates):
    purchase = event("purchase", "a", 20, id=1)
    fold = folded(ONE_STAGE, [purchase, event("purchase", "b", 20)])
    fold.forget(read_until * SECOND)
    fold.add(
        rows_of([exposure("a", "control", 10), exposure("b", "treatment", 10), purchase, event("purchase", "a", 21)]), 0
    )
    result = status(fold)
    assert result["experiments"]["e"]["metrics"]["orders"]["control"]["mean"] == orders
    assert result["experiments"]["e"]["metrics"]["orders"]["treatment"]["mean"] == duplicates
    assert result["events"]["duplicates"] == duplicates


def test_units_that_never_enrol_give_their_memory_back():
    fold = Fold(Layout(parse_plan(plan("{errors: {}}") + "history: 1h")))
    for hour in range(50):
        fold.forget(hour * 3600 * SECOND)
        fold.add(rows_of([event("error", f"{hour}-{n}", 1, id=n) for n in range(1000)]), hour * 3600 * SECOND)
    assert max(len(fold.state.units.table), len(fold.state.recent.rows), len(fold.state.recent.ids)) <= 16_384
    assert fold.state.units.usage["tracks"][0] <= 16_384


def test_an_id_is_a_duplicate_only_for_the_same_unit_and_event():
    events = [event(name, unit, 1, id="order-1") for name in ("purchase", "error") for unit in "ab"]
    assert status(folded(ONE_STAGE, events, events[:1]))["events"]["duplicates"] == 1


@pytest.mark.parametrize("text", ["u1", "user-42", "ü", "x" * 300])
def test_keys_follow_the_documented_algorithm(text):
    state = 0xCBF29CE484222325
    for byte in text.encode():
        state = (state ^ byte) * 0x100000001B3 % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    assert key_of(text) % 2**64 == state ^ state >> 31


def test_a_backlog_folded_at_once_fills_the_windows_as_it_would_have_live():
    rows = rows_of(visitors(5000, dict.fromkeys(ARMS, 0.3), seed=1, gap=1))
    at_once, live = Fold(ONE_STAGE), Fold(ONE_STAGE)
    at_once.add(rows, int(rows["ts"][-1]), rows["ts"] // SECOND)
    for row in np.split(rows, len(rows)):
        live.add(row, int(row["ts"][0]))
    assert len(np.unique(live.tally.windows[0])) > 5
    assert (at_once.tally.windows == live.tally.windows).all()
    assert at_once.tally.feeds.tolist() == live.tally.feeds.tolist()
