"""The checks beside the guardrails' own test, and what the plan may exclude."""

import random
from datetime import datetime

import pytest

from tests.helpers import ARMS, EVEN, T0, actions, at, crowd, event, exposure, judged, plan, visitors
from tests.recount import assert_levels, enrolled
from tests.shop import KINDS, KINDS_YAML, bot, shop_plan, shoppers

SAME = dict.fromkeys(ARMS, 0.3)
ABORT = ("abort", "guardrail")


def rates(control, treatment):
    return {"control": control, "treatment": treatment}


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("treated", "expected"), [(0.3, []), (0.45, [("hold", "invariant")]), (0.2, [("hold", "invariant")])]
)
def test_an_invariant_that_moves_either_way_holds(treated, expected):
    experiment = judged(plan("{errors: {}}", extra="invariants: [orders]"), visitors(5000, rates(0.3, treated), 1))
    assert actions(experiment) == expected
    assert all(each["metric"] == "orders" for each in experiment["decisions"])


@pytest.mark.parametrize(
    ("metric", "change"), [("basket", {"price": 1.3}), ("p50", {"latency": 0.8}), ("worth", {"buys": 0.8})]
)
def test_any_kind_of_metric_can_be_an_invariant(metric, change):
    text = shop_plan([], extra=f"invariants: [{metric}]")
    assert actions(judged(text, shoppers(3000, seed=2, **change))) == [("hold", "invariant")]


@pytest.mark.parametrize(("switchers", "expected"), [(1, []), (200, [("hold", "contamination")])])
def test_one_unit_in_both_arms_is_counted_and_one_in_twenty_holds(switchers, expected):
    events = visitors(4000, SAME, seed=3)
    first = [each for each in events if "variant" in each][:: 4000 // switchers]
    again = [each | {"variant": ARMS[each["variant"] == "control"], "ts": each["ts"] + 1} for each in first]
    experiment = judged(plan(), events + again)
    assert (actions(experiment), experiment["contaminated_units"]) == (expected, switchers)
    assert experiment["metrics"] == judged(plan(), events)["metrics"]
    assert judged(plan(extra="contamination: 10%"), events + again)["decisions"] == []


@pytest.mark.parametrize(("strays", "expected"), [(2, []), (200, [("warn", "unknown_variant")])])
def test_unknown_variants_share_one_count_and_warn_by_their_share(strays, expected):
    invented = [exposure(f"s{n}", f"typo-{n}", T0 + n * 200 / strays) for n in range(strays)]
    experiment = judged(plan(), visitors(2000, SAME, seed=4) + invented)
    assert (actions(experiment), experiment["unknown_variant_exposures"]) == (expected, strays)
    assert list(experiment["units"]) == ARMS


def test_nothing_but_unknown_variants_holds():
    experiment = judged(plan(), visitors(500, {"A": 0.3, "B": 0.3}, seed=5))
    assert (experiment["state"], actions(experiment)) == ("held", [("hold", "unknown_variant")])


@pytest.mark.parametrize(
    ("metric", "name", "treated", "setting", "expected"),
    [
        ("conversion", "purchase", 0.8, "", [("hold", "twyman")]),
        ("conversion", "purchase", 0.3, "", []),
        ("conversion", "purchase", 0.8, "twyman: 500%", []),
        ("errors", "error", 0, "", [("hold", "twyman")]),
    ],
)
def test_a_result_too_good_to_be_true_holds(metric, name, treated, setting, expected):
    events = visitors(4000, rates(0.2, treated), seed=6, name=name)
    assert actions(judged(plan(f"{{{metric}: {{}}}}", extra=setting), events)) == expected


@pytest.mark.parametrize(
    ("control", "treated", "expected"),
    [(0.05, 0.06, []), (0.05, 0.16, [("abort", "limit")]), (0.2, 0.2, [("hold", "limit")])],
)
def test_a_limit_aborts_only_if_the_control_keeps_it(control, treated, expected):
    events = visitors(6000, rates(control, treated), seed=7, name="error")
    found = actions(judged(plan("{errors: {tolerance: 1000%, limit: 10%}}"), events))
    assert [each for each in found if each[0] != "warn"][-1:] == expected


@pytest.mark.parametrize(
    ("guardrail", "change"),
    [
        ("p95: {limit: 400}", {"latency": 1.5}),
        ("failure_rate: {limit: 8%}", {"fails": 0.15}),
        ("basket: {limit: 20}", {"price": 0.6}),
    ],
)
def test_a_limit_guards_a_stage_with_no_control(guardrail, change):
    ramp = f"{EVEN}, {{split: {{treatment: 100}}, hold: 1d}}"
    text = plan(f"{{{guardrail}}}", ramp, "start_stage: 1", KINDS_YAML)
    for treated, expected in (({}, []), (change, [("abort", "limit")])):
        events = [each for each in shoppers(3000, seed=8, **treated) if each.get("variant") != "control"]
        assert actions(judged(text, events)) == expected


def turning(before, after, name="error", units=20_000, gap=1):
    """Units at the rates `before`, then a tenth as many at the rates `after`; and when they turned."""
    turn = T0 + units * gap
    late = visitors(units // 10, after, seed=10, start=turn, prefix="v", name=name, gap=gap)
    return visitors(units, before, seed=9, name=name, gap=gap) + late, turn


@pytest.mark.parametrize(
    ("metric", "name", "before", "after"), [("errors", "error", 0.05, 0.4), ("conversion", "purchase", 0.4, 0.03)]
)
def test_both_arms_degrading_holds_and_blames_neither(metric, name, before, after):
    events, turn = turning(rates(before, before), rates(after, after), name)
    first, *rest = judged(plan(f"{{{metric}: {{}}}}"), events)["decisions"]
    assert (first["action"], first["cause"], first["variant"], first["metric"]) == ("hold", "degraded", None, metric)
    assert "in both arms" in first["reason"]
    assert turn < seconds(first["ts"]) < turn + 900
    assert rest == []


@pytest.mark.parametrize(("metric", "size"), [("p95", "p95 is far worse"), ("failure_rate", "times worse")])
def test_a_ratio_or_a_quantile_degrading_in_both_arms_holds(metric, size):
    def requests(fails, latency):
        def behave(rng, _):
            status = 500 if rng.random() < fails else 200
            return [("request", 0, {"value": latency * rng.lognormvariate(5, 0.5), "status": status})]

        return behave

    events = crowd(10_000, requests(0.02, 1), 1, gap=1) + crowd(1000, requests(0.3, 3), 2, T0 + 10_000, 1, "v")
    [hold] = judged(shop_plan([metric]), events)["decisions"]
    assert (hold["action"], hold["cause"]) == ("hold", "degraded")
    assert size in hold["reason"]


def test_a_surge_of_traffic_is_no_degradation():
    calm = visitors(10_000, SAME, seed=11, name="error", gap=1)
    surge = visitors(10_000, SAME, seed=12, name="error", start=T0 + 10_000, prefix="v", gap=0.1)
    assert judged(plan("{errors: {}}"), calm + surge)["decisions"] == []


@pytest.mark.parametrize("gap", [6, 0.001])
def test_harm_that_starts_late_aborts_long_before_the_whole_stage_shows_it(gap):
    events, turn = turning(rates(0.3, 0.3), rates(0.3, 0.08), "purchase", units=50_000, gap=gap)
    [abort] = judged(plan(), events)["decisions"]
    assert (abort["action"], abort["cause"]) == ABORT
    assert abort["details"]["since"]
    until_then = [each for each in events if each["ts"] <= seconds(abort["ts"])]
    assert seconds(abort["ts"]) > turn
    assert judged(plan("{}"), until_then)["metrics"]["conversion"]["treatment"]["interval"][1] > 0


def lossy(is_lost):
    rng = random.Random(13)
    browsers, countries = ["chrome", "firefox", "safari"], ["NL", "DE", "FR", None]
    events = [
        exposure(unit, rng.choice(ARMS), T0 + unit)
        | {"browser": rng.choice(browsers), "country": rng.choice(countries)}
        for unit in range(20_000)
    ]
    kept = [each for each in events if not is_lost(each, rng)]
    [hold] = judged(plan("{}") + "segments: [country, browser]", kept)["decisions"]
    assert (hold["action"], hold["cause"]) == ("hold", "srm")
    return hold, [each for each in kept if each["ts"] <= seconds(hold["ts"])]


def test_a_mismatch_names_the_arm_the_browser_and_when_it_began():
    onset = T0 + 15_000
    hold, seen = lossy(
        lambda each, _: (each["variant"], each["browser"]) == ("treatment", "safari") and each["ts"] > onset
    )
    details = hold["details"]
    assert (hold["variant"], details["segment"], details["value"]) == ("treatment", "browser", "safari")
    assert seconds(details["since"]) == pytest.approx(onset, abs=200)
    scope = [
        each["variant"] for each in seen if each["browser"] == "safari" and each["ts"] >= seconds(details["since"])
    ]
    assert (details["units"], details["expected"]) == (scope.count("treatment"), len(scope) / 2)
    assert "with browser safari since about" in hold["reason"]


def test_a_mismatch_everywhere_and_all_along_names_no_segment_and_no_time():
    hold, seen = lossy(lambda each, rng: each["variant"] == "control" and rng.random() < 0.15)
    short = sum(each["variant"] == "control" for each in seen)
    assert hold["variant"] == "control"
    assert hold["details"] == {"units": short, "expected": len(seen) / 2, "since": None, "segment": None, "value": None}


def regulars(seed, harm=0.0, head_start=0.0):
    """Units that spend much the same before their exposure as after it."""

    def behave(rng, is_treated):
        habit = rng.uniform(10, 100) * (1 + head_start * is_treated)
        yield "purchase", -5000, {"value": habit + rng.gauss(0, 3)}
        yield "purchase", 0, {"value": (habit + rng.gauss(0, 3)) * (1 - harm * is_treated)}

    return crowd(4000, behave, seed)


def test_history_in_the_stream_makes_the_abort_earlier():
    events = regulars(14, harm=0.12)
    [adjusted], [unadjusted] = (
        judged(plan("{revenue: {}}") + more, events)["decisions"] for more in ("", "history: 0")
    )
    assert (adjusted["action"], adjusted["details"]["method"]) == ("abort", "cuped")
    assert (unadjusted["action"], unadjusted["details"]["method"]) == ("abort", "plain")
    assert 2 * sum(adjusted["units"].values()) < sum(unadjusted["units"].values())
    assert judged(plan("{revenue: {}}"), regulars(15))["decisions"] == []


def test_arms_that_differed_before_the_experiment_warn():
    [warning] = judged(plan("{revenue: {}}"), regulars(16, head_start=0.2))["decisions"]
    assert (warning["action"], warning["cause"], warning["metric"]) == ("warn", "imbalance", "revenue")


@pytest.mark.parametrize("is_adopted", [True, False])
def test_what_units_did_under_the_treatment_is_never_their_history(is_adopted):
    events = regulars(17, harm=0.15)
    spent = {each["unit"]: each["value"] for each in events if "value" in each}
    # The treatment was doing the same harm when they last came, in a stage that shows only one arm or is not read.
    events = [each | {"value": spent[each["unit"]]} if each["ts"] < T0 else each for each in events]
    events += [each | {"ts": each["ts"] - 5001} for each in events if "variant" in each]
    ramp = f"{{split: {{control: 100}}}}, {{split: {{control: 50, treatment: 50}}, at: {at(T0)}}}"
    adoption = f"since: {at(T0)}, start_stage: 1" if is_adopted else "settle: 0"
    decisions = judged(plan("{revenue: {}}", ramp, adoption), events)["decisions"]
    found = [(each["action"], each["details"].get("method")) for each in decisions if each["stage"] == 1]
    assert [each for each in found if each[0] != "advance"] == [("abort", "plain")]


def test_excluded_properties_drop_exposures_and_events():
    people = shoppers(1000, seed=18)
    crawlers = [each | {"agent": "Googlebot/2.1"} for each in shoppers(300, seed=19, prefix="bot", fails=1)]
    staff = [event("purchase", f"u{n}", T0 + 2000, value=1e6, country="NL", internal=True) for n in range(50)]
    text = shop_plan() + "exclude: {where: {agent: {contains: bot}, internal: true}}"
    experiment = judged(text, people + crawlers + staff)
    assert_levels(experiment, KINDS, enrolled(people, "e", ARMS))
    assert experiment["decisions"] == []


def test_the_rate_limit_takes_back_all_of_a_unit_and_spares_one_at_the_limit():
    start = T0 - T0 % 60 + 600
    people = [*shoppers(1000, seed=20), exposure("busy", "control", start), *bot("busy", start, 100)]
    too_busy = [exposure("bot", "treatment", start), event("purchase", "bot", start, value=9, country="NL")]
    too_busy += (
        bot("bot", start + 60, 101) + bot("early-bot", start, 101) + [exposure("early-bot", "control", start + 9)]
    )
    experiment = judged(shop_plan() + "exclude: {rate: 100/1m}", people + too_busy)
    assert experiment["excluded_units"] == {"control": 1, "treatment": 1}
    assert_levels(experiment, KINDS, enrolled(people, "e", ARMS))


def test_a_rate_limit_that_hides_a_retry_storm_holds():
    events = crowd(4000, lambda rng, treated: [("error", 0, {})] * (30 if treated and rng.random() < 0.03 else 1), 21)
    assert actions(judged(plan("{errors: {}}") + "exclude: {rate: 20/m}", events)) == [("hold", "excluded")]


@pytest.mark.parametrize(
    ("own", "expected"),
    [("{}", [ABORT]), ("{conversion: {tolerance: 80%}}", [("warn", "guardrail")]), ("{conversion: off}", [])],
)
def test_an_experiment_inherits_changes_or_drops_a_default_guardrail(own, expected):
    text = plan(own) + "defaults: {guardrails: {conversion: {tolerance: 5%}}}"
    assert actions(judged(text, visitors(4000, rates(0.3, 0.15), seed=22))) == expected
