"""Checkpoints: what comes back from one, under the same plan or an edited one."""

import msgspec
import numpy as np
import pytest

from monitor.census import take_census
from monitor.evidence import Freshness
from monitor.fold import Fold
from monitor.judge import Judge
from monitor.layout import Layout
from monitor.plan_file import parse_plan
from monitor.quantities import SECOND
from monitor.retiming import retime
from monitor.tally import empty_tally
from monitor.windows import clear_all_closed
from streams.checkpoints import Checkpointer
from streams.reports import merge_details, merge_sums, pack_details, pack_sums
from streams.shard import Shard, Sources
from tests.helpers import ARMS, EVEN, T0, at, crowd, exposure, frames_of, next_offset, plan, reported, selected
from tests.recount import assert_levels, enrolled
from tests.shop import KINDS, bot, shop_plan, shoppers

RULES = "segments: [browser]\nexclude: {rate: 100/1m}\n"
PLAN = shop_plan() + RULES
PEOPLE = shoppers(1500, seed=1)
BOT = [exposure("bot", "treatment", T0 + 100), *bot("bot", T0 + 100, 300), *bot("bot", T0 + 1400, 5)]
EVENTS = sorted(PEOPLE + BOT, key=lambda each: each["ts"])


class Stored:
    """A shard, with a dictionary in place of Redis."""

    def __init__(self, plan_text):
        self.shard = Shard(Fold(Layout(parse_plan(plan_text))), Sources())
        self.checkpointer, self.manifest, self.chunks = Checkpointer(), b"", {}

    @property
    def fold(self):
        return self.shard.fold

    def add(self, events):
        for start in range(0, len(events), 200):
            batch = events[start : start + 200]
            rows, now = selected(self.fold, batch), max(each["ts"] for each in batch)
            self.shard.apply(*frames_of(rows, now, next_offset(self.shard), labels=self.fold.segments.labels()))
        return self

    def save(self, meanwhile=lambda: None):
        with self.checkpointer.take(self.shard, 0) as (manifest, new):
            meanwhile()
            for name, data in new:
                self.chunks[name] = data
                meanwhile()
        self.manifest = msgspec.json.encode(manifest)
        self.chunks = {each.name: self.chunks[each.name] for each in manifest.chunks}
        return self

    async def restart(self, plan_text):
        async def read_chunks(names):
            for name in names:
                yield bytearray(self.chunks[name])

        self.checkpointer = Checkpointer()
        self.shard, _ = await self.checkpointer.restore(Layout(parse_plan(plan_text)), self.manifest, read_chunks)
        return self

    def experiment(self, now=T0):
        return reported(self.fold.layout, self.fold.tally, now)["experiments"]["e"]


def in_parts(events):
    return (events[start : start + 1500] for start in range(0, len(events), 1500))


def between(start, end, events=EVENTS):
    return [each for each in events if T0 + start <= each["ts"] < T0 + end]


async def test_restarts_change_no_total_window_or_history():
    guardrails = [name for name in KINDS if not name.startswith("p")]  # a quantile's tail is found anew
    text = shop_plan(guardrails) + RULES
    unbroken, restarted = Stored(text), Stored(text)
    for start in range(-100, 1600, 100):
        unbroken.add(between(start, start + 100))
        restarted.add(between(start, start + 100)).save()
        if start % 300 == 0:
            await restarted.restart(text)
    assert_levels(restarted.experiment(), KINDS, enrolled(PEOPLE, "e", ARMS))
    assert restarted.experiment()["excluded_units"] == {"control": 0, "treatment": 1}
    tallies = [each.fold.tally for each in (unbroken, restarted)]
    for tally in tallies:
        clear_all_closed(unbroken.fold.layout.tables, tally)
    assert tallies[0].windows.any()
    assert tallies[0].sums["pp"].any()
    for name in ("bins", "opened", "clock", "windows"):
        np.testing.assert_allclose(*(getattr(tally, name) for tally in tallies), rtol=1e-4, atol=0.1, err_msg=name)
    for name in ("p", "pp", "xp"):
        np.testing.assert_allclose(*(tally.sums[name] for tally in tallies), rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("is_whole", [True, False])
async def test_a_checkpoint_holds_its_own_moment_whatever_is_folded_while_it_is_stored(monkeypatch, is_whole):
    monkeypatch.setattr("monitor.snapshot.PART_BYTES", 20_000)
    monkeypatch.setattr("monitor.snapshot._UNITS_PER_STEP", 16)
    text = shop_plan([name for name in KINDS if not name.startswith("p")]) + RULES
    busy, still = (Stored(text).add(between(-100, 400)) for _ in range(2))
    for each in (busy, still):
        (each if is_whole else each.save()).add(between(400, 800))
    newcomers = shoppers(3000, seed=6, start=T0 + 800, prefix="v")  # enough for the table to be made anew
    later = in_parts(sorted(between(800, 1600) + newcomers, key=lambda each: each["ts"]))
    busy.save(meanwhile=lambda: busy.add(next(later, [])))
    assert len(busy.fold.state.units.table) > len(still.fold.state.units.table)

    saved, restarted = (busy.manifest, dict(busy.chunks)), Stored(text)
    restarted.manifest, restarted.chunks = saved
    await restarted.restart(text)
    await still.save().restart(text)
    assert restarted.fold.recent_extent() == still.fold.recent_extent()
    for name in ("units", "bins", "values", "windows", "pairs"):
        np.testing.assert_allclose(*(getattr(each.fold.tally, name) for each in (restarted, still)), err_msg=name)

    # What changed meanwhile is in the next one.
    await busy.add([event for part in later for event in part]).save().restart(text)
    assert_levels(busy.experiment(), KINDS, enrolled(PEOPLE + newcomers, "e", ARMS))


async def test_a_stage_that_starts_while_a_checkpoint_is_stored_loses_no_unit():
    before, after = (
        shop_plan(ramp=f"{EVEN}, {{split: {{control: 50, treatment: 50}}, at: {at(T0 + start)}}}")
        for start in (9000, 700)
    )
    stored = Stored(before).add(PEOPLE)
    stored.save(meanwhile=lambda: retime(stored.fold, Layout(parse_plan(after))))
    moved = stored.experiment(T0 + 700)["units"]
    assert 0 < sum(moved.values()) < 1500
    assert_levels((await stored.restart(before)).experiment(), KINDS, enrolled(PEOPLE, "e", ARMS))
    assert (await stored.restart(after)).experiment(T0 + 700)["units"] == moved


async def test_after_a_checkpoint_that_was_cut_short_the_next_holds_every_unit():
    stored = Stored(PLAN).add(between(-100, 400)).save().add(between(400, 1600))
    with pytest.raises(ZeroDivisionError):
        stored.save(meanwhile=lambda: 1 / 0)
    assert_levels((await stored.save().restart(PLAN)).experiment(), KINDS, enrolled(PEOPLE, "e", ARMS))


@pytest.mark.parametrize(("latency", "is_harm"), [(1, False), (1.5, True)])
async def test_quantiles_are_judged_across_a_restart(latency, is_harm):
    text = shop_plan(["p95"])
    stored = await Stored(text).add(EVENTS[: len(EVENTS) // 2]).save().restart(text)
    stored.add(sorted(shoppers(1500, seed=2, start=T0 + 800, prefix="v", latency=latency), key=lambda each: each["ts"]))
    judge = Judge(stored.fold.layout)
    judge.weigh(stored.fold.tally, [0], (T0 + 2400) * SECOND)
    found = judge.findings
    assert bool(found.harms["is_established"][0] or found.late_harms["is_established"][0]) == is_harm


async def test_repeats_and_late_exposures_are_still_recognised_after_a_restart():
    recent = between(1200, 1600, PEOPLE)
    late = [each for each in recent if "variant" in each]
    stored = await Stored(PLAN).add([each for each in EVENTS if each not in late]).save().restart(PLAN)
    assert_levels(stored.add(recent).experiment(), KINDS, enrolled(PEOPLE, "e", ARMS))


async def test_an_edited_plan_keeps_what_means_the_same_and_starts_the_rest_afresh():
    edited = shop_plan(["p95", "basket"], "{split: {treatment: 50, control: 50}}")
    edited = edited.replace("country: NL", "country: DE").replace("revenue:", "income:")
    edited = edited.replace("metrics:\n", "metrics:\n  carts: {kind: count, event: cart, window: 1h}\n")
    edited = edited.replace("experiments:\n", f"experiments:\n  added: {{ramp: [{EVEN}]}}\n")
    edited += RULES.replace("[browser]", "[country, browser]")
    stored = await Stored(PLAN).add(between(-100, 800)).save().restart(edited)
    assert [stored.experiment()["metrics"][name]["control"]["mean"] for name in ("dutch", "carts")] == [0, 0]

    await stored.add(between(800, 1600)).save().restart(edited)
    kept = {name.replace("revenue", "income"): each for name, each in KINDS.items() if name != "dutch"}
    assert_levels(stored.experiment(), kept, enrolled(PEOPLE, "e", ARMS))
    counts = {(each.segment, each.label): sum(each.units) for each in take_census(stored.fold, [1], T0 * SECOND)[1]}
    assert counts["browser", "safari"] == sum(each.get("browser") == "safari" for each in PEOPLE)


@pytest.mark.parametrize(("before", "after"), [("cap: 40", "cap: 50"), ("failures: -2", "failures: -3")])
async def test_a_new_cap_or_weight_applies_to_what_was_counted_before(before, after):
    text = shop_plan(["capped", "worth"])
    edited = text.replace(before, after)
    restarted = (await Stored(text).add(between(-100, 800)).save().restart(edited)).add(between(800, 1600))
    unbroken = Stored(edited).add(EVENTS)
    assert restarted.experiment()["metrics"]["worth"]["control"]["mean"] == pytest.approx(
        unbroken.experiment()["metrics"]["worth"]["control"]["mean"]
    )
    np.testing.assert_array_equal(restarted.fold.tally.bins, unbroken.fold.tally.bins)  # of the totals as tested


async def test_units_move_to_a_stage_added_since_and_its_quantiles_start_empty():
    events = shoppers(300, seed=3) + shoppers(300, seed=4, start=T0 + 1000, prefix="v", latency=2)
    edited = shop_plan(ramp=f"{EVEN}, {{split: {{control: 50, treatment: 50}}, at: {at(T0 + 900)}}}")
    stored = await Stored(shop_plan()).add(events).save().restart(edited)
    # Values are kept by arm and not by unit, so they cannot move.
    expected = KINDS | dict.fromkeys(["p50", "p95", "p99"], lambda _: None)
    assert_levels(stored.experiment(T0 + 900), expected, enrolled(events, "e", ARMS, start=T0 + 900))


async def test_guardrails_that_an_edit_adds_do_not_mistake_their_empty_past_for_data():
    def behave(rng, _):
        return [(name, 0, {}) for name in ("purchase", "error", "cart") if rng.random() < 0.4]

    before = "metrics:\n  conversion: {kind: conversion, event: purchase}\n"
    added = (
        "  errors: {kind: count, event: error, better: lower}\n  carts: {kind: conversion, event: cart, window: 1m}\n"
    )
    edited = plan("{conversion: {}, errors: {}, carts: {limit: 10%}}", metrics=before + added)
    events = crowd(12_000, behave, seed=2, gap=1)
    stored = await Stored(plan(metrics=before)).add(between(0, 10_000, events)).save().restart(edited)
    for end in range(10_200, 12_000, 200):
        await stored.add(between(end - 200, end, events)).save().restart(edited)
        tally = stored.fold.tally
        assert Judge(stored.fold.layout).look(tally, tally.units, (T0 + end) * SECOND, Freshness()) == []
    assert stored.experiment()["metrics"]["carts"]["control"]["mean"] < 0.08


async def test_a_feed_that_died_before_a_restart_is_still_silent_after_it_and_over_shards():
    events = crowd(6000, lambda rng, _: [("purchase", 0, {})] * (rng.random() < 0.3), seed=3, gap=1)
    events = [each for each in events if "variant" in each or each["ts"] < T0 + 5000]
    shards = [Stored(plan()).add([each for each in events if int(each["unit"][1:]) % 3 == n]) for n in range(3)]
    folds = [(await each.save().restart(plan())).fold for each in shards]
    shards[0].add([exposure("next", "control", T0 + 6000)])
    layout, tally = folds[0].layout, empty_tally(folds[0].layout)
    merge_sums(tally, [pack_sums(fold.tally) for fold in folds])
    merge_details(tally, [pack_details(layout.tables, fold.tally) for fold in folds])
    assert "silent" in [
        each.cause for each in Judge(layout).look(tally, tally.units, (T0 + 6000) * SECOND, Freshness())
    ]
